//! Fusion of one stage of a cluster's plan, which DataFusion has already given its exchanges and sorts.
//!
//! Later stages rely on which partition a row is in, and on its order. Each replacement keeps both, except that of
//! a join or a window, of which the planner must therefore have promised neither. A window comes without its sort.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, internal_err};
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::combine_partial_final_agg::CombinePartialFinalAggregate;
use datafusion::physical_optimizer::ensure_coop::EnsureCooperative;
use datafusion::physical_optimizer::projection_pushdown::ProjectionPushdown;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use manylane_common::Plan;

use super::fuse_all;
use super::scan_order::in_order;
use super::sort::SortRule;
use crate::plan::{window_functions, with_input};
use crate::sort::SortScope;
use crate::upstream::bounded_windows::BoundedWindows;
use crate::upstream::filter_projections::SplitFilters;

/// `stage` with what the settings in `config` fuse, and after those of DataFusion's rules that would have got in
/// the way before. It has the same partitions.
pub fn fuse_stage(stage: Plan, config: &ConfigOptions) -> Result<Plan> {
    let partitions = stage.output_partitioning().partition_count();
    let mut plan = fuse_all(stage, config, SortScope::Each)?;
    plan = plan.transform_up(sort_for_window).data()?;
    plan = CombinePartialFinalAggregate::new().optimize(plan, config)?;
    plan = SplitFilters.optimize(plan, config)?;
    plan = ProjectionPushdown::new().optimize(plan, config)?;
    plan = plan.transform_up(read_in_order).data()?;
    plan = SortRule.optimize(plan, config)?;
    plan = BoundedWindows.optimize(plan, config)?;
    plan = EnsureCooperative::new().optimize(plan, config)?;
    match plan.output_partitioning().partition_count() == partitions {
        true => Ok(plan),
        false => internal_err!("fusion has changed the partitions of a stage"),
    }
}

/// Gives a window that is left to DataFusion the order that it needs.
fn sort_for_window(node: Plan) -> Result<Transformed<Plan>> {
    let order = window_functions(&node).and_then(|_| node.required_input_ordering().pop()?);
    let Some(order) = order else {
        return Ok(Transformed::no(node));
    };
    let sort = SortExec::new(order.into_single().into(), node.children()[0].clone());
    with_input(&node, Arc::new(sort.with_preserve_partitioning(true))).map(Transformed::yes)
}

/// Takes an earlier stage's partitions one after another, so that a file's rows stay in order.
fn read_in_order(node: Plan) -> Result<Transformed<Plan>> {
    let merge = node.downcast_ref::<CoalescePartitionsExec>();
    let ordered = merge.filter(|merge| merge.input().children().is_empty());
    Ok(ordered
        .map(in_order)
        .map_or(Transformed::no(node), Transformed::yes))
}
