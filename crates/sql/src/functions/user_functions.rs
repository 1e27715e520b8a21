//! `CREATE FUNCTION` and `DROP FUNCTION`. A function is one expression, which takes the place of each call.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::arrow::compute::can_cast_types;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility, cast,
};
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::ast::{
    CreateFunction, CreateFunctionBody, DropFunction, FunctionCalledOnNull, FunctionReturnType,
    Ident, ObjectName, Value, visit_expressions, visit_expressions_mut,
};
use manylane_common::batch::record_batch;
use manylane_common::join;
use manylane_common::types::{refuse, sql_type};

use super::InlineFunctions;
use super::evaluation::{corrected, evaluate, plan_expr};
use crate::types::named_type;

/// The most operations in a body, those of the functions that it calls included, and in a call that is inlined.
const MAX_OPERATIONS: usize = 4096;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct UserFunction {
    name: String,
    definition: CreateFunction,
    /// The names of the functions that the definition calls.
    calls: BTreeSet<String>,
    parameters: SchemaRef,
    returns: DataType,
    /// On the parameters as columns.
    body: Expr,
    signature: Signature,
}

fn spelling(name: &Ident) -> String {
    // The parser leaves a parameter's quotes in its name.
    if let Some(quoted) = name
        .value
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
    {
        return quoted.replace("\"\"", "\"");
    }
    if name.quote_style.is_some() {
        name.value.clone()
    } else {
        name.value.to_ascii_lowercase()
    }
}

fn plain(name: &ObjectName) -> Result<String> {
    match name.0.as_slice() {
        [part] if let Some(name) = part.as_ident() => Ok(spelling(name)),
        _ => plan_err!("a function's name has one part, unlike {name}"),
    }
}

/// The user's functions by name.
fn definitions(state: &SessionState) -> BTreeMap<String, (CreateFunction, BTreeSet<String>)> {
    let all = state
        .scalar_functions()
        .values()
        .filter_map(|function| function.inner().downcast_ref::<UserFunction>());
    all.map(|own| {
        (
            own.name.clone(),
            (own.definition.clone(), own.calls.clone()),
        )
    })
    .collect()
}

/// The functions that `CREATE FUNCTION` has registered in `state`.
pub fn all(state: &SessionState) -> Vec<Arc<ScalarUDF>> {
    let all = state.scalar_functions().values();
    all.filter(|function| function.inner().is::<UserFunction>())
        .cloned()
        .collect()
}

/// Defines a function in `state`, and compiles those that call it again.
pub fn create(definition: CreateFunction, state: &mut SessionState) -> Result<()> {
    let (name, known) = (plain(&definition.name)?, definitions(state));
    let is_built_in =
        state.udf(&name).is_ok() || state.udaf(&name).is_ok() || state.udwf(&name).is_ok();
    match known.contains_key(&name) {
        true if definition.if_not_exists => return Ok(()),
        true if !definition.or_replace => {
            return plan_err!("the function {name} exists already; use CREATE OR REPLACE FUNCTION");
        }
        false if is_built_in => {
            return plan_err!("{name} is a built-in function; choose another name");
        }
        _ => {}
    }
    // The function and its callers, in topological order: each comes after all that it calls.
    let mut stale = vec![name.clone()];
    while let Some(caller) = known.iter().find(|(own, (_, calls))| {
        let after = stale
            .iter()
            .position(|name| name == *own)
            .map_or(0, |place| place + 1);
        **own != name && stale[after..].iter().any(|name| calls.contains(name))
    }) {
        stale.retain(|name| name != caller.0);
        stale.push(caller.0.clone());
    }
    if let Some(callee) = calls(&definition)
        .iter()
        .find(|callee| stale.contains(callee))
    {
        let through = if *callee == name {
            String::new()
        } else {
            format!(" through {callee}")
        };
        return plan_err!("{name} would call itself{through}, and a function cannot be recursive");
    }
    let mut changed = state.clone();
    for own in &stale {
        let definition = if *own == name {
            &definition
        } else {
            &known[own].0
        };
        let function = UserFunction::compile(definition, &changed);
        let function = function.map_err(|error| error.context(format!("in the function {own}")))?;
        changed.register_udf(Arc::new(ScalarUDF::from(function)))?;
    }
    stale
        .iter()
        .try_for_each(|own| state.register_udf(changed.udf(own)?).map(drop))
}

