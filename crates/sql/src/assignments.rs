//! Casts the values of an `INSERT` or `UPDATE` to the types of their columns, once their own types are settled.
//!
//! DataFusion adds those casts while it plans the text. A `CASE` then still has the type of its first arm, and so may get none.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, WriteOp, cast};
use datafusion::optimizer::AnalyzerRule;

#[derive(Debug)]
pub(crate) struct CastAssignments;

impl AnalyzerRule for CastAssignments {
    fn name(&self) -> &str {
        "manylane_assignments"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        cast_assignments(plan)
    }
}

fn cast_assignments(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut change = match plan {
        LogicalPlan::Dml(change) if matches!(change.op, WriteOp::Insert(_) | WriteOp::Update) => {
            change
        }
        LogicalPlan::Analyze(_) => {
            let analyze = |input| cast_assignments(input).map(Transformed::yes);
            return Ok(plan.map_children(analyze)?.data);
        }
        plan => return Ok(plan),
    };
    let (table, schema) = (change.target.schema(), change.input.schema());
    let (mut values, rows) = match &*change.input {
        LogicalPlan::Projection(node) => (node.expr.clone(), &node.input),
        _ => (
            schema.columns().into_iter().map(Expr::Column).collect(),
            &change.input,
        ),
    };
    let mut has_changed = false;
    for ((value, (relation, own)), column) in
        values.iter_mut().zip(schema.iter()).zip(table.fields())
    {
        let ty = column.data_type();
        // A change with a subquery has become an insertion of other columns.
        if own.name() == column.name() && own.data_type() != ty {
            let converted = cast(std::mem::take(value).unalias(), ty.clone());
            (*value, has_changed) = (
                converted.alias_qualified(relation.cloned(), own.name()),
                true,
            );
        }
    }
    if has_changed {
        change.input = Arc::new(LogicalPlan::Projection(Projection::try_new(
            values,
            Arc::clone(rows),
        )?));
    }
    Ok(LogicalPlan::Dml(change))
}
