//! The launcher: [`Device`], [`Program`] and `Runner` over any [`Driver`].
//!
//! A device keeps its compiled programs. Each runner has its own queue and buffers, so the copies
//! and kernels of several runners overlap.

mod bits;
mod cache;
mod emit;
mod group;
mod pack;
mod repeat;
mod runner;
mod tables;
mod workspace;

use std::fmt;
use std::sync::{Arc, Mutex};

use manylane_kernel::{Device, DeviceError, Kernel, Program, Runner, Scalar, Sink, Table};

use crate::driver::{Driver, Result};
use crate::layout::{ALIGN_ROWS, Layout, MAX_LANES};
use crate::{DeviceInfo, fill, print};
use cache::Cache;
use runner::GpuRunner;
use tables::Residents;

const MORSEL_ROWS: usize = 1 << 20;

/// The most rows in one launch, which keeps it short on a GPU that drives a display.
pub const MAX_LAUNCH_ROWS: usize = 1 << 21;

/// The largest buffer, so that a kernel with hundreds of columns does not pin gigabytes.
const MAX_BUFFER_BYTES: u64 = 128 << 20;

/// The most programs that a device keeps. One that is in use outlives its place.
pub const CACHED_PROGRAMS: usize = 128;

/// An open device.
pub struct Gpu<D: Driver> {
    driver: Arc<D>,
    info: DeviceInfo,
    programs: Cache<Kernel, Arc<GpuProgram<D>>>,
    /// Each is compiled with the first program that needs it.
    compactor: Mutex<Option<Arc<Entry<D>>>>,
    sweeper: Mutex<Option<Arc<Entry<D>>>>,
}

/// A compiled entry point, with the shape of its launches.
struct Entry<D: Driver> {
    function: D::Function,
    /// A power of two, as the fold of a reduction needs.
    lanes: usize,
    max_groups: usize,
}

struct GpuProgram<D: Driver> {
    driver: Arc<D>,
    kernel: Kernel,
    layout: Layout,
    entry: Entry<D>,
    /// The compactor for a kernel that both filters and emits columns, or the sweeper for one that
    /// groups.
    helper: Option<Arc<Entry<D>>>,
    info: DeviceInfo,
    residents: Residents<D>,
    /// The most rows in one launch: a multiple of [`ALIGN_ROWS`].
    launch_rows: usize,
    max_buffer_bytes: usize,
}

impl<D: Driver> Gpu<D> {
    pub fn new(driver: D, info: DeviceInfo) -> Self {
        let programs = Cache::new(CACHED_PROGRAMS);
        Self {
            driver: Arc::new(driver),
            info,
            programs,
            compactor: Mutex::new(None),
            sweeper: Mutex::new(None),
        }
    }

    fn entry(&self, source: &str) -> Result<Entry<D>> {
        let (function, max_lanes) = self.driver.compile(source)?;
        // 1,024 groups of 256 lanes about fill the largest GPUs. PoCL compiles a kernel a second
        // time for 65,535 lanes or more, and 128 groups are plenty for a CPU.
        let max_groups = if self.info.is_software { 128 } else { 1024 };
        Ok(Entry {
            function,
            lanes: 1 << max_lanes.clamp(1, MAX_LANES).ilog2(),
            max_groups,
        })
    }

    fn build(&self, kernel: &Kernel) -> Result<GpuProgram<D>> {
        let layout = Layout::of(kernel);
        let max_buffer_bytes = self
            .info
            .capabilities
            .max_buffer_bytes
            .min(MAX_BUFFER_BYTES) as usize;
        let row_bytes = layout.input_bits.div_ceil(8).max(layout.output_bytes + 1);
        let launch_rows = (max_buffer_bytes / row_bytes).min(MAX_LAUNCH_ROWS);
        if launch_rows < ALIGN_ROWS {
            return Err(DeviceError::Declined(format!(
                "rows of {row_bytes} bytes are too wide for the buffers of {}; use `--device cpu`",
                self.info.name
            )));
        }
        let helper = |slot, source: fn(_) -> String| {
            fill(slot, || self.entry(&source(D::API)).map(Arc::new)).map(Some)
        };
        let helper = match kernel.sink() {
            Sink::Emit(values) if kernel.reports_kept() && !values.is_empty() => {
                helper(&self.compactor, print::compactor)?
            }
            Sink::Group { .. } => helper(&self.sweeper, print::sweeper)?,
            _ => None,
        };
        Ok(GpuProgram {
            driver: self.driver.clone(),
            kernel: kernel.clone(),
            layout,
            entry: self.entry(&print::kernel(kernel, D::API, self.info.capabilities))?,
            helper,
            info: self.info.clone(),
            residents: Residents::new(),
            launch_rows: launch_rows / ALIGN_ROWS * ALIGN_ROWS,
            max_buffer_bytes,
        })
    }
}

impl<D: Driver> Device for Gpu<D> {
    fn name(&self) -> &str {
        &self.info.name
    }

    fn morsel_rows(&self) -> usize {
        MORSEL_ROWS
    }

    fn compile(&self, kernel: &Kernel) -> Result<Arc<dyn Program>> {
        // Before the cache, so that a declined kernel displaces no program.
        self.info.accept(kernel)?;
        Ok(self
            .programs
            .get(kernel, || self.build(kernel).map(Arc::new))?)
    }
}

impl<D: Driver> Program for GpuProgram<D> {
    fn start_with(
        self: Arc<Self>,
        arguments: &[Scalar],
        tables: &[Table],
    ) -> Result<Box<dyn Runner>> {
        if !self.kernel.takes(arguments, tables) {
            let message = "cannot start a kernel: the arguments do not have its types";
            return Err(DeviceError::Failed(message.to_owned()));
        }
        Ok(Box::new(GpuRunner::new(self, arguments, tables)?))
    }
}

impl<D: Driver> fmt::Debug for Gpu<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.info.name, self.info.model)
    }
}

impl<D: Driver> fmt::Debug for GpuProgram<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} program of {} instructions",
            D::API.name(),
            self.kernel.code().len()
        )
    }
}
