//! Counts what each device did.
//!
//! | Module | Job |
//! |---|---|
//! | `explain_line` | An operator's line in `EXPLAIN`, with these counts |
//! | `decision_log` | Why `auto` chose as it did |

pub(crate) mod decision_log;
pub(crate) mod explain_line;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use manylane_common::lock;
use manylane_kernel::{DeviceError, Kernel, RunStats};
use manylane_placement::{DeviceId, Placement};

use crate::options::DeviceName;
use decision_log::DecisionLog;

/// What the devices did for a pipeline, or for all those of a statement.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The input rows that each device took. A device that ran no kernel is not listed.
    pub rows: BTreeMap<DeviceName, u64>,
    /// Those of the CPU's rows that went through generated machine code.
    pub machine_code_rows: u64,
    /// Bytes copied to GPUs.
    pub bytes_uploaded: u64,
    /// Bytes copied from GPUs.
    pub bytes_downloaded: u64,
    /// Bytes that kernels read from columns which GPUs keep.
    pub bytes_resident: u64,
    /// For each GPU, those of the bytes above that went to it and that came from it.
    pub traffic: BTreeMap<DeviceName, [u64; 2]>,
    /// The longest that any thread waited for devices to open and compile.
    pub compile_time: Duration,
    /// Time spent packing and copying, summed over threads.
    pub copy_time: Duration,
    /// Time spent in kernels, summed over threads.
    pub kernel_time: Duration,
    /// The GPUs whose work moved to the CPU, with the warning that said why.
    pub failures: BTreeMap<DeviceName, String>,
}

impl Usage {
    pub(crate) fn record(&mut self, device: DeviceId, rows: usize, stats: &RunStats) {
        let device = DeviceName(device);
        *self.rows.entry(device).or_default() += rows as u64;
        if device != DeviceName::CPU {
            self.add_traffic(device, [stats.bytes_uploaded, stats.bytes_downloaded]);
        }
        self.machine_code_rows += stats.machine_code_rows;
        self.bytes_uploaded += stats.bytes_uploaded;
        self.bytes_resident += stats.bytes_resident;
        self.bytes_downloaded += stats.bytes_downloaded;
        self.copy_time += stats.copy_time;
        self.kernel_time += stats.kernel_time;
    }

    fn add_traffic(&mut self, device: DeviceName, [up, down]: [u64; 2]) {
        let own = self.traffic.entry(device).or_default();
        *own = [own[0] + up, own[1] + down];
    }

    /// Counts what `other` has too.
    pub fn add(&mut self, other: &Self) {
        other
            .traffic
            .iter()
            .for_each(|(&device, &bytes)| self.add_traffic(device, bytes));
        for (&device, rows) in &other.rows {
            *self.rows.entry(device).or_default() += rows;
        }
        self.machine_code_rows += other.machine_code_rows;
        self.bytes_uploaded += other.bytes_uploaded;
        self.bytes_resident += other.bytes_resident;
        self.bytes_downloaded += other.bytes_downloaded;
        self.compile_time = self.compile_time.max(other.compile_time);
        self.copy_time += other.copy_time;
        self.kernel_time += other.kernel_time;
        self.failures.extend(other.failures.clone());
    }
}

/// What the workers of one operator have done. Each counts under a lock of its own.
#[derive(Debug, Default)]
pub(crate) struct DeviceMetrics {
    workers: Mutex<Vec<Arc<Mutex<Usage>>>>,
    failures: Mutex<BTreeMap<DeviceName, String>>,
    kernels: Mutex<Vec<Kernel>>,
    /// Why `auto` did what it did.
    pub decision_log: Mutex<DecisionLog>,
}

impl DeviceMetrics {
    pub(crate) fn add_worker(&self) -> Arc<Mutex<Usage>> {
        let usage = Arc::<Mutex<Usage>>::default();
        lock(&self.workers).push(usage.clone());
        usage
    }

    pub(crate) fn has_started(&self) -> bool {
        !lock(&self.workers).is_empty()
    }

    pub(crate) fn total(&self) -> Usage {
        let mut total = Usage {
            failures: lock(&self.failures).clone(),
            ..Usage::default()
        };
        lock(&self.workers)
            .iter()
            .for_each(|usage| total.add(&lock(usage)));
        total
    }

    /// Notes that the CPU has taken over from `device`, and warns of that once.
    pub(crate) fn note_failure(
        &self,
        placement: &Placement,
        device: DeviceId,
        error: &DeviceError,
    ) {
        let warning = format!("the CPU took over from {device}: {error}");
        lock(&self.failures).insert(DeviceName(device), warning.clone());
        // Nobody asked for a GPU that `auto` finds unfit, so that is only for `EXPLAIN ANALYZE`.
        let is_quiet = placement.is_auto && matches!(error, DeviceError::Declined(_));
        if !is_quiet && lock(&placement.warned).insert(device) {
            placement.warn(&warning);
        }
    }

    pub(crate) fn has_failed(&self, device: DeviceId) -> bool {
        lock(&self.failures).contains_key(&DeviceName(device))
    }

    pub(crate) fn note_kernel(&self, kernel: &Kernel) {
        let mut kernels = lock(&self.kernels);
        if !kernels.contains(kernel) {
            kernels.push(kernel.clone());
        }
    }

    pub(crate) fn kernels(&self) -> Vec<Kernel> {
        lock(&self.kernels).clone()
    }
}
