//! Plans joins by cost, from estimates that footers, dictionaries and samples give.
//!
//! It works on physical plans, where each scan has its statistics and columns go by number. An estimate never
//! changes an answer, only how it is reached.
//!
//! | Module | Job |
//! |---|---|
//! | `table`, `estimate` | What is known of a scan, and of any operator's rows |
//! | `selectivity`, `cost`, `estimator` | The estimates of conditions, keys and operators |
//! | `join_graph`, `join_size`, `join_order`, `join_plan` | Take joins apart, size them, order them, and put them together |
//! | `key_filters` | Sends the keys of each join to the scans that they can filter |

mod cost;
mod estimate;
mod estimator;
mod join_graph;
mod join_order;
mod join_plan;
mod join_size;
pub(crate) mod key_filters;
mod selectivity;
mod table;

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode,
};
use manylane_common::Plan;

use cost::STORE_COST;
use estimator::Estimator;
use join_graph::{AnyJoin, JoinGraph, has_free_join};
use join_plan::{JoinPlanner, partition_mode};
use join_size::JoinSizes;

/// Takes the place of DataFusion's `JoinSelection`, which it holds. That still runs on endless inputs, and under
/// `datafusion.optimizer.join_reordering = false`, which keeps joins as they are written.
#[derive(Debug)]
pub(crate) struct JoinOrderRule(pub Arc<dyn PhysicalOptimizerRule + Send + Sync>);

impl PhysicalOptimizerRule for JoinOrderRule {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        if !plan.exists(|node| Ok(AnyJoin::of(node).is_some()))? {
            Ok(plan)
        } else if !config.optimizer.join_reordering
            || plan.exists(|node| Ok(node.boundedness().is_unbounded()))?
        {
            self.0.optimize(plan, config)
        } else {
            order_joins(&plan, &mut Estimator::default(), config)
        }
    }

    fn name(&self) -> &str {
        "manylane_join_order"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn order_joins(plan: &Plan, estimator: &mut Estimator, config: &ConfigOptions) -> Result<Plan> {
    if has_free_join(plan) {
        let (graph, output) = JoinGraph::of(plan, &mut |relation| {
            order_joins(relation, estimator, config)
        })?;
        let tree = join_order::best_tree(&graph, &JoinSizes::new(&graph, &output, estimator));
        let tree = tree.ok_or_else(|| internal_datafusion_err!("some joins have no order"))?;
        return JoinPlanner {
            graph: &graph,
            config,
        }
        .plan(&tree, &output, &plan.schema());
    }
    let children = plan
        .children()
        .into_iter()
        .map(|child| order_joins(child, estimator, config));
    let plan = replace_children_if_necessary(plan.clone(), children.collect::<Result<_>>()?)?;
    let Some(join) = AnyJoin::of(&plan) else {
        return Ok(plan);
    };
    // It stays in its place, and builds on its smaller side.
    let [left, right] = join.sides.map(|side| estimator.of(side));
    let swaps = right.rows < left.rows && !join.is_null_aware;
    let built = if swaps { right } else { left };
    if let Some(hash) = plan.downcast_ref::<HashJoinExec>() {
        let mode = match join.is_null_aware {
            true => PartitionMode::CollectLeft,
            false => partition_mode(built.rows, built.columns.len(), config),
        };
        match swaps {
            true => hash.swap_inputs(mode),
            false => hash.builder().with_partition_mode(mode).build_exec(),
        }
    } else if let Some(nested) = plan.downcast_ref::<NestedLoopJoinExec>().filter(|_| swaps) {
        nested.swap_inputs()
    } else {
        plan.downcast_ref()
            .filter(|_| swaps)
            .map_or(Ok(plan.clone()), CrossJoinExec::swap_inputs)
    }
}

/// Whether it is cheaper to store the rows of `plan` for so many `readers` than to compute them for each. They are not
/// stored if they are likely to take more than `most_bytes`.
pub fn is_worth_sharing(plan: &Plan, readers: usize, most_bytes: usize) -> bool {
    /// A reader with a copy of its own would get the keys of its joins as filters, and so do less than all.
    const SAVED_SHARE: f64 = 0.5;
    let estimate = Estimator::default().of(plan);
    let values = estimate.rows * estimate.columns.len() as f64;
    !plan.boundedness().is_unbounded()
        && 16.0 * values <= most_bytes as f64
        && values * STORE_COST * readers as f64
            <= SAVED_SHARE * estimate.cost * (readers - 1) as f64
}

/// Each operator of `plan` with the rows that it is estimated to give, and its depth.
pub(crate) fn estimated_rows(plan: &Plan) -> Vec<(usize, &Plan, f64)> {
    let (mut estimator, mut pending, mut all) = (Estimator::default(), vec![(0, plan)], Vec::new());
    while let Some((depth, node)) = pending.pop() {
        all.push((depth, node, estimator.of(node).rows));
        pending.extend(
            node.children()
                .into_iter()
                .rev()
                .map(|child| (depth + 1, child)),
        );
    }
    all
}
