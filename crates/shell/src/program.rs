//! A program's threads and its exit status.

use std::ffi::c_int;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use manylane::Session;
use tokio::runtime::Runtime;

use crate::arguments::{EngineArguments, ScriptArguments, ScriptOptions};
use crate::failure::Failure;
use crate::interrupt::{SIGHUP, SIGINT, SIGTERM};
use crate::{interrupt, repl, script};

unsafe extern "C" {
    /// Ends the process without running exit handlers.
    safe fn _exit(status: c_int) -> !;
}

/// Keeps transparent huge pages off while the process is young. The allocator's first use of each clears 2 MB, and a short
/// statement touches many of them a little. On a virtual machine that took five times as long as the statement.
#[cfg(target_os = "linux")]
fn start_with_small_pages() {
    use std::ffi::c_ulong;
    const SET_THP_DISABLE: c_int = 41;
    const GET_THP_DISABLE: c_int = 42;
    const YOUTH: Duration = Duration::from_millis(50);
    unsafe extern "C" {
        fn prctl(option: c_int, ...) -> c_int;
    }
    const UNUSED: c_ulong = 0;
    // SAFETY: both options take four integers, and touch no memory of ours.
    let call = |option, value: c_ulong| unsafe { prctl(option, value, UNUSED, UNUSED, UNUSED) };
    if call(GET_THP_DISABLE, UNUSED) == 0 && call(SET_THP_DISABLE, 1) == 0 {
        let later = std::thread::Builder::new().spawn(move || {
            std::thread::sleep(YOUTH);
            call(SET_THP_DISABLE, 0)
        });
        if later.is_err() {
            call(SET_THP_DISABLE, 0);
        }
    }
}

/// Does `work`, and ends the process with its message and status.
pub fn run(work: Box<dyn FnOnce() -> Result<(), Failure> + Send>) -> ! {
    #[cfg(target_os = "linux")]
    start_with_small_pages();
    // The main thread's stack is too small for a deeply nested statement.
    let thread = std::thread::Builder::new().stack_size(manylane::STACK_BYTES);
    match thread.spawn(move || finish(work())) {
        // The thread ends the process, unless it panics, which has printed its own message.
        Ok(thread) => drop(thread.join()),
        Err(error) => finish(Err(cannot_start(error))),
    }
    _exit(1);
}

/// Runs the statements that `script` gives, or else a shell, in the session that `open` makes.
pub fn run_statements(
    script: &ScriptArguments,
    engine: &EngineArguments,
    open: &dyn Fn() -> Result<Session, Failure>,
) -> Result<(), Failure> {
    let options = ScriptOptions::new(script);
    match script::read(script)? {
        Some(sql) => block_on(
            engine,
            Box::pin(async { script::run(&open()?, &sql, &options).await }),
        ),
        None => {
            let runtime = runtime(engine.threads)?;
            // Ctrl-C ends only the statement.
            drop(interrupt::watch(&[SIGTERM, SIGHUP]).map_err(cannot_start)?);
            let ended = repl::run(&open()?, options, &runtime);
            shut_down(runtime, interrupt::SHUTDOWN_GRACE);
            ended
        }
    }
}

/// A runtime whose threads have stacks that are large enough for any statement.
pub fn runtime(threads: Option<NonZeroUsize>) -> Result<Runtime, Failure> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder
        .enable_all()
        .thread_stack_size(manylane::STACK_BYTES);
    if let Some(threads) = threads {
        builder.worker_threads(threads.get());
    }
    builder.build().map_err(cannot_start)
}

/// Ends the tasks of `runtime`, and waits for them for so long. One that is still running and sets a timer panics, as a
/// download may after its statement has failed. That is not printed.
pub fn shut_down(runtime: Runtime, grace: Duration) {
    let earlier = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !panic
            .payload_as_str()
            .is_some_and(|cause| cause.ends_with("it is being shutdown."))
        {
            earlier(panic);
        }
    }));
    runtime.shutdown_timeout(grace);
}

/// Does `work` until it ends or a signal cancels it.
pub fn block_on(
    engine: &EngineArguments,
    work: LocalBoxFuture<'_, Result<(), Failure>>,
) -> Result<(), Failure> {
    let runtime = runtime(engine.threads)?;
    let interrupted = interrupt::watch(&[SIGINT, SIGTERM, SIGHUP]).map_err(cannot_start)?;
    let result = runtime.block_on(async {
        tokio::select! {
            biased;
            () = interrupted => Err(Failure::Interrupted),
            result = work => result,
        }
    });
    match result {
        // Its tasks undo what they have begun as they end.
        Err(Failure::Interrupted) => shut_down(runtime, interrupt::SHUTDOWN_GRACE),
        _ => shut_down(runtime, Duration::ZERO),
    }
    result
}

fn cannot_start(error: io::Error) -> Failure {
    Failure::Failed(format!("cannot start a thread: {error}"))
}

fn finish(result: Result<(), Failure>) {
    let (status, message) = match result.and_then(|()| Ok(io::stdout().flush()?)) {
        Ok(()) | Err(Failure::ClosedPipe) => (0, None),
        // What a shell reports for a program that SIGPIPE has ended.
        Err(Failure::CutShort) => (141, None),
        Err(Failure::Interrupted) => {
            interrupt::end();
            (130, None)
        }
        Err(Failure::Failed(message)) => (1, Some(message)),
        Err(Failure::Usage(message)) => (2, Some(message)),
    };
    if let Some(message) = message {
        // If these streams are closed too, the status is all that can be given.
        let _ = io::stdout().flush();
        let _ = writeln!(io::stderr(), "error: {message}");
    }
    manylane::remove_temp_folders();
    // A cancelled query may still be compiling in a GPU's driver, which exit handlers would crash.
    _exit(status);
}
