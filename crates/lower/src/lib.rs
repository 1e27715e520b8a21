//! Turns a chain of DataFusion's physical operators into a kernel. It knows nothing of streams, devices or files.
//!
//! | Module | Job |
//! |---|---|
//! | `lowerer` | [`lower`] and [`check_node`], with a file for each kind of expression and operator |
//! | `not_fused` | The reason for leaving an operator to DataFusion |
//! | `types`, `leaf` | The Arrow types that a kernel computes on, and the expressions that compute nothing |
//! | `steps` | What a pipeline's steps need beyond DataFusion's operators |
//! | `vector` | Lists as vectors, and the functions that give them |
//! | `upstream` | Corrections of DataFusion's faults |
//!
//! This crate is a layer of `manylane`, whose users should use only that one.

mod leaf;
mod lowerer;
mod not_fused;
mod steps;
mod types;
mod upstream;
mod vector;

pub use leaf::is_leaf;
pub use lowerer::aggregate::{AggregateKind, TotalColumn, check_aggregate};
pub use lowerer::group::{
    Coding, CollectedValue, GroupLayout, GroupWord, MAX_HELD_ROWS, StateColumn,
};
pub use lowerer::join::{JoinEnding, JoinKeys, ends_pipeline, gives_only_build, marks_build};
pub use lowerer::pipeline::{lower, passthrough};
pub use lowerer::source::{
    ColumnPart, KernelInput, ObservedProperties, Source, TableInput, Variant,
};
pub use lowerer::text::{Fallibility, fallibility, is_derived};
pub use lowerer::word::unrank;
pub use lowerer::{Finish, Lowering, OutputColumn, RowLayout, check_node};
pub use not_fused::{Lowered, NotFused};
pub use steps::{TopKFilterExec, step_input};
pub use types::{kernel_type, value_type};
pub use upstream::float_extremes;
pub use vector::column::{VectorColumn, element_of, without_widening};
pub use vector::function::{VectorCall, VectorFunction};
pub use vector::udf::{RunVectorCall, is_vector, vector_functions};
