//! The launcher: [`Device`], [`Program`] and `Runner` over any [`Driver`].
//!
//! A device keeps its compiled programs, and a pool of queues with their buffers. Each run borrows one,
//! so the copies and kernels of several runs overlap.

mod bits;
mod cache;
mod context;
mod emit;
mod group;
mod lists;
mod measure;
mod ordered;
mod pack;
mod pool;
mod repeat;
mod runner;
mod tables;
mod vector;
mod workspace;

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use manylane_kernel::ordered::Primitives;
use manylane_kernel::vector::{ListType, Vectors};
use manylane_kernel::{
    Device, DeviceError, Kernel, Program, Resident, RunStats, Runner, Scalar, Sink, Table,
};

use crate::driver::{Driver, Result};
use crate::layout::{ALIGN_ROWS, Layout};
use crate::memory::{CacheEntry, MemoryUsage};
use crate::self_test::{check_primitives, check_vectors};
use crate::sync::get_or_try_init;
use crate::{Accelerator, CacheRequest, DeviceInfo, DiskCache, Profile, print};
use cache::Cache;
pub use context::programs_built;
use context::{DeviceContext, EntryPoint};
use ordered::{GpuPrimitives, Programs};
use runner::GpuRunner;
use tables::UploadedTables;
use vector::GpuVectors;

const MORSEL_ROWS: usize = 1 << 20;

/// The most rows in one launch if any column is uploaded for it, and if none is.
pub const MAX_LAUNCH_ROWS: usize = 1 << 21;
const MAX_RESIDENT_LAUNCH_ROWS: usize = 1 << 24;

/// The most operations in one launch, which keeps it short on a GPU that drives a display.
const MAX_LAUNCH_OPERATIONS: f64 = 4e9;

/// The most programs that a device keeps. One that is in use outlives its place.
pub const CACHED_PROGRAMS: usize = 128;

/// An open device.
pub struct Gpu<D: Driver> {
    programs: Cache<Kernel, Arc<GpuProgram<D>>>,
    /// Each is compiled with the first program that needs it.
    compactor: Mutex<Option<Arc<EntryPoint<D>>>>,
    sweeper: Mutex<Option<Arc<EntryPoint<D>>>>,
    ordered: Arc<Programs<D>>,
    /// Whether the primitives have passed their self-test.
    self_tested: Mutex<Option<()>>,
    /// The programs for vectors, once they have passed theirs.
    vectors: Mutex<Option<Arc<vector::Programs<D>>>>,
    context: Arc<DeviceContext<D>>,
    /// What it took to open.
    open_time: Duration,
}

struct GpuProgram<D: Driver> {
    kernel: Kernel,
    layout: Layout,
    operations: f64,
    entry: EntryPoint<D>,
    /// The compactor for a kernel that both filters and emits columns, or the sweeper for one that
    /// groups.
    helper: Option<Arc<EntryPoint<D>>>,
    tables: UploadedTables<D>,
    context: Arc<DeviceContext<D>>,
}

impl<D: Driver> Gpu<D> {
    pub fn new(driver: D, info: DeviceInfo, disk_cache: DiskCache) -> Self {
        Self {
            programs: Cache::new(CACHED_PROGRAMS),
            compactor: Mutex::new(None),
            sweeper: Mutex::new(None),
            ordered: Arc::new(Programs::new()),
            self_tested: Mutex::new(None),
            vectors: Mutex::new(None),
            context: Arc::new(DeviceContext::new(driver, info, disk_cache)),
            open_time: Duration::ZERO,
        }
    }

    /// Opens a device with `open`, which is timed.
    pub fn open(
        open: impl FnOnce() -> Result<D>,
        info: DeviceInfo,
        disk_cache: DiskCache,
    ) -> Result<Self> {
        let started = Instant::now();
        let driver = open()?;
        Ok(Self {
            open_time: started.elapsed(),
            ..Self::new(driver, info, disk_cache)
        })
    }

    fn build(&self, kernel: &Kernel) -> Result<GpuProgram<D>> {
        let context = &self.context;
        let helper = |slot, source: fn(_) -> String| {
            get_or_try_init(slot, || context.entry(&source(D::API)).map(Arc::new)).map(Some)
        };
        let helper = match kernel.sink() {
            Sink::Emit(values) if kernel.reports_kept() && !values.is_empty() => {
                helper(&self.compactor, print::compactor)?
            }
            Sink::Group { .. } => helper(&self.sweeper, print::sweeper)?,
            _ => None,
        };
        Ok(GpuProgram {
            kernel: kernel.clone(),
            layout: Layout::of(kernel),
            operations: kernel.cost().operations(),
            entry: context.entry(&print::kernel(kernel, D::API, context.info.capabilities))?,
            helper,
            tables: UploadedTables::new(),
            context: context.clone(),
        })
    }
}

