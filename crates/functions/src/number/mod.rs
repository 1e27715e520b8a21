//! Exact arithmetic, casts and aggregates of integers and decimals. Each gives the right value or an error.
//!
//! | Module | Job |
//! |---|---|
//! | `arithmetic` | The operators that may overflow or divide by zero |
//! | [`decimal`] | The types of decimal results, and their division |
//! | `rounding`, `narrowing` | `round` and its kin on decimals, and what a cast does to a float |
//! | `sum`, `totals` | `sum` and `avg`, and their accumulators |
//! | `percentile` | `percentile_cont` |

mod arithmetic;
pub mod decimal;
mod narrowing;
mod percentile;
mod rounding;
mod sum;
mod totals;

use std::sync::Arc;

use datafusion::logical_expr::{AggregateUDF, ScalarUDF};

pub use arithmetic::Checked;
pub use narrowing::Narrowing;
pub use percentile::percentile;
pub use rounding::Rounding;
pub use sum::{Total, sum_overflow};

/// The scalar functions of this module, which SQL cannot name.
pub fn functions() -> Vec<Arc<ScalarUDF>> {
    let checked = Checked::ALL.into_iter().map(Checked::udf);
    let narrowing = Narrowing::ALL.into_iter().map(Narrowing::udf);
    let rounding = Rounding::ALL.into_iter().map(Rounding::udf);
    checked.chain(narrowing).chain(rounding).collect()
}

/// Its aggregates. Each has the name of DataFusion's, whose place it takes for some types.
pub fn aggregates() -> [Arc<AggregateUDF>; 3] {
    [Total::Sum.udaf(), Total::Average.udaf(), percentile()]
}
