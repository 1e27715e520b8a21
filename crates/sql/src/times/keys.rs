//! Sorts, groups, partitions and aggregates intervals by their length, and settles the keys of `RANGE` frames.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, Result, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::expr::{AggregateFunction, WindowFunction};
use datafusion::logical_expr::{
    Aggregate, AggregateUDF, Distinct, Expr, LogicalPlan, Projection, WindowFrameBound,
    WindowFrameUnits, WindowFunctionDefinition, cast, when,
};
use datafusion::optimizer::AnalyzerRule;
use manylane_functions::time::{
    INTERVAL, IntervalAggregate, TIMESTAMP, UTC, interval_span, is_date, is_interval,
    is_time_of_day, parse_interval,
};

use super::comparisons::key;
use super::types::{converted, type_of};

/// Replaces each interval among `exprs` by its key, and returns whether there was any.
pub(super) fn by_length<'a>(
    exprs: impl IntoIterator<Item = &'a mut Expr>,
    schema: &DFSchema,
) -> bool {
    let intervals = exprs
        .into_iter()
        .filter(|expr| matches!(type_of(expr, schema), DataType::Interval(_)));
    intervals
        .map(|expr| *expr = key(std::mem::take(expr)))
        .count()
        > 0
}

/// Replaces an aggregate of intervals, or has one that counts them go by their keys.
fn replace_aggregate(
    function: &mut Arc<AggregateUDF>,
    arguments: &mut [Expr],
    schema: &DFSchema,
) -> bool {
    let [argument] = arguments else {
        return false;
    };
    let ty = type_of(argument, schema);
    let own = match (function.name(), &ty) {
        ("count" | "approx_distinct", _) => return by_length([argument], schema),
        ("min", DataType::Interval(_)) => IntervalAggregate::Min,
        ("max", DataType::Interval(_)) => IntervalAggregate::Max,
        ("sum", _) if is_interval(&ty) => IntervalAggregate::Sum,
        ("avg", _) if is_interval(&ty) => IntervalAggregate::Avg,
        _ => return false,
    };
    (*function, *argument) = (
        own.udaf(),
        converted(std::mem::take(argument), &ty, &INTERVAL),
    );
    true
}

pub(super) fn rewrite_aggregate(call: &mut AggregateFunction, schema: &DFSchema) -> bool {
    // With DISTINCT, or WITHIN GROUP, the order must be that of the argument itself.
    let is_free = !call.params.distinct && !call.func.supports_within_group_clause();
    let order = call.params.order_by.iter_mut().map(|sort| &mut sort.expr);
    (is_free && by_length(order, schema))
        | replace_aggregate(&mut call.func, &mut call.params.args, schema)
}

/// Makes the key of a `RANGE` frame one that DataFusion can add the frame's offsets to.
fn rewrite_range(
    call: &mut WindowFunction,
    schema: &DFSchema,
    config: &ConfigOptions,
) -> Result<bool> {
    let frame = &mut call.params.window_frame;
    let (WindowFrameUnits::Range, Some(sort)) = (frame.units, call.params.order_by.first_mut())
    else {
        return Ok(false);
    };
    // They are text until type coercion.
    let offsets = [&mut frame.start_bound, &mut frame.end_bound]
        .into_iter()
        .filter_map(|bound| match bound {
            WindowFrameBound::Preceding(ScalarValue::Utf8(Some(offset)))
            | WindowFrameBound::Following(ScalarValue::Utf8(Some(offset))) => Some(offset),
            _ => None,
        });
    let offsets: Vec<_> = offsets.collect();
    let has_clock = |offset: &&mut String| {
        parse_interval(offset, None).is_ok_and(|offset| offset.nanoseconds != 0)
    };
    let zone = config.execution.time_zone.as_deref().unwrap_or(UTC);
    let to = match type_of(&sort.expr, schema) {
        ty if is_interval(&ty) || is_time_of_day(&ty) => {
            for offset in offsets {
                let value = parse_interval(offset, None)?;
                let nanos = if is_interval(&ty) {
                    interval_span(value)
                } else {
                    value.nanoseconds.into()
                };
                *offset = nanos.to_string();
            }
            sort.expr = key(std::mem::take(&mut sort.expr));
            return Ok(true);
        }
        ty if is_date(&ty) && offsets.iter().any(has_clock) => TIMESTAMP,
        DataType::Timestamp(unit, Some(own)) if !offsets.is_empty() && *own != *zone => {
            DataType::Timestamp(unit, Some(zone.into()))
        }
        _ => return Ok(false),
    };
    sort.expr = cast(std::mem::take(&mut sort.expr), to);
    Ok(true)
}

