//! What every call to a device has in common: its error, its statistics, and handles to device memory.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

/// Why a device did not do its work. Each message names the cause and, where there is one, the
/// remedy. Bad data is no fault of the device: see [`Outcome::Failed`](crate::Outcome::Failed).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    /// The device or its driver is not there.
    #[error("{0}")]
    Unavailable(String),
    /// The device lacks something that this kernel needs. Other kernels may still run on it.
    #[error("{0}")]
    Declined(String),
    /// A call to the driver failed.
    #[error("{0}")]
    Failed(String),
}

/// What runs have cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RunStats {
    /// Input bytes copied to the device.
    pub bytes_uploaded: u64,
    /// Result bytes copied from the device.
    pub bytes_downloaded: u64,
    /// Input bytes read from copies that were on the device already.
    pub bytes_resident: u64,
    /// Rows that the CPU took through JIT-compiled code.
    pub machine_code_rows: u64,
    /// Time spent packing and copying, in both directions.
    pub copy_time: Duration,
    /// Time spent in the kernel.
    pub kernel_time: Duration,
}

/// A column in a device's own memory, which only that device can read.
pub type Resident = Arc<dyn Any + Send + Sync>;
