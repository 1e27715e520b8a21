//! The operators that a cluster's plans have beyond DataFusion's and Ballista's.

mod distributed;
mod parts;
mod series;
mod task_output;

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, internal_err};
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionState;
use manylane::cluster as engine;

use crate::common::Plan;
use crate::upstream::reoptimised_stages::OpaqueStageExec;
pub use distributed::{DistributedExec, estimated_rows, is_shuffled};
pub use parts::PartsExec;
pub use series::PartitionedSeriesExec;
pub use task_output::{TaskOutputExec, compact, to_ipc};

/// A stage as a task runs it, with what `state` fuses.
pub fn make_runnable(stage: Plan, state: &SessionState) -> Result<Plan> {
    let expand_stage = |node: Plan| match node.downcast_ref::<OpaqueStageExec>() {
        Some(opaque) => opaque.expand().map(Transformed::yes),
        None => Ok(Transformed::no(node)),
    };
    let stage = stage.transform_up(expand_stage)?.data;
    let expand = |node: Plan| {
        Ok(Transformed::yes(
            if let Some(distributed) = node.downcast_ref::<DistributedExec>() {
                distributed.expand()?
            } else if let Some(series) = node.downcast_ref::<PartitionedSeriesExec>() {
                series.expand()?
            } else if let Some(parts) = node.downcast_ref::<PartsExec>() {
                Arc::new(parts.within(state))
            } else {
                return Ok(Transformed::no(node));
            },
        ))
    };
    engine::fuse_stage(stage.transform_up(expand)?.data, state)
}

/// The `not fused:` lines of a runnable stage.
pub fn reasons(plan: &Plan, config: &ConfigOptions) -> Vec<String> {
    let own = (!plan.is::<PartsExec>()).then(|| engine::reasons(plan, config));
    let below = plan
        .children()
        .into_iter()
        .flat_map(|child| reasons(child, config));
    own.into_iter().flatten().chain(below).collect()
}

/// The one input of an operator.
fn only_child(children: Vec<Plan>) -> Result<Plan> {
    match <[Plan; 1]>::try_from(children) {
        Ok([child]) => Ok(child),
        Err(_) => internal_err!("this operator has one input"),
    }
}
