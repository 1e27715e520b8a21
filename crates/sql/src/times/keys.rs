//! Sorts, groups, partitions and aggregates intervals by their length, and settles the keys of `RANGE` frames.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, Result, ScalarValue, not_impl_err};
use datafusion::config::ConfigOptions;
use datafusion::functions_aggregate::min_max::min_udaf;
use datafusion::logical_expr::expr::{AggregateFunction, WindowFunction};
use datafusion::logical_expr::{
    Aggregate, AggregateUDF, Distinct, Expr, LogicalPlan, Projection, WindowFrameBound,
    WindowFrameUnits, WindowFunctionDefinition, cast, lit, when,
};
use datafusion::optimizer::AnalyzerRule;
use manylane_functions::time::{
    INTERVAL, IntervalAggregate, TIMESTAMP, TimeFunction, UTC, Zone, interval_span, is_date,
    is_instant, is_interval, is_time_of_day, parse_interval,
};

use super::comparisons::{key, unify_sides};
use super::nested::{has_parts, refuse_nested_keys};
use super::types::{converted, type_of};
use crate::rewrite::{input_schema, keeping_names};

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

pub(super) fn rewrite_aggregate(call: &mut AggregateFunction, schema: &DFSchema) -> Result<bool> {
    // With DISTINCT, or WITHIN GROUP, the order must be that of the argument itself.
    let is_free = !call.params.distinct && !call.func.supports_within_group_clause();
    let order = call.params.order_by.iter_mut().map(|sort| &mut sort.expr);
    let is_reordered = is_free && by_length(order, schema);
    let has_intervals =
        (call.params.args.iter()).any(|argument| has_parts(&type_of(argument, schema)));
    if call.params.distinct && has_intervals && call.func.name() == "array_agg" {
        return not_impl_err!(
            "array_agg(DISTINCT ...) of intervals; use SELECT DISTINCT in a subquery"
        );
    }
    Ok(replace_aggregate(&mut call.func, &mut call.params.args, schema) || is_reordered)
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
    let (mut offsets, mut steps) = (Vec::new(), Vec::new());
    for bound in [&mut frame.start_bound, &mut frame.end_bound] {
        let adds = matches!(bound, WindowFrameBound::Following(_)) == sort.asc;
        // It is text until type coercion.
        if let WindowFrameBound::Preceding(ScalarValue::Utf8(Some(offset)))
        | WindowFrameBound::Following(ScalarValue::Utf8(Some(offset))) = bound
        {
            let step = parse_interval(offset, None)
                .ok()
                .filter(|step| (step.months, step.days) != (0, 0));
            steps.extend(step.map(|step| if adds { step } else { step.wrapping_neg() }));
            offsets.push(offset);
        }
    }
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
        DataType::Timestamp(unit, Some(own))
            if !offsets.is_empty() && (*own != *zone || zone != UTC) =>
        {
            DataType::Timestamp(unit, Some(zone.into()))
        }
        _ => return Ok(false),
    };
    let has_uneven_days = is_instant(&to) && matches!(Zone::of_session(config)?, Zone::Named(_));
    let mut arguments = vec![cast(std::mem::take(&mut sort.expr), to)];
    sort.expr = match has_uneven_days && !steps.is_empty() {
        true => {
            arguments.extend(
                steps
                    .into_iter()
                    .map(|step| lit(ScalarValue::IntervalMonthDayNano(Some(step)))),
            );
            TimeFunction::FrameKey.call(arguments)
        }
        false => arguments.remove(0),
    };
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
/// `grouping()`, which looks for the expressions as they were written. It also keys the joins and windows that
/// `EXCEPT` and `INTERSECT` have become by then.
#[derive(Debug)]
pub(super) struct IntervalGroups;

impl IntervalGroups {
    fn regroup(mut aggregate: Aggregate) -> Result<LogicalPlan> {
        let (schema, mut intervals) = (aggregate.input.schema(), Vec::new());
        let names =
            |place: usize| ["key", "value"].map(|part| format!("__interval_{part}_{place}"));
        let mut replace = |expr: Expr| {
            let ty = type_of(&expr, schema);
            if !has_parts(&ty) {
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
                let least = match ty == INTERVAL {
                    true => IntervalAggregate::Min.udaf(),
                    false => min_udaf(),
                };
                let shown = least.call(vec![expr.clone()]);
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
            (schema.fields().iter().take(columns)).any(|field| has_parts(field.data_type()))
        };
        plan.apply_with_subqueries(|node| {
            refuse_nested_keys(node).map(|()| TreeNodeRecursion::Continue)
        })?;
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
            LogicalPlan::Join(mut join) => {
                let schemas = [&**join.left.schema(), &**join.right.schema()];
                let unify = |(left, right): &mut (Expr, Expr)| unify_sides([left, right], schemas);
                let has_changed = join
                    .on
                    .iter_mut()
                    .map(unify)
                    .filter(|&is_new| is_new)
                    .count()
                    > 0;
                Ok(Transformed::new_transformed(
                    LogicalPlan::Join(join),
                    has_changed,
                ))
            }
            node @ LogicalPlan::Window(_) => {
                let schema = input_schema(&node)?;
                let partition = |mut expr| {
                    let has_changed = match &mut expr {
                        Expr::WindowFunction(call) => {
                            by_length(&mut call.params.partition_by, &schema)
                        }
                        _ => false,
                    };
                    Ok(Transformed::new_transformed(expr, has_changed))
                };
                keeping_names(node, |expr| expr.transform_up(partition))
            }
            node => Ok(Transformed::no(node)),
        });
        Ok(rewritten?.data)
    }
}
