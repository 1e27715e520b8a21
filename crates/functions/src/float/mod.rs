//! Functions and aggregates of floats, with PostgreSQL's errors and its order of NaN and zero.
//!
//! | Module | Job |
//! |---|---|
//! | `math` | `ln`, `sin` and the rest, with the bits that kernels give |
//! | `rounding` | `round` and `trunc` |
//! | `normal_form` | One NaN and one zero, for operators that compare bits |
//! | `statistics`, `moments` | Variance, covariance, correlation and regression |
//! | `sliding` | Totals of a sliding frame that subtract nothing |

mod math;
mod moments;
mod normal_form;
mod rounding;
mod sliding;
mod statistics;

use std::sync::Arc;

use datafusion::logical_expr::ScalarUDF;

pub use math::Math;
pub use normal_form::{FloatNullIf, NormalForm, has_floats};
pub use rounding::FloatRounding;
pub use sliding::SlidingTotal;
pub use statistics::Statistic;

/// The scalar functions of this module that SQL cannot name.
pub fn unlisted_functions() -> Vec<Arc<ScalarUDF>> {
    vec![
        NormalForm::OneNan.udf(),
        NormalForm::Key.udf(),
        FloatRounding::Nearest.udf(),
        FloatRounding::TowardZero.udf(),
        Arc::new(FloatNullIf.into()),
    ]
}
