//! Brings GPUs into a running pipeline under `auto`, and drops them.
//!
//! Partitions report what their rows cost, and the [cost model](manylane_placement::choose) is asked again
//! and again with the latest figures. No row waits for a GPU: it is opened, compiled for and given its
//! columns in the background (its *warm-up*), and gets a [`Grant`] only once it is ready. It loses that when
//! it is predicted to save too little, or when the total rate is measured to be no better than the CPU's
//! alone.
//!
//! | Module | Job |
//! |---|---|
//! | `review` | Asks the cost model, and acts on its answers |
//! | `warm_up` | What is done in the background |

mod review;
mod warm_up;

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use manylane_common::lock;
use manylane_kernel::DeviceError;
use manylane_lower::{Lowering, ObservedProperties, Source};
use manylane_placement::{
    DeviceId, GpuShare, InputMode, KeepOnGpu, Placement, Rates, Readiness, RuntimeStatistics,
};

use super::FusedExec;
use super::dispatcher::MorselReport;
use super::sample::{KernelSample, KernelShape};
use crate::metrics::DeviceMetrics;
use crate::table::scan::TableScan;
use crate::table::segment::Segment;
use warm_up::{WarmUp, exclude};

/// The least time between two reviews.
const REVIEW_TIME: Duration = Duration::from_millis(1);

/// The threads' time from which the CPU's rates are believed enough to act on.
const SURE_TIME: Duration = Duration::from_millis(10);

/// When GPUs first pause so that the CPU is timed alone again, in case other work slowed it before. The
/// next pause comes at twice the age.
const FIRST_PAUSE: Duration = Duration::from_secs(2);

/// Permission for a GPU to take morsels.
#[derive(Clone, Debug)]
pub(super) struct Grant {
    pub device: DeviceId,
    /// Whether the CPU leaves it all that it covers.
    pub is_sole: bool,
    pub first_rows: usize,
    pub most_rows: usize,
    part: GpuShare,
    shape: Arc<KernelShape>,
}

impl Grant {
    /// Whether it is for rows of `segment`, or of an input that has none.
    pub(super) fn covers(&self, segment: Option<&Segment>) -> bool {
        self.part.row_cost.mode == InputMode::Streamed
            || segment.is_some_and(|segment| segment.is_kept(&self.shape.keepable, self.device))
    }
}

/// What a partition did in an interval.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Throughput {
    pub wall: Duration,
    /// The part of that in the CPU's kernel.
    pub cpu_time: Duration,
    pub rows: usize,
    pub cpu_rows: usize,
    pub has_gpus: bool,
}

impl Throughput {
    fn add(&mut self, other: &Self) {
        self.wall += other.wall;
        self.cpu_time += other.cpu_time;
        self.rows += other.rows;
    }

    fn pace(&self) -> f64 {
        self.wall.as_secs_f64() / self.rows as f64
    }

    fn rates(&self) -> Rates {
        Rates {
            kernel: self.cpu_time.as_secs_f64() / self.rows as f64,
            other: self.wall.saturating_sub(self.cpu_time).as_secs_f64() / self.rows as f64,
        }
    }
}

#[derive(Debug)]
pub(super) struct AdaptiveScheduler {
    placement: Placement,
    device_metrics: Arc<DeviceMetrics>,
    threads: f64,
    /// The rows that will be read, if that can be told.
    rows: Option<f64>,
    /// The input, if it is a table whose columns GPUs may keep.
    segments: Vec<Segment>,
    /// Whether its rows cost what they did last time, so that a GPU can start at once.
    is_predictable: bool,
    /// What tells its runtime statistics from those of the same kernel elsewhere.
    input_hash: u64,
    state: Mutex<Option<SchedulerState>>,
}

/// All from the time that the first partition began.
struct SchedulerState {
    key: u64,
    statistics: Arc<Mutex<RuntimeStatistics>>,
    started: Instant,
    reviewed: Option<Instant>,
    /// The rows done, and those of them that had been at the last review.
    done: f64,
    counted: f64,
    /// The partitions that have no more rows.
    ended: f64,
    /// The CPU alone: undisturbed, and while warm-ups were running.
    alone: [Throughput; 2],
    is_disturbed: bool,
    /// The CPU alone in a pause that is under way, and the age at which the next is due.
    pause: Option<Throughput>,
    next_pause: Duration,
    sample: Option<Arc<KernelSample>>,
    grants: Vec<Grant>,
    /// The part of the segments that each GPU kept when it was last idle.
    kept: BTreeMap<DeviceId, f64>,
    /// The GPUs that have had a grant.
    joined: Vec<DeviceId>,
}

