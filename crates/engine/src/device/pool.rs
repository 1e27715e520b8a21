//! Gives a sort or a window the [`Primitives`] of the devices that are named, and work on vectors their [`Vectors`].
//!
//! Work comes in pieces, which take the devices in turn. A primitive leaves nothing on a GPU, so after a
//! failure the CPU repeats that call and does the rest.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use datafusion::arrow::array::{Array, ArrayRef, UInt32Array};
use datafusion::arrow::buffer::{BooleanBuffer, MutableBuffer, NullBuffer};
use datafusion::arrow::compute::take;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use datafusion::physical_plan::metrics::Time;
use futures::{Stream, StreamExt};
use manylane_common::batch::bytes;
use manylane_common::lock;
use manylane_common::task::spawn;
use manylane_kernel::ordered::{Combine, Frames, Primitives};
use manylane_kernel::vector::Vectors;
use manylane_kernel::{DeviceError, Resident, RunStats};
use manylane_placement::{DeviceId, Placement};

use super::column_cache::{ColumnCache, SegmentRows};
use crate::batch::arrays::array;
use crate::error::fatal;
use crate::metrics::{DeviceMetrics, Usage};

#[derive(Clone)]
pub(crate) struct DevicePool(Arc<DevicePoolState>);

struct DevicePoolState {
    placement: Placement,
    device_metrics: Arc<DeviceMetrics>,
    usage: Arc<Mutex<Usage>>,
    next_device: AtomicUsize,
    started: Instant,
    compute_time: Time,
}

impl DevicePoolState {
    /// Lets the CPU take over from `device`, if the placement has it.
    fn survive(&self, device: DeviceId, error: DeviceError) -> Result<()> {
        if !self.placement.has_cpu() {
            return Err(fatal(&self.placement, error));
        }
        if self.placement.is_auto && !matches!(error, DeviceError::Declined(_)) {
            self.placement.registry.fail(device, &error);
        }
        self.device_metrics
            .note_failure(&self.placement, device, &error);
        Ok(())
    }
}

impl DevicePool {
    pub(crate) fn new(
        placement: &Placement,
        device_metrics: &Arc<DeviceMetrics>,
        compute_time: &Time,
    ) -> Self {
        Self(Arc::new(DevicePoolState {
            placement: placement.clone(),
            device_metrics: device_metrics.clone(),
            usage: device_metrics.add_worker(),
            next_device: AtomicUsize::new(0),
            started: Instant::now(),
            compute_time: compute_time.clone(),
        }))
    }

    pub(crate) fn has_gpu(&self) -> bool {
        self.0.placement.devices != [DeviceId::CPU]
    }

    /// A pool that shares these metrics, and has only the CPU.
    pub(crate) fn on_cpu(&self) -> Self {
        let placement = Placement {
            devices: vec![DeviceId::CPU],
            ..self.0.placement.clone()
        };
        Self::new(&placement, &self.0.device_metrics, &self.0.compute_time)
    }

    /// The CPU, for work that is too small to count.
    pub(crate) fn host(&self) -> DeviceLease {
        self.lease(DeviceId::CPU)
    }

    fn lease(&self, device: DeviceId) -> DeviceLease {
        DeviceLease {
            pool: self.clone(),
            device,
            gpu: None,
            stats: None,
            rows: 0,
        }
    }

    /// Does one piece of work: in place for the CPU, and for a GPU on a thread that may block.
    pub(crate) async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce(&mut DeviceLease) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (devices, next_device) = (&self.0.placement.devices, &self.0.next_device);
        let device = devices[next_device.fetch_add(1, Ordering::Relaxed) % devices.len()];
        self.run_on(device, work).await
    }

    /// The same on a device of the caller's choice, unless that has failed.
    pub(crate) async fn run_on<T: Send + 'static>(
        self,
        device: DeviceId,
        work: impl FnOnce(&mut DeviceLease) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let device = Some(device).filter(|&device| !self.0.device_metrics.has_failed(device));
        let device = device.unwrap_or(DeviceId::CPU);
        let work = move || {
            let _timer = self.0.compute_time.timer();
            let mut lease = self.lease(device);
            let result = work(&mut lease)?;
            if let Some(stats) = &lease.stats {
                lock(&self.0.usage).record(lease.device, lease.rows, stats);
            }
            Ok(result)
        };
        if device == DeviceId::CPU {
            tokio::task::consume_budget().await;
            return work();
        }
        let ended = SpawnedTask::spawn_blocking(work).join_unwind().await;
        ended.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
    }

    /// The result of `work` on each of `items`, in order. Up to `at_once` are under way.
    pub(crate) fn map<I, T, F>(
        &self,
        items: Vec<I>,
        at_once: usize,
        work: F,
    ) -> impl Stream<Item = Result<T>> + Send + use<I, T, F>
    where
        I: Send + 'static,
        T: Send + 'static,
        F: Fn(&mut DeviceLease, I) -> Result<T> + Send + Sync + 'static,
    {
        let (pool, work, at_once) = (self.clone(), Arc::new(work), at_once.min(items.len()));
        let start = move |item| {
            let work = work.clone();
            let piece = pool.clone().run(move |lease| work(lease, item));
            async move {
                match at_once {
                    1 => piece.await,
                    _ => spawn(piece).await,
                }
            }
        };
        (futures::stream::iter(items).map(start)).buffered(at_once.max(1))
    }
}

