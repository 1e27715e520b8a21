//! Lets a plan pass DataFusion's last check when an input is sorted by the very keys that are asked of it.
//!
//! Version 55 works out the range of a key's values while it looks the key up in an order. Where that fails, as for
//! `abs(n % 3)` or `length(s) > 1`, it takes the rows for unsorted and refuses its own plan.

use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::physical_expr::LexRequirement;
use datafusion::physical_optimizer::sanity_checker::{
    check_finiteness_requirements, check_plan_sanity,
};
use datafusion::physical_plan::execution_plan::InvariantLevel;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{ChildSatisfactionOptions, ExecutionPlanProperties};
use manylane_common::Plan;

/// That check.
pub(super) fn check(plan: Plan, config: &ConfigOptions) -> Result<Plan> {
    plan.apply(|node| {
        match check_plan_sanity(node, &config.optimizer) {
            Err(_) if has_its_order(node)? => {
                check_finiteness_requirements(&**node, &config.optimizer)?;
                node.check_invariants(InvariantLevel::Executable)
            }
            checked => checked,
        }?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(plan)
}

/// Whether the one input of `node` has the keys and the partitions that `node` requires.
fn has_its_order(node: &Plan) -> Result<bool> {
    let ([input], [Some(required)]) = (&node.children()[..], &node.required_input_ordering()[..])
    else {
        return Ok(false);
    };
    let options = ChildSatisfactionOptions::new().with_allow_subset(true);
    let partitions =
        (node.input_distribution_requirements()).child_satisfaction(0, &***input, options)?;
    Ok(is_sorted(input, required.first()) && partitions.is_satisfied())
}

/// Whether each partition of `node` is sorted by `required`. A union forgets such keys, for the same reason.
fn is_sorted(node: &Plan, required: &LexRequirement) -> bool {
    if node.is::<UnionExec>() {
        return node
            .children()
            .into_iter()
            .all(|input| is_sorted(input, required));
    }
    let mut keys = node.output_ordering().into_iter().flatten();
    required.iter().all(|wanted| {
        keys.next().is_some_and(|key| {
            key.expr.eq(&wanted.expr) && wanted.options.is_none_or(|options| options == key.options)
        })
    })
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::assert_corrected;

    #[tokio::test]
    async fn datafusion_refuses_its_own_sort() {
        let sql = "SELECT array_agg(value ORDER BY abs(value % 3), value) FROM range(4)";
        assert_corrected(sql, "[0, 3, 1, 2]").await;
    }
}
