//! One connection's share of a pool that several use.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation, human_readable_size,
};

use super::pool::describe;

/// What the name of a table's consumer starts with. A table outlives its statement, so it counts towards no quota.
pub const TABLE_CONSUMER: &str = "the table ";

/// A view of a shared pool that enforces `--query-memory` as well as the pool's own limit.
#[derive(Debug)]
pub struct MemoryQuota {
    pool: Arc<dyn MemoryPool>,
    limit: usize,
    used: AtomicUsize,
    spillers: AtomicUsize,
}

impl MemoryQuota {
    /// Lets its consumers together take up to `limit` bytes of `pool`.
    pub fn new(pool: Arc<dyn MemoryPool>, limit: usize) -> Self {
        Self {
            pool,
            limit,
            used: 0.into(),
            spillers: 0.into(),
        }
    }
}

/// The part of `len_bytes` that counts.
fn counted(reservation: &MemoryReservation, len_bytes: usize) -> usize {
    if reservation.consumer().name().starts_with(TABLE_CONSUMER) {
        0
    } else {
        len_bytes
    }
}

impl fmt::Display for MemoryQuota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pool.fmt(f)
    }
}

impl MemoryPool for MemoryQuota {
    fn name(&self) -> &str {
        self.pool.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.spillers
            .fetch_add(consumer.can_spill().into(), Ordering::Relaxed);
        self.pool.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.spillers
            .fetch_sub(consumer.can_spill().into(), Ordering::Relaxed);
        self.pool.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, additional: usize) {
        self.used
            .fetch_add(counted(reservation, additional), Ordering::Relaxed);
        self.pool.grow(reservation, additional);
    }

    fn shrink(&self, reservation: &MemoryReservation, shrink: usize) {
        self.used
            .fetch_sub(counted(reservation, shrink), Ordering::Relaxed);
        self.pool.shrink(reservation, shrink);
    }

    /// Consumers that can spill share the quota evenly, as they do the pool.
    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        let (more, held) = (counted(reservation, additional), reservation.size());
        let left = match reservation.consumer().can_spill() && held > 0 {
            true => {
                (self.limit / self.spillers.load(Ordering::Relaxed).max(1)).saturating_sub(held)
            }
            false => self.limit.saturating_sub(self.used.load(Ordering::Relaxed)),
        };
        if more > left {
            let [held, more, limit] = [held, more, self.limit].map(human_readable_size);
            return resources_err!(
                "{} holds {held} and needs {more} more, but --query-memory allows a connection {limit}",
                describe(reservation.consumer().name())
            );
        }
        self.pool.try_grow(reservation, additional)?;
        self.used.fetch_add(more, Ordering::Relaxed);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.pool.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit)
    }
}
