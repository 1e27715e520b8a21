//! A device's workspaces, which runs borrow in the order in which they ask. So pinned memory is
//! allocated once, its amount is bounded, and no query starves another.

use std::sync::{Condvar, Mutex, PoisonError};

use manylane_kernel::DeviceError;

use super::DeviceContext;
use super::workspace::Workspace;
use crate::driver::{Driver, Result};
use crate::memory::MemoryBudget;
use crate::sync::lock;

pub struct Pool<D: Driver> {
    state: Mutex<PoolState<D>>,
    changed: Condvar,
}

struct PoolState<D: Driver> {
    idle: Vec<Workspace<D>>,
    busy: usize,
    /// A ticket lock, which serves runs in the order of their arrival.
    next_ticket: u64,
    now_serving: u64,
}

impl<D: Driver> Pool<D> {
    pub fn new() -> Self {
        let state = PoolState {
            idle: Vec::new(),
            busy: 0,
            next_ticket: 0,
            now_serving: 0,
        };
        Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
        }
    }

    fn enter(&self, queues: usize) -> (PoolGuard<'_, D>, Option<Workspace<D>>) {
        let mut state = lock(&self.state);
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        let waits = |state: &mut PoolState<D>| state.now_serving != ticket || state.busy >= queues;
        let mut state =
            (self.changed.wait_while(state, waits)).unwrap_or_else(PoisonError::into_inner);
        let spare = queues - state.busy;
        state.idle.truncate(spare);
        (state.now_serving, state.busy) = (ticket + 1, state.busy + 1);
        self.changed.notify_all();
        (PoolGuard(self), state.idle.pop())
    }
}

/// Counts one workspace as busy until it is dropped.
struct PoolGuard<'a, D: Driver>(&'a Pool<D>);

impl<D: Driver> Drop for PoolGuard<'_, D> {
    fn drop(&mut self) {
        lock(&self.0.state).busy -= 1;
        self.0.changed.notify_all();
    }
}

impl<D: Driver> DeviceContext<D> {
    /// Does `work` in a workspace. If the device fails, all that it holds is given up, since it may be
    /// damaged or be what another process needs.
    pub(super) fn with_workspace<T>(
        &self,
        budget: MemoryBudget,
        work: impl FnOnce(&mut Workspace<D>) -> Result<T>,
    ) -> Result<T> {
        let (_guard, idle) = self.pool.enter(budget.queues);
        let result = idle
            .map_or_else(|| Workspace::new(self), Ok)
            .and_then(|mut workspace| {
                workspace.resize(self.buffer_bytes(budget));
                let result = work(&mut workspace)?;
                workspace.unmap()?;
                lock(&self.pool.state).idle.push(workspace);
                Ok(result)
            });
        if let Err(DeviceError::Failed(_)) = result {
            self.release();
        }
        result
    }

    /// Frees every buffer that no run is using.
    pub(super) fn release(&self) {
        let idle = std::mem::take(&mut lock(&self.pool.state).idle);
        drop(idle);
        self.memory.evict_all();
    }
}
