//! The command line.

use clap::{Parser, Subcommand};
use manylane_shell::{EngineArguments, ScriptArguments};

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

#[derive(Clone, Debug, Subcommand)]
pub enum Command {
    /// List the devices found, what each can do, and what to install for the rest
    Devices,
    /// Check every operation on each chosen device against the reference
    Selftest,
    /// Time unfused DataFusion, the CPU and each GPU, on built-in workloads or your own SQL
    Bench(crate::bench::BenchArguments),
    /// Serve PostgreSQL clients: psql, drivers and dashboards
    Serve(Box<crate::serve::ServeArguments>),
    /// Print a script that completes this program's options, as in: source <(manylane completions bash)
    Completions { shell: clap_complete::Shell },
}

const EXAMPLES: &str = "Examples:
  manylane \"SELECT count(*) FROM 'points.parquet' WHERE sqrt(x^2 + y^2) < 15\"
  manylane \"SUMMARIZE 'flights.csv.gz'\"
  manylane \"COPY (FROM 'raw/*.csv' WHERE fare > 0) TO 'trips' (FORMAT parquet, PARTITION_BY month)\"
  curl -s \"$URL\" | manylane --format csv \"SELECT name, size FROM '/dev/stdin' ORDER BY size\"
  manylane --device cuda --timing -f job.sql
  manylane \"EXPLAIN ANALYZE SELECT sum(sin(value)) FROM generate_series(1, 1000000)\"";
