//! The `manylane-cluster` program: manylane's SQL on many machines, through Apache Ballista.
//!
//! The client plans a query without fusing it. Ballista's scheduler cuts the plan into stages and deals their tasks
//! to executors, and each executor fuses what it is given for its own devices.
//!
//! | Module | Job |
//! |---|---|
//! | `client` | A session whose queries on files go to the cluster |
//! | `scheduler`, `executor`, `process` | Ballista's two processes, with manylane's additions |
//! | `operators`, `codec`, `settings` | What is in a plan that travels |
//! | `report`, `link`, `connections` | What comes back, and the ways there |
//! | `local`, `pipe` | A cluster on this machine, and the door for Python |

mod arguments;
mod client;
mod codec;
mod connections;
mod executor;
mod link;
mod local;
mod operators;
mod pipe;
mod process;
mod report;
mod scheduler;
mod settings;

use std::sync::Arc;

use clap::Parser;
use manylane_cli::program::{self, Failure};

use arguments::{Arguments, ClientArguments, Command};
use link::Address;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Plan = Arc<dyn datafusion::physical_plan::ExecutionPlan>;

fn main() {
    let command = Arguments::parse().command;
    // Ballista starts the threads that run tasks, and only this gives them a stack for deep expressions.
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var("RUST_MIN_STACK", manylane::STACK_BYTES.to_string()) };
    program::run(move || match command {
        Command::Scheduler(arguments) => scheduler::run(&arguments),
        Command::Executor(arguments) => executor::run(&arguments),
        Command::Sql { scheduler, client } => run_client(&scheduler, &client),
        Command::Local(arguments) => local::run(&arguments),
    })
}

fn run_client(scheduler: &Address, arguments: &ClientArguments) -> Result<(), Failure> {
    let ClientArguments {
        script,
        engine,
        partitions,
        pipe,
    } = arguments;
    let attach = |session| Ok(client::attach(session, scheduler, *partitions)?);
    match pipe {
        true => pipe::run(engine, scheduler, attach),
        false => program::run_statements(script, engine, || attach(program::session(engine)?)),
    }
}

/// What these locks guard is still worth reading after a panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
