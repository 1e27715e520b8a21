//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use manylane::{Devices, MAX_THREADS, Options};

/// Runs SQL on Parquet, CSV and JSON files, through fused kernels on the CPU or a GPU.
#[derive(Debug, Parser)]
#[command(name = "manylane", version, after_help = EXAMPLES, disable_help_subcommand = true)]
pub struct Arguments {
    #[command(flatten)]
    pub script: ScriptArguments,

    #[command(flatten)]
    pub engine: EngineArguments,

    #[command(subcommand)]
    pub command: Option<Command>,
}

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

    /// Run each query on plain DataFusion too, and fail if the answers differ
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
    /// Where kernels run: auto, off (plain DataFusion), or a list of cpu, cuda[:N] and opencl[:N]
    #[arg(long, global = true, env = "MANYLANE_DEVICE", default_value = "auto", value_parser = devices)]
    pub device: Devices,

    /// The number of threads [default: one for each core]
    #[arg(long, global = true, env = "MANYLANE_THREADS", value_name = "N", value_parser = threads)]
    pub threads: Option<NonZeroUsize>,

    /// The most memory for tables, joins, groups and sorts, such as 512MB [default: no limit, but for serve 4/5 of what is free]
    #[arg(long, global = true, env = "MANYLANE_MEMORY", value_name = "SIZE", value_parser = size)]
    pub memory: Option<usize>,

    /// The most memory to hold on each GPU, such as 2GB [default: half of what is free]
    #[arg(long, global = true, env = "MANYLANE_GPU_MEMORY", value_name = "SIZE", value_parser = size)]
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

#[derive(Clone, Debug, Subcommand)]
pub enum Command {
    /// List the devices found, what each can do, and what to install for the rest
    Devices,
    /// Check every operation on each chosen device against the reference
    Selftest,
    /// Time plain DataFusion, the CPU and each GPU, on built-in workloads or your own SQL
    Bench(crate::bench::BenchArguments),
    /// Serve PostgreSQL clients: psql, drivers and dashboards
    Serve(Box<crate::serve::ServeArguments>),
    /// Print a script that completes this program's options, as in: source <(manylane completions bash)
    Completions { shell: clap_complete::Shell },
}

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

const EXAMPLES: &str = "Examples:
  manylane \"SELECT count(*) FROM 'points.parquet' WHERE sqrt(x^2 + y^2) < 15\"
  manylane \"SUMMARIZE 'flights.csv.gz'\"
  manylane \"COPY (FROM 'raw/*.csv' WHERE fare > 0) TO 'trips' (FORMAT parquet, PARTITION_BY month)\"
  curl -s \"$URL\" | manylane --format csv \"SELECT name, size FROM '/dev/stdin' ORDER BY size\"
  manylane --device cuda --timing -f job.sql
  manylane \"EXPLAIN ANALYZE SELECT sum(sin(value)) FROM generate_series(1, 1000000)\"";

/// SQL may open with a `--` comment, but one word that starts with a hyphen is a mistyped option.
fn sql(text: &str) -> Result<String, String> {
    match text.starts_with('-') && !text.contains('\n') {
        true => Err("there is no such option".to_owned()),
        false => Ok(text.to_owned()),
    }
}

/// Parses what `--device` takes.
pub fn devices(text: &str) -> Result<Devices, String> {
    match text {
        "" => Ok(Devices::Auto),
        text => text.parse().map_err(|error| manylane::message(&error)),
    }
}

pub fn size(text: &str) -> Result<usize, String> {
    manylane::parse_size(text).map_err(|error| manylane::message(&error))
}

fn threads(text: &str) -> Result<NonZeroUsize, String> {
    let threads = text
        .parse()
        .ok()
        .filter(|threads: &NonZeroUsize| threads.get() <= MAX_THREADS);
    threads.ok_or_else(|| format!("give a number from 1 to {MAX_THREADS}"))
}
