//! The result of lowering, whose error is no failure: the operator stays with DataFusion.

use std::fmt;

use datafusion::common::DataFusionError;

/// What was lowered, or the reason for leaving it to DataFusion.
pub type Lowered<T> = Result<T, NotFused>;

/// Why something stays with DataFusion: the words that follow `not fused:` in `EXPLAIN`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NotFused(pub String);

impl NotFused {
    /// The usual reason: `what` cannot be written as kernel code.
    pub fn no_form(what: impl fmt::Display) -> Self {
        Self(format!("{what} has no kernel form"))
    }
}

impl From<DataFusionError> for NotFused {
    fn from(error: DataFusionError) -> Self {
        Self(error.strip_backtrace())
    }
}
