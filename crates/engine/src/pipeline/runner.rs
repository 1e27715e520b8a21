//! A worker's device, with the current kernel on it.
//!
//! A run on a GPU counts whole or not at all, and leaves nothing there. So after a failure the runner simply
//! falls back to the CPU, which repeats the run.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use datafusion::common::Result;
use manylane_common::lock;
use manylane_gpu::Accelerator;
use manylane_kernel::{Device, DeviceError, Groups, HeldGroups, Morsel, Outcome, RunStats, Runner};
use manylane_placement::{DeviceId, Placement};

use super::worker::BoundKernel;
use crate::device::column_cache::ColumnCache;
use crate::error::fatal;
use crate::metrics::{DeviceMetrics, Usage};

/// What the runners of one partition share.
#[derive(Clone)]
pub(super) struct PartitionContext {
    pub placement: Placement,
    pub device_metrics: Arc<DeviceMetrics>,
    usage: Arc<Mutex<Usage>>,
    started: Instant,
}

impl PartitionContext {
    pub(super) fn new(placement: &Placement, device_metrics: &Arc<DeviceMetrics>) -> Self {
        Self {
            placement: placement.clone(),
            device_metrics: device_metrics.clone(),
            usage: device_metrics.add_worker(),
            started: Instant::now(),
        }
    }
}

/// Why a runner has left its GPU.
#[derive(Debug)]
pub(super) enum FallbackReason {
    /// Under `auto`, no row waits for a compiler.
    NotCompiled,
    Error(DeviceError),
}

pub(super) struct DeviceRunner {
    pub device: DeviceId,
    /// Once it is open, with the limit on its memory.
    gpu: Option<(Arc<dyn Accelerator>, u64)>,
    runner: Option<Box<dyn Runner>>,
    /// These three are for the owner to take.
    pub fallback: Option<FallbackReason>,
    pub compile_time: Duration,
    pub copied_bytes: u64,
    partition_context: PartitionContext,
}

impl DeviceRunner {
    pub(super) fn new(device: DeviceId, partition_context: &PartitionContext) -> Self {
        Self {
            device,
            gpu: None,
            runner: None,
            fallback: None,
            compile_time: Duration::ZERO,
            copied_bytes: 0,
            partition_context: partition_context.clone(),
        }
    }

    /// The groups that the CPU holds. No other device does.
    pub(super) fn held(&self) -> HeldGroups {
        let held = self.runner.as_ref().map(|runner| runner.held());
        held.unwrap_or_default()
    }

    pub(super) fn flush(&mut self) -> Option<Groups> {
        self.runner.as_mut()?.flush()
    }

    /// Forgets the current kernel.
    pub(super) fn clear(&mut self) {
        self.runner = None;
    }

    /// Moves to the CPU, if the placement lets that take over.
    pub(super) fn fall_back(&mut self, fallback: FallbackReason) -> Result<()> {
        match fallback {
            FallbackReason::Error(error)
                if self.device == DeviceId::CPU || !self.partition_context.placement.has_cpu() =>
            {
                Err(fatal(&self.partition_context.placement, error))
            }
            fallback => {
                (self.device, self.gpu, self.runner) = (DeviceId::CPU, None, None);
                self.fallback = Some(fallback);
                Ok(())
            }
        }
    }

    /// Puts the kernel on a GPU, or else moves to the CPU.
    pub(super) fn start(&mut self, bound: &BoundKernel) -> Result<()> {
        if self.runner.is_some() || self.device == DeviceId::CPU {
            return Ok(());
        }
        let (started, placement) = (Instant::now(), &self.partition_context.placement);
        let runner = placement
            .registry
            .open(self.device)
            .map_err(FallbackReason::Error)
            .and_then(|gpu| {
                if placement.is_auto && !gpu.is_compiled(&bound.0.kernel) {
                    return Err(FallbackReason::NotCompiled);
                }
                let limit_bytes = gpu.limit(placement.gpu_memory);
                let mut runner = runner(&*gpu, bound).map_err(FallbackReason::Error)?;
                runner.limit_memory(limit_bytes);
                Ok((runner, (gpu, limit_bytes)))
            });
        match runner {
            Ok((runner, gpu)) => (self.runner, self.gpu) = (Some(runner), Some(gpu)),
            Err(fallback) => return self.fall_back(fallback),
        }
        self.note_start(bound, started);
        Ok(())
    }

    fn note_start(&mut self, bound: &BoundKernel, started: Instant) {
        let elapsed = started.elapsed();
        self.compile_time += elapsed;
        let mut usage = lock(&self.partition_context.usage);
        usage.compile_time = usage.compile_time.max(self.compile_time);
        drop(usage);
        self.partition_context
            .device_metrics
            .note_kernel(&bound.0.kernel);
    }

    /// What finds and makes the GPU's copies, if it may have any.
    pub(super) fn cache(&self) -> Option<ColumnCache<'_>> {
        let (placement, (gpu, limit_bytes)) =
            (&self.partition_context.placement, self.gpu.as_ref()?);
        ColumnCache::of(
            placement,
            (&**gpu, *limit_bytes),
            self.device,
            self.partition_context.started,
        )
    }

    pub(super) fn run(
        &mut self,
        bound: &BoundKernel,
        morsel: &Morsel<'_>,
    ) -> Result<Outcome, DeviceError> {
        let runner = match self.runner.take() {
            Some(runner) => runner,
            None => {
                let started = Instant::now();
                let runner = runner(&self.partition_context.placement.cpu, bound)?;
                self.note_start(bound, started);
                runner
            }
        };
        let mut stats = RunStats::default();
        let outcome = self.runner.insert(runner).run(morsel, &mut stats)?;
        let rows = match outcome {
            Outcome::Stopped(_, rest) => rest.row,
            _ => morsel.rows(),
        };
        self.copied_bytes += stats.bytes_uploaded + stats.bytes_downloaded;
        self.count(rows, &stats);
        Ok(outcome)
    }

    pub(super) fn count(&self, rows: usize, stats: &RunStats) {
        if rows > 0 || *stats != RunStats::default() {
            lock(&self.partition_context.usage).record(self.device, rows, stats);
        }
    }
}

pub(super) fn runner(
    device: &dyn Device,
    bound: &BoundKernel,
) -> Result<Box<dyn Runner>, DeviceError> {
    let (lowering, tables) = bound;
    (device.compile(&lowering.kernel)?).start_with(&lowering.arguments, tables)
}
