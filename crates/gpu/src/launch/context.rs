//! What all programs of one device share: its driver, its memory and its queues.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use manylane_kernel::{Column, DeviceError, Resident, RunStats};

use super::lists::PackedLists;
use super::pack::pack;
use super::pool::Pool;
use crate::driver::{Driver, Result};
use crate::layout::MAX_LANES;
use crate::memory::{CacheEntry, ColumnCopy, MAX_BUFFER_BYTES, MemoryBudget, MemoryTracker};
use crate::sync::lock;
use crate::{CacheRequest, DeviceInfo, DiskCache};

/// How long the driver's figure for free memory is cached.
const FREE_MEMORY_AGE: Duration = Duration::from_secs(1);

static PROGRAMS_BUILT: AtomicU64 = AtomicU64::new(0);

/// The programs that this process has compiled for its GPUs, or loaded from the cache on disk.
pub fn programs_built() -> u64 {
    PROGRAMS_BUILT.load(Ordering::Relaxed)
}

pub struct DeviceContext<D: Driver> {
    pub(super) pool: Pool<D>,
    pub(super) memory: Arc<MemoryTracker>,
    pub(super) driver: Arc<D>,
    pub(super) info: DeviceInfo,
    pub(super) disk_cache: DiskCache,
    /// The device, its driver and its compiler, as a key on disk.
    pub(super) identity: String,
    default_limit: Mutex<Option<(Instant, u64)>>,
}

/// A compiled entry point, with the shape of its launches.
pub struct EntryPoint<D: Driver> {
    pub(super) function: D::Function,
    /// A power of two, as the fold of a reduction needs.
    pub(super) lanes: usize,
    pub(super) max_groups: usize,
}

impl<D: Driver> DeviceContext<D> {
    pub(super) fn new(driver: D, info: DeviceInfo, disk_cache: DiskCache) -> Self {
        let DeviceInfo { vendor, model, .. } = &info;
        let (api, version, compiler) = (D::API.name(), &info.driver, driver.identity());
        Self {
            identity: format!("{api}\n{vendor}\n{model}\n{version}\n{compiler}"),
            pool: Pool::new(),
            memory: Arc::default(),
            driver: Arc::new(driver),
            info,
            disk_cache,
            default_limit: Mutex::default(),
        }
    }

    /// Compiles `source`, unless the cache on disk has an image of it that the driver takes.
    pub(super) fn entry(&self, source: &str) -> Result<EntryPoint<D>> {
        PROGRAMS_BUILT.fetch_add(1, Ordering::Relaxed);
        let key = ["kernel", &self.identity, source];
        let cached = self.disk_cache.get(&key);
        let (function, max_lanes) = match cached.and_then(|image| self.driver.load(&image).ok()) {
            Some(loaded) => loaded,
            None => {
                let save = |image: &[u8]| self.disk_cache.put(&key, image);
                let save = self.disk_cache.is_enabled().then_some(&save as _);
                self.driver.compile(source, save)?
            }
        };
        // 1,024 groups of 256 lanes about fill the largest GPUs. PoCL compiles a kernel a second
        // time for 65,535 lanes or more, and 128 groups are plenty for a CPU.
        let max_groups = if self.info.is_software { 128 } else { 1024 };
        Ok(EntryPoint {
            function,
            lanes: 1 << max_lanes.clamp(1, MAX_LANES).ilog2(),
            max_groups,
        })
    }

    /// Half of what other processes leave free, or a quarter of all if the driver does not say.
    pub(super) fn default_limit(&self) -> u64 {
        let mut known = lock(&self.default_limit);
        known.take_if(|(asked, _)| asked.elapsed() > FREE_MEMORY_AGE);
        let ask = || match self.driver.free_bytes() {
            Some(free) => (free + self.memory.usage().len_bytes) / 2,
            None => self.info.memory_bytes / 4,
        };
        known.get_or_insert_with(|| (Instant::now(), ask())).1
    }

    pub(super) fn buffer_bytes(&self, budget: MemoryBudget) -> usize {
        (self.info.capabilities.max_buffer_bytes / 8 * 8).min(budget.buffer_bytes as u64) as usize
    }

    pub(super) fn cache_column(
        &self,
        entry: &Arc<CacheEntry>,
        request: &CacheRequest<'_>,
        stats: &mut RunStats,
    ) -> Result<Option<Resident>> {
        let _uploading = lock(&entry.uploading);
        if let Some(copy) = entry.get() {
            return Ok(Some(copy));
        }
        let (ty, rows, budget) = (
            request.ty,
            request.column.rows(),
            MemoryBudget::of(request.limit_bytes),
        );
        if !request.column.fits(&[ty]) {
            let message = "cannot keep a column: it does not have its type";
            return Err(DeviceError::Failed(message.to_owned()));
        }
        let element = request
            .column
            .chunks
            .first()
            .and_then(|chunk| match chunk.columns[0] {
                Column::Lists(lists) => Some(lists.element()),
                _ => None,
            });
        let lists = element.map(|_| PackedLists::of(request.column, 0, 0..rows, 8 * rows));
        let len_bytes = lists
            .as_ref()
            .map_or(ty.len_bytes(rows), |lists| lists.end_bytes);
        let len_bytes = len_bytes.next_multiple_of(8).max(8);
        let reservation =
            (len_bytes as u64 <= self.info.capabilities.max_buffer_bytes).then(|| {
                self.memory
                    .reserve_resident(len_bytes, budget, request.since)
            });
        let Some(reservation) = reservation.flatten() else {
            return Ok(None);
        };
        let write = |start: usize, words: &mut [u64]| {
            if let Some(lists) = &lists {
                return lists.write(start, words);
            }
            let [first, end] =
                [start, start + 8 * words.len()].map(|at| 8 * at / ty.bits() as usize);
            pack(request.column, 0, ty, first..end.min(rows), words);
        };
        let allocation =
            self.with_workspace(budget, |w| w.upload_resident(reservation, stats, write))?;
        let copy: Resident = Arc::new(ColumnCopy {
            allocation,
            ty,
            element,
            rows,
        });
        self.memory.insert(entry, copy.clone());
        Ok(Some(copy))
    }

    /// The error for a query that needs buffers of so many bytes.
    pub(super) fn too_small(&self, buffer_bytes: usize) -> DeviceError {
        let name = &self.info.name;
        DeviceError::Declined(match buffer_bytes as u64 > MAX_BUFFER_BYTES {
            true => format!(
                "{name} has too little room for this query, whose rows are too wide for any GPU"
            ),
            false => format!(
                "{name} has too little room for this query; raise `--gpu-memory` to at least {}KB",
                MemoryBudget::least_limit(buffer_bytes).div_ceil(1024)
            ),
        })
    }

    /// What `resident` is, if it is on this device.
    pub(super) fn copy<'a>(&self, resident: &'a Resident) -> Option<&'a ColumnCopy<D>> {
        let copy: &ColumnCopy<D> = resident.downcast_ref()?;
        copy.allocation
            .reservation
            .is_of(&self.memory)
            .then_some(copy)
    }
}
