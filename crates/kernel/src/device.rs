//! What a back end implements: a [`Device`] compiles a [`Program`], which starts [`Runner`]s.

use std::fmt::Debug;
use std::sync::Arc;

use crate::{DeviceError, Groups, Kernel, Morsel, Outcome, RunStats, Scalar, Table};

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
    /// Binds the arguments and the tables, which the kernel [takes](Kernel::takes).
    fn start_with(
        self: Arc<Self>,
        arguments: &[Scalar],
        tables: &[Table],
    ) -> Result<Box<dyn Runner>, DeviceError>;

    /// Binds the arguments of a kernel that reads no table.
    fn start(self: Arc<Self>, arguments: &[Scalar]) -> Result<Box<dyn Runner>, DeviceError> {
        self.start_with(arguments, &[])
    }
}

/// A program with its arguments and the buffers that it reuses from one morsel to the next.
pub trait Runner: Send {
    /// Runs the kernel on `morsel` and waits for the result, adding its costs to `stats`. A run that
    /// gives an error has counted no row, so it can be repeated on another device.
    fn run(&mut self, morsel: &Morsel<'_>, stats: &mut RunStats) -> Result<Outcome, DeviceError>;

    /// Keeps all that the device holds in a memory of its own within `len_bytes`, in later runs.
    fn limit_memory(&mut self, _len_bytes: u64) {}

    /// The groups that it keeps from one run to the next. Only a device that cannot be lost keeps any.
    fn held(&self) -> HeldGroups {
        HeldGroups::default()
    }

    /// Gives up the groups that it holds.
    fn flush(&mut self) -> Option<Groups> {
        None
    }
}

/// The groups that a runner holds between runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeldGroups {
    /// The number of groups.
    pub groups: usize,
    /// The rows that were folded into them.
    pub rows: usize,
    /// The size of their table.
    pub len_bytes: usize,
}
