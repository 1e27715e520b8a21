//! The pool that `--memory` limits. Its limit can change while tables hold their part of it.

use std::fmt;
use std::sync::{Mutex, MutexGuard};

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation, human_readable_size,
};

use crate::lock;

/// A fair-spill pool. Consumers that cannot spill are served first come, first served. Those that can share the rest
/// evenly, so that no operator starves another.
#[derive(Debug, Default)]
pub struct LimitedPool(Mutex<PoolUsage>);

#[derive(Debug, Default)]
struct PoolUsage {
    limit: Option<usize>,
    /// The bytes of the consumers that cannot spill, and of those that can.
    reserved: [usize; 2],
    spillers: usize,
}

impl LimitedPool {
    /// Sets the limit in bytes, or lifts it. What is already reserved stays so.
    pub fn set_limit(&self, limit: Option<usize>) {
        self.usage().limit = limit;
    }

    fn usage(&self) -> MutexGuard<'_, PoolUsage> {
        lock(&self.0)
    }
}

/// Its index in [`PoolUsage::reserved`].
fn kind(reservation: &MemoryReservation) -> usize {
    reservation.consumer().can_spill().into()
}

/// What DataFusion's consumer of this name is, to someone who writes SQL.
pub(super) fn describe(name: &str) -> &str {
    let known = [
        ("Aggregate", "an aggregate"),
        ("Sort", "a sort"),
        ("TopK", "a sort"),
        ("Join", "a join"),
    ];
    let is_ours = name.starts_with(char::is_lowercase);
    let found = known
        .iter()
        .find(|(part, _)| !is_ours && name.contains(part));
    found.map_or(name, |(_, plain)| plain)
}

impl fmt::Display for LimitedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl MemoryPool for LimitedPool {
    fn name(&self) -> &str {
        "manylane"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.usage().spillers += usize::from(consumer.can_spill());
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.usage().spillers -= usize::from(consumer.can_spill());
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.usage().reserved[kind(reservation)] += additional;
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.usage().reserved[kind(reservation)] -= shrink;
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let mut usage = self.usage();
        if let Some(limit) = usage.limit.filter(|_| additional > 0) {
            let shared = limit.saturating_sub(usage.reserved[0]);
            let free = shared.saturating_sub(usage.reserved[1]);
            let share = (shared / usage.spillers.max(1)).saturating_sub(reservation.size());
            let left = match reservation.consumer().can_spill() {
                // It has nothing to spill, so it may take more than its share for a start.
                true if reservation.size() == 0 => share.max(free),
                true => share,
                false => free,
            };
            if additional > left {
                let [held, additional, left, limit] =
                    [reservation.size(), additional, left, limit].map(human_readable_size);
                return resources_err!(
                    "{} holds {held} and needs {additional} more, but the memory limit of {limit} \
                     leaves it {left}; raise --memory, use fewer threads, or drop a table",
                    describe(reservation.consumer().name())
                );
            }
        }
        usage.reserved[kind(reservation)] += additional;
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.usage().reserved.iter().sum()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.usage()
            .limit
            .map_or(MemoryLimit::Infinite, MemoryLimit::Finite)
    }
}
