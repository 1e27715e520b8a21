//! `sql`: runs statements on a cluster, for the command line or for Python.

use manylane_shell::{self as shell, Failure};

use crate::arguments::ClientArguments;
use crate::scheduler_client::Address;
use crate::{client, pipe};

pub fn run(scheduler: &Address, arguments: &ClientArguments) -> Result<(), Failure> {
    let ClientArguments {
        script,
        engine,
        partitions,
        pipe,
    } = arguments;
    let attach = |session| Ok(client::attach(session, scheduler, *partitions)?);
    match pipe {
        true => pipe::run(engine, scheduler, &attach),
        false => shell::run_statements(script, engine, &|| attach(shell::session(engine)?)),
    }
}
