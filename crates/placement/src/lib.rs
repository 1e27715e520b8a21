//! Decides which devices run a kernel, and opens them. It knows nothing of DataFusion or Arrow.
//!
//! | Module | Job |
//! |---|---|
//! | `device`, `config` | A device's name, and the plain configuration that says where a statement runs |
//! | `registry` | This machine's GPUs and their measured profiles |
//! | `statistics` | What earlier runs of a kernel have shown, and the calibration of the cost model by them |
//! | `cost_model` | The pure function from measurements to a choice of GPUs |
//! | `admission` | Shares a GPU's queues between pipelines |
//!
//! The engine's schedulers apply them to a running operator.
//!
//! This crate is a layer of `manylane`, whose users should use only that one.

mod admission;
mod config;
mod cost_model;
mod device;
mod registry;
mod statistics;

pub use admission::{AdmissionControl, Permit};
pub use config::{KeepOnGpu, Placement, WarningHandler};
pub use cost_model::{
    DeviceChoice, GpuShare, GpuState, HOST_COPY, InputMode, RemainingWork, RowCost, choose,
    is_worth_copying,
};
pub use device::DeviceId;
pub use registry::{DeviceRegistry, KnownGpu};
pub use statistics::{
    Calibration, GpuStatistics, Rates, Readiness, RuntimeStatistics, VectorStatistics,
};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// What these locks guard is still worth reading after a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
