//! Puts the operators, casts and functions of [`manylane_functions::time`] into plans.
//!
//! | Module | Job |
//! |---|---|
//! | `syntax` | `AT TIME ZONE`, `SET TIME ZONE` and the literals that Arrow would misread |
//! | `types` | `TIMESTAMP` and `TIMESTAMPTZ`, and the type that several times have in common |
//! | `nested` | Refuses to compare intervals within arrays and rows |
//! | `operators` | The operands and results of `+`, `-`, `*` and `/` |
//! | `analysis` | The rule before type coercion, which applies the next two and replaces DataFusion's functions |
//! | `comparisons` | Compares intervals by their length, and times of different types exactly |
//! | `keys` | The same for sorts, groups, windows and aggregates |
//! | `casts` | Replaces the casts that Arrow does otherwise than PostgreSQL |
//! | `coalesce` | Lets `coalesce` mix times with text |
//! | `durations` | Intervals on their way into a Parquet file |
//! | `series` | `generate_series` and `range` of times |

mod analysis;
mod casts;
pub(crate) mod coalesce;
mod comparisons;
mod durations;
mod keys;
mod nested;
mod operators;
mod series;
mod syntax;
#[cfg(test)]
mod tests;
mod types;

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use manylane_functions::time::{IntervalAggregate, TimeFunction};

use crate::corrections::Corrections;
pub use analysis::settle_view_times;
pub(crate) use analysis::settled_times;
pub use durations::intervals_as_durations;
pub(crate) use syntax::rewrite_syntax;

pub(crate) fn install(corrections: &mut Corrections) {
    corrections.functions.push(Arc::new(
        coalesce::Coalesce(datafusion::functions::core::coalesce()).into(),
    ));
    corrections
        .expr_planners
        .push(Arc::new(operators::TimePlanner));
    corrections
        .before_coercion
        .push(Arc::new(analysis::TimeOperands { is_stored: false }));
    corrections.unlisted.push(durations::AS_DURATION.clone());
    corrections.expr_rules.push(casts::replace_cast);
    corrections
        .after_coercion
        .push(Arc::new(keys::IntervalGroups));
    corrections
        .functions
        .extend(TimeFunction::LISTED.map(TimeFunction::udf));
    corrections
        .unlisted
        .extend(TimeFunction::UNLISTED.map(TimeFunction::udf));
    corrections
        .aggregates
        .extend(IntervalAggregate::ALL.map(IntervalAggregate::udaf));
}

/// Makes timestamps count microseconds, in types and in series. A caller's own planner of types comes first.
pub(crate) fn install_types(builder: &mut SessionStateBuilder) {
    let planner = builder.type_planner();
    *planner = Some(Arc::new(types::TimeTypes(planner.take())));
    builder
        .table_functions()
        .iter_mut()
        .for_each(series::install);
}
