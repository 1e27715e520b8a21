//! Semi-join reduction: spares an aggregate the groups that a join above it would drop.
//!
//! A correlated subquery becomes a `GROUP BY` of a whole table, joined to the few rows that want its groups.
//! If those rows are few, also beside any memory limit, their keys filter the aggregate's input. They are
//! [collected](crate::join::keys) as the join is built, and the grouping pipeline probes them before it makes
//! any group. A scan of Parquet needs no such step, since a [filter](crate::join::key_filter) reaches into it.

use std::sync::Arc;

use datafusion::common::{JoinType, NullEquality};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder, PartitionMode};
use manylane_common::{ExprRef, Plan};
use manylane_lower::{passthrough, step_input};

use super::{FusedExec, rebuild};
use crate::join::keys::collect_join_keys;
use crate::plan::{build_input, estimated_rows, merged, with_input};
use crate::scan::parquet::is_own_scan;

/// The aggregate must have this many rows for each of the build side's, to repay a second index of those.
/// DataFusion guesses that a filter keeps a fifth of its rows.
const MIN_ROWS_PER_KEY: usize = 4;

/// The semi-join's index cannot spill as groups do. At up to 128 bytes a key, this keeps it to a sixteenth of
/// a limit.
const LIMIT_BYTES_PER_KEY: usize = 16 * 128;

impl FusedExec {
    /// This pipeline with a semi-join before the aggregate that it reads, if its last step is a join that
    /// allows one and is expected to gain by it.
    pub(crate) fn with_semi_join_reduction(&self) -> Option<Plan> {
        let (join, before) = self.steps.split_last()?;
        let join: &HashJoinExec = join.downcast_ref()?;
        let last: &AggregateExec = self.input().downcast_ref()?;
        let below: &Self = last.input().downcast_ref()?;
        let first: &AggregateExec = below.top().downcast_ref()?;
        let is_plain = !is_own_scan(below.input())
            && *first.mode() == AggregateMode::Partial
            && first.group_expr().is_single()
            && [first, last]
                .iter()
                .all(|stage| stage.limit_options().is_none());
        let key_count = estimated_rows(build_input(join))?;
        let has_room =
            (self.placement.memory).is_none_or(|it| key_count <= it / LIMIT_BYTES_PER_KEY);
        if !is_plain || !has_room || below.input_rows()? / MIN_ROWS_PER_KEY < key_count {
            return None;
        }
        let groups = first.group_expr().expr();
        let keys = droppable_keys(join, before).into_iter();
        let keys = keys.filter_map(|(position, column)| {
            Some((join.on()[position].0.clone(), groups.get(column)?.0.clone()))
        });
        let (built, probed): (Vec<ExprRef>, Vec<ExprRef>) = keys.unzip();
        if built.is_empty() {
            return None;
        }
        let (build, keys) = collect_join_keys(build_input(join).clone(), built).ok()?;
        let fields = keys.schema().fields().clone();
        let columns = (fields.iter().enumerate())
            .map(|(index, field)| Arc::new(Column::new(field.name(), index)) as ExprRef);
        let rows = step_input(below.top()).clone();
        let semi_join = HashJoinExecBuilder::new(
            merged(keys),
            rows,
            columns.zip(probed).collect(),
            JoinType::RightSemi,
        );
        let semi_join = semi_join
            .with_partition_mode(PartitionMode::CollectLeft)
            .build_exec()
            .ok()?;

        let mut steps = below.steps.clone();
        let grouping = with_input(&steps.pop()?, semi_join.clone()).ok()?;
        steps.extend([semi_join, grouping]);
        let below = Self::try_new(steps, self.open_input, self.placement.clone()).ok()?;
        let mut children: Vec<Plan> = self.children().into_iter().cloned().collect();
        children[0] = with_input(self.input(), Arc::new(below)).ok()?;
        *children.last_mut()? = build;
        let steps = rebuild(&self.steps, &children).ok()?;
        Some(Arc::new(self.with_steps(steps)))
    }
}

/// The keys by which the join that follows `before` may drop the rows of the input early: the place of each among its
/// keys, and its column there.
fn droppable_keys(join: &HashJoinExec, before: &[Plan]) -> Vec<(usize, usize)> {
    let drops_unmatched = join.join_type().on_lr_is_preserved().1 && !join.null_aware;
    if !drops_unmatched || join.null_equality() == NullEquality::NullEqualsNull {
        return Vec::new();
    }
    let origins = (!before.is_empty()).then(|| passthrough(before));
    let keys = join
        .on()
        .iter()
        .enumerate()
        .filter_map(|(position, (built, probed))| {
            let index = probed.downcast_ref::<Column>()?.index();
            let (relation, index) = origins
                .as_ref()
                .map_or(Some((0, index)), |all| *all.get(index)?)?;
            let ty = built.data_type(&join.left().schema()).ok()?;
            let is_alike = ty == probed.data_type(&join.right().schema()).ok()?;
            (relation == 0 && is_alike && !ty.is_floating()).then_some((position, index))
        });
    keys.collect()
}
