//! Which device takes a partition's next morsel, and how large that is.
//!
//! Devices take turns, and a GPU that is busy is passed over, so each gets rows at its own rate. A
//! GPU's morsels start small, so that a `LIMIT` reads little, and grow until they take a set time.
//!
//! That time is 20 ms. The CPU always takes one batch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use manylane_gpu::MemoryBudget;
use manylane_kernel::DeviceError;
use manylane_lower::{Lowering, ObservedProperties, Source};
use manylane_placement::{DeviceId, Permit, Placement};

use super::FusedExec;
use super::sample::KernelSample;
use super::scheduler::{AdaptiveScheduler, Grant, Throughput};
use super::source::MorselSize;
use crate::metrics::DeviceMetrics;
use crate::table::segment::Segment;

/// A partition's morsels on one GPU: one is packed while the other runs.
const DEPTH: usize = 2;

/// The time that a GPU's morsels grow to, and the most that one grows over the last.
const TASK_TIME: f64 = 0.02;
const GROWTH: usize = 4;

/// The most rows in a morsel: of an aggregate, and of a pipeline that gives rows.
const MAX_ROWS: usize = 1 << 24;
const MAX_EMITTING_ROWS: usize = 1 << 20;

/// The rows in a GPU's first morsel of an aggregate that it does alone.
const FIRST_SOLE_ROWS: usize = 1 << 21;

/// The bounds of `window_bytes`, which under a limit on memory is an eighth of a partition's share.
const MIN_WINDOW_BYTES: usize = 1 << 20;
const MAX_WINDOW_BYTES: usize = 64 << 20;

/// How often a partition reports to the scheduler.
const REPORT_TIME: Duration = Duration::from_millis(1);

/// The device for the next morsel, and the size to gather for it.
pub(super) struct Assignment {
    pub device: DeviceId,
    pub size: MorselSize,
}

/// A morsel that is done, on a GPU or on the CPU.
pub(super) struct MorselReport {
    pub device: DeviceId,
    /// Whether that device did all of it.
    pub is_whole: bool,
    pub rows: usize,
    pub time: Duration,
    pub copied_bytes: u64,
    /// The morsels that were on its device when it started.
    pub tasks_in_flight: usize,
}

struct DeviceSlot {
    device: DeviceId,
    /// Its morsels that are not done.
    busy: usize,
    /// The rows for its next morsel, and whether one has come back to tell.
    rows: usize,
    is_tried: bool,
    /// Under `auto`, a GPU takes nothing without one.
    grant: Option<Grant>,
}

pub(super) struct Dispatcher {
    slots: Vec<DeviceSlot>,
    next_slot: usize,
    /// The permit for the morsel that is being gathered.
    permit: Option<Permit>,
    max_rows: usize,
    /// The most input for one morsel to hold on to, and the most output to wait behind others.
    pub window_bytes: usize,
    placement: Placement,
    device_metrics: Arc<DeviceMetrics>,
    scheduler: Option<Arc<AdaptiveScheduler>>,
    /// What the scheduler has not been told yet, and since when.
    report: Throughput,
    since: Instant,
    has_sampled: bool,
}

impl DeviceSlot {
    fn new(device: DeviceId, rows: usize) -> Self {
        Self {
            device,
            busy: 0,
            rows,
            is_tried: false,
            grant: None,
        }
    }
}