pub(super) fn rewrite_window(
    call: &mut WindowFunction,
    schema: &DFSchema,
    config: &ConfigOptions,
) -> Result<bool> {
    let mut has_changed = rewrite_range(call, schema, config)?;
    let order = call.params.order_by.iter_mut().map(|sort| &mut sort.expr);
    has_changed |= by_length(order.chain(&mut call.params.partition_by), schema);
    if let WindowFunctionDefinition::AggregateUDF(function) = &mut call.fun {
        has_changed |= replace_aggregate(function, &mut call.params.args, schema);
    }
    Ok(has_changed)
}

/// Groups by the keys of intervals, and has each group show one of its own. It follows DataFusion's rule for
/// `grouping()`, which looks for the expressions as they were written.
#[derive(Debug)]
pub(super) struct IntervalGroups;

impl IntervalGroups {
    fn regroup(mut aggregate: Aggregate) -> Result<LogicalPlan> {
        let (schema, mut intervals) = (aggregate.input.schema(), Vec::new());
        let names =
            |place: usize| ["key", "value"].map(|part| format!("__interval_{part}_{place}"));
        let mut replace = |expr: Expr| {
            if type_of(&expr, schema) != INTERVAL {
                return Ok(Transformed::no(expr));
            }
            let ((table, name), expr) = (expr.qualified_name(), expr.unalias());
            let column = Column::new(table, name);
            let place = intervals
                .iter()
                .position(|known| *known == column)
                .unwrap_or(intervals.len());
            let [key_name, value_name] = names(place);
            if place == intervals.len() {
                intervals.push(column);
                let shown = IntervalAggregate::Min.udaf().call(vec![expr.clone()]);
                aggregate.aggr_expr.push(shown.alias(value_name));
            }
            Ok(Transformed::yes(key(expr).alias(key_name)))
        };
        let groups = aggregate.group_expr.into_iter().map(|expr| match expr {
            Expr::GroupingSet(_) => Ok(expr.map_children(&mut replace)?.data),
            _ => Ok(replace(expr)?.data),
        });
        let groups = groups.collect::<Result<_>>()?;
        let restore = |column: Column| match intervals.iter().position(|known| *known == column) {
            // A grouping set that leaves the key out makes it NULL.
            Some(place) => {
                let [key, value] =
                    names(place).map(|name| Expr::Column(Column::new_unqualified(name)));
                Ok(when(key.is_not_null(), value)
                    .end()?
                    .alias_qualified(column.relation, column.name))
            }
            None => Ok(Expr::Column(column)),
        };
        let columns = aggregate
            .schema
            .columns()
            .into_iter()
            .map(restore)
            .collect::<Result<_>>()?;
        let grouped = Aggregate::try_new(aggregate.input, groups, aggregate.aggr_expr)?;
        Projection::try_new(columns, Arc::new(LogicalPlan::Aggregate(grouped)))
            .map(LogicalPlan::Projection)
    }
}

impl AnalyzerRule for IntervalGroups {
    fn name(&self) -> &str {
        "manylane_interval_groups"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let has_intervals = |schema: &DFSchema, columns: usize| {
            (schema.fields().iter().take(columns)).any(|field| *field.data_type() == INTERVAL)
        };
        let rewritten = plan.transform_up_with_subqueries(|node| match node {
            LogicalPlan::Distinct(Distinct::All(input))
                if has_intervals(input.schema(), usize::MAX) =>
            {
                let columns = input
                    .schema()
                    .columns()
                    .into_iter()
                    .map(Expr::Column)
                    .collect();
                Self::regroup(Aggregate::try_new(input, columns, Vec::new())?).map(Transformed::yes)
            }
            LogicalPlan::Aggregate(aggregate)
                if has_intervals(&aggregate.schema, aggregate.group_expr_len()?) =>
            {
                Self::regroup(aggregate).map(Transformed::yes)
            }
            node => Ok(Transformed::no(node)),
        });
        Ok(rewritten?.data)
    }
}