impl<D: Driver> GpuProgram<D> {
    fn list(&self, column: usize) -> Option<ListType> {
        let mut lists = self.kernel.lists().iter();
        lists.find(|(own, _)| *own == column).map(|&(_, ty)| ty)
    }

    /// The most rows in one launch, a multiple of [`ALIGN_ROWS`], if each uploads `input_bits`.
    fn launch_rows(&self, buffer_bytes: usize, input_bits: usize) -> Result<usize> {
        let output_bytes = match self.kernel.sink() {
            // A kernel that repeats rows also has a word for each, twice over.
            Sink::Emit(_) if self.kernel.repeats() => self.layout.output_bytes.max(16),
            Sink::Emit(_) => self.layout.output_bytes + 1,
            _ => 1,
        };
        let row_bytes = input_bits.div_ceil(8).max(output_bytes);
        if buffer_bytes / row_bytes < ALIGN_ROWS {
            return Err(self.context.too_small(row_bytes * ALIGN_ROWS));
        }
        let most = match input_bits {
            0 => MAX_RESIDENT_LAUNCH_ROWS,
            _ => MAX_LAUNCH_ROWS,
        };
        let short_enough = (MAX_LAUNCH_OPERATIONS / self.operations) as usize;
        Ok((buffer_bytes / row_bytes)
            .min(most)
            .min(short_enough)
            .max(ALIGN_ROWS)
            / ALIGN_ROWS
            * ALIGN_ROWS)
    }
}

impl<D: Driver> Device for Gpu<D> {
    fn name(&self) -> &str {
        &self.context.info.name
    }

    fn morsel_rows(&self) -> usize {
        MORSEL_ROWS
    }

    fn compile(&self, kernel: &Kernel) -> Result<Arc<dyn Program>> {
        // Before the cache, so that a declined kernel displaces no program.
        self.context.info.accept(kernel)?;
        Ok(self
            .programs
            .get(kernel, || self.build(kernel).map(Arc::new))?)
    }
}

impl<D: Driver> Accelerator for Gpu<D> {
    fn info(&self) -> &DeviceInfo {
        &self.context.info
    }

    fn identity(&self) -> &str {
        &self.context.identity
    }

    fn is_compiled(&self, kernel: &Kernel) -> bool {
        self.programs.has(kernel)
    }

    fn limit(&self, wanted_bytes: Option<u64>) -> u64 {
        let limit = wanted_bytes.unwrap_or_else(|| self.context.default_limit());
        limit.min(self.context.info.memory_bytes)
    }

    fn primitives(&self, limit_bytes: u64) -> Result<Arc<dyn Primitives>> {
        let primitives = GpuPrimitives::new(&self.context, &self.ordered, limit_bytes)?;
        get_or_try_init(&self.self_tested, || {
            check_primitives(self, &primitives, &self.context.disk_cache)
        })?;
        Ok(Arc::new(primitives))
    }

    fn vectors(&self, limit_bytes: u64) -> Result<Arc<dyn Vectors>> {
        let programs = get_or_try_init(&self.vectors, || {
            let programs = Arc::new(Cache::new(CACHED_PROGRAMS));
            check_vectors(
                self,
                &GpuVectors::new(&self.context, &programs, limit_bytes),
                &self.context.disk_cache,
            )?;
            Ok(programs)
        })?;
        Ok(Arc::new(GpuVectors::new(
            &self.context,
            &programs,
            limit_bytes,
        )))
    }

    fn memory_usage(&self) -> MemoryUsage {
        self.context.memory.usage()
    }

    fn cache_column(
        &self,
        entry: &Arc<CacheEntry>,
        request: &CacheRequest<'_>,
        stats: &mut RunStats,
    ) -> Result<Option<Resident>> {
        self.context.cache_column(entry, request, stats)
    }

    fn release(&self) {
        self.context.release();
    }

    fn measure(&self, limit_bytes: u64) -> Result<Profile> {
        self.measure_within(limit_bytes)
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
        Ok(Box::new(GpuRunner::new(self, arguments, tables)))
    }
}

impl<D: Driver> fmt::Debug for Gpu<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} ({})",
            self.context.info.name, self.context.info.model
        )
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
