//! Refuses, before the long run, what would fail at its end: too many rows, or a file that cannot be
//! written.

use std::fs::{self, OpenOptions};

use manylane::workloads::Workload;
use manylane_shell::Failure;

use super::arguments::BenchArguments;
use super::words;

/// Files count against the machine's memory, since runs are warm only while it caches them.
pub fn check_size(
    workload: &Workload,
    rows: u64,
    limit: Option<usize>,
    free: Option<u64>,
) -> Result<(), Failure> {
    let (table, files) = (workload.table_bytes_per_row, workload.file_bytes_per_row);
    let bounds = [
        (table, limit.map(|limit| limit as u64), "--memory allows"),
        (table + files, free, "this machine can spare"),
    ];
    for (bytes_per_row, available, whose) in bounds {
        let needed = rows.saturating_mul(bytes_per_row);
        if let Some(available) = available.filter(|&available| needed > available) {
            return Err(Failure::Usage(format!(
                "{} needs about {} of memory for {} rows, and {whose} {}; give smaller --rows, or \
                 leave it out with --only",
                workload.name,
                words::bytes(needed),
                words::rows(rows),
                words::bytes(available)
            )));
        }
    }
    Ok(())
}

/// Leaves the files as they were, so that a run that fails destroys no earlier report.
pub fn check_outputs(arguments: &BenchArguments) -> Result<(), Failure> {
    let mut taken = Vec::from_iter(arguments.file.iter().flat_map(fs::canonicalize));
    for path in arguments.json.iter().chain(&arguments.html) {
        let refuse =
            |why: String| Failure::Usage(format!("cannot write '{}': {why}", path.display()));
        let is_new = !path.exists();
        let opened = OpenOptions::new().append(true).create(true).open(path);
        opened.map_err(|error| refuse(error.to_string()))?;
        let real = fs::canonicalize(path).unwrap_or_else(|_| path.clone());
        if is_new {
            fs::remove_file(&real).map_err(|error| refuse(error.to_string()))?;
        }
        if taken.contains(&real) {
            return Err(refuse(
                "-f, --json and --html must name different files".to_owned(),
            ));
        }
        taken.push(real);
    }
    Ok(())
}
