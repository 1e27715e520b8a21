//! Turns a chain of DataFusion's physical operators into a kernel. It knows nothing of streams, devices or files.
//!
//! | Module | Job |
//! |---|---|
//! | `lowerer` | [`lower`] and [`check`], with a file for each kind of expression and operator |
//! | `types` | The Arrow types that a kernel computes on |
//! | `steps` | What a pipeline's steps are, beyond DataFusion's operators |
//! | `vector` | Lists as vectors, and the functions that give them |
//! | `upstream` | Corrections of DataFusion's faults |
//!
//! This crate is a layer of `manylane`, whose users should use only that one.

mod lowerer;
mod steps;
mod types;
mod upstream;
mod vector;

pub use lowerer::aggregate::{AggregateKind, Total, check_aggregate};
pub use lowerer::expr::is_leaf;
pub use lowerer::function::Builtin;
pub use lowerer::group::{Coding, GroupLayout, GroupWord, StateColumn};
pub use lowerer::join::{JoinKeys, ends_pipeline, gives_only_build, marks_build};
pub use lowerer::pipeline::{lower, passthrough};
pub use lowerer::source::{
    ColumnPart, KernelInput, ObservedProperties, Source, TableInput, Variant,
};
pub use lowerer::text::{Fallibility, fallibility, is_derived};
pub use lowerer::word::unrank;
pub use lowerer::{Finish, Lowered, Lowering, NotFused, Output, RowLayout, check};
pub use steps::{TopKFilterExec, step_input};
pub use types::{kernel_type, value_type};
pub use upstream::float_extremes;
pub use upstream::float_extremes::FloatExtreme;
pub use vector::column::{VectorColumn, element_of, without_widening};
pub use vector::function::{VectorCall, VectorFunction};
pub use vector::udf::{is_vector, vector_functions};
