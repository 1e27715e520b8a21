//! Fuses each pipeline of a DataFusion query into one kernel, and runs it on the CPU's vector units
//! or on a GPU.
//!
//! [`accelerate`] adds that to a context of your own:
//!
//! ```
//! use datafusion::prelude::SessionContext;
//!
//! # #[tokio::main]
//! # async fn main() -> datafusion::error::Result<()> {
//! let ctx = manylane::accelerate(SessionContext::new(), manylane::Options::default())?;
//! let sql = "SELECT count(*) FROM generate_series(1, 1000000) WHERE sin(value) > 0.5";
//! ctx.sql(sql).await?.show().await?;
//! # Ok(())
//! # }
//! ```
//!
//! A [`Session`] is what the `manylane` program runs statements in. It adds manylane's dialect,
//! queries on files by name, functions, short error messages and [verification](Session::verify).
//!
//! This crate joins the layers `manylane-sql`, `manylane-io` and `manylane-engine`, and re-exports all that users need
//! of them.
//!
//! | Module | Job |
//! |---|---|
//! | `session`, `error` | Takes a statement from its text to its rows, and words its errors |
//! | `vector` | The tables of `nearest` and `matmul` |
//! | `upstream` | Corrections of DataFusion's faults |
//! | `share`, `materialize` | Compute once the rows that a statement reads twice, and first what its plan depends on |
//! | `verify` | Compares an answer with the one without kernels |
//! | `cluster`, `remote` | What `manylane-cluster` needs of the above, and the markers that the two share |
//! | [`loader`] | A query's rows as batches of tensors |
//! | [`hardware`] | What this machine has, and whether it computes correctly |
//! | [`workloads`] | The jobs that `manylane bench` times |

mod accelerate;
#[doc(hidden)]
pub mod cluster;
mod error;
pub mod hardware;
pub mod loader;
mod materialize;
mod remote;
mod session;
mod share;
mod upstream;
mod vector;
mod verify;
pub mod workloads;

pub use manylane_common::options::{MAX_THREADS, parse_size};
pub use manylane_common::types::sql_type;
pub use manylane_engine::{DeviceName, Devices, FusedExec, Options, Piece, Pieces, Usage};
#[doc(hidden)]
pub use manylane_io::remove_temp_folders;
pub use manylane_io::{Access, CsvWriter, json_lines};
#[doc(hidden)]
pub use manylane_sql::time;
pub use manylane_sql::{MAX_NESTING, Parameters, STACK_BYTES, Statement, statements};

pub use accelerate::accelerate;
/// The version of DataFusion that manylane is built on.
pub use datafusion;
pub use error::{Cause, message};
pub use session::Session;
pub use session::connection::Host;
pub use session::execution::Execution;
pub use session::progress::Progress;
pub use session::query::Query;
pub use session::signature::Signature;
pub use verify::Agreement;
/// For the tests that compare answers in a context which is no [`Session`].
#[cfg(debug_assertions)]
#[doc(hidden)]
pub use verify::run as verify_plan;