impl Dispatcher {
    pub(super) fn new(
        fused: &FusedExec,
        (partition, threads): (usize, usize),
        scheduler: Option<Arc<AdaptiveScheduler>>,
    ) -> Self {
        let (placement, reduces) = (fused.placement.clone(), fused.reduces());
        let share = (placement.memory).map_or(usize::MAX, |memory| memory / 8 / threads);
        let window_bytes = share.clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES);
        let first_rows = match reduces && placement.devices.len() == 1 {
            true => FIRST_SOLE_ROWS.min(window_bytes / 16),
            false => 1,
        };
        let slots = placement.devices.iter();
        Self {
            slots: slots
                .map(|&device| DeviceSlot::new(device, first_rows))
                .collect(),
            next_slot: if placement.is_auto { 1 } else { partition },
            permit: None,
            max_rows: if reduces { MAX_ROWS } else { MAX_EMITTING_ROWS },
            window_bytes,
            placement,
            device_metrics: fused.device_metrics.clone(),
            scheduler,
            report: Throughput::default(),
            since: Instant::now(),
            has_sampled: false,
        }
    }

    pub(super) fn is_adaptive(&self) -> bool {
        self.scheduler.is_some()
    }

    /// Tells the scheduler of the pipeline's plainest kernel, before any row is read.
    pub(super) fn begin(&mut self, lowering: &Lowering) {
        let grants = self
            .scheduler
            .as_ref()
            .map(|scheduler| scheduler.begin(lowering));
        self.since = Instant::now();
        self.apply(grants.unwrap_or_default());
    }

    /// What a new worker is to assume of the input.
    pub(super) fn observed(&self) -> HashMap<Source, ObservedProperties> {
        let observed = self
            .scheduler
            .as_ref()
            .map(|scheduler| scheduler.observed());
        observed.unwrap_or_default()
    }

    /// Who takes the rows at `location`. If nobody can, a GPU task is in flight.
    pub(super) fn next(&mut self, location: Option<(&Segment, usize)>) -> Option<Assignment> {
        let cpu = Assignment {
            device: DeviceId::CPU,
            size: MorselSize::BATCH,
        };
        if matches!(&self.slots[..], [only] if only.device == DeviceId::CPU) {
            return Some(cpu);
        }
        let may_take = |slot: &DeviceSlot| match &slot.grant {
            _ if slot.device == DeviceId::CPU => true,
            _ if self.device_metrics.has_failed(slot.device) => false,
            Some(grant) => grant.covers(location.map(|location| location.0)),
            None => !self.placement.is_auto,
        };
        let count = self.slots.len();
        let order = (0..count).map(|step| (self.next_slot + step) % count);
        let order: Vec<usize> = order
            .filter(|&index| may_take(&self.slots[index]))
            .collect();
        let is_sole = |&index: &usize| self.slots[index].grant.as_ref().is_some_and(|g| g.is_sole);
        let has_cpu = self.placement.has_cpu() && !order.iter().any(is_sole);
        let must_run = !has_cpu && self.slots.iter().all(|slot| slot.busy == 0);
        for index in order {
            let slot = &self.slots[index];
            let is_free = slot.busy < if slot.is_tried { DEPTH } else { 1 };
            if is_free && slot.device != DeviceId::CPU {
                self.permit = self.try_acquire(slot.device, must_run);
            }
            if slot.device == DeviceId::CPU && has_cpu && slot.busy == 0 {
                self.next_slot = index + 1;
                return Some(cpu);
            } else if self.permit.is_some() {
                self.next_slot = index + 1;
                let most = slot
                    .grant
                    .as_ref()
                    .map_or(usize::MAX, |grant| grant.most_rows);
                let size = MorselSize {
                    rows: slot.rows.min(most).clamp(1, self.max_rows),
                    len_bytes: self.window_bytes,
                };
                return Some(Assignment {
                    device: slot.device,
                    size,
                });
            }
        }
        None
    }

    fn try_acquire(&self, device: DeviceId, must_run: bool) -> Option<Permit> {
        let queues = MemoryBudget::of(self.placement.gpu_memory.unwrap_or(u64::MAX)).queues;
        let pipeline = Arc::as_ptr(&self.device_metrics).addr();
        (self.placement.registry.admission).try_acquire(device, pipeline, queues, must_run)
    }

    fn slot(&mut self, device: DeviceId) -> Option<&mut DeviceSlot> {
        self.slots.iter_mut().find(|slot| slot.device == device)
    }

    /// Notes that the last assignment has come to so many `rows`. Gives its permit, if it is a GPU's.
    pub(super) fn submit(&mut self, device: DeviceId, rows: usize) -> Option<Permit> {
        if let Some(slot) = self.slot(device) {
            slot.busy += usize::from(rows > 0);
        }
        self.permit.take()
    }

    /// A permit for more of a morsel, unless the CPU has it.
    pub(super) fn resume(&self, device: DeviceId) -> Option<Permit> {
        (device != DeviceId::CPU)
            .then(|| self.try_acquire(device, true))
            .flatten()
    }

    pub(super) fn complete(
        &mut self,
        morsel: &MorselReport,
        sample: impl FnOnce() -> Option<KernelSample>,
    ) {
        let window_bytes = self.window_bytes as f64;
        if let Some(slot) = self.slot(morsel.device) {
            let rows = morsel.rows as f64;
            let timely = rows * TASK_TIME / morsel.time.as_secs_f64();
            let fitting = rows * window_bytes / morsel.copied_bytes as f64;
            let grown = (morsel.rows.saturating_mul(GROWTH)).max(slot.rows);
            slot.rows = grown.min(timely.min(fitting) as usize);
            (slot.busy, slot.is_tried) = (slot.busy - 1, true);
        }
        let Some(scheduler) = self.scheduler.clone() else {
            return;
        };
        self.report.rows += morsel.rows;
        if morsel.device == DeviceId::CPU {
            self.report.cpu_rows += morsel.rows;
            self.report.cpu_time += morsel.time;
            if !std::mem::replace(&mut self.has_sampled, true) {
                scheduler.offer_sample(sample);
            }
        } else if morsel.is_whole {
            scheduler.note_task(morsel);
        }
        if morsel.device != DeviceId::CPU || self.since.elapsed() >= REPORT_TIME {
            self.send_report();
        }
    }

    fn send_report(&mut self) {
        if let Some(scheduler) = self.scheduler.as_ref().filter(|_| self.report.rows > 0) {
            let (mut report, now) = (std::mem::take(&mut self.report), Instant::now());
            report.wall = now - std::mem::replace(&mut self.since, now);
            let is_at_work = |slot: &DeviceSlot| slot.grant.is_some() || slot.busy > 0;
            report.has_gpus = report.rows > report.cpu_rows || self.slots.iter().any(is_at_work);
            let grants = scheduler.report(&report);
            self.apply(grants);
        }
    }

    fn apply(&mut self, grants: Vec<Grant>) {
        self.slots.iter_mut().for_each(|slot| slot.grant = None);
        for grant in grants {
            match self.slot(grant.device) {
                Some(slot) => slot.grant = Some(grant),
                None => self.slots.push(DeviceSlot {
                    grant: Some(grant.clone()),
                    ..DeviceSlot::new(grant.device, grant.first_rows)
                }),
            }
        }
    }

    /// Gives no more of this pipeline to a GPU that the CPU has taken over from.
    pub(super) fn fail(&mut self, device: DeviceId, error: &DeviceError) {
        self.device_metrics
            .note_failure(&self.placement, device, error);
        self.scheduler
            .iter()
            .for_each(|scheduler| scheduler.fail(device, error));
    }

    /// Leaves a GPU out until it has the kernel of `sample`.
    pub(super) fn postpone(&mut self, device: DeviceId, sample: Option<KernelSample>) {
        if let Some(slot) = self.slot(device) {
            slot.grant = None;
        }
        if let Some((scheduler, sample)) = self.scheduler.as_ref().zip(sample) {
            scheduler.postpone(device, sample);
        }
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        self.send_report();
        self.scheduler
            .iter()
            .for_each(|scheduler| scheduler.note_end());
    }
}
