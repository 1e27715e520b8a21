//! What this machine has, and whether it computes correctly.

use datafusion::common::Result;
use manylane_cpu::Isa;
use manylane_gpu::{Api, DRIVER_ADVICE, DeviceInfo};
use manylane_kernel::suite::{self, CaseError};
use manylane_kernel::{Device, DeviceError};

use crate::placement::{device_error, open};
use crate::{DeviceName, Devices};

/// A device that was found, or a way to reach GPUs that found none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The device's name, or the API's.
    pub name: String,
    /// The device, if kernels can run on it.
    pub usable: Option<DeviceName>,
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
        details.push("it runs on the CPU: good for testing, not for speed".to_owned());
    }
    let compiler = (api == Api::Cuda).then(manylane_gpu::nvrtc_status);
    details.extend(compiler.iter().map(|status| match status {
        Ok(version) => format!("compiler: {version}"),
        Err(reason) => format!("not usable: {reason}"),
    }));
    let usable = compiler
        .is_none_or(|status| status.is_ok())
        .then_some(DeviceName(Some((api, index))));
    Finding {
        name: info.name.clone(),
        usable,
        details,
    }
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

/// Runs every operation and sink on `device`, against the scalar reference. Each check runs when the
/// iterator reaches it, and comes with its name.
pub fn selftest(device: DeviceName) -> Result<impl Iterator<Item = (String, Verdict)>> {
    let device = open(device).map_err(device_error)?;
    Ok(suite::cases().into_iter().map(move |case| {
        let verdict = match case.check(&*device as &dyn Device) {
            Ok(()) => Verdict::Passed,
            Err(CaseError::Device(DeviceError::Declined(why))) => Verdict::Declined(why),
            Err(error) => Verdict::Failed(error.to_string()),
        };
        (case.name, verdict)
    }))
}
