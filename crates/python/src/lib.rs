//! The module `manylane._native`. The package in `python/manylane` wraps it, and is the interface.
//!
//! Work runs on a connection's own threads, and whatever may wait does so without the GIL: a user's function, or
//! the release of a user's array, may need it on another thread.
//!
//! | Module | Job |
//! |---|---|
//! | `runtime`, `activity` | A connection's threads, and whether a fork can copy them safely |
//! | `connection`, `query`, `function` | Statements, their results, and a user's functions |
//! | `loader`, `tensor` | Batches, and DLPack |
//! | `error` | Exceptions by kind |

mod activity;
mod connection;
mod error;
mod function;
mod loader;
mod query;
mod runtime;
mod tensor;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs the `manylane` program, which ends the process.
#[pyfunction]
fn run_program(py: Python<'_>, arguments: Vec<OsString>) {
    py.detach(|| manylane_cli::main(arguments))
}

#[pyfunction]
fn set_wheel_folders(folders: Vec<PathBuf>) {
    manylane::hardware::set_wheel_folders(folders);
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::activity::{note_fork, wait_until_idle};
    #[pymodule_export]
    use super::connection::Connection;
    #[pymodule_export]
    use super::loader::{Epoch, Loader};
    #[pymodule_export]
    use super::query::{Query, RowIterator};
    #[pymodule_export]
    use super::tensor::Tensor;
    #[pymodule_export]
    use super::{run_program, set_wheel_folders};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
