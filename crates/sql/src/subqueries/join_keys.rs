//! Keeps the names of a join's computed keys apart.
//!
//! DataFusion's physical planner adds each such key to its side as a column, and fails if the name is taken. A
//! conversion has its operand's name. And a join with a domain has keys such as `a IS NULL = b IS NULL`, which the
//! optimizer may fold to one constant on both sides.

use std::collections::HashSet;

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

#[derive(Debug)]
pub(super) struct NameJoinKeys;

impl OptimizerRule for NameJoinKeys {
    fn name(&self) -> &str {
        "manylane_name_join_keys"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let LogicalPlan::Join(mut join) = plan else {
            return Ok(Transformed::no(plan));
        };
        let count = join.on.len();
        join.on.retain(|(left, right)| {
            left != right || left.as_literal().is_none_or(|value| value.is_null())
        });
        let mut has_changed = join.on.len() < count;
        let columns = [&join.left, &join.right]
            .into_iter()
            .flat_map(|side| side.schema().columns());
        let mut taken: HashSet<_> = columns
            .flat_map(|column| [column.flat_name(), column.name])
            .collect();
        let keys = join.on.iter_mut().flat_map(|(left, right)| [left, right]);
        for (place, key) in keys.enumerate() {
            // The planner names casts itself.
            let is_named = matches!(key, Expr::Column(_) | Expr::Cast(_) | Expr::TryCast(_));
            if !is_named && !taken.insert(key.schema_name().to_string()) {
                *key = std::mem::take(key)
                    .unalias()
                    .alias(format!("__join_key_{place}"));
                has_changed = true;
            }
        }
        Ok(Transformed::new_transformed(
            LogicalPlan::Join(join),
            has_changed,
        ))
    }
}