/// Carries out `DROP FUNCTION`. Refuses to drop a function that a remaining one calls.
pub fn remove(statement: &DropFunction, state: &mut SessionState) -> Result<()> {
    let mut known = definitions(state);
    let names = statement
        .func_desc
        .iter()
        .map(|function| plain(&function.name))
        .collect::<Result<Vec<_>>>()?;
    let mut gone = Vec::new();
    for name in names {
        match known.remove(&name) {
            Some(_) => gone.push(name),
            None if statement.if_exists => {}
            None => return plan_err!("CREATE FUNCTION has made no function {name}"),
        }
    }
    for (caller, (_, calls)) in &known {
        if let Some(name) = gone.iter().find(|name| calls.contains(*name)) {
            return plan_err!("{caller} calls {name}; drop or replace it first");
        }
    }
    gone.iter()
        .try_for_each(|name| state.deregister_udf(name).map(drop))
}

fn calls(definition: &CreateFunction) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let _ = visit_expressions(&definition.function_body, |expr| {
        if let ast::Expr::Function(call) = expr {
            names.extend(plain(&call.name));
        }
        ControlFlow::<()>::Continue(())
    });
    names
}

/// The size of `expr`, with that of each column as `sizes` gives it.
fn operations(expr: &Expr, sizes: &HashMap<&str, (&Expr, usize)>) -> Result<usize> {
    let mut count = 0;
    expr.apply(|part| {
        count += part
            .try_as_col()
            .and_then(|column| sizes.get(column.name()))
            .map_or(1, |(_, size)| size + 1);
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(count)
}

impl UserFunction {
    fn compile(definition: &CreateFunction, state: &SessionState) -> Result<Self> {
        let Some(CreateFunctionBody::Return(body)) = &definition.function_body else {
            return plan_err!(
                "its body must be RETURN and an expression, as in f(x DOUBLE) RETURNS DOUBLE RETURN 2 * x"
            );
        };
        let mut fields = Vec::new();
        for (place, parameter) in definition.args.iter().flatten().enumerate() {
            if parameter.default_expr.is_some() || parameter.mode.is_some() {
                return plan_err!("a parameter has only a name and a type, unlike {parameter}");
            }
            let name = parameter
                .name
                .as_ref()
                .map_or_else(|| format!("${}", place + 1), spelling);
            fields.push(Field::new(
                name,
                named_type(parameter.data_type.clone(), state)?,
                true,
            ));
        }
        let parameters = Arc::new(Schema::new(fields));
        let schema = DFSchema::try_from(parameters.clone())?;
        schema.check_names()?;
        let mut expr = body.clone();
        let refusal = visit_expressions_mut(&mut expr, |part| {
            if let ast::Expr::Value(value) = part
                && let Value::Placeholder(number) = &value.value
            {
                let place = number[1..]
                    .parse::<usize>()
                    .ok()
                    .and_then(|number| number.checked_sub(1));
                let Some(field) = place.and_then(|place| parameters.fields().get(place)) else {
                    return ControlFlow::Break(format!("it has no parameter {number}"));
                };
                *part = ast::Expr::Identifier(Ident::with_quote('"', field.name()));
            }
            match part {
                ast::Expr::Subquery(_)
                | ast::Expr::Exists { .. }
                | ast::Expr::InSubquery { .. } => {
                    ControlFlow::Break("its body cannot have a subquery".to_owned())
                }
                _ => ControlFlow::Continue(()),
            }
        });
        if let ControlFlow::Break(refusal) = refusal {
            return plan_err!("{refusal}");
        }
        let mut body = plan_expr(expr, &schema, state)?;
        if body.exists(|part| {
            Ok(matches!(
                part,
                Expr::AggregateFunction(_) | Expr::WindowFunction(_) | Expr::Unnest(_)
            ))
        })? {
            return plan_err!(
                "its body works on one row, so it cannot have an aggregate, a window or unnest"
            );
        }
        body = body
            .transform_up(|part| InlineFunctions::call(part, &schema))
            .data()?;
        let is_call = |part: &Expr| matches!(part, Expr::ScalarFunction(call) if call.func.inner().is::<Self>() && !part.is_volatile());
        if operations(&body, &HashMap::new())? > MAX_OPERATIONS
            || body.exists(|part| Ok(is_call(part)))?
        {
            return plan_err!(
                "with the functions that it calls, it has more than the limit of {MAX_OPERATIONS} operations"
            );
        }
        let own = corrected(body.clone(), &schema, state.config_options())?.get_type(&schema)?;
        let returns = match &definition.return_type {
            Some(FunctionReturnType::DataType(name)) => named_type(name.clone(), state)?,
            Some(other) => return plan_err!("it returns one value, and not {other}"),
            None => own.clone(),
        };
        if !can_cast_types(&own, &returns) {
            return plan_err!(
                "its body gives {}, which cannot become {}",
                sql_type(&own),
                sql_type(&returns)
            );
        }
        body = cast(body, returns.clone());
        let is_strict = definition
            .called_on_null
            .as_ref()
            .is_some_and(|mode| *mode != FunctionCalledOnNull::CalledOnNullInput);
        let are_given = schema
            .columns()
            .into_iter()
            .map(|column| Expr::Column(column).is_not_null());
        if let Some(are_given) = are_given.reduce(Expr::and).filter(|_| is_strict) {
            body = datafusion::logical_expr::when(are_given, body).end()?;
        }
        let volatility = if body.is_volatile() {
            Volatility::Volatile
        } else {
            Volatility::Stable
        };
        let function = Self {
            name: plain(&definition.name)?,
            definition: definition.clone(),
            calls: calls(definition),
            signature: match parameters.fields().is_empty() {
                true => Signature::nullary(volatility),
                false => Signature::user_defined(volatility),
            },
            parameters,
            returns,
            body,
        };
        corrected(function.body.clone(), &schema, state.config_options())?;
        Ok(function)
    }

    /// The body with these `arguments`. As in PostgreSQL, a call stays if that would repeat one such as `random()`,
    /// and here also if it would grow too large.
    pub(super) fn inline(&self, arguments: &[Expr]) -> Result<Option<Expr>> {
        let mut given = HashMap::new();
        let uses = self.body.column_refs_counts();
        for (field, argument) in self.parameters.fields().iter().zip(arguments) {
            let is_repeated = uses
                .iter()
                .any(|(column, &count)| column.name == *field.name() && count > 1);
            if is_repeated && argument.is_volatile() {
                return Ok(None);
            }
            given.insert(
                field.name().as_str(),
                (argument, operations(argument, &HashMap::new())?),
            );
        }
        if operations(&self.body, &given)? > MAX_OPERATIONS {
            return Ok(None);
        }
        let substitute = |part: Expr| match part.try_as_col() {
            Some(column) => {
                let ty = self.parameters.field_with_name(&column.name)?.data_type();
                Ok(Transformed::yes(cast(
                    given[column.name()].0.clone(),
                    ty.clone(),
                )))
            }
            None => Ok(Transformed::no(part)),
        };
        self.body.clone().transform_up(substitute).data().map(Some)
    }
}

impl ScalarUDFImpl for UserFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    /// A fraction is not made whole without a `CAST`.
    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let wanted: Vec<DataType> = self
            .parameters
            .fields()
            .iter()
            .map(|field| field.data_type().clone())
            .collect();
        let fits = |(given, wanted): (&DataType, &DataType)| {
            let has_fraction = given.is_floating() || matches!(given, DataType::Decimal128(_, 1..));
            can_cast_types(given, wanted) && !(has_fraction && wanted.is_integer())
        };
        match types.len() == wanted.len() && types.iter().zip(&wanted).all(fits) {
            true => Ok(wanted),
            false => refuse(&self.name, &join(wanted.iter().map(sql_type), ", "), types),
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, arguments: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let rows = arguments.number_rows;
        let columns = arguments
            .args
            .into_iter()
            .map(|value| value.into_array(rows));
        let batch = record_batch(&self.parameters, columns.collect::<Result<_>>()?, rows)?;
        evaluate(self.body.clone(), &batch, &arguments.config_options).map(ColumnarValue::Array)
    }
}
