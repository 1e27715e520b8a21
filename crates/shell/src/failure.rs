//! The ways in which the program ends early.

use std::io;

use datafusion::arrow::error::ArrowError;
use datafusion::error::DataFusionError;

/// Why the program ends without having done all.
#[derive(Debug)]
pub enum Failure {
    /// A statement or a check failed.
    Failed(String),
    /// The program was called wrongly.
    Usage(String),
    /// Whoever read the output has stopped, as `head` does.
    ClosedPipe,
    /// A closed pipe, with statements left that will now never run.
    CutShort,
    /// Ctrl-C.
    Interrupted,
}

impl From<DataFusionError> for Failure {
    fn from(error: DataFusionError) -> Self {
        Self::Failed(manylane::message(&error))
    }
}

impl From<ArrowError> for Failure {
    fn from(error: ArrowError) -> Self {
        Self::Failed(format!(
            "cannot print the result: {error}; try another --format, or a CAST"
        ))
    }
}

/// An error in writing the output.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::Failed(format!("cannot write the output: {error}")),
        }
    }
}
