//! What this machine has, and whether it computes correctly.

use std::sync::Arc;

use datafusion::common::Result;
use manylane_cpu::{Cpu, Isa, JitMode};
use manylane_engine::{DeviceName, Devices, device_error};
use manylane_gpu::{Api, DRIVER_ADVICE, DeviceInfo, DiskCache};
pub use manylane_gpu::{Profile, programs_built, set_wheel_folders};
use manylane_kernel::ordered::Primitives;
use manylane_kernel::suite::{CaseError, PRIMITIVE_ROWS, PrimitiveCase, VECTOR_SHAPES, VectorCase};
use manylane_kernel::vector::Vectors;
use manylane_kernel::{Device, DeviceError, suite};
use manylane_placement::{DeviceId, DeviceRegistry};

/// A device that was found, or a way to reach GPUs that found none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The device's name, or the API's.
    pub name: String,
    /// The device, if kernels can run on it.
    pub usable: Option<DeviceName>,
    /// What its maker calls it, or the CPU's cores and instructions. Empty if nothing was found.
    pub model: String,
    /// Whether it is a GPU's API that runs on the CPU, as PoCL does.
    pub is_software: bool,
    /// What it is and what it can do, or what is missing and how to mend that.
    pub details: Vec<String>,
}

/// Looks for devices, loading each API's library.
pub fn survey() -> Vec<Finding> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let details = vec![format!("{cores} cores, using {}", Isa::best().name())];
    let mut findings = vec![Finding {
        name: "cpu".to_owned(),
        usable: Some(DeviceName::CPU),
        model: details[0].clone(),
        is_software: false,
        details,
    }];
    for api in Api::ALL {
        match manylane_gpu::list(api) {
            Ok(devices) => {
                findings.extend(
                    devices
                        .iter()
                        .enumerate()
                        .map(|(index, info)| gpu(api, index, info)),
                );
            }
            Err(reason) => findings.push(Finding {
                name: api.name().to_owned(),
                usable: None,
                model: String::new(),
                is_software: false,
                details: vec![format!("not available: {reason}")],
            }),
        }
    }
    findings
}

fn gpu(api: Api, index: usize, info: &DeviceInfo) -> Finding {
    let has = |present| if present { "yes" } else { "no" };
    let can = info.capabilities;
    let mut details = vec![
        format!(
            "{} ({}), {} MB",
            info.model,
            info.vendor,
            info.memory_bytes / 1_000_000
        ),
        format!("driver: {}", info.driver),
        format!(
            "f64: {}, 64-bit atomics: {}, f32 subnormals: {}, exact f32 division and sqrt: {}",
            has(can.f64),
            has(can.atomics64),
            has(can.f32_subnormals),
            has(can.f32_exact_divide_sqrt)
        ),
    ];
    if !can.f64 {
        details.push("it declines every kernel that uses DOUBLE".to_owned());
    }
    if info.is_software {
        details.push("it runs on the CPU: good for testing, and used only when named".to_owned());
    } else {
        details.push(match DeviceRegistry::shared().known_profile(info) {
            Some(profile) => format!("measured: {profile}"),
            None => "not measured yet: auto does that when a query could use it".to_owned(),
        });
    }
    let compiler = (api == Api::Cuda).then(manylane_gpu::nvrtc_status);
    details.extend(compiler.iter().map(|status| match status {
        Ok(version) => format!("compiler: {version}"),
        Err(reason) => format!("not usable: {reason}"),
    }));
    let usable = compiler
        .is_none_or(|status| status.is_ok())
        .then_some(DeviceName(DeviceId(Some((api, index)))));
    Finding {
        name: info.name.clone(),
        usable,
        model: info.model.clone(),
        is_software: info.is_software,
        details,
    }
}

/// Measures how fast a GPU is, in a second or so, and has `auto` go by the result from then on. It uses at
/// most `gpu_memory` bytes there, or else a part of what is free.
pub fn measure(device: DeviceName, gpu_memory: Option<usize>) -> Result<Profile> {
    let (registry, gpu_memory) = (
        DeviceRegistry::shared(),
        gpu_memory.map(|len_bytes| len_bytes as u64),
    );
    (registry
        .list()
        .and_then(|()| registry.measure(device.0, gpu_memory)))
    .map_err(device_error)
}

/// For each maker of cards, the driver to install.
pub fn driver_advice() -> &'static [(&'static str, &'static str)] {
    DRIVER_ADVICE
}

/// The devices that `devices` names, or else every usable one.
pub fn chosen(devices: &Devices) -> Vec<DeviceName> {
    match devices {
        Devices::Named(names) => names.clone(),
        _ => survey()
            .into_iter()
            .filter_map(|finding| finding.usable)
            .collect(),
    }
}

/// How one check of [`selftest`] ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The device gave the reference's bits.
    Passed,
    /// The device lacks something that the check needs, and would decline such a query too.
    Declined(String),
    /// The device failed, or gave another result.
    Failed(String),
}

/// Runs every operation, sink and primitive on `device`, against the scalar reference. Each check runs when the
/// iterator reaches it, and comes with its name.
pub fn selftest(device: DeviceName) -> Result<impl Iterator<Item = (String, Verdict)>> {
    let tiles = (device == DeviceName::CPU).then(|| Cpu::default().with_jit_mode(JitMode::Never));
    type Checked<T> = Result<Arc<T>, DeviceError>;
    let (device, primitives, vectors): (
        Arc<dyn Device>,
        Checked<dyn Primitives>,
        Checked<dyn Vectors>,
    ) = match device.0.gpu() {
        None => {
            let cpu = Arc::new(Cpu::default().with_jit_mode(JitMode::Always));
            (cpu.clone(), Ok(cpu.clone()), Ok(cpu))
        }
        Some((api, index)) => {
            // The quick self-test would refuse a faulty device, and hide which checks it fails.
            let gpu = manylane_gpu::open_without_self_test(api, index, &DiskCache::usual(), |_| {});
            let gpu = gpu.map_err(device_error)?;
            (
                gpu.clone(),
                gpu.primitives(gpu.limit(None)),
                gpu.vectors(gpu.limit(None)),
            )
        }
    };
    let verdict = |result| match result {
        Ok(()) => Verdict::Passed,
        Err(CaseError::Device(DeviceError::Declined(why))) => Verdict::Declined(why),
        Err(error) => Verdict::Failed(error.to_string()),
    };
    let kernels = suite::cases().into_iter().map(move |case| {
        let on_tiles = || tiles.map_or(Ok(()), |tiles| case.check(&tiles));
        let verdict = verdict(case.check(&*device).and_then(|()| on_tiles()));
        (case.name, verdict)
    });
    let of_primitives = PrimitiveCase::all().map(move |case| {
        let primitives = primitives.clone().map_err(CaseError::from);
        let result = primitives.and_then(|primitives| case.check(&*primitives, &PRIMITIVE_ROWS));
        (case.name(), verdict(result))
    });
    let of_vectors = VectorCase::all().map(move |case| {
        let vectors = vectors.clone().map_err(CaseError::from);
        (
            case.name(),
            verdict(vectors.and_then(|vectors| case.check(&*vectors, &VECTOR_SHAPES))),
        )
    });
    Ok(kernels.chain(of_primitives).chain(of_vectors))
}
