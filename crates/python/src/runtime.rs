//! A connection's threads, and how Python waits for them.

use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use futures::FutureExt;
use pyo3::prelude::*;
use tokio::runtime::Runtime;

use crate::activity::{self, detached};
use crate::error::{EngineWarning, Error, UsageError, exception};

/// How often a wait looks for Ctrl-C.
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// How long a thread that reads files waits for more to read. A fork waits for it.
const KEEP_ALIVE: Duration = Duration::from_millis(100);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct ConnectionRuntime {
    process: u32,
    /// Absent once it is closed.
    runtime: Mutex<Option<Runtime>>,
    /// The warnings that no caller has been given yet.
    pub warnings: Arc<Mutex<Vec<String>>>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl ConnectionRuntime {
    pub fn start(threads: Option<NonZeroUsize>) -> PyResult<Arc<Self>> {
        if activity::was_forked_busy() {
            return Err(UsageError::new_err(
                "this process was forked while manylane was at work, so it cannot use manylane; fork while no query \
                 runs, or start processes with 'spawn'",
            ));
        }
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder
            .enable_all()
            .thread_name("manylane")
            .thread_stack_size(manylane::STACK_BYTES)
            .thread_keep_alive(KEEP_ALIVE)
            .on_thread_start(activity::begin)
            .on_thread_unpark(activity::begin)
            .on_thread_park(activity::end)
            .on_thread_stop(activity::end);
        if let Some(threads) = threads {
            builder.worker_threads(threads.get().min(manylane::MAX_THREADS));
        }
        Ok(Arc::new(Self {
            process: std::process::id(),
            runtime: Mutex::new(Some(builder.build()?)),
            warnings: Arc::default(),
        }))
    }

    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    fn check_process(&self) -> PyResult<()> {
        match self.is_inherited() {
            true => Err(UsageError::new_err(
                "this connection was made before a fork, which left its threads behind; connect again in this process",
            )),
            false => Ok(()),
        }
    }

    fn closed() -> PyErr {
        UsageError::new_err("the connection is closed")
    }

    pub fn check(&self) -> PyResult<()> {
        self.check_process()?;
        lock(&self.runtime)
            .as_ref()
            .map(drop)
            .ok_or_else(Self::closed)
    }

    /// Cancels what is running, and lets the threads end.
    pub fn close(&self) {
        if !self.is_inherited() {
            let runtime = lock(&self.runtime).take();
            runtime.into_iter().for_each(Runtime::shutdown_background);
        }
    }

    /// Runs `work` on the connection's threads, until it ends or Ctrl-C cancels it.
    pub fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> PyResult<T> {
        self.check_process()?;
        let handle = lock(&self.runtime)
            .as_ref()
            .map(|runtime| runtime.handle().clone());
        let task = {
            let handle = handle.ok_or_else(Self::closed)?;
            let _within = handle.enter();
            // Boxed, so that tokio's task code is compiled once for each `T`.
            SpawnedTask::spawn(work.boxed())
        };
        match self.wait(py, task)? {
            Ok(result) => self.unwrap(py, result),
            Err(error) if error.is_cancelled() => Err(Self::closed()),
            Err(panic) => Err(Error::new_err(format!(
                "{panic}; this is a fault in manylane"
            ))),
        }
    }

    /// Waits for what the connection's threads are doing. `ready` must do no work of its own.
    pub fn wait<T: Send>(
        &self,
        py: Python<'_>,
        ready: impl Future<Output = T> + Send,
    ) -> PyResult<T> {
        let (mut ready, waker) = (
            pin!(ready),
            Waker::from(Arc::new(Unpark(std::thread::current()))),
        );
        let mut poll_for_a_while = || {
            let deadline = Instant::now() + SIGNAL_PERIOD;
            loop {
                if let Poll::Ready(value) = ready.as_mut().poll(&mut Context::from_waker(&waker)) {
                    return Some(value);
                }
                std::thread::park_timeout(deadline.checked_duration_since(Instant::now())?);
            }
        };
        loop {
            match py.detach(&mut poll_for_a_while) {
                Some(value) => return Ok(value),
                None => py.check_signals().and_then(|()| self.check())?,
            }
        }
    }

    /// Gives Python the warnings so far, and then `result`.
    pub fn unwrap<T>(&self, py: Python<'_>, result: Result<T>) -> PyResult<T> {
        let warnings = std::mem::take(&mut *lock(&self.warnings));
        for warning in warnings {
            // The level is that of the package's caller.
            let arguments = (warning, py.get_type::<EngineWarning>(), 2);
            py.import("warnings")?.call_method1("warn", arguments)?;
        }
        result.map_err(|error| self.check().err().unwrap_or_else(|| exception(py, &error)))
    }
}

impl Drop for ConnectionRuntime {
    fn drop(&mut self) {
        self.close();
    }
}

/// A value that a Python object holds, and that is usable only while its connection's runtime is.
pub struct RuntimeBound<T: Send> {
    value: ManuallyDrop<T>,
    runtime: ManuallyDrop<Arc<ConnectionRuntime>>,
}

impl<T: Send> RuntimeBound<T> {
    pub fn new(runtime: &Arc<ConnectionRuntime>, value: T) -> Self {
        Self {
            value: ManuallyDrop::new(value),
            runtime: ManuallyDrop::new(runtime.clone()),
        }
    }

    pub fn runtime(&self) -> &Arc<ConnectionRuntime> {
        &self.runtime
    }

    /// Fails after a fork, or once the connection is closed.
    pub fn get(&self) -> PyResult<&T> {
        self.runtime.check().map(|()| &*self.value)
    }

    /// Fails only after a fork.
    pub fn peek(&self) -> PyResult<&T> {
        self.runtime.check_process().map(|()| &*self.value)
    }

    pub fn get_mut(&mut self) -> PyResult<(&ConnectionRuntime, &mut T)> {
        self.runtime
            .check()
            .map(|()| (&**self.runtime, &mut *self.value))
    }
}

impl<T: Send> Drop for RuntimeBound<T> {
    fn drop(&mut self) {
        // After a fork, dropping could wait for a lock whose owner is gone.
        if !self.runtime.is_inherited() {
            // SAFETY: neither field is used again.
            let fields = unsafe {
                (
                    ManuallyDrop::take(&mut self.value),
                    ManuallyDrop::take(&mut self.runtime),
                )
            };
            Python::try_attach(|py| detached(py, || drop(fields)));
        }
    }
}
