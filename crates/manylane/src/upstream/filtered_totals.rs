//! Keeps statistics from answering an aggregate that has a `FILTER`.
//!
//! DataFusion 55 passes over the first stage of such an aggregate, and takes the values of any other total below it.

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use manylane_common::Plan;

/// Runs the rule that reads statistics, unless `plan` has such an aggregate.
pub(super) fn use_statistics(
    rule: &dyn PhysicalOptimizerRule,
    plan: Plan,
    config: &ConfigOptions,
) -> Result<Plan> {
    let is_filtered_total = |node: &Plan| {
        Ok(node.downcast_ref::<AggregateExec>().is_some_and(|own| {
            own.group_expr().is_empty() && own.filter_expr().iter().any(Option::is_some)
        }))
    };
    match plan.exists(is_filtered_total)? {
        true => Ok(plan),
        false => rule.optimize(plan, config),
    }
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::assert_corrected;

    #[tokio::test]
    async fn a_filtered_total_of_a_total_has_its_own_value() {
        let script = "CREATE TABLE t AS VALUES (1), (2), (3);
            SELECT count(*) FILTER (WHERE n > 100) FROM (SELECT count(*) AS n FROM t)";
        assert_corrected(script, "0").await;
    }
}
