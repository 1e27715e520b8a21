//! The `manylane-cluster` program: manylane's SQL on many machines, through Apache Ballista.
//!
//! The client is a [`manylane::Session`] with another planner. It sends a physical plan that is not fused, made without
//! the rules that would hide work from fusion, such as the one that pushes projections into scans. Ballista's scheduler
//! cuts the plan into stages and assigns their tasks to executors. A task fuses its stage for its executor's devices,
//! and then applies those rules.
//!
//! By then exchanges and sorts are in place, so fusion must keep the partitioning and order that later stages rely on.
//! Filters, projections and aggregates do. Each join and window is wrapped in an [`operators::DistributedExec`] before
//! DataFusion places the exchanges, which promises only what every executor's form of it keeps.
//!
//! | Module | Job |
//! |---|---|
//! | `sql`, `local`, `pipe` | The client's commands, a cluster on this machine, and the protocol for Python |
//! | `client` | A session whose queries on files go to the cluster |
//! | `scheduler`, `executor`, `process` | Ballista's two processes, with manylane's additions |
//! | `operators`, `codec`, `settings` | What is in a plan that is sent |
//! | `report`, `scheduler_client` | What tasks report, and the requests to a scheduler |
//! | `upstream` | Corrections of Ballista, and of DataFusion's format for plans |

mod arguments;
mod client;
mod codec;
mod common;
mod executor;
mod local;
mod operators;
mod pipe;
mod process;
mod report;
mod scheduler;
mod scheduler_client;
mod settings;
mod sql;
mod upstream;

use clap::Parser;

use arguments::{Arguments, Command};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    let command = Arguments::parse().command;
    // Ballista starts the threads that run tasks, and only this gives them a stack for deep expressions.
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var("RUST_MIN_STACK", manylane::STACK_BYTES.to_string()) };
    manylane_shell::run(Box::new(move || match command {
        Command::Scheduler(arguments) => scheduler::run(&arguments),
        Command::Executor(arguments) => executor::run(&arguments),
        Command::Sql { scheduler, client } => sql::run(&scheduler, &client),
        Command::Local(arguments) => local::run(&arguments),
    }))
}
