//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};
use manylane::Devices;
use manylane_shell::{EngineArguments, ScriptArguments, parse_devices};

use crate::scheduler_client::Address;
use crate::settings::MAX_PARTITIONS;

const SCHEDULER: &str = "127.0.0.1:50050";

/// Runs manylane's SQL on many machines, each with its own CPU and GPUs.
#[derive(Debug, Parser)]
#[command(name = "manylane-cluster", version, after_help = EXAMPLES, disable_help_subcommand = true)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Assign the tasks of queries to executors. A cluster has one
    Scheduler(SchedulerArguments),
    /// Run tasks on this machine's devices. Start one on each machine
    Executor(ExecutorArguments),
    /// Run statements on a cluster
    ///
    /// Executors have their own devices and limits. Those given here are for the work that stays in this process,
    /// except that with --device off no executor fuses anything.
    Sql {
        /// The scheduler's host and port
        #[arg(long, value_name = "ADDR", env = "MANYLANE_SCHEDULER", default_value = SCHEDULER)]
        scheduler: Address,

        #[command(flatten)]
        client: ClientArguments,
    },
    /// Start a cluster on this machine, run statements on it, and end it
    ///
    /// Devices and limits are those of each executor. Without --threads, the executors share the cores.
    Local(LocalArguments),
}

#[derive(Debug, Args)]
pub struct SchedulerArguments {
    /// The address to listen on. Whoever can reach it can read and write all that executors can
    #[arg(long, value_name = "ADDR", default_value = SCHEDULER)]
    pub bind: SocketAddr,

    /// The name or address by which executors reach this machine [default: that of --bind]
    #[arg(long, value_name = "HOST")]
    pub advertise: Option<String>,

    /// How long an executor may be silent before its work goes to the others
    #[arg(long, value_name = "SECONDS", default_value_t = 15, value_parser = between(4, 3600))]
    pub executor_timeout: usize,

    /// End when standard input does
    #[arg(long, hide = true)]
    pub attached: bool,
}

#[derive(Debug, Args)]
pub struct ExecutorArguments {
    /// The scheduler's host and port
    #[arg(long, value_name = "ADDR", env = "MANYLANE_SCHEDULER", default_value = SCHEDULER)]
    pub scheduler: Address,

    /// The address to listen on. The next port is taken too, and port 0 stands for two free ones
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    pub bind: SocketAddr,

    /// The name or address by which all others reach this machine [default: that of --bind]
    #[arg(long, value_name = "HOST")]
    pub advertise: Option<String>,

    /// A local folder for the rows that pass between stages [default: the temporary folder]
    #[arg(long, value_name = "DIR")]
    pub work_dir: Option<PathBuf>,

    #[command(flatten)]
    pub engine: EngineArguments,

    /// End when standard input does
    #[arg(long, hide = true)]
    pub attached: bool,
}

#[derive(Clone, Debug, Args)]
pub struct ClientArguments {
    #[command(flatten)]
    pub script: ScriptArguments,

    #[command(flatten)]
    pub engine: EngineArguments,

    /// The partitions of each stage [default: one for each thread of the executors, or more for large files]
    #[arg(long, value_name = "N", value_parser = between(1, MAX_PARTITIONS as u64))]
    pub partitions: Option<usize>,

    /// Serve the Python package on standard input and output
    #[arg(long, hide = true)]
    pub pipe: bool,
}

#[derive(Debug, Args)]
pub struct LocalArguments {
    /// The number of executors [default: 2, or one for each --executor-device]
    #[arg(long, value_name = "N", value_parser = between(1, 64))]
    pub executors: Option<usize>,

    /// The devices of the next executor. Those for which it is not given have --device
    #[arg(long, value_name = "DEVICE", value_parser = parse_devices)]
    pub executor_device: Vec<Devices>,

    #[command(flatten)]
    pub client: ClientArguments,
}

fn between(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

const EXAMPLES: &str = "Examples:
  manylane-cluster local --executors 2 \"SELECT sum(sin(value)) FROM range(100000000)\"
  manylane-cluster scheduler --bind 10.0.0.1:50050
  manylane-cluster executor --scheduler 10.0.0.1:50050 --bind 10.0.0.2:50051
  manylane-cluster sql --scheduler 10.0.0.1:50050 \"SELECT count(*) FROM 's3://bucket/trips/'\"";
