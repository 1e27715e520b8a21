//! Decides which devices run a pipeline, and opens them.
//!
//! | Module | Job |
//! |---|---|
//! | `policy` | The pure function from measurements to a choice of GPUs |
//! | `registry` | This machine's GPUs and their profiles |
//! | `statistics` | What earlier runs of a kernel have shown |
//! | `admission` | Shares a GPU's queues between pipelines |
//!
//! `exec::scheduler` applies them to a running pipeline.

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
    pub is_auto: bool,
    pub registry: Arc<DeviceRegistry>,
    pub warn: WarningHandler,
    /// The GPUs whose failure has been told. All operators of a statement share it.
    pub warned: Arc<Mutex<BTreeSet<DeviceId>>>,
    pub memory: Option<usize>,
    pub gpu_memory: Option<u64>,
    pub keep_on_gpu: KeepOnGpu,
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
    Never,
    Reused,
    Always,
}
