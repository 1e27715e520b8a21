//! Keeps DataFusion from taking a key for a constant once a grouping set has made it NULL.
//!
//! Version 55 carries what it knows of an aggregate's input through grouping sets too. After `WHERE k = 1 GROUP BY
//! ROLLUP (k)` it would therefore leave `k` out of a sort.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::union::UnionExec;
use manylane_common::Plan;

/// Unites such an input with no rows, since DataFusion knows of a union only what holds for all its inputs.
#[derive(Debug)]
pub(super) struct GroupingSetConstants;

impl PhysicalOptimizerRule for GroupingSetConstants {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        Ok(plan.transform_up(forget)?.data)
    }

    fn name(&self) -> &str {
        "manylane_grouping_set_constants"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn forget(node: Plan) -> Result<Transformed<Plan>> {
    let Some(aggregate) = node.downcast_ref::<AggregateExec>() else {
        return Ok(Transformed::no(node));
    };
    let (keys, input) = (aggregate.group_expr(), aggregate.input().clone());
    let known = input.equivalence_properties();
    let is_known = |place: usize| {
        let key = &keys.expr()[place].0;
        let is_equal = |(other, _): &(_, _)| known.eq_group().exprs_equal(key, other);
        known.is_expr_constant(key).is_some()
            || keys.expr().iter().filter(|other| is_equal(other)).count() > 1
    };
    let is_padded = |place: &usize| {
        keys.groups()
            .iter()
            .any(|nulls| nulls.get(*place) == Some(&true))
    };
    if !(0..keys.expr().len()).filter(is_padded).any(is_known) {
        return Ok(Transformed::no(node));
    }
    let nothing = Arc::new(EmptyExec::new(input.schema()));
    let input = UnionExec::try_new(vec![input, nothing])?;
    replace_children_if_necessary(node, vec![input]).map(Transformed::yes)
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::assert_corrected;

    #[tokio::test]
    async fn datafusion_takes_a_rolled_up_key_for_a_constant() {
        let sql = "SELECT value FROM range(3) WHERE value = 1 GROUP BY ROLLUP (value) ORDER BY value NULLS LAST";
        assert_corrected(sql, "1,").await;
    }
}
