//! manylane's kernel IR: typed, single-assignment code over one row, then a sink. It has no
//! branches, and its only loop is [`Op::Each`].
//!
//! This crate knows nothing of SQL, NULL, DataFusion or drivers. Every operation is total, so a
//! back end may compute it for any row; a row that should raise an error says so with
//! [`Builder::fail`].
//!
//! ```
//! use manylane_kernel::{Builder, Column, Morsel, Outcome, ReduceOp, Reduction, Scalar, Sink, Type};
//! use manylane_kernel::{CompareOp, reference};
//!
//! let mut b = Builder::new();
//! let x = b.column(Type::F64);
//! let limit = b.argument(Type::F64);
//! let below = b.compare(CompareOp::Lt, x, limit);
//! b.filter(below);
//! let always = b.constant(true);
//! let sum = Reduction { op: ReduceOp::Sum, value: x, mask: always };
//! let kernel = b.finish(Sink::Reduce(vec![sum]))?.optimize();
//!
//! let morsel = Morsel::single(3, vec![Column::of(&[1.0, 2.0, 9.0])]);
//! let outcome = reference::run(&kernel, &[Scalar::from(5.0)], &morsel);
//! assert_eq!(outcome, Outcome::Reduced(vec![Scalar::from(3.0)]));
//! # Ok::<(), manylane_kernel::VerifyError>(())
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | [`Builder`], [`Kernel`] | Write a kernel, verify it, print it, [optimise](Kernel::optimize) it |
//! | [`reference`](mod@reference) | What each operation and each kernel means, one row at a time |
//! | [`math`], [`trace()`] | `exp`, `sin` and the rest, written once for every device, and their IR |
//! | [`group`] | The states of a grouping sink |
//! | [`Index`], [`table`] | A join's index, and the code that searches it |
//! | [`parallel`] | Splits the building of an index among threads |
//! | [`ordered`] | The primitives of sorts and windows, which see whole columns |
//! | [`vector`] | Distances, matrix products and Fourier transforms |
//! | [`Cost`] | What a row costs, by which a device is chosen |
//! | [`Device`] | What a back end implements |
//! | [`suite`] | The checks that every device must pass |

mod builder;
mod cost;
mod data;
mod device;
pub mod group;
mod index;
mod kernel;
pub mod math;
mod op;
mod opcodes;
pub mod ordered;
pub mod parallel;
mod passes;
mod print;
pub mod reference;
mod runtime;
mod scalar;
pub mod suite;
pub mod table;
mod trace;
mod value;
pub mod vector;
mod verify;

pub use builder::Builder;
pub use cost::Cost;
pub use data::{Chunk, Column, ColumnBuf, Emitted, Morsel, Outcome, ResumePoint};
pub use device::{Device, HeldGroups, Program, Runner};
pub use group::{Fold, Groups};
pub use half::f16;
pub use index::{Bind, Index, MAX_INDEX_ROWS, Match, Probe};
pub use kernel::{Instruction, Kernel, ReduceOp, Reduction, Sink};
pub use math::MathFunction;
pub use op::{BinaryOp, CompareOp, Op, Other, UnaryOp};
pub use runtime::{DeviceError, Resident, RunStats};
pub use scalar::{Scalar, Type};
pub use table::{NOT_FOUND, Table};
pub use trace::{Traced, trace};
pub use value::Value;
pub use verify::VerifyError;
