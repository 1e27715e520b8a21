//! Places the operators around a fused `GROUP BY`: that of grouping sets, and the final stage.

use std::sync::Arc;

use datafusion::config::ConfigOptions;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::union::UnionExec;
use manylane_common::Plan;
use manylane_lower::{Lowered, NotFused};
use manylane_placement::Placement;

use super::fuse_operator;
use crate::aggregate::grouping_sets::GroupingSetsExec;
use crate::aggregate::merge::MergeGroupsExec;
use crate::pipeline::FusedExec;

/// Absent unless `node` is the first stage of grouping sets.
pub(super) fn fuse_grouping_sets(
    node: &Plan,
    placement: &Placement,
    partitions: usize,
    keeps_partitions: bool,
) -> Option<Lowered<Plan>> {
    let partial = node.downcast_ref::<AggregateExec>()?;
    let (keys, mut input) = (partial.group_expr(), partial.input());
    if *partial.mode() != AggregateMode::Partial || !keys.has_grouping_set() {
        return None;
    }
    if keys.expr().is_empty() {
        return Some(Err(NotFused("its grouping sets have no keys".to_owned())));
    }
    // A union with no rows only hides from DataFusion what is known of the keys, as the new operator does too.
    // But it adds a partition, which a cluster's next stage expects.
    if let [rows, nothing] = input.children()[..]
        && !keeps_partitions
        && input.is::<UnionExec>()
        && nothing.is::<EmptyExec>()
        && rows.schema() == input.schema()
    {
        input = rows;
    }
    let fuse = || {
        let finest: Plan = Arc::new(AggregateExec::try_new(
            AggregateMode::Partial,
            PhysicalGroupBy::new_single(keys.expr().to_vec()),
            partial.aggr_expr().to_vec(),
            partial.filter_expr().to_vec(),
            input.clone(),
            partial.input_schema(),
        )?);
        Ok(Arc::new(GroupingSetsExec::new(
            partial,
            fuse_operator(&finest, placement, partitions)?,
        )) as Plan)
    };
    Some(fuse())
}

/// Our final stage in place of `node`, if that merges the groups of a kernel.
pub(super) fn merge_groups(node: &Plan, config: &ConfigOptions) -> Option<Plan> {
    let aggregate = node.downcast_ref::<AggregateExec>()?;
    let input = aggregate.input();
    let is_fused =
        input.is::<GroupingSetsExec>() || input.downcast_ref().is_some_and(FusedExec::reduces);
    let merge =
        is_fused.then(|| MergeGroupsExec::of(aggregate, config.execution.target_partitions))??;
    Some(Arc::new(merge))
}
