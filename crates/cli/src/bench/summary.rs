//! Draws conclusions from the times: costs, crossovers and the verdict.

use std::collections::BTreeMap;

use super::report::{
    AUTO, BenchReport, CPU, Crossover, DATAFUSION, GpuReport, Lead, Measurement, RunCost, RunMode,
    RunOutcome, Timing, WorkloadReport,
};
use super::words;

/// What the whole machine costs and draws while it runs on each device.
#[derive(Debug, Default)]
pub struct Prices {
    pub hourly: BTreeMap<String, f64>,
    pub watts: BTreeMap<String, f64>,
    pub kwh_price: Option<f64>,
}

/// Fills in all of `report` that follows from its times.
pub fn conclude(report: &mut BenchReport, rates: &Prices) {
    for workload in &mut report.workloads {
        for size in &mut workload.sizes {
            for result in &mut size.results {
                derive(result, size.rows, &report.gpus, rates);
                if let RunOutcome::Wrong { reason } | RunOutcome::Failed { reason } =
                    &result.outcome
                    && result.mode != RunMode::Cold
                {
                    let at = size
                        .rows
                        .map(|rows| format!(" at {} rows", words::rows(rows)));
                    report.faults.push(format!(
                        "{}{} on {} ({}): {reason}",
                        workload.name,
                        at.unwrap_or_default(),
                        result.engine,
                        result.mode.name()
                    ));
                }
            }
        }
        for gpu in &report.gpus {
            for mode in [RunMode::Copied, RunMode::Resident] {
                let races = races(workload, (&gpu.device, mode), CPU);
                let times: Vec<_> = races
                    .map(|(rows, gpu, cpu)| (rows, gpu.ms, cpu.ms))
                    .collect();
                workload.crossovers.push(Crossover {
                    device: gpu.device.clone(),
                    mode,
                    lead: lead(&times),
                });
            }
        }
    }
    report.verdict = verdict(report);
}

fn derive(result: &mut Measurement, rows: Option<u64>, gpus: &[GpuReport], rates: &Prices) {
    let RunOutcome::Ok(timing) = &mut result.outcome else {
        return;
    };
    let devices = match result.engine.as_str() {
        AUTO if !timing.kernel_rows.is_empty() => {
            timing.kernel_rows.keys().map(String::as_str).collect()
        }
        AUTO | DATAFUSION => vec![CPU],
        device => vec![device],
    };
    if let Some(rows) = rows {
        timing.per_billion_rows = cost(timing.ms, rows, &devices, rates);
    }
    let gpu = gpus.iter().find(|gpu| gpu.device == result.engine);
    if let Some(profile) = gpu.and_then(|gpu| gpu.profile.as_ref()) {
        let share = |mode, bytes: u64, peak: f64| {
            (result.mode == mode && bytes > 0).then(|| bytes as f64 * 1e3 / timing.ms / peak)
        };
        timing.share_of_upload = share(
            RunMode::Copied,
            timing.bytes_uploaded,
            profile.upload_bytes_per_s,
        );
        timing.share_of_memory = share(
            RunMode::Resident,
            timing.bytes_resident,
            profile.memory_bytes_per_s,
        );
    }
}

/// The cost of a billion rows at this speed. Each rate is the whole machine's, so of several
/// `devices` the dearest counts.
pub fn cost(ms: f64, rows: u64, devices: &[&str], rates: &Prices) -> RunCost {
    let hours = ms * 1e9 / rows as f64 / 3.6e6;
    let total = |rates: &BTreeMap<String, f64>| {
        let dearest =
            (devices.iter()).try_fold(0.0, |most, &device| Some(rates.get(device)?.max(most)));
        dearest.map(|rate| rate * hours)
    };
    let watt_hours = total(&rates.watts);
    RunCost {
        price: total(&rates.hourly),
        watt_hours,
        energy_price: (watt_hours.zip(rates.kwh_price)).map(|(energy, price)| energy / 1e3 * price),
    }
}

