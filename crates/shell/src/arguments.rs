//! The options that both programs take.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use manylane::{Devices, MAX_THREADS, Options};

// Which statements run, and how their results are shown.
#[derive(Clone, Debug, Args)]
#[expect(
    missing_docs,
    reason = "clap would take them for the help of the program"
)]
pub struct ScriptArguments {
    /// Statements, with semicolons between. Without them or --file, standard input is read, or on a terminal
    /// a shell starts
    #[arg(allow_hyphen_values = true, value_parser = sql)]
    pub sql: Option<String>,

    /// Read the statements from a file
    #[arg(short, long, conflicts_with = "sql")]
    pub file: Option<PathBuf>,

    /// How results are printed
    #[arg(long, value_enum, default_value_t = Format::Table)]
    pub format: Format,

    /// The most rows that a table shows on a terminal
    #[arg(long, value_name = "N", default_value_t = 40)]
    pub max_rows: usize,

    /// With --format csv, put ' before text that a spreadsheet would take for a formula
    #[arg(long)]
    pub escape_formulas: bool,

    /// After each statement, print its time and the devices used on standard error
    #[arg(long)]
    pub timing: bool,

    /// Run each query without kernels too, and fail if the answers differ
    #[arg(long)]
    pub verify: bool,
}

// Devices and limits.
#[derive(Clone, Debug, Args)]
#[expect(
    missing_docs,
    reason = "clap would take them for the help of the program"
)]
pub struct EngineArguments {
    /// Where kernels run: auto, off (no kernels), or a list of cpu, cuda[:N] and opencl[:N]
    #[arg(long, global = true, env = "MANYLANE_DEVICE", default_value = "auto", value_parser = parse_devices)]
    pub device: Devices,

    /// The number of threads [default: one for each core]
    #[arg(long, global = true, env = "MANYLANE_THREADS", value_name = "N", value_parser = threads)]
    pub threads: Option<NonZeroUsize>,

    /// The most memory for tables, joins, groups and sorts, such as 512MB [default: no limit, but for serve 4/5 of what is free]
    #[arg(long, global = true, env = "MANYLANE_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<usize>,

    /// The most memory to hold on each GPU, such as 2GB [default: half of what is free]
    #[arg(long, global = true, env = "MANYLANE_GPU_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    pub gpu_memory: Option<usize>,
}

impl EngineArguments {
    /// The limits that were given, on `devices`.
    pub fn options(&self, devices: Devices) -> Options {
        let mut options = Options::default().with_devices(devices);
        if let Some(threads) = self.threads {
            options = options.with_threads(threads);
        }
        if let Some(memory) = self.memory {
            options = options.with_memory(memory);
        }
        if let Some(memory) = self.gpu_memory {
            options = options.with_gpu_memory(memory);
        }
        options
    }
}

/// How results are printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Aligned columns
    Table,
    /// A header, then rows; NULL is an empty field
    Csv,
    /// One array of objects
    Json,
    /// One object on each line
    Ndjson,
}

/// How statements are run, and their results shown. The shell's dot commands change it.
#[derive(Clone, Debug)]
pub(crate) struct ScriptOptions {
    pub format: Format,
    /// The most rows of a table on a terminal.
    pub max_rows: usize,
    pub escapes_formulas: bool,
    pub is_timed: bool,
    pub verifies: bool,
}

impl ScriptOptions {
    pub fn new(arguments: &ScriptArguments) -> Self {
        Self {
            format: arguments.format,
            max_rows: arguments.max_rows,
            escapes_formulas: arguments.escape_formulas,
            is_timed: arguments.timing,
            verifies: arguments.verify,
        }
    }
}

/// SQL may open with a `--` comment, but one word that starts with a hyphen is a mistyped option.
fn sql(text: &str) -> Result<String, String> {
    match text.starts_with('-') && !text.contains('\n') {
        true => Err("there is no such option".to_owned()),
        false => Ok(text.to_owned()),
    }
}

/// Parses what `--device` takes.
pub fn parse_devices(text: &str) -> Result<Devices, String> {
    match text {
        "" => Ok(Devices::Auto),
        text => text.parse().map_err(|error| manylane::message(&error)),
    }
}

/// Parses a size such as `512MB`, in bytes.
pub fn parse_size(text: &str) -> Result<usize, String> {
    manylane::parse_size(text).map_err(|error| manylane::message(&error))
}

fn threads(text: &str) -> Result<NonZeroUsize, String> {
    let threads = text
        .parse()
        .ok()
        .filter(|threads: &NonZeroUsize| threads.get() <= MAX_THREADS);
    threads.ok_or_else(|| format!("give a number from 1 to {MAX_THREADS}"))
}
