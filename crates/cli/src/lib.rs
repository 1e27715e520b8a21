//! The `manylane` program, as a library so that the Python package can hold it too.
//!
//! Scripts and the interactive shell are [`manylane_shell`]'s. This crate adds the subcommands.
//!
//! | Module | Job |
//! |---|---|
//! | `arguments` | The command line |
//! | `hardware` | `devices` and `selftest` |
//! | `bench` | `bench` |
//! | `serve` | `serve` |
//! | `memory` | How much memory is free |

mod arguments;
mod bench;
mod hardware;
mod memory;
mod serve;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{CommandFactory, Parser};
use manylane_shell::{self as shell, Failure};

use arguments::{Arguments, Command};

/// Runs the program with `arguments`, of which the first is its name, and ends the process.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ! {
    let arguments = Arguments::parse_from(arguments);
    shell::run(Box::new(move || run(&arguments)))
}

fn run(arguments: &Arguments) -> Result<(), Failure> {
    let Arguments {
        script,
        engine,
        command,
    } = arguments;
    match (command, script.sql.is_some() || script.file.is_some()) {
        (Some(_), true) => Err(Failure::Usage("give either SQL or a command".to_owned())),
        (Some(Command::Devices), _) => hardware::devices(),
        (Some(Command::Selftest), _) => hardware::selftest(&engine.device),
        (Some(Command::Bench(bench)), _) => {
            shell::block_on(engine, Box::pin(bench::run(bench, engine, script.format)))
        }
        (Some(Command::Serve(serve)), _) => serve::run(serve, engine),
        (Some(Command::Completions { shell }), _) => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Arguments::command(), "manylane", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        (None, _) => shell::run_statements(script, engine, &|| shell::session(engine)),
    }
}
