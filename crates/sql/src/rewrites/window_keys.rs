//! Splits a window node whose calls no longer have the same keys.
//!
//! DataFusion plans all calls of a node by the keys of the first. A rule that casts or moves a key may have changed only
//! those of another.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::utils::generate_sort_key;
use datafusion::logical_expr::{Expr, LogicalPlan, Window};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub(super) struct SplitWindows;

impl OptimizerRule for SplitWindows {
    fn name(&self) -> &str {
        "manylane_split_windows"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        node: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Window(window) = &node else {
            return Ok(Transformed::no(node));
        };
        let keys = |call: &Expr| match call.clone().unalias_nested().data {
            Expr::WindowFunction(call) => {
                generate_sort_key(&call.params.partition_by, &call.params.order_by).ok()
            }
            _ => None,
        };
        let runs: Vec<_> = (window.window_expr.chunk_by(|a, b| keys(a) == keys(b))).collect();
        if runs.len() < 2 {
            return Ok(Transformed::no(node));
        }
        let stack = |input, calls: &[Expr]| {
            Window::try_new(calls.to_vec(), Arc::new(input)).map(LogicalPlan::Window)
        };
        let stacked = runs.into_iter().try_fold((*window.input).clone(), stack);
        stacked.map(Transformed::yes)
    }
}
