//! Widens the key of a `RANGE` frame, so that its bounds are exact.
//!
//! DataFusion computes a bound in the key's own type. One that overflows an integer then lies beyond the partition's
//! NULLs, one below an unsigned zero is zero, and the hours of an interval are lost on a date.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, WindowFrameBound, WindowFrameUnits, cast,
};
use datafusion::optimizer::AnalyzerRule;

use crate::rewrite::keeping_names;

/// It holds the sum of any two integers. The engine's windows read an integer key through a cast to it.
const WIDE: DataType = DataType::Decimal128(38, 0);

/// It runs after type coercion, which gives the distances their types.
#[derive(Debug)]
pub(crate) struct RangeKeys;

impl AnalyzerRule for RangeKeys {
    fn name(&self) -> &str {
        "manylane_range_keys"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        plan.transform_up_with_subqueries(widen).data()
    }
}

/// The calls of one node that have the same key keep the same, and so share a sort.
fn widen(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Window(window) = &node else {
        return Ok(Transformed::no(node));
    };
    let wider_key = |expr: &Expr| match expr.clone().unalias_nested().data {
        Expr::WindowFunction(mut call) => {
            let ty = wider_type(&mut call.params, window.input.schema())?;
            Some((call.params.order_by.swap_remove(0).expr, ty))
        }
        _ => None,
    };
    let wider: Vec<_> = window.window_expr.iter().filter_map(wider_key).collect();
    if wider.is_empty() {
        return Ok(Transformed::no(node));
    }
    let widen_call = |mut expr: Expr| {
        let Expr::WindowFunction(call) = &mut expr else {
            return Ok(Transformed::no(expr));
        };
        let first = call.params.order_by.first().map(|sort| &sort.expr);
        let Some((key, ty)) = wider.iter().find(|(key, _)| Some(key) == first) else {
            return Ok(Transformed::no(expr));
        };
        call.params.order_by[0].expr = cast(key.clone(), ty.clone());
        for distance in distances(&mut call.params).filter(|_| *ty == WIDE) {
            *distance = distance.cast_to(&WIDE)?;
        }
        Ok(Transformed::yes(expr))
    };
    keeping_names(node, |expr| expr.transform_up(widen_call))
}

fn wider_type(call: &mut WindowFunctionParams, schema: &DFSchema) -> Option<DataType> {
    let key = call.order_by.first()?.expr.get_type(schema).ok()?;
    distances(call).find_map(|distance| match distance {
        ScalarValue::IntervalMonthDayNano(Some(interval)) if key == DataType::Date32 => {
            (interval.nanoseconds != 0).then_some(DataType::Timestamp(TimeUnit::Microsecond, None))
        }
        _ => key.is_integer().then_some(WIDE),
    })
}

fn distances(call: &mut WindowFunctionParams) -> impl Iterator<Item = &mut ScalarValue> {
    let frame = &mut call.window_frame;
    let is_range = frame.units == WindowFrameUnits::Range;
    let bounds = [&mut frame.start_bound, &mut frame.end_bound].into_iter();
    bounds.filter_map(move |bound| match bound {
        WindowFrameBound::Preceding(distance) | WindowFrameBound::Following(distance) => {
            (is_range && !distance.is_null()).then_some(distance)
        }
        WindowFrameBound::CurrentRow => None,
    })
}
