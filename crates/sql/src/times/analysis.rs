//! The rule that settles the operands of times before DataFusion's type coercion would.

use std::any::Any;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::functions::datetime;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{
    Cast, Distinct, Expr, JoinConstraint, LogicalPlan, LogicalPlanBuilder, ScalarUDF, TryCast,
    Union, cast, lit,
};
use datafusion::optimizer::AnalyzerRule;
use manylane_functions::time::{INTERVAL, TimeFunction, UTC, Zone, is_instant};

use super::casts::replace_cast;
use super::comparisons::{Comparer, unify_sides};
use super::keys::{by_length, rewrite_aggregate, rewrite_window};
use super::operators;
use super::types::{DEFAULT_PRECISION, common_timestamp, converted, type_of};
use crate::rewrite::{input_schema, keeping_names};

#[derive(Debug)]
pub(super) struct TimeOperands;

impl AnalyzerRule for TimeOperands {
    fn name(&self) -> &str {
        "manylane_times"
    }

    fn analyze(&self, mut plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
        if matches!(plan, LogicalPlan::Dml(_)) {
            plan = plan
                .map_children(|input| settle_assignments(input, config))?
                .data;
        }
        let (zone, mut has_changed) = (Zone::of_session(config)?, false);
        let rewritten = plan.transform_up_with_subqueries(|mut node| {
            if matches!(node, LogicalPlan::Values(_)) {
                node = settle_assignments(node, config)?.data;
            }
            let schema = input_schema(&node)?;
            let comparer = Comparer {
                schema: &schema,
                zone,
            };
            let rewritten = keeping_names(node, |expr| {
                expr.transform_up(|expr| rewrite(expr, &comparer, config))
            })?;
            let mut node = rewritten.data;
            has_changed |= rewritten.transformed | rewrite_keys(&mut node, &comparer)?;
            match has_changed {
                true => node.recompute_schema().map(Transformed::yes),
                false => Ok(Transformed::no(node)),
            }
        });
        Ok(rewritten?.data)
    }
}

/// Replaces the casts to the types of a table's columns, before any is taken for an [`AT TIME ZONE`](stated_zone).
fn settle_assignments(
    node: LogicalPlan,
    config: &ConfigOptions,
) -> Result<Transformed<LogicalPlan>> {
    let schema = input_schema(&node)?;
    let settle = |expr: Expr| match stated_zone(&expr) {
        Some(_) => replace_cast(expr, &schema, config),
        None => Ok(Transformed::no(expr)),
    };
    keeping_names(node, |expr| match expr {
        Expr::Alias(_) => expr.map_children(settle),
        expr => settle(expr),
    })
}

/// The zone of a cast that is how DataFusion's own dialect plans `AT TIME ZONE`.
fn stated_zone(expr: &Expr) -> Option<Arc<str>> {
    match expr {
        Expr::Cast(cast)
            if let DataType::Timestamp(TimeUnit::Nanosecond, Some(zone)) =
                cast.field.data_type() =>
        {
            Some(zone.clone()).filter(|zone| **zone != *UTC)
        }
        _ => None,
    }
}

/// Turns such a cast into the function, if its operand is an instant or, without `of_instant`, is none.
fn at_time_zone(expr: Expr, of_instant: bool, schema: &DFSchema) -> Result<Transformed<Expr>> {
    match (stated_zone(&expr), expr) {
        (Some(zone), Expr::Cast(Cast { expr, field }))
            if let ty @ (DataType::Timestamp(..) | DataType::Date32) = type_of(&expr, schema)
                && is_instant(&ty) == of_instant =>
        {
            let zone_argument = match zone.starts_with(['+', '-']) {
                true => cast(lit(&*zone), INTERVAL),
                false => lit(&*zone),
            };
            if of_instant {
                return Ok(Transformed::yes(
                    TimeFunction::AtTimeZone.call(vec![zone_argument, *expr]),
                ));
            }
            // The result keeps the cast's type, but a second cast would be taken for another `AT TIME ZONE`.
            let local = converted(*expr, &ty, &DataType::Timestamp(TimeUnit::Nanosecond, None));
            let instant = TimeFunction::AtTimeZone.call(vec![zone_argument, local]);
            let ty = ScalarValue::try_from(field.data_type())?;
            Ok(Transformed::yes(
                TimeFunction::Cast.call(vec![instant, lit(ty)]),
            ))
        }
        (_, expr) => Ok(Transformed::no(expr)),
    }
}

fn is_stock(function: &ScalarUDF) -> bool {
    static STOCK: LazyLock<Vec<Arc<ScalarUDF>>> = LazyLock::new(datetime::functions);
    let kind = |function: &ScalarUDF| Any::type_id(&**function.inner());
    STOCK.iter().any(|stock| kind(stock) == kind(function))
}

