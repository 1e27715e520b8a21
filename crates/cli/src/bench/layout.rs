//! The sentences and grids that the table and the page share.

use super::report::{
    AUTO, BenchReport, CPU, DATAFUSION, GpuReport, Lead, RunCost, RunMode, RunOutcome, Size,
    Timing, WorkloadReport,
};
use super::words;

/// Rows of cells, of which the first is the header.
pub type Grid = Vec<Vec<String>>;

/// One way of running, once it is warm.
pub struct EngineColumn<'a> {
    pub engine: &'a str,
    pub mode: RunMode,
    pub label: String,
}

impl EngineColumn<'_> {
    /// A GPU's cold run copies its input, so it stands in that column.
    pub fn cold<'a>(&self, size: &'a Size) -> Option<&'a RunOutcome> {
        size.outcome(self.engine, RunMode::Cold)
            .filter(|_| self.mode != RunMode::Resident)
    }
}

pub fn columns(report: &BenchReport) -> Vec<EngineColumn<'_>> {
    let warm = |engine, label: &str| EngineColumn {
        engine,
        mode: RunMode::Warm,
        label: label.to_owned(),
    };
    let mut columns = vec![warm(DATAFUSION, "DataFusion"), warm(CPU, CPU)];
    for gpu in &report.gpus {
        columns.extend(
            [RunMode::Copied, RunMode::Resident].map(|mode| EngineColumn {
                engine: &gpu.device,
                mode,
                label: format!("{} {}", gpu_label(gpu), mode.name()),
            }),
        );
    }
    columns.push(warm(AUTO, AUTO));
    columns
}

fn gpu_label(gpu: &GpuReport) -> String {
    match gpu.is_software {
        true => format!("{} (software)", gpu.device),
        false => gpu.device.clone(),
    }
}

/// What was measured on, and how.
pub fn preamble(report: &BenchReport) -> Vec<String> {
    let mut lines = vec![format!("cpu: {}; threads: {}", report.cpu, report.threads)];
    for gpu in &report.gpus {
        let (label, opened) = (gpu_label(gpu), words::number(gpu.open_ms));
        lines.push(format!(
            "{label}: {}; opened once, in {opened} ms",
            gpu.model
        ));
        lines.extend(
            gpu.profile
                .iter()
                .map(|profile| format!("{label}: {}", profile.text)),
        );
    }
    lines.push(format!(
        "Times are milliseconds from SQL text to last row. Cold is the first run, and the rest are \
         the best of {}.",
        report.runs
    ));
    lines
}

pub fn size_label(size: &Size) -> String {
    size.rows.map_or("unknown".to_owned(), words::rows)
}

/// The times at each size, then the costs at the largest. A row with nothing to show is left out.
pub fn times(workload: &WorkloadReport, columns: &[EngineColumn<'_>]) -> Grid {
    let mut grid = Grid::new();
    let mut row = |label: String, cell: &dyn Fn(&EngineColumn<'_>) -> Option<String>| {
        let cells: Vec<Option<String>> = columns.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) {
            let cells = cells.into_iter().map(Option::unwrap_or_default);
            grid.push(std::iter::once(label).chain(cells).collect());
        }
    };
    let time = |outcome: &RunOutcome| match outcome.timing() {
        Ok(timing) => words::number(timing.ms),
        Err((word, _)) => word.to_owned(),
    };
    row("rows".to_owned(), &|column| Some(column.label.clone()));
    for size in &workload.sizes {
        row(format!("{}, cold", size_label(size)), &|column| {
            column.cold(size).map(time)
        });
        row("  of which compiling".to_owned(), &|column| {
            let cold = column.cold(size)?.timing().ok()?;
            (!cold.kernel_rows.is_empty()).then(|| words::number(cold.compile_ms))
        });
        row(size_label(size), &|column| {
            size.outcome(column.engine, column.mode).map(time)
        });
    }
    type TimeComponent = fn(&RunCost) -> Option<f64>;
    let costs: [(&str, TimeComponent); 3] = [
        ("price", |cost| cost.price),
        ("watt-hours", |cost| cost.watt_hours),
        ("energy's price", |cost| cost.energy_price),
    ];
    for (name, part) in costs {
        row(format!("{name} per billion rows"), &|column| {
            let timing = workload.sizes.last()?.timing(column.engine, column.mode)?;
            part(&timing.per_billion_rows).map(words::number)
        });
    }
    grid
}

/// Where each GPU overtakes, why a cell has no time, and what `auto` chose.
pub fn remarks(
    report: &BenchReport,
    workload: &WorkloadReport,
    columns: &[EngineColumn<'_>],
) -> Vec<String> {
    let mut remarks = Vec::new();
    for column in columns {
        let label = &column.label;
        let crossover = (workload.crossovers.iter())
            .find(|crossover| crossover.device == column.engine && crossover.mode == column.mode);
        match crossover.map(|crossover| crossover.lead) {
            Some(Lead::Overtakes { rows }) => {
                remarks.push(format!(
                    "{label} overtakes the CPU from {} rows",
                    words::rows(rows)
                ));
            }
            Some(Lead::Never { rows }) => {
                remarks.push(format!(
                    "{label} never overtakes the CPU, up to {} rows",
                    words::rows(rows)
                ));
            }
            Some(Lead::NotMeasured) | None => {}
        }
        let outcomes =
            (workload.sizes.iter()).filter_map(|size| size.outcome(column.engine, column.mode));
        for outcome in outcomes {
            let remark = match outcome.timing() {
                Err((word, reason)) => format!("{label}: {word}: {reason}"),
                Ok(timing) if column.engine == CPU && timing.kernel_rows.is_empty() => {
                    format!("{label}: no kernel ran, so its time is DataFusion's")
                }
                Ok(_) => continue,
            };
            if !remarks.contains(&remark) {
                remarks.push(remark);
            }
        }
    }
    let choice = |size: &Size| {
        let devices = devices(size.timing(AUTO, RunMode::Warm)?)?;
        Some(format!("{devices} at {}", size_label(size)))
    };
    let choices: Vec<String> = workload.sizes.iter().filter_map(choice).collect();
    if !report.gpus.is_empty() && !choices.is_empty() {
        remarks.push(format!("auto chose {}", choices.join(", ")));
    }
    remarks
}

/// The devices whose kernels ran, if any did.
pub fn devices(timing: &Timing) -> Option<String> {
    let devices: Vec<&str> = timing.kernel_rows.keys().map(String::as_str).collect();
    (!devices.is_empty()).then(|| devices.join(" and "))
}

/// How the answers were checked.
pub fn method(report: &BenchReport) -> String {
    let sizes = report.workloads.iter().flat_map(|workload| &workload.sizes);
    let mut tolerances: Vec<f64> = sizes.map(|size| size.tolerance).collect();
    tolerances.sort_by(f64::total_cmp);
    tolerances.dedup();
    let tolerances: Vec<String> = tolerances.iter().map(|part| format!("{part:e}")).collect();
    format!(
        "Each time shown is of an answer that matched unfused DataFusion's, with floats within {} of \
         their size{}.",
        tolerances.join(" or "),
        if tolerances.len() > 1 {
            " (the looser for f32)"
        } else {
            ""
        }
    )
}