/// A device, for one piece of work.
pub(crate) struct DeviceLease {
    pool: DevicePool,
    device: DeviceId,
    gpu: Option<Arc<dyn Primitives>>,
    /// Absent until a primitive has run.
    stats: Option<RunStats>,
    /// The rows to count for the device, if one does.
    pub rows: usize,
}

impl DeviceLease {
    fn with<T>(
        &mut self,
        mut call: impl FnMut(&dyn Primitives, &mut RunStats) -> Result<T, DeviceError>,
    ) -> Result<T> {
        let (shared, stats) = (&self.pool.0, self.stats.get_or_insert_default());
        let placement = &shared.placement;
        if self.device != DeviceId::CPU {
            let open = || {
                let (started, gpu) = (Instant::now(), placement.registry.open(self.device)?);
                let primitives = gpu.primitives(gpu.limit(placement.gpu_memory))?;
                let mut usage = lock(&shared.usage);
                usage.compile_time = usage.compile_time.max(started.elapsed());
                Ok(primitives)
            };
            let gpu = self.gpu.take().map_or_else(open, Ok);
            match gpu.and_then(|gpu| call(&**self.gpu.insert(gpu), stats)) {
                Ok(result) => return Ok(result),
                Err(error) => shared.survive(self.device, error)?,
            }
            (self.device, self.gpu) = (DeviceId::CPU, None);
        }
        call(&placement.cpu, stats).map_err(|error| fatal(placement, error))
    }

    pub(crate) fn device(&self) -> DeviceId {
        self.device
    }

    /// Makes one call on vectors. If they are a table's, `stored` says where, and `call` may be given a copy.
    pub(crate) fn vectors<T>(
        &mut self,
        stored: Option<SegmentRows<'_>>,
        call: impl Fn(&dyn Vectors, Option<(&Resident, usize)>, &mut RunStats) -> Result<T, DeviceError>,
    ) -> Result<T> {
        let (shared, stats) = (&self.pool.0, self.stats.get_or_insert_default());
        let placement = &shared.placement;
        if self.device != DeviceId::CPU {
            let mut on_gpu = || {
                let (started, gpu) = (Instant::now(), placement.registry.open(self.device)?);
                let limit_bytes = gpu.limit(placement.gpu_memory);
                let vectors = gpu.vectors(limit_bytes)?;
                let mut usage = lock(&shared.usage);
                usage.compile_time = usage.compile_time.max(started.elapsed());
                drop(usage);
                let cache =
                    ColumnCache::of(placement, (&*gpu, limit_bytes), self.device, shared.started);
                let copy = cache
                    .zip(stored)
                    .map(|(cache, at)| cache.copy(at.segment, at.part, stats));
                let copy = copy.transpose()?.flatten();
                call(&*vectors, copy.as_ref().zip(stored.map(|at| at.row)), stats)
            };
            match on_gpu() {
                Ok(result) => return Ok(result),
                Err(error) => shared.survive(self.device, error)?,
            }
            self.device = DeviceId::CPU;
        }
        call(&placement.cpu, None, stats).map_err(|error| fatal(placement, error))
    }

    /// The same for `rows` that no GPU can take.
    pub(crate) fn vectors_on_cpu<T>(
        &mut self,
        rows: usize,
        call: impl Fn(&dyn Vectors, Option<(&Resident, usize)>, &mut RunStats) -> Result<T, DeviceError>,
    ) -> Result<T> {
        if self.device == DeviceId::CPU {
            return self.vectors(None, call);
        }
        let mut host = self.pool.host();
        let result = host.vectors(None, call)?;
        lock(&self.pool.0.usage).record(DeviceId::CPU, rows, &host.stats.unwrap_or_default());
        Ok(result)
    }

    pub(crate) fn partition(&mut self, parts: &[u16]) -> Result<Vec<u32>> {
        self.with(|device, stats| device.partition(parts, stats))
    }

    pub(crate) fn sort(&mut self, keys: &[&[u64]]) -> Result<Vec<u32>> {
        self.with(|device, stats| device.sort(keys, stats))
    }

    pub(crate) fn scan(
        &mut self,
        how: Combine,
        states: &[u64],
        heads: &[bool],
    ) -> Result<Vec<u64>> {
        self.with(|device, stats| device.scan(how, states, heads, stats))
    }

    pub(crate) fn fold(
        &mut self,
        how: Combine,
        states: &[u64],
        frames: &Frames,
    ) -> Result<Vec<u64>> {
        self.with(|device, stats| device.fold(how, states, frames, stats))
    }

    /// The values of `column` at `rows`. The host fetches bits, and values of no fixed width.
    pub(crate) fn gather(&mut self, column: &ArrayRef, rows: &UInt32Array) -> Result<ArrayRef> {
        let (Some(width), Some(values)) = (column.data_type().primitive_width(), bytes(column))
        else {
            return Ok(take(column, rows, None)?);
        };
        let (places, mut to) = (
            rows.values(),
            MutableBuffer::from_len_zeroed(rows.len() * width),
        );
        self.with(|device, stats| device.gather(width, values, places, &mut to, stats))?;
        let nulls = column.nulls().filter(|nulls| nulls.null_count() > 0);
        let nulls = nulls.map(|nulls| {
            BooleanBuffer::collect_bool(places.len(), |at| nulls.is_valid(places[at] as usize))
        });
        let nulls = NullBuffer::union(nulls.map(NullBuffer::new).as_ref(), rows.nulls());
        array(column.data_type(), to.into(), nulls, rows.len())
    }
}
