//! Semi-join reduction: drops the rows that a join will not match before they are grouped or shuffled.
//!
//! On one machine a join hands its keys to the pipeline below it. No task can do that for an earlier stage. But where
//! one side's keys all come from a small, filtered file, that can be read a second time and probed in the other side's
//! kernel. `--device off` does without.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::config::ConfigOptions;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::PhysicalExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;

use crate::common::Plan;
use crate::operators::{estimated_rows, is_shuffled};

/// The file that is reduced must have so many times the rows of the one that is read again.
const LEAST_RATIO: usize = 3;

/// A column of a plan.
type PlanColumn = (Plan, usize);

/// It needs the joins' sides chosen, and no exchange placed yet.
#[derive(Debug)]
pub struct SemiJoinReduction;

impl PhysicalOptimizerRule for SemiJoinReduction {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let most_keys = config.optimizer.hash_join_single_partition_threshold_rows;
        let reduce = |node: Plan| {
            Ok(reduced(&node, most_keys)?.map_or(Transformed::no(node), Transformed::yes))
        };
        plan.transform_up(reduce).data()
    }

    fn name(&self) -> &str {
        "manylane_semi_join_reduction"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn reduced(node: &Plan, most_keys: usize) -> Result<Option<Plan>> {
    use JoinType as J;
    let Some(join) = node
        .downcast_ref::<HashJoinExec>()
        .filter(|join| !join.null_aware && join.null_equality() == NullEquality::NullEqualsNothing)
    else {
        return Ok(None);
    };
    // The sides whose rows count for nothing without a match.
    let droppable: &[usize] = match join.join_type() {
        J::Inner | J::LeftSemi | J::RightSemi => &[1, 0],
        J::Left | J::LeftAnti | J::LeftMark => &[1],
        J::Right | J::RightAnti | J::RightMark => &[0],
        J::Full => &[],
    };
    let mut sides = vec![join.left().clone(), join.right().clone()];
    for (&side, columns) in droppable
        .iter()
        .flat_map(|side| key_columns(join).map(move |columns| (side, columns)))
    {
        let is_float = sides[side]
            .schema()
            .field(columns[side])
            .data_type()
            .is_floating();
        let keys = source_of_keys(&(sides[1 - side].clone(), columns[1 - side]));
        let is_few =
            |(keys, _): &PlanColumn| estimated_rows(keys).is_some_and(|rows| rows < most_keys);
        if let Some(keys) = keys.filter(|keys| !is_float && is_few(keys))
            && let Some(reduced) = probe_below(
                &(sides[side].clone(), columns[side]),
                &keys,
                is_shuffled(join),
            )?
        {
            sides[side] = reduced;
            return replace_children_if_necessary(node.clone(), sides).map(Some);
        }
    }
    Ok(None)
}

fn index(expr: &Arc<dyn PhysicalExpr>) -> Option<usize> {
    expr.downcast_ref().map(Column::index)
}

/// On each side, for those of its keys that are plain columns.
fn key_columns(join: &HashJoinExec) -> impl Iterator<Item = [usize; 2]> {
    (join.on().iter()).filter_map(|(left, right)| Some([index(left)?, index(right)?]))
}

/// The input that a column is copied from, and its place there, if a filter on it would do the same there.
fn origin((plan, column): &PlanColumn) -> Option<(usize, usize)> {
    if plan.fetch().is_some() {
        None
    } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        Some((0, index(&projection.expr()[*column].expr)?))
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        Some((
            0,
            filter
                .projection()
                .as_ref()
                .map_or(*column, |kept| kept[*column]),
        ))
    } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
        let is_plain =
            !aggregate.group_expr().has_grouping_set() && aggregate.limit_options().is_none();
        Some((
            0,
            index(
                &aggregate
                    .group_expr()
                    .expr()
                    .get(*column)
                    .filter(|_| is_plain)?
                    .0,
            )?,
        ))
    } else {
        let join = plan
            .downcast_ref::<HashJoinExec>()
            .filter(|join| !join.null_aware)?;
        let column = (join.projection.as_deref()).map_or(column, |kept| &kept[*column]);
        match (
            join.join_type(),
            column.checked_sub(join.left().schema().fields().len()),
        ) {
            (JoinType::Inner, Some(column)) => Some((1, column)),
            (JoinType::Inner | JoinType::LeftSemi | JoinType::LeftAnti, _) => Some((0, *column)),
            (JoinType::RightSemi | JoinType::RightAnti, _) => Some((1, *column)),
            _ => None,
        }
    }
}

/// The rows of the scan that `plan` is, or filters in a way that gives the same rows each time.
fn scanned_rows(plan: &Plan) -> Option<usize> {
    match plan.downcast_ref::<FilterExec>() {
        _ if plan.fetch().is_some() => None,
        Some(filter) => scanned_rows(filter.input()).filter(|_| !is_volatile(filter.predicate())),
        None => estimated_rows(plan).filter(|_| plan.is::<DataSourceExec>()),
    }
}

/// The column of a filtered scan that has all the values of `place`.
fn source_of_keys(place: &PlanColumn) -> Option<PlanColumn> {
    let plan = &place.0;
    if plan.is::<FilterExec>() && scanned_rows(plan).is_some() {
        return Some(place.clone());
    }
    let (side, column) = origin(place)?;
    let mut inputs = vec![(side, column)];
    if let Some(join) = plan.downcast_ref::<HashJoinExec>()
        && !matches!(join.join_type(), JoinType::LeftAnti | JoinType::RightAnti)
    {
        let equal = key_columns(join).filter(|columns| columns[side] == column);
        inputs.extend(equal.map(|columns| (1 - side, columns[1 - side])));
    }
    let sources = inputs
        .into_iter()
        .filter_map(|(side, column)| source_of_keys(&(plan.children()[side].clone(), column)));
    sources.min_by_key(|(keys, _)| scanned_rows(keys))
}

/// The plan of `place` with a probe of `keys` above its scan, if that saves a grouping or a shuffle anything.
fn probe_below(place: &PlanColumn, keys: &PlanColumn, saves: bool) -> Result<Option<Plan>> {
    let plan = &place.0;
    if let Some(rows) = scanned_rows(plan) {
        let pays = saves && scanned_rows(&keys.0).is_some_and(|again| again <= rows / LEAST_RATIO);
        return pays.then(|| probe(place, keys)).transpose();
    }
    let Some((side, column)) = origin(place) else {
        return Ok(None);
    };
    let mut inputs: Vec<Plan> = plan.children().into_iter().cloned().collect();
    let Some(reduced) = probe_below(
        &(inputs[side].clone(), column),
        keys,
        saves || plan.is::<AggregateExec>(),
    )?
    else {
        return Ok(None);
    };
    inputs[side] = reduced;
    replace_children_if_necessary(plan.clone(), inputs).map(Some)
}

fn probe(rows: &PlanColumn, keys: &PlanColumn) -> Result<Plan> {
    let column = |(plan, column): &PlanColumn| {
        Arc::new(Column::new(plan.schema().field(*column).name(), *column)) as Arc<dyn PhysicalExpr>
    };
    let alone: Plan = Arc::new(ProjectionExec::try_new(
        [ProjectionExpr::new(column(keys), "semi_join_key")],
        keys.0.clone(),
    )?);
    let on = vec![(column(&(alone.clone(), 0)), column(rows))];
    let join = HashJoinExecBuilder::new(alone, rows.0.clone(), on, JoinType::RightSemi);
    join.with_partition_mode(PartitionMode::CollectLeft)
        .build_exec()
}
