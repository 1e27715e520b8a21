//! Which device takes a partition's next morsel, and how large that is.
//!
//! Devices take turns, and a GPU that is busy is passed over, so each gets rows at its own rate. A
//! GPU's morsels start small, so that a `LIMIT` reads little, and grow until they take a set time.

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

/// The bounds of the window, which under a limit on memory is an eighth of a partition's share.
const MIN_WINDOW_BYTES: usize = 1 << 20;
const MAX_WINDOW_BYTES: usize = 64 << 20;

/// How often a partition reports to the governor.
const REPORT_TIME: Duration = Duration::from_millis(1);

pub(super) struct Assignment {
    pub device: DeviceId,
    pub size: MorselSize,
}

/// A morsel that is done, on a GPU or on the CPU.
pub(super) struct GpuTask {
    pub device: DeviceId,
    /// Whether that device did all of it.
    pub is_whole: bool,
    pub rows: usize,
    pub time: Duration,
    pub copied_bytes: u64,
    /// The morsels that its device had at the time.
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
    dispatcher: Vec<DeviceSlot>,
    turn: usize,
    /// The place on a GPU for the morsel that is being gathered.
    pass: Option<Permit>,
    max_rows: usize,
    /// The most input for one morsel to hold on to, and the most output to wait behind others.
    pub window_bytes: usize,
    placement: Placement,
    device_metrics: Arc<DeviceMetrics>,
    scheduler: Option<Arc<AdaptiveScheduler>>,
    /// What the governor has not been told yet, and since when.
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
        partition: usize,
        scheduler: Option<Arc<AdaptiveScheduler>>,
    ) -> Self {
        let (placement, reduces) = (fused.placement.clone(), fused.reduces());
        let share = (placement.memory).map_or(usize::MAX, |memory| memory / 8 / fused.partitions());
        let window_bytes = share.clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES);
        let first_rows = match reduces && placement.devices.len() == 1 {
            true => FIRST_SOLE_ROWS.min(window_bytes / 16),
            false => 1,
        };
        let dispatcher = placement.devices.iter();
        Self {
            dispatcher: dispatcher
                .map(|&device| DeviceSlot::new(device, first_rows))
                .collect(),
            turn: if placement.is_auto { 1 } else { partition },
            pass: None,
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

    /// Tells the governor of the pipeline's plainest kernel, before any row is read.
    pub(super) fn begin(&mut self, lowering: &Lowering) {
        let grants = self
            .scheduler
            .as_ref()
            .map(|scheduler| scheduler.begin(lowering));
        self.since = Instant::now();
        self.apply(grants.unwrap_or_default());
    }

    /// What a new worker is to assume of the input.
    pub(super) fn facts(&self) -> HashMap<Source, ObservedProperties> {
        let facts = self.scheduler.as_ref().map(|scheduler| scheduler.facts());
        facts.unwrap_or_default()
    }

    /// Who takes the rows at `place`. If nobody can, a flight is under way.
    pub(super) fn next(&mut self, place: Option<(&Segment, usize)>) -> Option<Assignment> {
        let cpu = Assignment {
            device: DeviceId::CPU,
            size: MorselSize::BATCH,
        };
        if matches!(&self.dispatcher[..], [only] if only.device == DeviceId::CPU) {
            return Some(cpu);
        }
        let may_take = |lane: &DeviceSlot| match &lane.grant {
            _ if lane.device == DeviceId::CPU => true,
            _ if self.device_metrics.has_failed(lane.device) => false,
            Some(grant) => grant.covers(place.map(|place| place.0)),
            None => !self.placement.is_auto,
        };
        let count = self.dispatcher.len();
        let order = (0..count).map(|step| (self.turn + step) % count);
        let order: Vec<usize> = order
            .filter(|&index| may_take(&self.dispatcher[index]))
            .collect();
        let is_sole = |&index: &usize| {
            self.dispatcher[index]
                .grant
                .as_ref()
                .is_some_and(|g| g.is_sole)
        };
        let has_cpu = self.placement.has_cpu() && !order.iter().any(is_sole);
        let insists = !has_cpu && self.dispatcher.iter().all(|lane| lane.busy == 0);
        for index in order {
            let lane = &self.dispatcher[index];
            let is_free = lane.busy < if lane.is_tried { DEPTH } else { 1 };
            if is_free && lane.device != DeviceId::CPU {
                self.pass = self.enter(lane.device, insists);
            }
            if lane.device == DeviceId::CPU && has_cpu && lane.busy == 0 {
                self.turn = index + 1;
                return Some(cpu);
            } else if self.pass.is_some() {
                self.turn = index + 1;
                let most = lane
                    .grant
                    .as_ref()
                    .map_or(usize::MAX, |grant| grant.most_rows);
                let size = MorselSize {
                    rows: lane.rows.min(most).clamp(1, self.max_rows),
                    len_bytes: self.window_bytes,
                };
                return Some(Assignment {
                    device: lane.device,
                    size,
                });
            }
        }
        None
    }

    fn enter(&self, device: DeviceId, insists: bool) -> Option<Permit> {
        let queues = MemoryBudget::of(self.placement.gpu_memory.unwrap_or(u64::MAX)).queues;
        let pipeline = Arc::as_ptr(&self.device_metrics).addr();
        (self.placement.registry.admission).enter(device, pipeline, queues, insists)
    }

    fn lane(&mut self, device: DeviceId) -> Option<&mut DeviceSlot> {
        self.dispatcher
            .iter_mut()
            .find(|lane| lane.device == device)
    }

    /// Notes that the last turn has come to so many `rows`. Gives its place, if it is a GPU's.
    pub(super) fn submit(&mut self, device: DeviceId, rows: usize) -> Option<Permit> {
        if let Some(lane) = self.lane(device) {
            lane.busy += usize::from(rows > 0);
        }
        self.pass.take()
    }

    /// A place for more of a morsel, unless the CPU has it.
    pub(super) fn resume(&self, device: DeviceId) -> Option<Permit> {
        (device != DeviceId::CPU)
            .then(|| self.enter(device, true))
            .flatten()
    }

    pub(super) fn note(
        &mut self,
        gpu_task: &GpuTask,
        sample: impl FnOnce() -> Option<KernelSample>,
    ) {
        let window_bytes = self.window_bytes as f64;
        if let Some(lane) = self.lane(gpu_task.device) {
            let rows = gpu_task.rows as f64;
            let timely = rows * TASK_TIME / gpu_task.time.as_secs_f64();
            let fitting = rows * window_bytes / gpu_task.copied_bytes as f64;
            let grown = (gpu_task.rows.saturating_mul(GROWTH)).max(lane.rows);
            lane.rows = grown.min(timely.min(fitting) as usize);
            (lane.busy, lane.is_tried) = (lane.busy - 1, true);
        }
        let Some(scheduler) = self.scheduler.clone() else {
            return;
        };
        self.report.rows += gpu_task.rows;
        if gpu_task.device == DeviceId::CPU {
            self.report.cpu_rows += gpu_task.rows;
            self.report.cpu_time += gpu_task.time;
            if !std::mem::replace(&mut self.has_sampled, true) {
                scheduler.offer(sample);
            }
        } else if gpu_task.is_whole {
            scheduler.note_task(gpu_task);
        }
        if gpu_task.device != DeviceId::CPU || self.since.elapsed() >= REPORT_TIME {
            self.send_report();
        }
    }

    fn send_report(&mut self) {
        if let Some(scheduler) = self.scheduler.as_ref().filter(|_| self.report.rows > 0) {
            let (mut report, now) = (std::mem::take(&mut self.report), Instant::now());
            report.wall = now - std::mem::replace(&mut self.since, now);
            let is_at_work = |lane: &DeviceSlot| lane.grant.is_some() || lane.busy > 0;
            report.has_gpus =
                report.rows > report.cpu_rows || self.dispatcher.iter().any(is_at_work);
            let grants = scheduler.report(&report);
            self.apply(grants);
        }
    }

    fn apply(&mut self, grants: Vec<Grant>) {
        self.dispatcher
            .iter_mut()
            .for_each(|lane| lane.grant = None);
        for grant in grants {
            match self.lane(grant.device) {
                Some(lane) => lane.grant = Some(grant),
                None => self.dispatcher.push(DeviceSlot {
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
        if let Some(lane) = self.lane(device) {
            lane.grant = None;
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
