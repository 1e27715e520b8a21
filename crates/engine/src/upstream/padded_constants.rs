//! Keeps DataFusion from taking a column for a constant once an outer join has padded it with NULLs.
//!
//! Version 55 carries what it knows of a side through any join. After `LEFT JOIN (... WHERE k = 1)` it would
//! therefore leave `k` out of a sort.
//!
//! It also leaves out of a top-k a key that is another constant in each input of a union. The partitions still share one
//! threshold, and so drop each other's rows.
//!
//! This module can go when both its tests fail.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::config::ConfigOptions;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{AcrossPartitions, ConstExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::UnionExec;
use manylane_common::{ExprRef, Plan};

/// Unites such a side with no rows, since DataFusion knows of a union only what holds for all its inputs.
#[derive(Debug)]
pub(crate) struct PaddedConstants;

impl PhysicalOptimizerRule for PaddedConstants {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        plan.transform_up(|node| forget(node)?.transform_data(forget_under_top_k))
            .data()
    }

    fn name(&self) -> &str {
        "manylane_padded_constants"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn forget_under_top_k(node: Plan) -> Result<Transformed<Plan>> {
    if !node.is::<SortExec>() || node.fetch().is_none() {
        return Ok(Transformed::no(node));
    }
    node.transform_up(|below| {
        let varies =
            |constant: &ConstExpr| constant.across_partitions == AcrossPartitions::Heterogeneous;
        if !below.is::<UnionExec>()
            || !below
                .equivalence_properties()
                .constants()
                .iter()
                .any(varies)
        {
            return Ok(Transformed::no(below));
        }
        let mut inputs: Vec<Plan> = below.children().into_iter().cloned().collect();
        inputs.push(Arc::new(EmptyExec::new(below.schema())));
        UnionExec::try_new(inputs).map(Transformed::yes)
    })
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
    async fn datafusion_drops_a_key_that_is_constant_in_each_partition() {
        let sql = "SELECT v FROM (SELECT 2 AS k, value AS v FROM range(3) UNION ALL SELECT 1, value + 9 FROM range(3)) ORDER BY k, v LIMIT 1";
        let plan = context()
            .sql(sql)
            .await
            .unwrap()
            .create_physical_plan()
            .await
            .unwrap();
        let text = datafusion::physical_plan::displayable(&*plan)
            .indent(false)
            .to_string();
        assert!(text.contains("TopK(fetch=1), expr=[v@"), "{MENDED}: {text}");
    }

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
