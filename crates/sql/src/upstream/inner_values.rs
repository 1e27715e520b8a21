//! Gives a `VALUES` in a `FROM` clause the types of its own values.
//!
//! Within an `INSERT`, or a `CREATE TABLE` with columns, DataFusion 55 casts every `VALUES` to the types of that table.
//! So `sum(v) FROM (VALUES (0.4), (0.4))` is 0 on its way into a column of integers.

use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::sql::sqlparser::ast::{Query, SetExpr, TableFactor, Values};

#[derive(Debug)]
pub(crate) struct InnerValues;

impl RelationPlanner for InnerValues {
    fn plan_relation(
        &self,
        mut relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        if let TableFactor::Derived {
            subquery, alias, ..
        } = &mut relation
            && let Some(values) = only_values(subquery)
        {
            let (mut rows, no_columns) = (Vec::new(), DFSchema::empty());
            for row in values.rows.drain(..) {
                let cells =
                    (row.content.into_iter()).map(|cell| context.sql_to_expr(cell, &no_columns));
                rows.push(cells.collect::<Result<_>>()?);
            }
            let planned =
                PlannedRelation::new(LogicalPlanBuilder::values(rows)?.build()?, alias.take());
            return Ok(RelationPlanning::Planned(Box::new(planned)));
        }
        Ok(RelationPlanning::Original(Box::new(relation)))
    }
}

/// The `VALUES` of a query that has no other clause.
fn only_values(query: &mut Query) -> Option<&mut Values> {
    let is_bare = query.with.is_none()
        && query.order_by.is_none()
        && query.limit_clause.is_none()
        && query.fetch.is_none()
        && query.pipe_operators.is_empty();
    match &mut *query.body {
        SetExpr::Values(values) if is_bare => Some(values),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use datafusion::prelude::SessionContext;

    use crate::install_corrections;
    use crate::upstream::testing::first_row;

    #[tokio::test]
    async fn datafusion_gives_inner_values_the_types_of_the_table() {
        let sql =
            "CREATE TABLE t (i INT) AS SELECT sum(v) FROM (VALUES (0.5), (0.25), (0.25)) AS a (v)";
        let (plain, corrected) = (SessionContext::new(), SessionContext::new());
        install_corrections(&mut corrected.state_ref().write()).unwrap();
        for (context, sum) in [(plain, "0"), (corrected, "1")] {
            context.sql(sql).await.unwrap();
            assert_eq!(first_row(&context, "SELECT i FROM t").await.unwrap(), sum);
        }
    }
}
