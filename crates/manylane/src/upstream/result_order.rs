//! Keeps a sorted result in order through the expressions above its sort, such as the cast to the session's time zone.
//!
//! Version 55 demands the order only of the sort itself. It then deals the sorted batches out to several partitions, to
//! compute those expressions in parallel.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::output_requirements::OutputRequirementExec;
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::repartition::RepartitionExec;
use manylane_common::Plan;

/// It must run while the plan still has its [`OutputRequirementExec`].
#[derive(Debug)]
pub(super) struct ResultOrder;

impl PhysicalOptimizerRule for ResultOrder {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        Ok(in_order(&plan)?.unwrap_or(plan))
    }

    fn name(&self) -> &str {
        "manylane_result_order"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// `node` without the round-robin repartitions above the result's sort, if that is below it.
fn in_order(node: &Plan) -> Result<Option<Plan>> {
    if node.is::<OutputRequirementExec>() {
        let is_sorted = node.required_input_ordering()[0].is_some();
        return Ok(is_sorted.then(|| Arc::clone(node)));
    }
    let mut inputs: Vec<Plan> = node.children().into_iter().cloned().collect();
    let Some(input) = inputs.first().map(in_order).transpose()?.flatten() else {
        return Ok(None);
    };
    let deals = (node.downcast_ref::<RepartitionExec>())
        .is_some_and(|node| matches!(node.partitioning(), Partitioning::RoundRobinBatch(_)));
    if deals {
        return Ok(Some(input));
    }
    inputs[0] = input;
    replace_children_if_necessary(Arc::clone(node), inputs).map(Some)
}

#[cfg(test)]
mod tests {
    use datafusion::physical_plan::ExecutionPlanProperties;
    use datafusion::prelude::{SessionConfig, SessionContext, col, lit};

    use crate::{Options, accelerate};

    async fn partitions(context: SessionContext) -> usize {
        let sorted = context.sql("SELECT -value AS n FROM range(100) ORDER BY 1");
        let halves = sorted
            .await
            .unwrap()
            .select([col("n") % lit(2_i64)])
            .unwrap();
        let plan = halves.create_physical_plan().await.unwrap();
        plan.output_partitioning().partition_count()
    }

    #[tokio::test]
    async fn datafusion_deals_out_a_sorted_result() {
        let config = SessionConfig::new()
            .with_target_partitions(4)
            .with_batch_size(2);
        let plain = || SessionContext::new_with_config(config.clone());
        assert_eq!(
            partitions(accelerate(plain(), Options::default()).unwrap()).await,
            1
        );
        assert_eq!(partitions(plain()).await, 4, "DataFusion has mended this");
    }
}
