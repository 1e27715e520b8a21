//! What manylane's layers share. It knows nothing of operators, SQL text or GPUs.
//!
//! | Module | Job |
//! |---|---|
//! | [`encoding`] | The encodings that a column may have in place of its declared type |
//! | [`memory`] | Reservations from DataFusion's pool, and the pool that `--memory` limits |
//! | [`options`] | Sizes, the limit on threads, and where warnings go |
//! | [`scan`] | Errors for damaged and changed files, and the guard around DataFusion's readers |
//! | [`batch`], [`types`], [`names`], [`task`] | Helpers for batches, types, column names and tasks |
//! | [`datetime`], [`hash`] | Definitions that two independent layers must agree on |
//!
//! This crate is a layer of `manylane`, whose users should use only that one.

pub mod batch;
pub mod datetime;
pub mod encoding;
pub mod hash;
pub mod memory;
pub mod names;
pub mod options;
pub mod scan;
pub mod task;
pub mod types;

use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;

/// A physical operator, with those below it.
pub type Plan = Arc<dyn ExecutionPlan>;

/// A physical expression.
pub type ExprRef = Arc<dyn PhysicalExpr>;

/// Locks `mutex`, even if it is poisoned: what these locks guard is still worth reading after a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The text of `items`, with `separator` between them.
pub fn join(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(separator)
}
