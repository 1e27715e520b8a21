//! Keeps a join's dynamic filter from waiting for a partition that is never read.
//!
//! In DataFusion 55 each partition of such a join waits until all have started. A partitioned join above it does not start
//! those for which it has no rows of its own, and the query then hangs.

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::repartition::RepartitionExec;
use manylane_common::Plan;

/// Runs the rule that makes dynamic filters, without those of joins if one could hang.
pub(super) fn push_down(
    rule: &dyn PhysicalOptimizerRule,
    plan: Plan,
    config: &ConfigOptions,
) -> Result<Plan> {
    let may_hang = |node: &Plan| {
        Ok(node.downcast_ref::<HashJoinExec>().is_some_and(|join| {
            *join.partition_mode() == PartitionMode::Partitioned && reads_join(join.right())
        }))
    };
    if !plan.exists(may_hang)? {
        return rule.optimize(plan, config);
    }
    let mut config = config.clone();
    config.optimizer.enable_join_dynamic_filter_pushdown = false;
    rule.optimize(plan, &config)
}

/// Whether a partition of `node` reads that of a join, with nothing between them that starts all partitions.
fn reads_join(node: &Plan) -> bool {
    let starts_all = node.is::<RepartitionExec>() || node.is::<CoalescePartitionsExec>();
    node.is::<HashJoinExec>() || !starts_all && node.children().into_iter().any(reads_join)
}

#[cfg(test)]
mod tests {
    use datafusion::physical_plan::displayable;
    use datafusion::prelude::{SessionConfig, SessionContext};

    /// The plan of a partitioned join, all but one of whose partitions are empty, above another join.
    async fn plan(corrects: bool) -> (SessionContext, manylane_common::Plan) {
        let context =
            SessionContext::new_with_config(SessionConfig::new().with_target_partitions(4));
        if corrects {
            crate::upstream::install(&mut context.state_ref().write());
        }
        for sql in [
            "CREATE TABLE one_key AS SELECT 1::BIGINT AS k",
            "CREATE TABLE keys AS SELECT value AS k FROM range(400)",
            "SET datafusion.optimizer.hash_join_single_partition_threshold = 16",
            "SET datafusion.optimizer.hash_join_single_partition_threshold_rows = 2",
            "SET datafusion.optimizer.join_reordering = false",
        ] {
            context.sql(sql).await.unwrap();
        }
        let sql = "SELECT a.k, b.n FROM (SELECT k FROM keys WHERE k * k = 1 GROUP BY k) AS a LEFT JOIN (
            SELECT g.k, row_number() OVER (PARTITION BY g.k) AS n
            FROM one_key JOIN (SELECT k FROM keys GROUP BY k) AS g ON one_key.k = g.k) AS b ON a.k = b.k";
        let query = context.sql(sql).await.unwrap();
        (context, query.create_physical_plan().await.unwrap())
    }

    #[tokio::test]
    async fn a_join_below_a_partitioned_one_has_no_dynamic_filter() {
        let text = |plan: &manylane_common::Plan| displayable(&**plan).indent(false).to_string();
        let (context, corrected) = plan(true).await;
        assert!(text(&plan(false).await.1).contains("DynamicFilter"));
        assert!(
            !text(&corrected).contains("DynamicFilter"),
            "{}",
            text(&corrected)
        );
        let batches = datafusion::physical_plan::collect(corrected, context.task_ctx())
            .await
            .unwrap();
        assert_eq!(
            batches.iter().map(|batch| batch.num_rows()).sum::<usize>(),
            1
        );
    }
}