/// `times` has the rows, the GPU's time and the CPU's, by rising size. A win that is lost again at a
/// larger size is no overtaking.
pub fn lead(times: &[(u64, f64, f64)]) -> Lead {
    let wins = times.iter().rev().take_while(|(_, gpu, cpu)| gpu < cpu);
    match (wins.last(), times.last()) {
        (Some(&(rows, ..)), _) => Lead::Overtakes { rows },
        (None, Some(&(rows, ..))) => Lead::Never { rows },
        (None, None) => Lead::NotMeasured,
    }
}

/// The sizes at which both an engine and its warm `rival` have a time.
fn races<'a>(
    workload: &'a WorkloadReport,
    (engine, mode): (&'a str, RunMode),
    rival: &'a str,
) -> impl Iterator<Item = (u64, &'a Timing, &'a Timing)> {
    workload.sizes.iter().filter_map(move |size| {
        Some((
            size.rows?,
            size.timing(engine, mode)?,
            size.timing(rival, RunMode::Warm)?,
        ))
    })
}

/// Each workload's race at its largest size.
fn finals<'a>(
    report: &'a BenchReport,
    engine: (&'a str, RunMode),
    rival: &'a str,
) -> Vec<(&'a str, &'a Timing, &'a Timing)> {
    let last = |workload: &'a WorkloadReport| {
        let (_, ours, theirs) = races(workload, engine, rival).last()?;
        Some((workload.name.as_str(), ours, theirs))
    };
    report.workloads.iter().filter_map(last).collect()
}

fn verdict(report: &BenchReport) -> String {
    let mut sentences = Vec::new();
    if !report.faults.is_empty() {
        sentences.push("Some runs failed or gave wrong answers, and are left out.".to_owned());
    }
    let real = report.gpus.iter().filter(|gpu| !gpu.is_software);
    sentences.extend(real.map(|gpu| judge(report, &gpu.device)));
    if report.gpus.iter().all(|gpu| gpu.is_software) {
        sentences.push("No real GPU was measured.".to_owned());
    }
    let finals = finals(report, (CPU, RunMode::Warm), DATAFUSION);
    if !finals.is_empty() {
        let logs = finals
            .iter()
            .map(|(_, cpu, plain)| (plain.ms / cpu.ms).ln());
        let mean = words::number((logs.sum::<f64>() / finals.len() as f64).exp());
        sentences.push(format!(
            "At the largest size, the CPU runs at {mean} times unfused DataFusion's speed{}.",
            if finals.len() > 1 {
                ", as a geometric mean"
            } else {
                ""
            }
        ));
    }
    sentences.join(" ")
}

fn judge(report: &BenchReport, device: &str) -> String {
    let modes = [
        (RunMode::Copied, "with its input copied"),
        (RunMode::Resident, "with it resident"),
    ];
    let clauses = modes.into_iter().filter_map(|(mode, how)| {
        let finals = finals(report, (device, mode), CPU);
        let speeds = finals
            .iter()
            .map(|(name, gpu, cpu)| (cpu.ms / gpu.ms, name));
        let wins = speeds.clone().filter(|(speed, _)| *speed > 1.0).count();
        let (best, name) = speeds.max_by(|a, b| a.0.total_cmp(&b.0))?;
        let cheaper = |what: &str, part: fn(&RunCost) -> Option<f64>| {
            let is_less = |(_, gpu, cpu): &(&str, &Timing, &Timing)| {
                Some(usize::from(
                    part(&gpu.per_billion_rows)? < part(&cpu.per_billion_rows)?,
                ))
            };
            let count: Option<usize> = finals.iter().map(is_less).sum();
            count.map_or(String::new(), |count| format!("; {what} on {count}"))
        };
        Some(format!(
            "on {wins} of {} workloads {how} (at best {} times its speed, on {name}{}{})",
            finals.len(),
            words::number(best),
            cheaper("cheaper", |cost| cost.price),
            cheaper("less energy", |cost| cost.watt_hours)
        ))
    });
    match clauses.collect::<Vec<_>>().join(", and ") {
        clauses if clauses.is_empty() => format!("{device} has no time to compare with the CPU's."),
        clauses => format!("At the largest size, {device} beats the CPU {clauses}."),
    }
}
