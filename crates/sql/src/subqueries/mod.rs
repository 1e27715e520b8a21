//! Turns subqueries into joins, by general decorrelation (Neumann and Kemper, "Unnesting Arbitrary Queries"), and
//! counts the copies in `EXCEPT ALL` and `INTERSECT ALL`.
//!
//! DataFusion's own rules take a few shapes, and lose NULLs, empty groups and offsets in some of those. Ours is a
//! rule of the analyzer, since that ends by refusing the other shapes. All that it leaves are uncorrelated scalar
//! subqueries, which DataFusion runs once, before the plan.
//!
//! | Module | Job |
//! |---|---|
//! | `syntax` | Spells out what DataFusion's SQL planner would refuse |
//! | `outer_aggregates` | Gives an outer query the aggregates of its columns that a subquery calls |
//! | `prepare` | Brings plans into the forms that the rule takes, before type coercion |
//! | `decorrelate` | The rule: finds the subqueries of each node |
//! | `outer` | Joins a node's input with its subqueries, and gives their values |
//! | `flatten` | Removes the outer references from a subquery's plan |
//! | `growth` | Refuses a plan that would grow out of all proportion |
//! | `materialized` | Marks a CTE or an outer query that is computed once for several readers |
//! | `join_keys` | Keeps the names of computed join keys apart |
//! | `single_row` | The check that a scalar subquery has at most one row |
//! | `set_operations` | `EXCEPT` and `INTERSECT` |
//! | `references`, `properties`, `plans` | Resolve outer references, inspect plans, and build them |

mod decorrelate;
mod flatten;
mod growth;
mod join_keys;
mod materialized;
mod outer;
mod outer_aggregates;
mod plans;
mod prepare;
pub(crate) mod properties;
mod references;
mod set_operations;
mod single_row;
mod syntax;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::AggregateUDF;

use crate::corrections::Corrections;
pub(crate) use set_operations::is_set_operation;

pub use materialized::Materialized;
pub(crate) use materialized::{Ctes, NOT_MATERIALIZED};
pub use prepare::{expand_row_tests, view_with_subqueries};
pub(crate) use syntax::rewrite_syntax;

/// The rules of DataFusion's optimizer that ours replaces.
const REPLACED_RULES: [&str; 4] = [
    "rewrite_set_comparison",
    "decorrelate_predicate_subquery",
    "scalar_subquery_to_join",
    "decorrelate_lateral_join",
];

/// Call it after the areas that correct comparisons, `min` and `max`: the joins that it makes use theirs.
pub(crate) fn install(corrections: &mut Corrections) {
    let corrected = |stock: Arc<AggregateUDF>| {
        let mut ours = corrections.aggregates.iter();
        let ours = ours.find(|ours| ours.name() == stock.name());
        ours.cloned().unwrap_or(stock)
    };
    let rule = decorrelate::Decorrelate {
        expr_rules: corrections.expr_rules.clone(),
        min: corrected(min_udaf()),
        max: corrected(max_udaf()),
    };
    corrections.before_coercion.push(Arc::new(prepare::Prepare));
    corrections.after_coercion.push(Arc::new(rule));
    corrections.unlisted.push(single_row::function());
    let optimizer = &mut corrections.optimizer;
    optimizer.retain(|rule| !REPLACED_RULES.contains(&rule.name()));
    optimizer.push(Arc::new(join_keys::NameJoinKeys));
    optimizer.push(Arc::new(set_operations::MarkPlainJoins));
}
