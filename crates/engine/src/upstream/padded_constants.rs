//! Keeps DataFusion from taking a column for a constant once an outer join has padded it with NULLs.
//!
//! Version 55 carries what it knows of a side through any join. After `LEFT JOIN (... WHERE k = 1)` it would
//! therefore leave `k` out of a sort.
//!
//! This module can go when the test `datafusion_takes_a_padded_column_for_a_constant` fails.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::config::ConfigOptions;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::union::UnionExec;
use manylane_common::{ExprRef, Plan};

/// Unites such a side with no rows, since DataFusion knows of a union only what holds for all its inputs.
#[derive(Debug)]
pub(crate) struct PaddedConstants;

impl PhysicalOptimizerRule for PaddedConstants {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        plan.transform_up(forget).data()
    }

    fn name(&self) -> &str {
        "manylane_padded_constants"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn forget(node: Plan) -> Result<Transformed<Plan>> {
    let kind = (node
        .downcast_ref()
        .map(|join: &HashJoinExec| *join.join_type()))
    .or_else(|| {
        node.downcast_ref()
            .map(|join: &NestedLoopJoinExec| *join.join_type())
    })
    .or_else(|| node.downcast_ref().map(SortMergeJoinExec::join_type));
    let are_padded = match kind {
        Some(JoinType::Left) => [false, true],
        Some(JoinType::Right) => [true, false],
        Some(JoinType::Full) => [true, true],
        _ => return Ok(Transformed::no(node)),
    };
    let side = |(side, is_padded): (&Plan, bool)| match is_padded && is_known_to_equal_more(side) {
        true => UnionExec::try_new(vec![side.clone(), Arc::new(EmptyExec::new(side.schema()))]),
        false => Ok(side.clone()),
    };
    let sides = node
        .children()
        .into_iter()
        .zip(are_padded)
        .map(side)
        .collect::<Result<_>>()?;
    replace_children_if_necessary(node, sides).map(Transformed::yes)
}

/// Whether a column of `side` is known to equal anything but other columns, which would become NULL with it.
fn is_known_to_equal_more(side: &Plan) -> bool {
    let known = side.equivalence_properties();
    let has_columns = |expr: &ExprRef| !collect_columns(expr).is_empty();
    known
        .constants()
        .iter()
        .any(|constant| has_columns(&constant.expr))
        || (known.eq_group().iter()).any(|equals| {
            equals
                .iter()
                .any(|expr| !expr.is::<Column>() && has_columns(expr))
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::stock::{MENDED, context};

    #[tokio::test]
    async fn datafusion_takes_a_padded_column_for_a_constant() {
        let sql = "WITH l(a) AS (VALUES (1), (2)), r(b, k) AS (VALUES (1, 1), (2, 2))
                   SELECT a, k FROM l LEFT JOIN (SELECT * FROM r WHERE k = 1) AS ones ON a = b";
        let query = context().sql(sql).await.unwrap();
        let plan = query.create_physical_plan().await.unwrap();
        let constants = plan.equivalence_properties().constants();
        let mut columns = constants
            .iter()
            .filter_map(|constant| constant.expr.downcast_ref::<Column>());
        assert!(columns.any(|column| column.name() == "k"), "{MENDED}");
    }
}
