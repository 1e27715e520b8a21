//! The `bench` command, which times unfused DataFusion, the CPU and each GPU on the same jobs.
//!
//! | Module | Job |
//! |---|---|
//! | `arguments`, `preflight` | The options, and what is refused before anything runs |
//! | `job` | The statements to time |
//! | `machine` | The devices, and the engine's settings |
//! | `run`, `check` | Timing, and comparing answers |
//! | `report`, `summary` | The measurements as JSON has them, and what follows from them |
//! | `layout`, `words`, `table`, `html`, `plot` | The report for people |

mod arguments;
mod check;
mod html;
mod job;
mod layout;
mod machine;
mod plot;
mod preflight;
mod report;
mod run;
mod summary;
mod table;
mod words;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs};

use manylane::{DeviceName, Devices, workloads};
use manylane_shell::{EngineArguments, Failure, Format};
use tempfile::TempDir;

use crate::memory::free_memory;
pub use arguments::BenchArguments;
use arguments::ReportFormat;
use job::BenchJob;
use report::{BenchReport, WorkloadReport};
use run::BenchRunner;
use summary::Prices;

pub async fn run(
    bench: &BenchArguments,
    arguments: &EngineArguments,
    format: Format,
) -> Result<(), Failure> {
    let usage_error = |why: &str| Err(Failure::Usage(why.to_owned()));
    let format = match (bench.format, format) {
        (Some(format), _) => format,
        (None, Format::Table) => ReportFormat::Table,
        (None, Format::Json) => ReportFormat::Json,
        (None, _) => return usage_error("bench prints --format table or json"),
    };
    if arguments.device == Devices::Off {
        return usage_error(
            "bench always runs unfused DataFusion; give --device the GPUs to compare, or cpu",
        );
    }
    preflight::check_outputs(bench)?;
    let folder = TempDir::with_prefix("manylane-bench-")
        .map_err(|error| Failure::Failed(format!("cannot make a temporary folder: {error}")))?;
    let free = free_memory();
    let jobs = jobs(bench, arguments.memory, free, folder.path())?;

    let threads = arguments
        .threads
        .or(std::thread::available_parallelism().ok());
    let mut report = BenchReport {
        version: env!("CARGO_PKG_VERSION"),
        threads: threads.map_or(1, usize::from),
        runs: bench.runs,
        ..BenchReport::default()
    };
    let gpus = machine::open_gpus(&arguments.device, &mut report)?;
    let rates = Prices {
        hourly: by_device("--price", &bench.price, &gpus)?,
        watts: by_device("--watts", &bench.watts, &gpus)?,
        kwh_price: bench.kwh_price,
    };
    if cfg!(debug_assertions) {
        let note = "This is a debug build, whose timings mean little; build with --release.";
        report.notes.push(note.to_owned());
    }
    report.notes.iter().for_each(progress);
    machine::profile_gpus(&gpus, arguments.gpu_memory, &mut report);
    let runner = BenchRunner {
        options: machine::options(arguments, free),
        gpus,
        runs: bench.runs,
    };
    for job in &jobs {
        measure(&runner, job, &mut report).await?;
    }
    summary::conclude(&mut report, &rates);
    publish(&report, bench, format)
}

fn jobs(
    bench: &BenchArguments,
    limit: Option<usize>,
    free: Option<u64>,
    folder: &Path,
) -> Result<Vec<BenchJob>, Failure> {
    if let Some(file) = &bench.file {
        return Ok(vec![BenchJob::from_file(file, &bench.rows)?]);
    }
    let is_chosen = |name| bench.only.is_empty() || bench.only.iter().any(|only| only == name);
    let mut jobs = Vec::new();
    for workload in workloads::ALL
        .iter()
        .filter(|workload| is_chosen(workload.name))
    {
        for rows in job::sizes(&bench.rows) {
            preflight::check_size(workload, rows, limit, free)?;
        }
        jobs.push(BenchJob::built_in(workload, &bench.rows, folder)?);
    }
    Ok(jobs)
}

fn by_device(
    option: &str,
    rates: &[(DeviceName, f64)],
    gpus: &[DeviceName],
) -> Result<BTreeMap<String, f64>, Failure> {
    let mut by_device = BTreeMap::new();
    for (device, rate) in rates {
        let fault = if *device != DeviceName::CPU && !gpus.contains(device) {
            ", which is not being measured; see --device and `manylane devices`"
        } else if by_device.insert(device.to_string(), *rate).is_some() {
            " twice"
        } else {
            continue;
        };
        return Err(Failure::Usage(format!("{option} names {device}{fault}")));
    }
    Ok(by_device)
}

/// Once there are times to lose, a case that cannot run ends only its own job.
async fn measure(
    runner: &BenchRunner,
    job: &BenchJob,
    report: &mut BenchReport,
) -> Result<(), Failure> {
    let mut workload = WorkloadReport {
        name: job.name.clone(),
        about: job.about.clone(),
        ..WorkloadReport::default()
    };
    for case in &job.cases {
        let is_first = workload.sizes.is_empty();
        match runner.measure(&job.name, case, is_first).await {
            Ok(size) => workload.sizes.push(size),
            Err(Failure::Failed(why)) if !is_first || !report.workloads.is_empty() => {
                let rows = words::rows(case.rows.unwrap_or_default());
                report
                    .faults
                    .push(format!("{} stopped at {rows} rows: {why}", job.name));
                break;
            }
            Err(failure) => return Err(failure),
        }
        workload.sql.clone_from(&case.query);
    }
    report
        .workloads
        .extend((!workload.sizes.is_empty()).then_some(workload));
    Ok(())
}

/// Tries every output before it reports the failure of any.
fn publish(
    report: &BenchReport,
    bench: &BenchArguments,
    format: ReportFormat,
) -> Result<(), Failure> {
    let json = serde_json::to_string_pretty(report).map_err(io::Error::from)? + "\n";
    let files = [(&bench.json, &json), (&bench.html, &html::render(report))];
    let written = files.map(|(path, text)| match path {
        Some(path) => fs::write(path, text).map_err(|error| {
            Failure::Failed(format!("cannot write '{}': {error}", path.display()))
        }),
        None => Ok(()),
    });
    let text = match format {
        ReportFormat::Table => table::render(report),
        ReportFormat::Json => json,
    };
    let printed = io::stdout().write_all(text.as_bytes());
    written.into_iter().collect::<Result<(), _>>()?;
    match report.faults.as_slice() {
        [] => Ok(printed?),
        [only] => Err(Failure::Failed(only.clone())),
        [first, rest @ ..] => Err(Failure::Failed(format!(
            "{first}; the report has {} more",
            rest.len()
        ))),
    }
}

fn progress(line: impl fmt::Display) {
    // A closed standard error is no reason to stop.
    let _ = writeln!(io::stderr(), "bench: {line}");
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
