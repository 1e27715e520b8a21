//! Memory accounting for a device, and its LRU cache of resident columns.
//!
//! A limit is [split](MemoryBudget). The queues' buffers keep to their part by their number and size.
//! Columns and joins' tables take the rest, from which the column used least recently is evicted first.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use manylane_kernel::vector::Element;
use manylane_kernel::{Resident, Type};

use crate::driver::{Driver, Result};
use crate::sync::lock;

/// With eight queues, as many threads pack at once, which it takes to fill a PCIe 5 link.
const MAX_QUEUES: u64 = 8;

/// A queue's buffers, the size below which fewer queues are better, and the largest size, so that a
/// kernel with hundreds of columns does not pin gigabytes.
const BUFFERS: u64 = 4;
const GOOD_BUFFER_BYTES: u64 = 4 << 20;
pub const MAX_BUFFER_BYTES: u64 = 64 << 20;

/// How a limit on a device's memory is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryBudget {
    /// The morsels that can be on the device at once.
    pub queues: usize,
    /// The size of each buffer of a queue.
    pub buffer_bytes: usize,
    /// The room for resident columns and the tables of joins.
    pub resident_bytes: u64,
}

impl MemoryBudget {
    /// The least limit that has buffers of this size.
    pub(crate) fn least_limit(buffer_bytes: usize) -> u64 {
        let queues = if buffer_bytes as u64 > GOOD_BUFFER_BYTES {
            MAX_QUEUES
        } else {
            2
        };
        4 * BUFFERS * queues * buffer_bytes.next_multiple_of(8) as u64
    }

    /// A quarter at most goes to the queues.
    pub fn of(limit_bytes: u64) -> Self {
        let working = limit_bytes / 4;
        let queues = (working / BUFFERS / GOOD_BUFFER_BYTES).clamp(2, MAX_QUEUES);
        let buffer_bytes = (working / BUFFERS / queues).min(MAX_BUFFER_BYTES) / 8 * 8;
        Self {
            queues: queues as usize,
            buffer_bytes: buffer_bytes as usize,
            resident_bytes: limit_bytes - queues * BUFFERS * buffer_bytes,
        }
    }
}

/// This process's usage of a device's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUsage {
    /// All of it.
    pub len_bytes: u64,
    /// The part that is columns and tables.
    pub resident_bytes: u64,
    /// The most that it has ever been.
    pub peak_bytes: u64,
}

/// The cache's entry for one device's copy of a column that never changes. The column's owner owns it, so the
/// copy ends with the column and cannot be stale.
#[derive(Debug, Default)]
pub struct CacheEntry {
    /// With the time of its last use.
    copy: Mutex<Option<(Resident, Instant)>>,
    /// Held by the thread that uploads, while others that want the column wait.
    pub(crate) uploading: Mutex<()>,
}

impl CacheEntry {
    /// The copy, which is not evicted while the result lives.
    pub fn get(&self) -> Option<Resident> {
        let mut copy = lock(&self.copy);
        let (resident, used) = copy.as_mut()?;
        *used = Instant::now();
        Some(resident.clone())
    }

    /// Whether there is a copy. Asking is no use of it.
    pub fn is_filled(&self) -> bool {
        lock(&self.copy).is_some()
    }

    /// When the copy was last used, if nothing uses it now.
    fn idle_since(&self) -> Option<Instant> {
        let copy = lock(&self.copy);
        let (resident, used) = copy.as_ref()?;
        (Arc::strong_count(resident) == 1).then_some(*used)
    }

    fn evict(&self) {
        let copy = lock(&self.copy).take();
        drop(copy);
    }
}

/// What a [`Resident`] is.
pub struct ColumnCopy<D: Driver> {
    pub allocation: Allocation<D>,
    pub ty: Type,
    /// For vectors, the type of their numbers. Those follow the spans.
    pub element: Option<Element>,
    pub rows: usize,
}

/// Device memory that is counted.
pub struct Allocation<D: Driver> {
    pub buffer: D::Buffer,
    pub reservation: Reservation,
}

/// Bytes that count as held until this is dropped.
pub struct Reservation {
    memory: Arc<MemoryTracker>,
    pub len_bytes: usize,
    is_resident: bool,
}

impl Reservation {
    pub fn allocate<D: Driver>(self, driver: &D, is_shared: bool) -> Result<Allocation<D>> {
        let buffer = match is_shared {
            true => driver.allocate_shared(self.len_bytes),
            false => driver.allocate(self.len_bytes),
        }?;
        Ok(Allocation {
            buffer,
            reservation: self,
        })
    }

    pub fn is_of(&self, memory: &Arc<MemoryTracker>) -> bool {
        Arc::ptr_eq(&self.memory, memory)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut usage = lock(&self.memory.usage);
        usage.len_bytes -= self.len_bytes as u64;
        usage.resident_bytes -= self.len_bytes as u64 * u64::from(self.is_resident);
    }
}

#[derive(Debug, Default)]
pub struct MemoryTracker {
    usage: Mutex<MemoryUsage>,
    /// Also held while room is made and taken.
    entries: Mutex<Vec<Weak<CacheEntry>>>,
}

impl MemoryTracker {
    pub fn usage(&self) -> MemoryUsage {
        *lock(&self.usage)
    }

    /// Counts a queue's buffer.
    pub fn reserve(self: &Arc<Self>, len_bytes: usize) -> Reservation {
        self.count(len_bytes, false)
    }

    fn count(self: &Arc<Self>, len_bytes: usize, is_resident: bool) -> Reservation {
        let mut usage = lock(&self.usage);
        usage.len_bytes += len_bytes as u64;
        usage.resident_bytes += len_bytes as u64 * u64::from(is_resident);
        usage.peak_bytes = usage.peak_bytes.max(usage.len_bytes);
        Reservation {
            memory: self.clone(),
            len_bytes,
            is_resident,
        }
    }

    /// Counts a column or a table, if evicting columns last used before `since` makes room for it.
    /// Sparing the later ones keeps a scan that is too large from evicting its own start.
    pub fn reserve_resident(
        self: &Arc<Self>,
        len_bytes: usize,
        budget: MemoryBudget,
        since: Instant,
    ) -> Option<Reservation> {
        let room = budget.resident_bytes.checked_sub(len_bytes as u64)?;
        let mut entries = lock(&self.entries);
        let is_over = || self.usage().resident_bytes > room;
        if is_over() {
            entries.retain(|entry| entry.upgrade().is_some_and(|entry| entry.is_filled()));
            let live = entries.iter().filter_map(Weak::upgrade);
            let idle = live.filter_map(|entry| Some((entry.idle_since()?, entry)));
            let mut idle: Vec<_> = idle.filter(|(used, _)| *used < since).collect();
            idle.sort_by_key(|(used, _)| *used);
            let evicted = idle.iter().take_while(|_| is_over());
            evicted.for_each(|(_, entry)| entry.evict());
        }
        (!is_over()).then(|| self.count(len_bytes, true))
    }

    pub fn insert(&self, entry: &Arc<CacheEntry>, copy: Resident) {
        *lock(&entry.copy) = Some((copy, Instant::now()));
        let mut entries = lock(&self.entries);
        entries.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(entry));
        entries.push(Arc::downgrade(entry));
    }

    pub fn evict_all(&self) {
        let entries = std::mem::take(&mut *lock(&self.entries));
        (entries.iter().filter_map(Weak::upgrade)).for_each(|entry| entry.evict());
    }
}
