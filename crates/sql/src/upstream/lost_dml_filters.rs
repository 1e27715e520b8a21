//! Keeps `UPDATE` and `DELETE` to the rows that they name.
//!
//! DataFusion 55 hands a table only the filters that it finds in the optimised plan. A condition that has become a
//! join, a limit or an empty relation is lost, and the statement would change every row
//! (<https://github.com/apache/datafusion/issues/24654>). This can go when `datafusion_still_deletes_every_row` fails.

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{DmlStatement, Expr, LogicalPlan, WriteOp};

/// Whether an optimised `plan` is a change of no rows. Refuses one whose rows a table could not be told.
pub fn changes_no_rows(plan: &LogicalPlan) -> Result<bool> {
    let (op, input) = match plan {
        LogicalPlan::Analyze(analyze) => return changes_no_rows(&analyze.input),
        LogicalPlan::Dml(DmlStatement {
            op: op @ (WriteOp::Update | WriteOp::Delete),
            input,
            ..
        }) => (op, input),
        _ => return Ok(false),
    };
    let is_subquery = |expr: &Expr| {
        Ok(matches!(
            expr,
            Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_)
        ))
    };
    let is_lost = |node: &LogicalPlan| {
        let is_plain = match node {
            LogicalPlan::TableScan(scan) => scan.fetch.is_none(),
            LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
                true
            }
            node => matches!(node, LogicalPlan::EmptyRelation(_)),
        };
        Ok(!is_plain
            || node
                .expressions()
                .iter()
                .any(|expr| expr.exists(is_subquery).unwrap_or(true)))
    };
    if input.exists(is_lost)? {
        return plan_err!(
            "{} cannot have a subquery, another table or a LIMIT; write the rows that should remain, with \
             CREATE OR REPLACE TABLE ... AS SELECT",
            op.name().to_uppercase()
        );
    }
    input.exists(|node| Ok(matches!(node, LogicalPlan::EmptyRelation(_))))
}

#[cfg(test)]
mod tests {
    use datafusion::prelude::SessionContext;

    use crate::upstream::testing::first_row;

    #[tokio::test]
    async fn datafusion_still_deletes_every_row() {
        let mut has_fault = false;
        for condition in [
            "WHERE 1 = 0",
            "WHERE n IN (SELECT value FROM range(2))",
            "LIMIT 1",
        ] {
            let context = SessionContext::new();
            first_row(
                &context,
                "CREATE TABLE t AS SELECT value AS n FROM range(3)",
            )
            .await
            .unwrap();
            // A refusal is a remedy too.
            let deleted = first_row(&context, &format!("DELETE FROM t {condition}")).await;
            has_fault |= deleted.is_ok_and(|count| count == "3");
        }
        assert!(has_fault, "DataFusion has mended this: remove this module");
    }
}
