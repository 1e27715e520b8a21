//! Ctrl-C and the other signals to end, which cancel the statement so that its temporary files are removed.

use std::ffi::c_int;
use std::io;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, select_all};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal as listen};
use tokio::sync::oneshot;

use crate::failure::Failure;

/// How long a statement gets to stop. One that is in a driver's compiler, say, is not waited for.
pub const SHUTDOWN_GRACE: Duration = Duration::from_millis(500);

pub const SIGINT: c_int = SignalKind::interrupt().as_raw_value();
pub const SIGTERM: c_int = SignalKind::terminate().as_raw_value();
pub const SIGHUP: c_int = SignalKind::hangup().as_raw_value();

const SIG_DFL: usize = 0;
const SIG_IGN: usize = 1;

unsafe extern "C" {
    fn signal(number: c_int, handler: usize) -> usize;
    safe fn raise(number: c_int) -> c_int;
}

/// The signal that is ending the process.
static RECEIVED: AtomicI32 = AtomicI32::new(SIGINT);

/// Returns the disposition before.
fn restore_default(number: c_int) -> usize {
    // SAFETY: the default disposition runs no code of this program's.
    unsafe { signal(number, SIG_DFL) }
}

/// What resolves at one of the signals `numbers`. The process ends [`SHUTDOWN_GRACE`] later, whatever it is doing.
pub fn watch(numbers: &[c_int]) -> io::Result<impl Future<Output = ()> + use<>> {
    let (sender, receiver) = oneshot::channel();
    // The statement's own threads may all be too busy to notice.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    let mut signals = Vec::new();
    for &number in numbers {
        if restore_default(number) == SIG_IGN {
            // A shell has started this in the background, or `nohup` has, so the signal is not meant for it.
            // SAFETY: ignoring a signal runs no code.
            unsafe { signal(number, SIG_IGN) };
        } else {
            let mut own = runtime.block_on(async { listen(SignalKind::from_raw(number)) })?;
            signals.push(async move { own.recv().map(|_| number).await }.boxed());
        }
    }
    if !signals.is_empty() {
        std::thread::Builder::new().spawn(move || {
            RECEIVED.store(runtime.block_on(select_all(signals)).0, Ordering::SeqCst);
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

/// Raises the signal again with its default action, which tells a calling script to stop too.
pub fn end() {
    manylane::remove_temp_folders();
    let number = RECEIVED.load(Ordering::SeqCst);
    restore_default(number);
    raise(number);
}
