//! The interactive shell, for when standard input is a terminal and no SQL is given.

mod commands;
mod helper;
mod lexer;

use std::io::{self, Write};
use std::path::PathBuf;

use manylane::Session;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{ColorMode, CompletionType, Config, Editor};
use tokio::runtime::Runtime;

use crate::arguments::ScriptOptions;
use crate::failure::Failure;
use crate::script;
use crate::{interrupt, progress};
use commands::ShellAction;
use helper::EditorHelper;

const HISTORY_LINES: usize = 10_000;

impl From<ReadlineError> for Failure {
    fn from(error: ReadlineError) -> Self {
        Self::Failed(format!("cannot read from the terminal: {error}"))
    }
}

/// An empty `MANYLANE_HISTORY` keeps none.
fn history_file() -> Option<PathBuf> {
    let given = |variable| std::env::var_os(variable).map(PathBuf::from);
    let state = || {
        given("XDG_STATE_HOME")
            .filter(|folder| folder.is_absolute())
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")))
    };
    let file = given("MANYLANE_HISTORY").or_else(|| Some(state()?.join("manylane/history")))?;
    std::fs::create_dir_all(file.parent()?).ok().map(|()| file)
}

pub fn run(
    session: &Session,
    mut options: ScriptOptions,
    runtime: &Runtime,
) -> Result<(), Failure> {
    let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    let config = Config::builder()
        .completion_type(CompletionType::List)
        .color_mode(if is_plain {
            ColorMode::Disabled
        } else {
            ColorMode::Enabled
        })
        .max_history_size(HISTORY_LINES)?;
    let mut editor: Editor<EditorHelper, FileHistory> = Editor::with_config(config.build())?;
    editor.set_helper(Some(EditorHelper {
        session: session.clone(),
        runtime: runtime.handle().clone(),
    }));
    // The shell works as well without a history.
    let history = history_file();
    let _ = history.as_ref().map(|file| editor.load_history(file));
    writeln!(
        io::stderr(),
        "manylane {}. End a statement with a semicolon, or try .help",
        env!("CARGO_PKG_VERSION")
    )?;
    loop {
        let line = match editor.readline("manylane> ") {
            Ok(line) if line.trim().is_empty() => continue,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            line => line?,
        };
        editor.add_history_entry(&line)?;
        let _ = history.as_ref().map(|file| editor.append_history(file));
        let ended = match commands::interpret(&line, &mut options) {
            Ok(ShellAction::Quit) => return Ok(()),
            Ok(ShellAction::Print(text)) => Ok(io::stdout().write_all(text.as_bytes())?),
            Ok(ShellAction::Run(sql)) => {
                let (session, options) = (session.clone(), options.clone());
                let work = async move { script::run(&session, &sql, &options).await };
                interrupt::run_interruptible(runtime, Box::pin(work))
            }
            Err(failure) => Err(failure),
        };
        match ended {
            Ok(()) => {}
            Err(Failure::Failed(message) | Failure::Usage(message)) => {
                writeln!(io::stderr(), "error: {message}")?
            }
            Err(Failure::Interrupted) => {
                progress::clear();
                writeln!(io::stderr(), "\ninterrupted")?;
            }
            Err(closed) => return Err(closed),
        }
    }
}
