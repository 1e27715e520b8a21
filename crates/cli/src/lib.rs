//! The `manylane` program, as a library so that the Python package can hold it too.

mod arguments;
mod bench;
mod failure;
mod fitted;
mod hardware;
mod interrupt;
mod output;
#[doc(hidden)]
pub mod program;
mod progress;
mod script;
mod serve;
mod shell;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{CommandFactory, Parser};

use arguments::{Arguments, Command};
use failure::Failure;

/// Runs the program with `arguments`, of which the first is its name, and ends the process.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ! {
    let arguments = Arguments::parse_from(arguments);
    program::run(move || run(&arguments))
}

fn run(arguments: &Arguments) -> Result<(), Failure> {
    let Arguments {
        script,
        engine,
        command,
    } = arguments;
    match (command, script.sql.is_some() || script.file.is_some()) {
        (Some(_), true) => Err(Failure::WrongCall(
            "give either SQL or a command".to_owned(),
        )),
        (Some(Command::Devices), _) => hardware::devices(),
        (Some(Command::Selftest), _) => hardware::selftest(&engine.device),
        (Some(Command::Bench(bench)), _) => {
            program::block_on(engine, bench::run(bench, engine, script.format))
        }
        (Some(Command::Serve(serve)), _) => serve::run(serve, engine),
        (Some(Command::Completions { shell }), _) => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Arguments::command(), "manylane", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        (None, _) => program::run_statements(script, engine, || script::session(engine)),
    }
}
