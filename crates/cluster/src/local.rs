//! `local`: a scheduler and executors as processes of this machine, for as long as the client runs.

use std::io::{BufRead, BufReader};
use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use manylane_shell::Failure;

use crate::arguments::LocalArguments;
use crate::scheduler_client::Address;

/// It ends when its standard input does, so it cannot outlive this process.
struct ChildProcess(Child);

impl ChildProcess {
    fn start(arguments: &[String]) -> Result<Self, Failure> {
        let child = std::env::current_exe().and_then(|program| {
            // In a group of its own, since Ctrl-C is meant for the statement.
            let mut command = Command::new(program);
            command.args(arguments).arg("--attached").process_group(0);
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
        });
        child
            .map(Self)
            .map_err(|error| Failure::Failed(format!("cannot start a process: {error}")))
    }

    /// Waits until it is ready.
    fn address(&mut self) -> Result<Address, Failure> {
        let line = self
            .0
            .stdout
            .take()
            .and_then(|out| BufReader::new(out).lines().next()?.ok());
        let address = line.and_then(|line| line.rsplit(' ').next()?.parse().ok());
        address.ok_or_else(|| Failure::Failed("the cluster has not started".to_owned()))
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // This closes its standard input first.
        let _ = self.0.wait();
    }
}

pub fn run(arguments: &LocalArguments) -> Result<(), Failure> {
    let (engine, named) = (&arguments.client.engine, &arguments.executor_device);
    let count = arguments
        .executors
        .unwrap_or(if named.is_empty() { 2 } else { named.len() });
    if named.len() > count {
        return Err(Failure::Usage(format!(
            "--executor-device is given {} times, and --executors is {count}",
            named.len()
        )));
    }
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let threads = engine
        .threads
        .map_or((cores / count).max(1), NonZeroUsize::get);
    let mut scheduler =
        ChildProcess::start(&["scheduler", "--bind=127.0.0.1:0"].map(str::to_owned))?;
    let address = scheduler.address()?;
    let start = |index: usize| {
        let device = named.get(index).unwrap_or(&engine.device);
        let mut options = vec![
            "executor".to_owned(),
            format!("--scheduler={address}"),
            format!("--device={device}"),
            format!("--threads={threads}"),
        ];
        options.extend(engine.memory.map(|size| format!("--memory={size}B")));
        options.extend(
            engine
                .gpu_memory
                .map(|size| format!("--gpu-memory={size}B")),
        );
        // One at a time, since each picks free ports before it takes them.
        let mut executor = ChildProcess::start(&options)?;
        executor.address().map(|_| executor)
    };
    let _executors = (0..count).map(start).collect::<Result<Vec<_>, _>>()?;
    crate::sql::run(&address, &arguments.client)
}
