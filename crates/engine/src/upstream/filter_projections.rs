//! Keeps a projection from being pushed through a filter that has one of its own.
//!
//! DataFusion 55 then reads the filter's input by the places of its output, and gives other columns. This module can go
//! when the test `datafusion_reads_other_columns` fails.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use datafusion::physical_plan::projection::ProjectionExec;
use manylane_common::{ExprRef, Plan};

/// Takes its projection out of each filter. It comes just before `ProjectionPushdown`, which puts it back.
#[derive(Debug)]
pub(crate) struct SplitFilters;

impl PhysicalOptimizerRule for SplitFilters {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        plan.transform_up(split).data()
    }

    fn name(&self) -> &str {
        "manylane_split_filters"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn split(node: Plan) -> Result<Transformed<Plan>> {
    let filter = node.downcast_ref::<FilterExec>();
    let Some((filter, places)) = filter.and_then(|own| Some((own, own.projection().as_ref()?)))
    else {
        return Ok(Transformed::no(node));
    };
    let schema = filter.input().schema();
    let column = |&place: &usize| {
        let name = schema.field(place).name();
        (Arc::new(Column::new(name, place)) as ExprRef, name.clone())
    };
    let whole = FilterExecBuilder::from(filter).apply_projection(None)?;
    let projection = ProjectionExec::try_new(places.iter().map(column), Arc::new(whole.build()?))?;
    Ok(Transformed::yes(Arc::new(projection)))
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::{MENDED, context, first_column};

    #[tokio::test]
    async fn datafusion_reads_other_columns() {
        let context = context();
        let table = "CREATE TABLE t (r INT, p BOOLEAN, d INT) AS VALUES (NULL, true, 1)";
        first_column(&context, table).await;
        let sql = "SELECT CASE WHEN a.p THEN 7 ELSE b.d END, a.r FROM t a LEFT JOIN t b ON true WHERE b.r IS NULL";
        let rows = context.sql(sql).await.unwrap().collect().await;
        assert!(rows.is_err(), "{MENDED}");
    }
}
