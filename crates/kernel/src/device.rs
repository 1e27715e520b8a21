//! What a back end implements: a [`Device`] compiles a [`Program`], which starts [`Runner`]s.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use crate::{Kernel, Morsel, Outcome, Scalar};

/// Why a device did not do its work. Each message names the cause and, where there is one, the
/// remedy. Bad data is no fault of the device: see [`Outcome::Failed`].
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

/// Something that runs kernels, with the results of [`reference::run`](crate::reference::run).
pub trait Device: Debug + Send + Sync {
    /// The name that users give to `--device`: `cpu`, `cuda:0`, `opencl:1`.
    fn name(&self) -> &str;

    /// The number of rows that makes one run worth its overhead. Any number works.
    fn morsel_rows(&self) -> usize;

    /// Prepares `kernel` to be run. This may block for seconds.
    fn compile(&self, kernel: &Kernel) -> Result<Arc<dyn Program>, DeviceError>;
}

/// A kernel compiled for one device. Many threads may share it.
pub trait Program: Debug + Send + Sync {
    /// Binds the arguments, which have the kernel's [types](Kernel::arguments).
    fn start(self: Arc<Self>, arguments: &[Scalar]) -> Result<Box<dyn Runner>, DeviceError>;
}

/// A program with its arguments and the buffers that it reuses from one morsel to the next.
pub trait Runner: Send {
    /// Runs the kernel on every row of `morsel` and waits for the result, adding its costs to
    /// `stats`. Nothing carries over between runs, so a morsel counts whole or not at all.
    fn run(&mut self, morsel: &Morsel<'_>, stats: &mut RunStats) -> Result<Outcome, DeviceError>;
}

/// What runs have cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RunStats {
    /// Input bytes copied to the device.
    pub bytes_uploaded: u64,
    /// Result bytes copied from the device.
    pub bytes_downloaded: u64,
    /// Time spent packing and copying, in both directions.
    pub copy_time: Duration,
    /// Time spent in the kernel.
    pub kernel_time: Duration,
}
