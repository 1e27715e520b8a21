//! A device's workspaces, which runs borrow in the order in which they ask. So pinned memory is
//! allocated once, its amount is bounded, and no query starves another.

use std::sync::{Condvar, Mutex, PoisonError};

use manylane_kernel::DeviceError;

use super::Card;
use super::workspace::Workspace;
use crate::driver::{Driver, Result};
use crate::memory::Shares;
use crate::sync::lock;

pub struct Pool<D: Driver> {
    state: Mutex<State<D>>,
    changed: Condvar,
}

struct State<D: Driver> {
    idle: Vec<Workspace<D>>,
    busy: usize,
    /// The next ticket to be drawn, and the one whose turn it is.
    drawn: u64,
    served: u64,
}

impl<D: Driver> Pool<D> {
    pub fn new() -> Self {
        let state = State {
            idle: Vec::new(),
            busy: 0,
            drawn: 0,
            served: 0,
        };
        Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
        }
    }

    fn enter(&self, queues: usize) -> (Turn<'_, D>, Option<Workspace<D>>) {
        let mut state = lock(&self.state);
        let ticket = state.drawn;
        state.drawn += 1;
        let waits = |state: &mut State<D>| state.served != ticket || state.busy >= queues;
        let mut state =
            (self.changed.wait_while(state, waits)).unwrap_or_else(PoisonError::into_inner);
        let spare = queues - state.busy;
        state.idle.truncate(spare);
        (state.served, state.busy) = (ticket + 1, state.busy + 1);
        self.changed.notify_all();
        (Turn(self), state.idle.pop())
    }
}

/// A place among the busy.
struct Turn<'a, D: Driver>(&'a Pool<D>);

impl<D: Driver> Drop for Turn<'_, D> {
    fn drop(&mut self) {
        lock(&self.0.state).busy -= 1;
        self.0.changed.notify_all();
    }
}

impl<D: Driver> Card<D> {
    /// Does `work` in a workspace. If the device fails, all that it holds is given up, since it may be
    /// damaged or be what another process needs.
    pub(super) fn with_workspace<T>(
        &self,
        shares: Shares,
        work: impl FnOnce(&mut Workspace<D>) -> Result<T>,
    ) -> Result<T> {
        let (_turn, idle) = self.pool.enter(shares.queues);
        let result = idle
            .map_or_else(|| Workspace::new(self), Ok)
            .and_then(|mut workspace| {
                workspace.resize(self.buffer_bytes(shares));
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
