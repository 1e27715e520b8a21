//! Finds and opens the GPUs to measure, and starts sessions.

use std::time::Instant;

use manylane::{DeviceName, Devices, Options, Session, hardware};
use manylane_shell::{EngineArguments, Failure};

use super::report::{BenchReport, GpuReport, ProfileReport, RunMode};
use super::{milliseconds, progress};

/// Opens the GPUs that `devices` names, or else every real one, and describes them in `report`.
pub fn open_gpus(devices: &Devices, report: &mut BenchReport) -> Result<Vec<DeviceName>, Failure> {
    let started = Instant::now();
    let findings = hardware::survey();
    report.survey_ms = milliseconds(started.elapsed());
    let finding = |name| findings.iter().find(|finding| finding.usable == Some(name));
    report.cpu = finding(DeviceName::CPU).map_or(String::new(), |cpu| cpu.model.clone());
    let real = findings.iter().filter(|finding| !finding.is_software);
    let (names, are_named) = match devices {
        Devices::Named(names) => (names.clone(), true),
        _ => (real.filter_map(|finding| finding.usable).collect(), false),
    };
    let mut opened = Vec::new();
    for name in names.into_iter().filter(|&name| name != DeviceName::CPU) {
        let started = Instant::now();
        // A session opens its devices at once, and they stay open until the process ends.
        match Session::new(Options::default().with_devices(Devices::Named(vec![name]))) {
            Ok(_) => opened.push(name),
            Err(error) if are_named => return Err(error.into()),
            Err(error) => {
                let why = manylane::message(&error);
                report
                    .notes
                    .push(format!("{name} is left out, as it cannot be opened: {why}"));
                continue;
            }
        }
        let gpu = GpuReport {
            device: name.to_string(),
            model: finding(name).map_or(String::new(), |gpu| gpu.model.clone()),
            is_software: finding(name).is_some_and(|gpu| gpu.is_software),
            open_ms: milliseconds(started.elapsed()),
            profile: None,
        };
        if gpu.is_software {
            report.notes.push(format!(
                "{name} is a software device: it runs on the CPU, and its timings are not a GPU's."
            ));
        }
        report.gpus.push(gpu);
    }
    if opened.is_empty() {
        let why = match are_named {
            true => "--device names no GPU",
            false => "No usable GPU was found (`manylane devices` says why)",
        };
        report.notes.push(format!(
            "{why}, so this compares the CPU with unfused DataFusion."
        ));
    }
    Ok(opened)
}

/// Adds to `report` what each of its GPUs, which are `names`, can do at best.
pub fn profile_gpus(names: &[DeviceName], gpu_memory: Option<usize>, report: &mut BenchReport) {
    for (&name, gpu) in names.iter().zip(&mut report.gpus) {
        progress(format_args!("measuring the limits of {name}"));
        match hardware::measure(name, gpu_memory) {
            Ok(profile) => gpu.profile = Some(describe(profile)),
            Err(error) => {
                let why = manylane::message(&error);
                report
                    .notes
                    .push(format!("The limits of {name} could not be measured: {why}"));
            }
        }
    }
}

/// The limits of every session. Without `--memory`, that is what is `free`, so that a script too
/// large for the machine fails with a message and is not killed.
pub fn options(arguments: &EngineArguments, free: Option<u64>) -> Options {
    let options = arguments.options(Devices::Named(vec![DeviceName::CPU]));
    match free.and_then(|free| free.try_into().ok()) {
        Some(free) if arguments.memory.is_none() => options.with_memory(free),
        _ => options,
    }
}

/// The statements that make a session run on `devices` in `mode`.
pub fn settings(devices: &Devices, mode: RunMode) -> String {
    let keeping = match mode {
        RunMode::Copied => "never",
        RunMode::Resident => "always",
        RunMode::Cold | RunMode::Warm => "reused",
    };
    format!("SET manylane.device = '{devices}'; SET manylane.keep_on_gpu = '{keeping}'")
}

fn describe(profile: hardware::Profile) -> ProfileReport {
    ProfileReport {
        upload_bytes_per_s: profile.upload,
        download_bytes_per_s: profile.download,
        memory_bytes_per_s: profile.memory,
        launch_s: profile.launch,
        f32_per_s: profile.f32,
        f64_per_s: profile.f64,
        text: profile.to_string(),
    }
}
