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
    Cast, DdlStatement, Distinct, Expr, JoinConstraint, LogicalPlan, LogicalPlanBuilder, ScalarUDF,
    TryCast, Union, Values, cast, lit,
};
use datafusion::optimizer::AnalyzerRule;
use manylane_functions::time::{INTERVAL, TimeFunction, UTC, Zone, is_date, is_instant};

use super::casts::replace_cast;
use super::comparisons::{Comparer, unify_sides};
use super::keys::{by_length, rewrite_aggregate, rewrite_window};
use super::operators;
use super::types::{DEFAULT_PRECISION, common_time, common_timestamp, converted, type_of};
use crate::rewrite::{input_schema, keeping_names};
use crate::subqueries::is_set_operation;

#[derive(Debug)]
pub(super) struct TimeOperands {
    /// Whether the plan is kept, and may be run in a session of another zone.
    pub is_stored: bool,
}

/// Applies the rule to the query of a `CREATE VIEW`, whose types DataFusion coerces without any other rule.
pub fn settle_view_times(mut plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
    if let LogicalPlan::Ddl(DdlStatement::CreateView(view)) = &mut plan {
        let rule = TimeOperands { is_stored: true };
        view.input = Arc::new(rule.analyze(view.input.as_ref().clone(), config)?);
    }
    Ok(plan)
}

/// The schema of `plan`, with the types that its times will have. A `CASE` or a `UNION` is planned with its first one's.
pub(crate) fn settled_times(plan: &LogicalPlan, config: &ConfigOptions) -> Result<Arc<DFSchema>> {
    let rule = TimeOperands { is_stored: false };
    Ok(rule.analyze(plan.clone(), config)?.schema().clone())
}

impl AnalyzerRule for TimeOperands {
    fn name(&self) -> &str {
        "manylane_times"
    }

    fn analyze(&self, mut plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
        let assigns = matches!(plan, LogicalPlan::Dml(_));
        if assigns {
            plan = plan
                .map_children(|input| settle_assignments(input, config))?
                .data;
        }
        let (zone, mut has_changed) = (Zone::of_session(config)?, false);
        let rewritten = plan.transform_up_with_subqueries(|mut node| {
            if let LogicalPlan::Values(values) = &mut node {
                has_changed |= !assigns && unify_values(values)?;
                node = settle_assignments(node, config)?.data;
            }
            let schema = input_schema(&node)?;
            let comparer = Comparer {
                schema: &schema,
                zone,
                is_stored: self.is_stored,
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
        Expr::AggregateFunction(call) => rewrite_aggregate(call, schema)?,
        Expr::ScalarFunction(call) => rewrite_arguments(call, schema, config),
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
        // `EXCEPT` and `INTERSECT` are known by their keys, which must stay columns for now.
        LogicalPlan::Join(join) if is_set_operation(join) => {
            let inputs = unify_inputs(&[join.left.clone(), join.right.clone()])?;
            let has_changed = inputs.is_some();
            if let Some([left, right]) = inputs.as_deref() {
                (join.left, join.right) = (left.clone(), right.clone());
            }
            has_changed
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
        LogicalPlan::Union(union) => {
            // It keeps the types that its first input was planned with.
            let mut fields = (union.schema.fields().iter()).zip(union.inputs[0].schema().fields());
            let is_stale = fields.any(|(own, first)| {
                let (own, first) = (own.data_type(), first.data_type());
                own != first && own.is_temporal() && first.is_temporal()
            });
            let inputs = unify_inputs(&union.inputs)?;
            let inputs = inputs.or_else(|| is_stale.then(|| union.inputs.clone()));
            let has_changed = inputs.is_some();
            if let Some(inputs) = inputs {
                *union = Union::try_new_with_loose_types(inputs)?;
            }
            has_changed
        }
        _ => false,
    })
}

/// The `inputs` of a set operation with one type for the times of each column, unless they have that.
fn unify_inputs(inputs: &[Arc<LogicalPlan>]) -> Result<Option<Vec<Arc<LogicalPlan>>>> {
    let common = |place: usize| {
        let fields = inputs
            .iter()
            .filter_map(|input| input.schema().fields().get(place));
        common_time(
            &fields
                .map(|field| field.data_type().clone())
                .collect::<Vec<_>>(),
        )
    };
    let width = inputs
        .first()
        .map_or(0, |input| input.schema().fields().len());
    let types: Vec<_> = (0..width).map(common).collect();
    if types.iter().all(Option::is_none) {
        return Ok(None);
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
        let converted = match &**input {
            LogicalPlan::Distinct(Distinct::All(rows)) => LogicalPlanBuilder::from(rows.clone())
                .project(columns)?
                .distinct(),
            _ => LogicalPlanBuilder::from(input.clone()).project(columns),
        };
        converted?.build().map(Arc::new)
    };
    inputs.iter().map(convert).collect::<Result<_>>().map(Some)
}

/// Retypes each column that mixes dates and timestamps. DataFusion has cast both to nanoseconds without a zone.
fn unify_values(values: &mut Values) -> Result<bool> {
    const NANOSECONDS: DataType = DataType::Timestamp(TimeUnit::Nanosecond, None);
    let (mut has_changed, no_columns) = (false, DFSchema::empty());
    let own = |expr: &Expr| match expr {
        Expr::Cast(cast) if *cast.field.data_type() == NANOSECONDS => (*cast.expr).clone(),
        _ if expr.as_literal().is_some_and(ScalarValue::is_null) => lit(ScalarValue::Null),
        _ => expr.clone(),
    };
    let fields = values.schema.fields().iter().enumerate();
    for (place, _) in fields.filter(|(_, field)| *field.data_type() == NANOSECONDS) {
        let types: Vec<_> = values
            .values
            .iter()
            .map(|row| type_of(&own(&row[place]), &no_columns))
            .collect();
        if let Some(common) = common_timestamp(&types).filter(|_| types.iter().any(is_date)) {
            values
                .values
                .iter_mut()
                .for_each(|row| row[place] = cast(own(&row[place]), common.clone()));
            has_changed = true;
        }
    }
    if has_changed {
        values.schema = LogicalPlanBuilder::values(values.values.clone())?
            .schema()
            .clone();
    }
    Ok(has_changed)
}

/// Casts the arguments of the functions that would write times as Arrow does, or step in the zone of a type.
fn rewrite_arguments(call: &mut ScalarFunction, schema: &DFSchema, config: &ConfigOptions) -> bool {
    let (is_joined, is_series) = (
        call.name() == "array_to_string",
        matches!(call.name(), "generate_series" | "range"),
    );
    let mut has_changed = false;
    for argument in call.args.iter_mut().filter(|_| is_joined || is_series) {
        let to = match (type_of(argument, schema), &config.execution.time_zone) {
            (DataType::List(item), _) if is_joined && item.data_type().is_temporal() => {
                DataType::new_list(DataType::Utf8, true)
            }
            (DataType::Timestamp(_, Some(own)), Some(zone)) if is_series && *own != **zone => {
                DataType::Timestamp(TimeUnit::Nanosecond, Some(zone.as_str().into()))
            }
            _ => continue,
        };
        (*argument, has_changed) = (cast(std::mem::take(argument), to), true);
    }
    has_changed
}
