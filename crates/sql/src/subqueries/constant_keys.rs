//! Drops the keys of a join that have become one constant on both sides.
//!
//! A join with a domain has keys such as `a IS NULL = b IS NULL`, which the optimizer may fold. DataFusion would give
//! each side a column of the same name for them, and then fail.

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub(super) struct DropConstantKeys;

impl OptimizerRule for DropConstantKeys {
    fn name(&self) -> &str {
        "manylane_drop_constant_keys"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let always_holds = |(left, right): &(Expr, Expr)| {
            left.as_literal().is_some_and(|value| !value.is_null()) && left == right
        };
        Ok(match plan {
            LogicalPlan::Join(mut join) if join.on.iter().any(always_holds) => {
                join.on.retain(|key| !always_holds(key));
                Transformed::yes(LogicalPlan::Join(join))
            }
            plan => Transformed::no(plan),
        })
    }
}
