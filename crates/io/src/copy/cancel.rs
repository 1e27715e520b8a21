//! Work that must undo itself when its statement is cancelled, and so cannot simply be dropped.

use std::sync::mpsc;
use std::time::Duration;

use datafusion::common::{DataFusionError, Result, exec_err};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::watch;
use tokio::task::block_in_place;

/// How long a cancelled statement waits for that, since the process may be about to end.
const UNDO_WAIT: Duration = Duration::from_secs(5);

/// Tells such work that its statement is gone.
#[derive(Clone)]
pub(super) struct Cancelled(watch::Receiver<()>);

impl Cancelled {
    pub(super) fn check(&self) -> Result<()> {
        match self.0.has_changed() {
            Ok(_) => Ok(()),
            Err(_) => exec_err!("the COPY was cancelled"),
        }
    }

    /// The result of `work`, unless the statement goes first.
    pub(super) async fn or<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut statement = self.0.clone();
        tokio::select! {
            done = work => done,
            _ = statement.changed() => exec_err!("the COPY was cancelled"),
        }
    }
}

/// Its drop waits for a task to drop the other end.
pub(super) struct WaitOnDrop(mpsc::Receiver<()>);

impl WaitOnDrop {
    pub(super) fn new() -> (mpsc::Sender<()>, Self) {
        let (running, ended) = mpsc::channel();
        (running, Self(ended))
    }
}

impl Drop for WaitOnDrop {
    fn drop(&mut self) {
        // On another runtime, the task goes on only once this has returned.
        let flavor = Handle::try_current().map(|runtime| runtime.runtime_flavor());
        if self.0.try_recv() == Err(mpsc::TryRecvError::Empty)
            && !matches!(flavor, Ok(RuntimeFlavor::CurrentThread))
        {
            let _ = block_in_place(|| self.0.recv_timeout(UNDO_WAIT));
        }
    }
}

/// Runs `work` as a task that goes on to its end, even if this future is dropped.
pub(super) async fn to_its_end<F>(work: impl FnOnce(Cancelled) -> F) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    // Locals are dropped last to first, so the task is told before it is waited for.
    let (running, _wait) = WaitOnDrop::new();
    let (_statement, cancelled) = watch::channel(());
    let work = work(Cancelled(cancelled));
    let task = tokio::spawn(async move {
        let _running = running;
        work.await
    });
    (task.await).map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
}
