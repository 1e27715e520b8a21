//! The arguments of `lag`, `lead` and `nth_value`.
//!
//! DataFusion takes a NULL offset for 0, cuts a default down to the type of the value or reads it as Arrow would, and counts a negative place from
//! the end of the frame.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::functions_window::lead_lag::{lag_udwf, lead_udwf};
use datafusion::functions_window::nth_value::nth_value_udwf;
use datafusion::logical_expr::binary::type_union_coercion;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawWindowExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, WindowFunctionDefinition, lit};
use manylane_functions::text::{HostFunction, Nulls};
use manylane_functions::time::{Zone, cast_scalar, is_time_cast};

use super::calls::Shared;
use crate::corrections::Corrections;

pub(super) fn install(corrections: &mut Corrections) {
    corrections.expr_planners.push(Arc::new(WidenForDefault));
    corrections.expr_rules.push(correct_arguments);
    corrections.unlisted.push(WIDENED.clone());
}

/// The first argument, in a type that holds the second too. A planner of windows has no schema to find that type by.
static WIDENED: Shared = Shared::new(|| {
    let typing = |types: &[DataType]| {
        let [value, default] = types else { return None };
        let wider = match value {
            DataType::Duration(_) if matches!(default, DataType::Interval(_)) => default.clone(),
            DataType::Date32 if matches!(default, DataType::Timestamp(..)) => default.clone(),
            _ if !value.is_numeric() || !default.is_numeric() => value.clone(),
            _ if value.is_floating() && !default.is_floating() => value.clone(),
            _ if default.is_floating() && value != default => DataType::Float64,
            _ => type_union_coercion(value, default)?,
        };
        Some((vec![wider.clone(), default.clone()], wider))
    };
    HostFunction::new("widened", "a value, a default", typing, |call| {
        Ok(call.args[0].clone())
    })
    .with_nulls(Nulls::OfFirst)
    .named_as_first()
    .build()
});

fn is_shift(function: &WindowFunctionDefinition) -> bool {
    matches!(function, WindowFunctionDefinition::WindowUDF(own) if [lag_udwf(), lead_udwf()].contains(own))
}

/// The literal under any casts.
fn constant(expr: &Expr) -> Option<&ScalarValue> {
    match expr {
        Expr::Cast(cast) => constant(&cast.expr),
        _ => expr.as_literal(),
    }
}

#[derive(Debug)]
struct WidenForDefault;

impl ExprPlanner for WidenForDefault {
    fn plan_window(&self, mut call: RawWindowExpr) -> Result<PlannerResult<RawWindowExpr>> {
        if is_shift(&call.func_def)
            && let [value, _, default] = &mut call.args[..]
            && !matches!(default, Expr::Literal(ScalarValue::Int64(_), _))
        {
            *value = WIDENED.call(vec![value.clone(), default.clone()]);
        }
        Ok(PlannerResult::Original(call))
    }
}

fn correct_arguments(
    mut expr: Expr,
    schema: &DFSchema,
    config: &ConfigOptions,
) -> Result<Transformed<Expr>> {
    let window = match &mut expr {
        Expr::ScalarFunction(call) if call.func == *WIDENED => {
            return Ok(Transformed::yes(call.args.swap_remove(0)));
        }
        Expr::WindowFunction(window) => window,
        _ => return Ok(Transformed::no(expr)),
    };
    let Some(offset) = window.params.args.get(1).and_then(constant) else {
        return Ok(Transformed::no(expr));
    };
    if window.fun == WindowFunctionDefinition::WindowUDF(nth_value_udwf())
        && let Ok(ScalarValue::Int64(Some(place @ ..=0))) = offset.cast_to(&DataType::Int64)
    {
        return plan_err!("the place in nth_value must be 1 or more, not {place}");
    }
    if !is_shift(&window.fun) {
        return Ok(Transformed::no(expr));
    }
    let (has_no_offset, arguments) = (offset.is_null(), &mut window.params.args);
    let ty = arguments[0].get_type(schema)?;
    match arguments.get(2).and_then(Expr::as_literal) {
        _ if has_no_offset => *arguments = vec![lit(ScalarValue::try_new_null(&ty)?)],
        Some(default) if is_time_cast(&default.data_type(), &ty) => {
            arguments[2] = lit(cast_scalar(default, &ty, Zone::of_session(config)?, false)?);
        }
        _ => return Ok(Transformed::no(expr)),
    }
    Ok(Transformed::yes(expr))
}
