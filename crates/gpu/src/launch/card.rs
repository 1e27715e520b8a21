//! What all programs of one device share: its driver, its memory and its queues.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use manylane_kernel::{Column, DeviceError, Resident, RunStats};

use super::lists::Packed;
use super::pack::pack;
use super::pool::Pool;
use crate::driver::{Driver, Result};
use crate::layout::MAX_LANES;
use crate::memory::{Berth, ColumnCopy, MAX_BUFFER_BYTES, Memory, Shares};
use crate::sync::lock;
use crate::{DeviceInfo, Keep, Store};

/// How long the driver's word on free memory is relied on.
const FREE_MEMORY_AGE: Duration = Duration::from_secs(1);

static PROGRAMS_BUILT: AtomicU64 = AtomicU64::new(0);

/// The programs that this process has compiled for its GPUs, or loaded from the cache on disk.
pub fn programs_built() -> u64 {
    PROGRAMS_BUILT.load(Ordering::Relaxed)
}

pub struct Card<D: Driver> {
    pub(super) pool: Pool<D>,
    pub(super) memory: Arc<Memory>,
    pub(super) driver: Arc<D>,
    pub(super) info: DeviceInfo,
    pub(super) store: Store,
    /// The device, its driver and its compiler, as a key on disk.
    pub(super) identity: String,
    default_limit: Mutex<Option<(Instant, u64)>>,
}

/// A compiled entry point, with the shape of its launches.
pub struct Entry<D: Driver> {
    pub(super) function: D::Function,
    /// A power of two, as the fold of a reduction needs.
    pub(super) lanes: usize,
    pub(super) max_groups: usize,
}

impl<D: Driver> Card<D> {
    pub(super) fn new(driver: D, info: DeviceInfo, store: Store) -> Self {
        let DeviceInfo { vendor, model, .. } = &info;
        let (api, version, compiler) = (D::API.name(), &info.driver, driver.identity());
        Self {
            identity: format!("{api}\n{vendor}\n{model}\n{version}\n{compiler}"),
            pool: Pool::new(),
            memory: Arc::default(),
            driver: Arc::new(driver),
            info,
            store,
            default_limit: Mutex::default(),
        }
    }

    /// Compiles `source`, unless the cache on disk has an image of it that the driver takes.
    pub(super) fn entry(&self, source: &str) -> Result<Entry<D>> {
        PROGRAMS_BUILT.fetch_add(1, Ordering::Relaxed);
        let key = ["kernel", &self.identity, source];
        let cached = self.store.get(&key);
        let (function, max_lanes) = match cached.and_then(|image| self.driver.load(&image).ok()) {
            Some(loaded) => loaded,
            None => {
                let keep = |image: &[u8]| self.store.put(&key, image);
                let keep = self.store.is_enabled().then_some(&keep as _);
                self.driver.compile(source, keep)?
            }
        };
        // 1,024 groups of 256 lanes about fill the largest GPUs. PoCL compiles a kernel a second
        // time for 65,535 lanes or more, and 128 groups are plenty for a CPU.
        let max_groups = if self.info.is_software { 128 } else { 1024 };
        Ok(Entry {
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
            Some(free) => (free + self.memory.holdings().len_bytes) / 2,
            None => self.info.memory_bytes / 4,
        };
        known.get_or_insert_with(|| (Instant::now(), ask())).1
    }

    pub(super) fn buffer_bytes(&self, shares: Shares) -> usize {
        (self.info.capabilities.max_buffer_bytes / 8 * 8).min(shares.buffer_bytes as u64) as usize
    }

    pub(super) fn keep(
        &self,
        berth: &Arc<Berth>,
        keep: &Keep<'_>,
        stats: &mut RunStats,
    ) -> Result<Option<Resident>> {
        let _filling = lock(&berth.filling);
        if let Some(copy) = berth.get() {
            return Ok(Some(copy));
        }
        let (ty, rows, shares) = (keep.ty, keep.column.rows(), Shares::of(keep.limit_bytes));
        if !keep.column.fits(&[ty]) {
            let message = "cannot keep a column: it does not have its type";
            return Err(DeviceError::Failed(message.to_owned()));
        }
        let element = keep
            .column
            .chunks
            .first()
            .and_then(|chunk| match chunk.columns[0] {
                Column::Lists(lists) => Some(lists.element()),
                _ => None,
            });
        let lists = element.map(|_| Packed::of(keep.column, 0, 0..rows, 8 * rows));
        let len_bytes = lists
            .as_ref()
            .map_or(ty.len_bytes(rows), |lists| lists.end_bytes);
        let len_bytes = len_bytes.next_multiple_of(8).max(8);
        let claim = (len_bytes as u64 <= self.info.capabilities.max_buffer_bytes)
            .then(|| self.memory.claim_kept(len_bytes, shares, keep.since));
        let Some(claim) = claim.flatten() else {
            return Ok(None);
        };
        let write = |start: usize, words: &mut [u64]| {
            if let Some(lists) = &lists {
                return lists.write(start, words);
            }
            let [first, end] =
                [start, start + 8 * words.len()].map(|at| 8 * at / ty.bits() as usize);
            pack(keep.column, 0, ty, first..end.min(rows), words);
        };
        let allocation = self.with_workspace(shares, |w| w.upload_kept(claim, stats, write))?;
        let copy: Resident = Arc::new(ColumnCopy {
            allocation,
            ty,
            element,
            rows,
        });
        self.memory.fill(berth, copy.clone());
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
                Shares::least_limit(buffer_bytes).div_ceil(1024)
            ),
        })
    }

    /// What `resident` is, if it is on this device.
    pub(super) fn copy<'a>(&self, resident: &'a Resident) -> Option<&'a ColumnCopy<D>> {
        let copy: &ColumnCopy<D> = resident.downcast_ref()?;
        copy.allocation.claim.is_of(&self.memory).then_some(copy)
    }
}
