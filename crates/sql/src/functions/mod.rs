//! The functions that manylane adds to DataFusion's, under DuckDB's names.
//!
//! Most are [`FunctionMacro`]s, and like a user's own they are inlined before a plan is analysed. So they fuse
//! wherever their definitions do.
//!
//! | Module | Job |
//! |---|---|
//! | `text`, `time`, `json`, `hash` | Scalar functions |
//! | `extreme` | The aggregates `arg_min` and `arg_max` |
//! | [`user_functions`] | `CREATE FUNCTION` and `DROP FUNCTION` |
//!
//! These modules correct DataFusion's own functions, in every context:
//!
//! | Module | Job |
//! |---|---|
//! | `arrays` | Subscripts, `ANY` and `ALL`, and the operators and functions of arrays |
//! | `aggregates` | The order of `DISTINCT` values, and sliding frames |
//! | `windows` | The arguments of `lag`, `lead` and `nth_value` |
//! | `calls`, `evaluation` | Helpers: a call's types and rows, and an expression computed with all corrections |

mod aggregates;
pub(crate) mod arrays;
pub(crate) mod calls;
pub(crate) mod evaluation;
mod extreme;
pub(crate) mod hash;
mod json;
mod text;
mod time;
pub mod user_functions;
mod windows;

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, exec_err};
use datafusion::config::ConfigOptions;
use datafusion::execution::FunctionRegistry;
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, cast,
};
use datafusion::prelude::SessionContext;
use manylane_common::types::refuse;

use crate::corrections::Corrections;
use crate::rewrite::data_type;
use hash::hash;
use json::JsonOperators;
use user_functions::UserFunction;

/// Adds the functions, the JSON operators and the rule that inlines calls to `context`.
pub fn register_functions(context: &SessionContext) -> Result<()> {
    let shared = context.state_ref();
    let mut state = shared.write();
    state.register_function_rewrite(Arc::new(InlineFunctions))?;
    state.register_expr_planner(Arc::new(JsonOperators))?;
    datafusion_functions_json::register_all(&mut *state)?;
    for function in [time::all(), text::all(), json::all(), vec![hash()]].concat() {
        state.register_udf(Arc::new(function))?;
    }
    for function in extreme::all() {
        state.register_udaf(Arc::new(function))?;
    }
    Ok(())
}

pub(crate) fn install(corrections: &mut Corrections) {
    arrays::install(corrections);
    aggregates::install(corrections);
    windows::install(corrections);
    corrections.unlisted.push(hash::STABLE_CAST.clone());
}

/// A function that stands for an expression.
#[derive(Debug)]
struct FunctionMacro {
    name: &'static str,
    /// Its parameters, for a message.
    usage: &'static str,
    /// The type of the result, if those of the arguments will do.
    returns: fn(&[DataType]) -> Option<DataType>,
    expand: fn(Vec<Expr>, &[DataType]) -> Result<Expr>,
}

impl PartialEq for FunctionMacro {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for FunctionMacro {}

impl Hash for FunctionMacro {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for FunctionMacro {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> =
            LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
        &ANY
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        (self.returns)(types).map_or_else(|| refuse(self.name, self.usage, types), Ok)
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        exec_err!("{} cannot be used here", self.name)
    }
}

/// Whether a value of the type `ty` is text, or might be.
pub(crate) fn is_textual(ty: &DataType) -> bool {
    match ty {
        DataType::Dictionary(_, values) => is_textual(values),
        _ => ty.is_string() || ty.is_null(),
    }
}

pub(crate) fn literal_text(expr: &Expr) -> Option<&str> {
    expr.as_literal()?.try_as_str()?
}

/// Replaces each call of a macro or of a user's function by its definition.
#[derive(Debug)]
struct InlineFunctions;

impl InlineFunctions {
    /// `expr`, whose arguments have been through this already.
    fn call(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
        let Expr::ScalarFunction(call) = &expr else {
            return Ok(Transformed::no(expr));
        };
        let inner = call.func.inner();
        let types = || -> Result<Vec<_>> {
            (call.args.iter().map(|argument| data_type(argument, schema))).collect()
        };
        if let Some(function) = inner.downcast_ref::<UserFunction>() {
            function.coerce_types(&types()?)?;
            return Ok(function
                .inline(&call.args)?
                .map_or(Transformed::no(expr), Transformed::yes));
        }
        let Some(function_macro) = inner.downcast_ref::<FunctionMacro>() else {
            return Ok(Transformed::no(expr));
        };
        let types = types()?;
        let ty = function_macro.return_type(&types)?;
        Ok(Transformed::yes(cast(
            (function_macro.expand)(call.args.clone(), &types)?,
            ty,
        )))
    }
}

impl FunctionRewrite for InlineFunctions {
    fn name(&self) -> &str {
        "manylane_inline"
    }

    fn rewrite(
        &self,
        expr: Expr,
        schema: &DFSchema,
        _: &ConfigOptions,
    ) -> Result<Transformed<Expr>> {
        Self::call(expr, schema)
    }
}

fn udf(function: impl ScalarUDFImpl + 'static, aliases: &[&'static str]) -> ScalarUDF {
    let function = ScalarUDF::new_from_impl(function);
    if aliases.is_empty() {
        function
    } else {
        function.with_aliases(aliases.iter().copied())
    }
}
