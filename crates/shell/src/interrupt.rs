//! Ctrl-C, which cancels the statement so that its temporary files are removed.

use std::ffi::c_int;
use std::io;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal as listen};
use tokio::sync::oneshot;

use crate::failure::Failure;

/// How long a statement gets to stop. One that is in a driver's compiler, say, is not waited for.
pub const SHUTDOWN_GRACE: Duration = Duration::from_millis(500);

const SIGINT: c_int = SignalKind::interrupt().as_raw_value();
const SIG_DFL: usize = 0;
const SIG_IGN: usize = 1;

unsafe extern "C" {
    fn signal(number: c_int, handler: usize) -> usize;
    safe fn raise(number: c_int) -> c_int;
}

/// Returns the disposition before.
fn restore_default() -> usize {
    // SAFETY: the default disposition runs no code of this program's.
    unsafe { signal(SIGINT, SIG_DFL) }
}

/// What resolves at Ctrl-C. The process ends [`SHUTDOWN_GRACE`] later, whatever it is doing.
pub fn watch() -> io::Result<impl Future<Output = ()>> {
    let (sender, receiver) = oneshot::channel();
    if restore_default() == SIG_IGN {
        // A shell has started this in the background, where Ctrl-C is not meant for it.
        // SAFETY: ignoring a signal runs no code.
        unsafe { signal(SIGINT, SIG_IGN) };
    } else {
        // The statement's own threads may all be too busy to notice.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()?;
        let mut signals = runtime.block_on(async { listen(SignalKind::interrupt()) })?;
        std::thread::Builder::new().spawn(move || {
            runtime.block_on(signals.recv());
            let _ = sender.send(());
            std::thread::sleep(SHUTDOWN_GRACE);
            end();
        })?;
    }
    Ok(async {
        if receiver.await.is_err() {
            std::future::pending().await
        }
    })
}

/// Runs `work` until it ends or Ctrl-C cancels it. The process goes on.
pub fn run_interruptible(
    runtime: &Runtime,
    work: BoxFuture<'static, Result<(), Failure>>,
) -> Result<(), Failure> {
    // The statement's own threads may all be too busy to notice.
    let watcher = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    watcher.block_on(async {
        let mut signals = listen(SignalKind::interrupt())?;
        let mut task = runtime.spawn(work);
        tokio::select! {
            ended = &mut task => ended.unwrap_or_else(|error| Err(Failure::Failed(error.to_string()))),
            _ = signals.recv() => {
                task.abort();
                match tokio::time::timeout(SHUTDOWN_GRACE, task).await {
                    Ok(Ok(ended)) => ended,
                    _ => Err(Failure::Interrupted),
                }
            }
        }
    })
}

/// Raises SIGINT again with its default action, which tells a calling script to stop too.
pub fn end() {
    restore_default();
    raise(SIGINT);
}
