//! A warm-up gets a GPU ready for a kernel. Each runs on a thread of its own, and may outlast its query.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use manylane_common::lock;
use manylane_kernel::{DeviceError, RunStats};
use manylane_placement::{
    DeviceId, DeviceRegistry, KeepOnGpu, Placement, Readiness, RuntimeStatistics,
};

use crate::device::background::spawn;
use crate::device::column_cache::ColumnCache;
use crate::pipeline::sample::KernelSample;
use crate::table::segment::Segment;

pub(super) struct WarmUp {
    pub placement: Placement,
    pub statistics: Arc<Mutex<RuntimeStatistics>>,
}

/// Keeps a kernel off a GPU that has declined it, and all kernels off one that has failed.
pub(super) fn exclude(
    registry: &DeviceRegistry,
    statistics: &mut RuntimeStatistics,
    device: DeviceId,
    error: &DeviceError,
) {
    match (error, statistics.gpus.get_mut(&device)) {
        (DeviceError::Declined(why), Some(record)) => {
            record.refusal = Some((Instant::now(), why.clone()));
        }
        _ => registry.fail(device, error),
    }
}

impl WarmUp {
    /// Opens `device`, compiles for it, and uploads as many of `segments` as there is room for. `statistics`
    /// are this warm-up's, which the caller has locked.
    pub(super) fn prepare(
        self,
        statistics: &mut RuntimeStatistics,
        device: DeviceId,
        sample: Arc<KernelSample>,
        segments: Vec<Segment>,
    ) {
        let Some(record) = statistics.gpus.get_mut(&device) else {
            return;
        };
        let (is_cold, caches) = (record.readiness == Readiness::Cold, !segments.is_empty());
        let work = move || {
            let result = self.run(device, sample, is_cold, segments);
            let mut statistics = lock(&self.statistics);
            if let Some(record) = statistics.gpus.get_mut(&device) {
                record.is_caching = false;
                if is_cold && record.readiness == Readiness::Preparing {
                    record.readiness = Readiness::Cold;
                }
            }
            if let Err(error) = result {
                exclude(&self.placement.registry, &mut statistics, device, &error);
                drop(statistics);
                if !matches!(error, DeviceError::Declined(_)) {
                    self.placement
                        .warn(&format!("auto leaves out {device}: {error}"));
                }
            }
        };
        if spawn(work) {
            record.is_caching = caches;
            record.readiness = if is_cold {
                Readiness::Preparing
            } else {
                record.readiness
            };
        }
    }

    fn run(
        &self,
        device: DeviceId,
        sample: Arc<KernelSample>,
        is_cold: bool,
        segments: Vec<Segment>,
    ) -> Result<(), DeviceError> {
        let (since, shape) = (Instant::now(), sample.shape.clone());
        let gpu =
            (self.placement.registry).open_and_calibrate(device, self.placement.gpu_memory)?;
        let limit_bytes = gpu.limit(self.placement.gpu_memory);
        if is_cold {
            sample.warm_up(&*gpu, limit_bytes)?;
            let mut statistics = lock(&self.statistics);
            statistics.set_shape(Some(shape.clone()));
            statistics.gpus.entry(device).or_default().readiness = Readiness::Ready;
        }
        drop(sample);
        let cache = ColumnCache {
            gpu: &*gpu,
            device,
            limit_bytes,
            since,
            uploads: KeepOnGpu::Always,
        };
        // What is there already counts as used, so that the rest does not evict it.
        let parts = || {
            let of_segment = |segment| shape.keepable.iter().map(move |&part| (segment, part));
            segments.iter().flat_map(of_segment)
        };
        parts().for_each(|(segment, part)| drop(segment.cache_entry(part, device).get()));
        for (segment, part) in parts() {
            if cache
                .copy(segment, part, &mut RunStats::default())?
                .is_none()
            {
                break;
            }
        }
        Ok(())
    }
}