impl SchedulerState {
    fn note_alone(&mut self, report: &Throughput) {
        let alone = &mut self.alone[usize::from(self.is_disturbed)];
        self.pause.as_mut().unwrap_or(alone).add(report);
        if let Some(fresh) = self.pause.take_if(|fresh| fresh.wall >= 2 * SURE_TIME) {
            self.next_pause = 2 * self.started.elapsed();
            if self.alone[0].wall < SURE_TIME || fresh.pace() < self.alone[0].pace() {
                self.alone[0] = fresh;
            }
        }
    }
}

impl std::fmt::Debug for SchedulerState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}", self.grants)
    }
}

impl AdaptiveScheduler {
    /// The one that the partitions of `fused` share, if there is anything to decide.
    pub(super) fn of(fused: &FusedExec, threads: usize) -> Option<Arc<Self>> {
        let mut shared = fused
            .placement
            .is_adaptive()
            .then(|| lock(&fused.scheduler))?;
        Some(shared.upgrade().unwrap_or_else(|| {
            let scheduler = Arc::new(Self::new(fused, threads));
            *shared = Arc::downgrade(&scheduler);
            scheduler
        }))
    }

    fn new(fused: &FusedExec, threads: usize) -> Self {
        let (table, series) = (TableScan::of(fused.input()), fused.series());
        let rows = series
            .map(|series| series.rows() as usize)
            .or_else(|| fused.input_rows());
        let kept = table.filter(|_| fused.placement.keep_on_gpu != KeepOnGpu::Never);
        let mut hasher = DefaultHasher::new();
        (fused.input().name(), table.is_some(), threads).hash(&mut hasher);
        Self {
            placement: fused.placement.clone(),
            device_metrics: fused.device_metrics.clone(),
            threads: threads as f64,
            rows: rows
                .filter(|_| fused.fetch.is_none())
                .map(|rows| rows as f64),
            segments: kept.map(TableScan::segments).unwrap_or_default(),
            is_predictable: fused.reduces()
                && fused.joins().next().is_none()
                && (table.is_some() || series.is_some()),
            input_hash: hasher.finish(),
            state: Mutex::new(None),
        }
    }

    /// Finds the runtime statistics of the pipeline, by its plainest kernel.
    pub(super) fn begin(&self, lowering: &Lowering) -> Vec<Grant> {
        let mut state = lock(&self.state);
        let state = state.get_or_insert_with(|| {
            let mut hasher = DefaultHasher::new();
            (self.input_hash, &lowering.kernel, &lowering.inputs).hash(&mut hasher);
            let key = hasher.finish();
            let mut state = SchedulerState {
                key,
                statistics: self.placement.registry.statistics(key),
                started: Instant::now(),
                reviewed: None,
                done: 0.0,
                counted: 0.0,
                ended: 0.0,
                alone: Default::default(),
                is_disturbed: false,
                pause: None,
                next_pause: FIRST_PAUSE,
                sample: None,
                grants: Vec::new(),
                kept: BTreeMap::new(),
                joined: Vec::new(),
            };
            if self.is_predictable {
                let statistics = state.statistics.clone();
                self.review(&mut state, &mut lock(&statistics));
            }
            state
        });
        state.grants.clone()
    }

    fn with_state<T: Default>(
        &self,
        act: impl FnOnce(&mut SchedulerState, &mut RuntimeStatistics) -> T,
    ) -> T {
        let mut state = lock(&self.state);
        state.as_mut().map_or_else(T::default, |state| {
            let statistics = state.statistics.clone();
            act(state, &mut lock(&statistics))
        })
    }

    /// What a GPU's worker is to assume of the input, so as to need the kernel that is compiled.
    pub(super) fn observed(&self) -> HashMap<Source, ObservedProperties> {
        self.with_state(|_, statistics| {
            statistics
                .shape::<KernelShape>()
                .iter()
                .flat_map(|shape| shape.observed.clone())
                .collect()
        })
    }

