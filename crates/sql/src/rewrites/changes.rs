//! Keeps the optimizer from `UPDATE` and `DELETE`, apart from simplifying their expressions.
//!
//! DataFusion 55 hands a table only the filters and the projection that it finds in the optimised plan. A condition that
//! has become a join, a limit or an empty relation is lost, and the statement changes every row
//! (<https://github.com/apache/datafusion/issues/24654>). A common subexpression becomes a column that the table lacks.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchemaRef, Result, plan_err};
use datafusion::logical_expr::{
    DmlStatement, Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore, WriteOp,
};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::Rewritten;
use super::simplify::simplify_node;

/// The first rule. It makes the statement a leaf of the plan.
#[derive(Debug)]
pub(super) struct HideChange;

impl OptimizerRule for HideChange {
    fn name(&self) -> &str {
        "manylane_hide_change"
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
        match &plan {
            LogicalPlan::Analyze(_) => plan.map_children(|plan| self.rewrite(plan, config)),
            LogicalPlan::Dml(change) if matches!(change.op, WriteOp::Update | WriteOp::Delete) => {
                check(change)?;
                let plan = plan.transform_up(|node| simplify_node(node, config))?.data;
                let node = Arc::new(HiddenChange(plan));
                Ok(Transformed::yes(LogicalPlan::Extension(Extension { node })))
            }
            _ => Ok(Transformed::no(plan)),
        }
    }
}

/// Refuses a change whose rows its table could not be told.
fn check(change: &DmlStatement) -> Result<()> {
    let (op, table) = (change.op.name().to_uppercase(), &change.table_name);
    if change.target.get_logical_plan().is_some() {
        return plan_err!("{op} cannot change {table}, which is a view");
    }
    let check = |node: &LogicalPlan| match node {
        LogicalPlan::Limit(_) => plan_err!(
            "{op} cannot have a LIMIT; write WHERE key IN (SELECT key FROM {table} ... LIMIT ...)"
        ),
        LogicalPlan::TableScan(_)
        | LogicalPlan::Projection(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::SubqueryAlias(_) => Ok(TreeNodeRecursion::Continue),
        _ => plan_err!(
            "{op} can read a subquery or another table only if {table} is a table in memory"
        ),
    };
    change.input.apply_with_subqueries(check).map(drop)
}

/// The last rule.
#[derive(Debug)]
pub(super) struct RevealChange;

impl OptimizerRule for RevealChange {
    fn name(&self) -> &str {
        "manylane_reveal_change"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
        let reveal = |plan: LogicalPlan| match &plan {
            LogicalPlan::Extension(Extension { node })
                if let Some(HiddenChange(change)) = node.as_any().downcast_ref() =>
            {
                Ok(Transformed::yes(change.clone()))
            }
            _ => Ok(Transformed::no(plan)),
        };
        match plan {
            LogicalPlan::Analyze(_) => plan.map_children(reveal),
            plan => reveal(plan),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Hash)]
struct HiddenChange(LogicalPlan);

impl UserDefinedLogicalNodeCore for HiddenChange {
    fn name(&self) -> &str {
        "HiddenChange"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        Vec::new()
    }

    fn schema(&self) -> &DFSchemaRef {
        self.0.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.display())
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, _: Vec<LogicalPlan>) -> Result<Self> {
        Ok(self.clone())
    }
}
