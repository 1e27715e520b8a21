//! Decides which devices run a pipeline, and opens them.

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, config_err};
use manylane_cpu::Cpu;
use manylane_kernel::{Device, DeviceError};

use crate::options::Warnings;
use crate::settings::Settings;
use crate::{DeviceName, Devices};

/// The devices of one pipeline, and why they were chosen.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    pub devices: Vec<DeviceName>,
    pub reason: &'static str,
    pub warnings: Warnings,
    /// The groups at which a table is flushed.
    pub max_groups: usize,
}

impl Placement {
    pub(crate) fn new(settings: &Settings) -> Self {
        let (devices, reason) = match &settings.devices {
            Devices::Named(names) => (names.clone(), "named by the device setting"),
            _ => (
                vec![DeviceName::CPU],
                "auto uses the CPU; a GPU runs only when named",
            ),
        };
        Self {
            devices,
            reason,
            warnings: settings.warnings.clone(),
            max_groups: settings.max_groups,
        }
    }

    /// Whether a GPU's failure is survived.
    pub(crate) fn has_cpu(&self) -> bool {
        self.devices.contains(&DeviceName::CPU)
    }
}

/// Opens a device. A GPU may take seconds the first time.
pub(crate) fn open(name: DeviceName) -> Result<Arc<dyn Device>, DeviceError> {
    match name.0 {
        None => Ok(Arc::new(Cpu::default())),
        Some((api, index)) => manylane_gpu::open(api, index),
    }
}

/// Refuses an absent GPU at once, unless the CPU is named to take over from it.
pub(crate) fn check_present(devices: &Devices) -> Result<()> {
    match devices {
        Devices::Named(names) if names.is_empty() => config_err!("the list of devices is empty"),
        Devices::Named(names) if !names.contains(&DeviceName::CPU) => names
            .iter()
            .try_for_each(|&name| open(name).map(drop).map_err(device_error)),
        _ => Ok(()),
    }
}

pub(crate) fn device_error(error: DeviceError) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
