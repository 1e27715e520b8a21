//! Refuses to compare intervals within arrays and rows, which Arrow would tell apart by how they are written.

use datafusion::arrow::datatypes::{DataType, FieldRef, IntervalUnit};
use datafusion::common::{Result, not_impl_err};
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan};

use super::types::type_of;
use crate::rewrite::input_schema;

/// Whether `ty` is an interval in which one length can be written in several ways.
pub(super) fn has_parts(ty: &DataType) -> bool {
    matches!(
        ty,
        DataType::Interval(IntervalUnit::DayTime | IntervalUnit::MonthDayNano)
    )
}

/// Whether `ty` is an array or a row with such an interval in it.
fn holds_intervals(ty: &DataType) -> bool {
    let holds =
        |field: &FieldRef| has_parts(field.data_type()) || holds_intervals(field.data_type());
    match ty {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            holds(item)
        }
        DataType::Struct(fields) => fields.iter().any(holds),
        _ => false,
    }
}

/// Refuses to compare values of the type `ty`, if it is one.
pub(super) fn refuse_nested(ty: &DataType) -> Result<()> {
    match holds_intervals(ty) {
        true => not_impl_err!(
            "an array or a row with an INTERVAL cannot be compared; compare the interval itself"
        ),
        false => Ok(()),
    }
}

/// The same for the keys by which `node` sorts, groups or joins.
pub(super) fn refuse_nested_keys(node: &LogicalPlan) -> Result<()> {
    let mut keys: Vec<Expr> = Vec::new();
    match node {
        LogicalPlan::Distinct(Distinct::All(input)) => {
            keys.extend(input.schema().iter().map(Expr::from))
        }
        LogicalPlan::Distinct(Distinct::On(_)) | LogicalPlan::Sort(_) => keys = node.expressions(),
        LogicalPlan::Join(join) => keys.extend(join.on.iter().map(|(left, _)| left.clone())),
        LogicalPlan::Aggregate(_) | LogicalPlan::Window(_) => {
            for expr in node.expressions() {
                match expr.unalias() {
                    Expr::AggregateFunction(call) if call.params.distinct => {
                        keys.extend(call.params.args)
                    }
                    Expr::AggregateFunction(_) => {}
                    Expr::WindowFunction(call) => {
                        keys.extend(call.params.partition_by);
                        keys.extend(call.params.order_by.into_iter().map(|sort| sort.expr));
                    }
                    key => keys.push(key),
                }
            }
        }
        _ => return Ok(()),
    }
    if let LogicalPlan::Distinct(Distinct::On(own)) = node {
        keys.truncate(own.on_expr.len());
    }
    let schema = input_schema(node)?;
    keys.iter()
        .try_for_each(|key| refuse_nested(&type_of(key, &schema)))
}