    /// Takes a sample from the CPU, unless it has one.
    pub(super) fn offer_sample(&self, sample: impl FnOnce() -> Option<KernelSample>) {
        self.with_state(|state, statistics| {
            if state.sample.is_none() {
                state.sample = sample().map(Arc::new);
                let shape = state.sample.as_ref().map(|sample| sample.shape.clone());
                // A GPU has been compiled for the shape that is there.
                if statistics
                    .gpus
                    .values()
                    .all(|record| record.readiness == Readiness::Cold)
                {
                    statistics.set_shape(shape);
                }
            }
        });
    }

    pub(super) fn report(&self, report: &Throughput) -> Vec<Grant> {
        self.with_state(|state, statistics| {
            state.done += report.rows as f64;
            let mut is_due = state
                .reviewed
                .is_none_or(|then| then.elapsed() >= REVIEW_TIME);
            if report.has_gpus {
                let spent = report.wall.as_secs_f64();
                if let Some(speed_up) = statistics.judge(report.rows as f64, spent, self.threads) {
                    self.drop_slowest(state, statistics, speed_up);
                    is_due = true;
                }
                if state.started.elapsed() >= state.next_pause {
                    state.pause.get_or_insert_default();
                }
            } else {
                state.note_alone(report);
                // Whatever disturbs the CPU only slows it, so the best figure is the truest.
                let sure = state.alone.iter().filter(|alone| alone.wall >= SURE_TIME);
                let best = sure.min_by(|a, b| a.pace().total_cmp(&b.pace()));
                let any = state.alone.iter().find(|alone| alone.rows > 0);
                statistics.rates = best.or(any).map(Throughput::rates);
            }
            if is_due {
                self.review(state, statistics);
            }
            match state.pause {
                Some(_) => Vec::new(),
                None => state.grants.clone(),
            }
        })
    }

    pub(super) fn note_end(&self) {
        self.with_state(|state, _| state.ended += 1.0);
    }

    pub(super) fn note_task(&self, gpu_task: &MorselReport) {
        self.with_state(|state, statistics| {
            let grant = state
                .grants
                .iter()
                .find(|grant| grant.device == gpu_task.device);
            if let Some((grant, record)) = grant.zip(statistics.gpus.get_mut(&gpu_task.device)) {
                let row_cost = &grant.part.row_cost;
                let predicted =
                    row_cost.morsel_seconds(gpu_task.rows as f64, gpu_task.tasks_in_flight as f64);
                record.calibrations[row_cost.mode as usize]
                    .observe(gpu_task.time.as_secs_f64(), predicted);
            }
        });
    }

    pub(super) fn fail(&self, device: DeviceId, error: &DeviceError) {
        self.with_state(|state, statistics| {
            state.grants.retain(|grant| grant.device != device);
            exclude(&self.placement.registry, statistics, device, error);
        });
    }

    /// Has `device` compile the kernel of `sample`, which its data calls for, before it takes more.
    pub(super) fn postpone(&self, device: DeviceId, sample: KernelSample) {
        self.with_state(|state, statistics| {
            state.grants.retain(|grant| grant.device != device);
            let record = statistics.gpus.get_mut(&device);
            if let Some(record) = record.filter(|record| record.readiness == Readiness::Ready) {
                record.readiness = Readiness::Cold;
                statistics.set_shape(Some(sample.shape.clone()));
                state.sample = Some(Arc::new(sample));
                state.kept.clear();
            }
        });
    }

    fn warm_up(&self, state: &SchedulerState) -> WarmUp {
        WarmUp {
            placement: self.placement.clone(),
            statistics: state.statistics.clone(),
        }
    }

    fn log_event(&self, event: String) {
        lock(&self.device_metrics.decision_log).add(event);
    }
}

impl Drop for AdaptiveScheduler {
    fn drop(&mut self) {
        let registry = &self.placement.registry;
        self.with_state(|state, statistics| {
            self.review(state, statistics);
            for card in registry.known_gpus().iter().flat_map(|cards| cards.iter()) {
                if let Some(record) = statistics.gpus.get_mut(&card.name) {
                    registry.save_statistics(state.key, card, record);
                }
            }
        });
    }
}
