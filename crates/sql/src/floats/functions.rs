//! Replaces DataFusion's functions of floats, where a name has not: those whose other forms stay DataFusion's, and any
//! that a plan was built with directly, as by the `DataFrame` API.

use std::sync::Arc;

use crate::rewrite::data_type;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result};
use datafusion::config::ConfigOptions;
use datafusion::functions::core::nullif;
use datafusion::functions::math::{round, trunc};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{AggregateUDF, Expr, ExprSchemable, WindowFunctionDefinition};
use manylane_functions::float::{FloatNullIf, FloatRounding, Math, Statistic};

pub(super) fn replace(
    mut expr: Expr,
    schema: &DFSchema,
    _: &ConfigOptions,
) -> Result<Transformed<Expr>> {
    let is_replaced = match &mut expr {
        Expr::ScalarFunction(call) => match Math::replacing(&call.func) {
            Some(ours) => {
                let double = |argument: &Expr| argument.clone().cast_to(&DataType::Float64, schema);
                let arguments = call.args.iter().map(double).collect::<Result<_>>()?;
                let ours = Expr::ScalarFunction(ScalarFunction::new_udf(ours.udf(), arguments));
                expr = ours.cast_to(&data_type(&expr, schema)?, schema)?;
                true
            }
            None => replace_for_floats(call, schema)?,
        },
        Expr::AggregateFunction(call) => replace_statistic(&mut call.func),
        Expr::WindowFunction(call) => match &mut call.fun {
            WindowFunctionDefinition::AggregateUDF(function) => replace_statistic(function),
            WindowFunctionDefinition::WindowUDF(_) => false,
        },
        _ => false,
    };
    Ok(Transformed::new_transformed(expr, is_replaced))
}

fn replace_for_floats(call: &mut ScalarFunction, schema: &DFSchema) -> Result<bool> {
    let ours = match &call.func {
        function if *function == round() => FloatRounding::Nearest.udf(),
        function if *function == trunc() => FloatRounding::TowardZero.udf(),
        function if *function == nullif() => Arc::new(FloatNullIf.into()),
        _ => return Ok(false),
    };
    let takes_floats = match data_type(&call.args[0], schema)? {
        DataType::Dictionary(_, values) => values.is_floating(),
        ty => ty.is_floating(),
    };
    if takes_floats {
        call.func = ours;
    }
    Ok(takes_floats)
}

/// DataFusion's `regr_count` is right, and its type is not ours.
fn replace_statistic(function: &mut Arc<AggregateUDF>) -> bool {
    let ours = Statistic::replacing(function).filter(|&ours| ours != Statistic::RegrCount);
    ours.map(|ours| *function = ours.udaf()).is_some()
}
