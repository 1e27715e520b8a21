//! The operators that a cluster's plans have beyond DataFusion's and Ballista's.

mod outlet;
mod parts;
mod sealed;
mod series;
mod settled;

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, internal_err};
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionState;
use manylane::cluster as engine;

use crate::Plan;
pub use outlet::{OutletExec, compact, to_ipc};
pub use parts::PartsExec;
pub use sealed::{SealedExec, seal, without_inputs};
pub use series::SharesExec;
pub use settled::{SettledExec, estimated_rows, is_shuffled, window_functions};

/// A stage as a task runs it, with what `state` fuses.
pub fn make_runnable(stage: Plan, state: &SessionState) -> Result<Plan> {
    let unseal = |node: Plan| match node.downcast_ref::<SealedExec>() {
        Some(sealed) => sealed.open().map(Transformed::yes),
        None => Ok(Transformed::no(node)),
    };
    let stage = stage.transform_up(unseal)?.data;
    let open = |node: Plan| {
        Ok(Transformed::yes(
            if let Some(settled) = node.downcast_ref::<SettledExec>() {
                settled.open()?
            } else if let Some(shares) = node.downcast_ref::<SharesExec>() {
                shares.open()?
            } else if let Some(parts) = node.downcast_ref::<PartsExec>() {
                Arc::new(parts.within(state))
            } else {
                return Ok(Transformed::no(node));
            },
        ))
    };
    engine::fuse_stage(stage.transform_up(open)?.data, state.config_options())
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
