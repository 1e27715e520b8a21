//! Reads statements and runs them in turn, stopping at the first that fails.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use manylane::{Execution, Session};

use crate::arguments::{EngineArguments, ScriptArguments, ScriptOptions};
use crate::failure::Failure;
use crate::output;
use crate::progress::{self, ProgressGuard};

/// The SQL to run, or `None` if the interactive shell is to start.
pub fn read(arguments: &ScriptArguments) -> Result<Option<String>, Failure> {
    match (&arguments.sql, &arguments.file) {
        (Some(sql), _) => Ok(Some(sql.clone())),
        (None, Some(file)) => read_file(file).map(Some),
        (None, None) if io::stdin().is_terminal() => Ok(None),
        (None, None) => (io::read_to_string(io::stdin()).map(Some)).map_err(|error| {
            Failure::Usage(format!("cannot read SQL from standard input: {error}"))
        }),
    }
}

/// Reads a file of SQL.
pub fn read_file(file: &Path) -> Result<String, Failure> {
    std::fs::read_to_string(file).map_err(|error| {
        Failure::Usage(format!(
            "cannot read SQL from '{}': {error}",
            file.display()
        ))
    })
}

/// A session whose warnings go to standard error.
pub fn session(arguments: &EngineArguments) -> Result<Session, Failure> {
    let warn = |warning: &str| {
        progress::clear();
        // A closed standard error is no reason to stop.
        let _ = writeln!(io::stderr(), "warning: {warning}");
    };
    Ok(Session::new(
        arguments
            .options(arguments.device.clone())
            .with_warning_handler(warn),
    )?)
}

pub async fn run(session: &Session, script: &str, options: &ScriptOptions) -> Result<(), Failure> {
    let mut started = Instant::now();
    let mut statements = manylane::statements(script);
    while let Some(statement) = statements.next() {
        let progress = ProgressGuard::start(session);
        let mut execution = match options.verifies {
            true => session.verify(statement?).await?,
            false => session.execute(statement?).await?,
        };
        match output::print(&mut execution, options, progress).await {
            Err(Failure::ClosedPipe) if statements.next().is_some() => {
                return Err(Failure::CutShort);
            }
            printed => printed?,
        }
        if options.is_timed {
            let _ = writeln!(io::stderr(), "{}", timing(started.elapsed(), &execution));
        }
        drop(execution);
        started = Instant::now();
    }
    Ok(())
}

fn timing(elapsed: Duration, execution: &Execution) -> String {
    let milliseconds = |time: Duration| format!("{:.3} ms", time.as_secs_f64() * 1e3);
    let devices: Vec<String> = execution
        .usage()
        .rows
        .keys()
        .map(ToString::to_string)
        .chain(execution.remote_devices())
        .collect();
    let mut line = match devices.is_empty() {
        true => format!("Time: {} (no kernel ran", milliseconds(elapsed)),
        false => format!(
            "Time: {} (kernels on {}",
            milliseconds(elapsed),
            devices.join(", ")
        ),
    };
    if let Some((operator, time)) = execution.costliest_unfused() {
        line += &format!("; costliest not fused: {operator}, {}", milliseconds(time));
    }
    line + ")"
}
