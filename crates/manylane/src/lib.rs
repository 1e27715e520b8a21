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
//! | Module | Job |
//! |---|---|
//! | `fuse` | The optimiser rule that forms pipelines |
//! | `lower` | Turns a pipeline into a kernel, in which NULLs and errors are values |
//! | `exec` | [`FusedExec`], which feeds morsels to devices |
//! | `table`, `encoding` | Tables in memory, with their strings and decimals in compact forms, and a caller's [`Pieces`] |
//! | `memory` | Reservations from DataFusion's pool |
//! | `extremes` | `min` and `max` of a group's floats |
//! | `float_bounds` | Keeps answers from being taken from the statistics of floats |
//! | `offsets`, `padding` | Keep sorts right above an `OFFSET`, and above an outer join |
//! | `placement` | Which devices run a pipeline, and what is known of them |
//! | `explain` | The `not fused:` lines, and the kernels in `EXPLAIN VERBOSE` |
//! | `session` | The statement layer |
//! | `formats` | CSV, JSON and Arrow files |
//! | `functions`, `types` | The functions that a session adds, its user's own, and SQL's names for types |
//! | `vector` | Lists as vectors: their functions, and the tables of `nearest` and `matmul` |
//! | `verify` | Compares an answer with plain DataFusion's |
//! | `cluster` | What `manylane-cluster` needs of the above |
//! | [`loader`] | A query's rows as batches of tensors |
//! | [`hardware`] | What this machine has, and whether it computes correctly |
//! | [`workloads`] | The jobs that `manylane bench` times |

mod accelerate;
#[doc(hidden)]
pub mod cluster;
mod encoding;
mod exec;
mod explain;
mod extremes;
mod float_bounds;
mod formats;
mod functions;
mod fuse;
pub mod hardware;
pub mod loader;
mod lower;
mod memory;
mod offsets;
mod options;
mod padding;
mod placement;
mod rewrite;
mod session;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod types;
mod vector;
mod verify;
pub mod workloads;

use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use accelerate::accelerate;
/// The version of DataFusion that manylane is built on.
pub use datafusion;
pub use exec::{FusedExec, Usage};
pub use formats::{CsvWriter, json_lines};
pub use memory::parse_size;
pub use options::{DeviceName, Devices, MAX_THREADS, Options};
pub use session::{
    Access, Cause, Execution, Host, MAX_NESTING, Parameters, Progress, Query, STACK_BYTES, Session,
    Signature, Statement, message, statements,
};
pub use table::{Piece, Pieces};
pub use types::sql_type;
pub use verify::Agreement;

type Plan = Arc<dyn datafusion::physical_plan::ExecutionPlan>;

/// What these locks guard is still worth reading after a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn join(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(separator)
}
