//! PostgreSQL's answers for text and bytes, and for the syntax of rows and arrays.
//!
//! | Module | Job |
//! |---|---|
//! | `strings` | Letter case, padding, `concat`, `split_part` and `to_hex` |
//! | `bytes` | `BYTEA` as text, `encode`, `decode` and lengths |
//! | `byte_strings` | The functions of text that take bytes too |
//! | `casts` | Casts to and from text, and literals that take the type of the value beside them |
//! | `patterns` | `LIKE`, `ILIKE`, `SIMILAR TO` and the `~` operators |
//! | `regex` | PostgreSQL's regular expressions, and the functions that take them |
//! | `syntax`, `rows` | What DataFusion's planner would misread, and comparisons of rows |

mod byte_strings;
mod bytes;
mod casts;
mod patterns;
mod regex;
mod rows;
mod strings;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{Expr, ExprSchemable, ScalarUDF};
use manylane_functions::text::HostFunction;

use crate::corrections::Corrections;
use crate::rewrite::data_type;
pub(crate) use syntax::rewrite_syntax;

pub(crate) fn install(corrections: &mut Corrections) {
    corrections.expr_rules.push(replace_stock_call);
    strings::install(corrections);
    bytes::install(corrections);
    byte_strings::install(corrections);
    casts::install(corrections);
    patterns::install(corrections);
    regex::install(corrections);
}

/// The DataFrame API and DataFusion's planners call its functions without looking them up by name.
fn replace_stock_call(
    expr: Expr,
    schema: &DFSchema,
    _: &ConfigOptions,
) -> Result<Transformed<Expr>> {
    static OURS: LazyLock<HashMap<String, Arc<ScalarUDF>>> = LazyLock::new(|| {
        let mut corrections = Corrections::default();
        install(&mut corrections);
        crate::functions::install(&mut corrections);
        let all = corrections.functions.into_iter();
        all.map(|own| (own.name().to_owned(), own)).collect()
    });
    if let Expr::ScalarFunction(call) = &expr
        && let Some(ours) = OURS.get(call.name())
        && let Some(function) = ours.inner().downcast_ref::<HostFunction>()
        && function.stock() == Some(&call.func)
    {
        let types = call.args.iter().map(|argument| data_type(argument, schema));
        let types = types.collect::<Result<Vec<_>>>()?;
        let wanted = ours.coerce_types(&types).unwrap_or(types);
        let arguments = call.args.iter().zip(&wanted);
        let arguments = arguments.map(|(argument, ty)| argument.clone().cast_to(ty, schema));
        let call = ScalarFunction::new_udf(ours.clone(), arguments.collect::<Result<_>>()?);
        let call = Expr::ScalarFunction(call);
        if data_type(&call, schema)? == data_type(&expr, schema)? {
            return Ok(Transformed::yes(call));
        }
    }
    Ok(Transformed::no(expr))
}
