//! The plain configuration that says where the operators of a statement run.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use manylane_cpu::Cpu;

use crate::device::DeviceId;
use crate::registry::DeviceRegistry;

/// The settings that say where a pipeline runs.
#[derive(Clone, Debug)]
pub struct Placement {
    /// Those that take morsels from the start. Under `auto`, GPUs may join them.
    pub devices: Vec<DeviceId>,
    /// Whether the devices are chosen by measurement, and not named.
    pub is_auto: bool,
    /// The machine's GPUs, which all statements share.
    pub registry: Arc<DeviceRegistry>,
    /// Where warnings go.
    pub warn: WarningHandler,
    /// The GPUs whose failure has been told. All operators of a statement share it.
    pub warned: Arc<Mutex<BTreeSet<DeviceId>>>,
    /// The limit on the host's memory, in bytes.
    pub memory: Option<usize>,
    /// The limit on each GPU's memory, in bytes, if the user has set one.
    pub gpu_memory: Option<u64>,
    /// When a table's columns enter the GPU column cache.
    pub keep_on_gpu: KeepOnGpu,
    /// The CPU back end, with its JIT mode.
    pub cpu: Cpu,
    /// The groups at which a table is flushed.
    pub max_groups: usize,
}

/// Takes the warnings of a statement.
#[derive(Clone)]
pub struct WarningHandler(pub Arc<dyn Fn(&str) + Send + Sync>);

impl std::fmt::Debug for WarningHandler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("WarningHandler")
    }
}

impl Placement {
    /// Tells the user of something that does not fail the statement.
    pub fn warn(&self, warning: &str) {
        (self.warn.0)(warning);
    }

    /// Whether a GPU's failure is survived.
    pub fn has_cpu(&self) -> bool {
        self.devices.contains(&DeviceId::CPU)
    }

    /// Whether there is anything to decide while the pipeline runs.
    pub fn is_adaptive(&self) -> bool {
        self.is_auto && self.registry.may_have_gpus()
    }
}

/// When the columns of a table in memory stay on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepOnGpu {
    /// Each query uploads what it reads.
    Never,
    /// From the second query that reads them.
    Reused,
    /// From the first query that reads them.
    Always,
}
