//! The shell's own commands, which start with a dot.

use clap::ValueEnum;

use crate::arguments::{Format, ScriptOptions};
use crate::failure::Failure;
use crate::script;

pub const COMMANDS: [(&str, &str); 7] = [
    (".help", "Show this"),
    (".tables", "List the tables and views"),
    (
        ".mode FORMAT",
        "Print results as table, csv, json or ndjson",
    ),
    (".maxrows N", "Show up to so many rows of a table"),
    (".timer on|off", "Print each statement's time and devices"),
    (".read FILE", "Run a file of statements"),
    (".quit", "Leave, as Ctrl-D does"),
];

pub const TABLES: &str = "SELECT table_name FROM information_schema.tables WHERE table_schema <> 'information_schema' ORDER BY 1";

pub enum ShellAction {
    Run(String),
    Print(String),
    Quit,
}

fn is_quit(line: &str) -> bool {
    [".quit", ".exit", ".q", "\\q", "quit", "exit"].contains(&line.trim().trim_end_matches(';'))
}

pub fn is_command(line: &str) -> bool {
    line.trim_start().starts_with('.') || is_quit(line) || line.trim() == "help"
}

/// What `line` asks for, apart from any change to `options`.
pub fn interpret(line: &str, options: &mut ScriptOptions) -> Result<ShellAction, Failure> {
    if !is_command(line) {
        return Ok(ShellAction::Run(line.to_owned()));
    }
    let text = line.trim().trim_end_matches(';');
    let (name, argument) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let argument = argument.trim();
    match name {
        _ if is_quit(line) => return Ok(ShellAction::Quit),
        ".help" | "help" => {
            let lines = COMMANDS.map(|(usage, about)| format!("{usage:16}{about}\n"));
            return Ok(ShellAction::Print(lines.concat() + HINTS));
        }
        ".tables" => return Ok(ShellAction::Run(TABLES.to_owned())),
        ".read" if !argument.is_empty() => {
            return script::read_file(argument.trim_matches(['\'', '"']).as_ref())
                .map(ShellAction::Run);
        }
        ".mode" if let Ok(format) = Format::from_str(argument, true) => options.format = format,
        ".maxrows" if let Ok(rows) = argument.parse() => options.max_rows = rows,
        ".timer" if matches!(argument, "on" | "off") => options.is_timed = argument == "on",
        _ => {
            let known = COMMANDS
                .iter()
                .find(|(usage, _)| usage.split(' ').next() == Some(name));
            return Err(Failure::Usage(match known {
                Some((usage, about)) => format!("write {usage}. {about}."),
                None => format!("there is no command {name}; .help lists them"),
            }));
        }
    }
    Ok(ShellAction::Print(String::new()))
}

const HINTS: &str = "
A statement ends with a semicolon. Tab completes names, Ctrl-R searches the history, and Ctrl-C stops a query.
  FROM 'trips.csv' LIMIT 5;
  SUMMARIZE 'trips.csv';
  COPY (FROM 'trips.csv' WHERE fare > 0) TO 'trips.parquet';
";
