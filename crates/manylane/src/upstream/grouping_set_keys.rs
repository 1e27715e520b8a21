//! Keeps DataFusion from taking a key for constant or sorted once a grouping set has made it NULL.
//!
//! Version 55 carries what it knows of an aggregate's input through grouping sets too. After `WHERE k = 1 GROUP BY
//! ROLLUP (k)` it would therefore leave `k` out of a sort. Over sorted rows, it would give a group twice.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, PhysicalGroupBy};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::union::UnionExec;
use manylane_common::{ExprRef, Plan};

/// Unites such an input with no rows, since DataFusion knows of a union only what holds for all its inputs.
#[derive(Debug)]
pub(super) struct GroupingSetKeys;

impl PhysicalOptimizerRule for GroupingSetKeys {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        Ok(plan.transform_up(forget)?.data)
    }

    fn name(&self) -> &str {
        "manylane_grouping_set_keys"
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
    // The input's order is not known yet: later rules add the sorts of its windows.
    if !keys.groups().iter().flatten().any(|is_null| *is_null) {
        return Ok(Transformed::no(node));
    }
    // A key that reads no column would be a constant of any input, so it becomes a column.
    let schema = input.schema();
    let column = |name: &str, place| {
        (
            Arc::new(Column::new(name, place)) as ExprRef,
            name.to_owned(),
        )
    };
    let fields = schema.fields().iter().enumerate();
    let mut columns: Vec<_> = fields
        .map(|(place, field)| column(field.name(), place))
        .collect();
    let mut exprs = keys.expr().to_vec();
    for key in exprs
        .iter_mut()
        .filter(|key| collect_columns(&key.0).is_empty())
    {
        let read = column(&key.1, columns.len());
        columns.push(std::mem::replace(key, read));
    }
    let input: Plan = match columns.len() > schema.fields().len() {
        true => Arc::new(ProjectionExec::try_new(columns, input)?),
        false => input,
    };
    let nothing = Arc::new(EmptyExec::new(input.schema()));
    let aggregate = AggregateExec::try_new(
        *aggregate.mode(),
        PhysicalGroupBy::new(
            exprs,
            keys.null_expr().to_vec(),
            keys.groups().to_vec(),
            true,
        ),
        aggregate.aggr_expr().to_vec(),
        aggregate.filter_expr().to_vec(),
        UnionExec::try_new(vec![input, nothing])?,
        aggregate.input_schema(),
    )?;
    Ok(Transformed::yes(Arc::new(aggregate)))
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::assert_corrected;

    #[tokio::test]
    async fn datafusion_takes_a_rolled_up_key_for_a_constant() {
        let sql = "SELECT value FROM range(3) WHERE value = 1 GROUP BY ROLLUP (value) ORDER BY value NULLS LAST";
        assert_corrected(sql, "1,").await;
    }

    #[tokio::test]
    async fn datafusion_takes_a_rolled_up_key_for_sorted() {
        let sql = "SELECT count(*) FROM (SELECT k FROM (SELECT nullif(value, 0) AS k FROM range(2) ORDER BY k DESC LIMIT 2) GROUP BY CUBE (k)) GROUP BY k ORDER BY 1";
        assert_corrected(sql, "1,2").await;
    }
}
