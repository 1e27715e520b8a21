//! Replaces the unsound rules of DataFusion's optimizer, or keeps them from the plans that they get wrong.
//!
//! `tests` shows each fault on plain DataFusion, and so says when its correction can go.
//!
//! | Module | Rules | Fault |
//! |---|---|---|
//! | `simplify`, `logic` | Simplification | Identities that do not hold for NULL, or that evaluate a branch which is not taken |
//! | `casts` | The same, and Parquet's pruning | A cast that changes values is dropped from a comparison |
//! | `filters`, `filter_chains` | Filter pushdown | A condition passes a volatile expression, a total, or the condition that guards it |
//! | `joins` | Reordering and removal of joins | A key is lost, or `=` and `IS NOT DISTINCT FROM` are mixed up |
//! | `dependencies` | All that use functional dependencies | Columns are taken for a key that are none |
//! | `projections` | Merging of projections, and rules on aggregates | A projection is lost, or a valid plan is refused |
//! | `distinct_on` | `DISTINCT ON` | A repeated expression is refused |
//! | `window_keys` | All that change a window's keys | The calls of one node come to need different orders |
//! | `changes` | All | `UPDATE` and `DELETE` lose their condition |
//!
//! `PREPARE` runs the optimizer on a plan that has not been analysed, whose types and arithmetic are not yet right. So
//! no rule runs then. `EXECUTE` analyses and optimises the plan in any case.

mod casts;
mod changes;
pub(crate) mod dependencies;
mod distinct_on;
pub(crate) mod effects;
mod filter_chains;
mod filters;
mod joins;
mod logic;
mod projections;
pub(crate) mod simplify;
#[cfg(test)]
mod tests;
mod window_keys;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::corrections::Corrections;

type Rule = Arc<dyn OptimizerRule + Send + Sync>;
type Rewritten = Result<Transformed<LogicalPlan>>;

/// Runs in the place of a rule, which it may call.
type Fence = fn(&dyn OptimizerRule, LogicalPlan, &dyn OptimizerConfig) -> Rewritten;

pub(crate) fn install(corrections: &mut Corrections) {
    let mut rules: Vec<Rule> = vec![Arc::new(changes::HideChange)];
    rules.append(&mut corrections.optimizer);
    rules.push(Arc::new(casts::HideInexactCasts));
    rules.push(Arc::new(window_keys::SplitWindows));
    rules.push(Arc::new(projections::PushDownOffset));
    rules.push(Arc::new(changes::RevealChange));
    let fenced = |rule: Rule| -> Rule {
        let fence = fence_of(rule.name());
        Arc::new(Fenced { rule, fence })
    };
    corrections.optimizer = rules.into_iter().map(fenced).collect();
    corrections.unlisted.push(simplify::volatile_coalesce());
}

fn fence_of(rule: &str) -> Fence {
    match rule {
        "simplify_expressions" => |_, node, config| simplify::simplify_node(node, config),
        "push_down_filter" => filters::push_down,
        "eliminate_join" => joins::eliminate,
        "eliminate_cross_join" => joins::reorder,
        "eliminate_outer_join" => joins::eliminate_outer,
        "extract_equijoin_predicate" => joins::extract_keys,
        "replace_distinct_aggregate" => dependencies::replace_distinct,
        "eliminate_duplicated_expr" => dependencies::shorten_sort,
        "optimize_projections" => projections::optimize,
        "optimize_unions" => projections::flatten_unions,
        "propagate_empty_relation" => projections::propagate_empty,
        "eliminate_group_by_constant" | "single_distinct_aggregation_to_group_by" => {
            projections::try_on_aggregate
        }
        _ => |rule, node, config| rule.rewrite(node, config),
    }
}

#[derive(Debug)]
struct Fenced {
    rule: Rule,
    fence: Fence,
}

impl OptimizerRule for Fenced {
    fn name(&self) -> &str {
        self.rule.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.rule.apply_order()
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
        let is_prepare =
            config.function_registry().is_none() && config.query_execution_start_time().is_none();
        match is_prepare {
            true => Ok(Transformed::no(plan)),
            false => (self.fence)(&*self.rule, plan, config),
        }
    }
}