/// Replaces a function of DataFusion's, which a `DataFrame` calls without looking up its name.
fn replace_function(mut call: ScalarFunction, schema: &DFSchema) -> Transformed<Expr> {
    let mut own = TimeFunction::LISTED.map(TimeFunction::udf).into_iter();
    if let Some(own) = own.find(|own| own.name() == call.name()) {
        call.func = own;
    } else if let ("to_local_time", [time]) = (call.name(), &call.args[..])
        && let DataType::Timestamp(unit, _) = type_of(time, schema)
    {
        return Transformed::yes(cast(time.clone(), DataType::Timestamp(unit, None)));
    }
    Transformed::yes(Expr::ScalarFunction(call))
}

fn rewrite(
    mut expr: Expr,
    comparer: &Comparer<'_>,
    config: &ConfigOptions,
) -> Result<Transformed<Expr>> {
    let schema = comparer.schema;
    let reads_clock = match &expr {
        Expr::ScalarFunction(call) => {
            ["date_part", "date_trunc", "to_char", "to_local_time"].contains(&call.name())
        }
        Expr::Cast(Cast { field, .. }) => {
            !is_instant(field.data_type()) && !field.data_type().is_numeric()
        }
        _ => false,
    };
    let mut has_changed = false;
    if reads_clock {
        let local = expr.map_children(|operand| at_time_zone(operand, true, schema))?;
        (expr, has_changed) = (local.data, local.transformed);
    }
    has_changed |= match &mut expr {
        Expr::AggregateFunction(call) => rewrite_aggregate(call, schema),
        Expr::WindowFunction(call) => rewrite_window(call, schema, config)?,
        Expr::Cast(Cast { expr, field }) | Expr::TryCast(TryCast { expr, field })
            if field.name() == DEFAULT_PRECISION
                && matches!(field.data_type(), DataType::Timestamp(..))
                && type_of(expr, schema).is_integer() =>
        {
            let zone = is_instant(field.data_type()).then(|| UTC.into());
            **expr = cast(
                std::mem::take(&mut **expr),
                DataType::Timestamp(TimeUnit::Second, zone),
            );
            true
        }
        _ => false,
    };
    let mut rewritten = match expr {
        Expr::BinaryExpr(binary) if binary.op.is_numerical_operators() => {
            operators::rewrite(binary, schema)?
        }
        Expr::ScalarFunction(call) if is_stock(&call.func) => replace_function(call, schema),
        Expr::Cast(_) => at_time_zone(expr, false, schema)?,
        expr => comparer.rewrite(expr)?,
    };
    rewritten.transformed |= has_changed;
    Ok(rewritten)
}

/// Rewrites what a node itself compares, and returns whether there was anything.
fn rewrite_keys(node: &mut LogicalPlan, comparer: &Comparer<'_>) -> Result<bool> {
    Ok(match node {
        LogicalPlan::Sort(sort) => by_length(
            sort.expr.iter_mut().map(|sort| &mut sort.expr),
            comparer.schema,
        ),
        LogicalPlan::Distinct(Distinct::On(distinct)) => {
            let order = distinct
                .sort_expr
                .iter_mut()
                .flatten()
                .map(|sort| &mut sort.expr);
            by_length(order.chain(&mut distinct.on_expr), comparer.schema)
        }
        LogicalPlan::Join(join) => {
            let sides = [join.left.schema(), join.right.schema()];
            let unify = |(left, right): &mut (Expr, Expr)| {
                unify_sides([left, right], sides.map(|side| &**side))
            };
            let has_changed = join
                .on
                .iter_mut()
                .map(unify)
                .filter(|&changed| changed)
                .count()
                > 0;
            if has_changed {
                // USING takes only columns.
                join.join_constraint = JoinConstraint::On;
            }
            has_changed
        }
        LogicalPlan::Union(union) => unify_inputs(union)?,
        _ => false,
    })
}

/// Gives the dates and timestamps in each column of a union one type.
fn unify_inputs(union: &mut Union) -> Result<bool> {
    let common = |place: usize| {
        let fields = union
            .inputs
            .iter()
            .filter_map(|input| input.schema().fields().get(place));
        common_timestamp(
            &fields
                .map(|field| field.data_type().clone())
                .collect::<Vec<_>>(),
        )
    };
    let types: Vec<_> = (0..union.schema.fields().len()).map(common).collect();
    if types.iter().all(Option::is_none) {
        return Ok(false);
    }
    let convert = |input: &Arc<LogicalPlan>| {
        let columns =
            input
                .schema()
                .columns()
                .into_iter()
                .zip(&types)
                .map(|(column, ty)| match ty {
                    Some(ty) => cast(Expr::Column(column.clone()), ty.clone())
                        .alias_qualified(column.relation, column.name),
                    None => Expr::Column(column),
                });
        LogicalPlanBuilder::from(input.clone())
            .project(columns)?
            .build()
            .map(Arc::new)
    };
    *union =
        Union::try_new_with_loose_types(union.inputs.iter().map(convert).collect::<Result<_>>()?)?;
    Ok(true)
}
