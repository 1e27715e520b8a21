//! Counts the threads that are at work in the engine.
//!
//! A fork copies every lock, but only one thread. If none was at work, no lock that connections share can be held,
//! and the child may make connections of its own.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

static BUSY: AtomicUsize = AtomicUsize::new(0);
static WAS_FORKED_BUSY: AtomicBool = AtomicBool::new(false);

pub fn begin() {
    BUSY.fetch_add(1, Ordering::SeqCst);
}

pub fn end() {
    BUSY.fetch_sub(1, Ordering::SeqCst);
}

/// Does `work` on the caller's thread, without the GIL.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    struct Busy;
    impl Drop for Busy {
        fn drop(&mut self) {
            end();
        }
    }
    begin();
    py.detach(|| {
        let _busy = Busy;
        work()
    })
}

pub fn was_forked_busy() -> bool {
    WAS_FORKED_BUSY.load(Ordering::SeqCst)
}

/// Waits until no thread is at work, or for so many seconds.
#[pyfunction]
pub fn wait_until_idle(py: Python<'_>, seconds: f64) {
    let deadline = Instant::now() + Duration::from_secs_f64(seconds);
    while BUSY.load(Ordering::SeqCst) > 0 && Instant::now() < deadline && !was_forked_busy() {
        py.detach(|| std::thread::sleep(Duration::from_millis(1)));
    }
}

/// Is called in the child of a fork.
#[pyfunction]
pub fn note_fork() {
    WAS_FORKED_BUSY.fetch_or(BUSY.load(Ordering::SeqCst) > 0, Ordering::SeqCst);
}
