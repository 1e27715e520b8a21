//! Gives each piece of work on vectors its device.
//!
//! Under `auto` the CPU starts, and is timed. The [cost model](manylane_placement::choose) then says which
//! GPUs are worth getting ready, and which of the ready ones should take pieces. Time that they would have
//! saved earlier queries counts against the cost of getting ready.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use datafusion::common::Result;
use manylane_common::lock;
use manylane_common::task::spawn;
use manylane_gpu::MemoryBudget;
use manylane_kernel::vector::Vectors;
use manylane_kernel::{Cost, DeviceError, Resident, RunStats};
use manylane_lower::ColumnPart;
use manylane_placement::{
    Calibration, DeviceId, GpuShare, GpuState, KeepOnGpu, KnownGpu, Permit, Placement, Readiness,
    RemainingWork, choose,
};

use crate::device::background;
use crate::device::column_cache::{ColumnCache, SegmentRows};
use crate::device::pool::{DeviceLease, DevicePool};
use crate::metrics::DeviceMetrics;
use crate::metrics::decision_log::{Decision, Seconds};
use crate::table::segment::Segment;

/// What the calls of one piece came to.
#[derive(Default)]
pub(super) struct WorkDone {
    /// Of all its rows, as far as a GPU could take them.
    cost: Cost,
    seconds: f64,
    /// Its rows, if they are a table's.
    stored: Option<(Segment, (usize, ColumnPart))>,
    resident_bytes: f64,
}

impl WorkDone {
    /// [`DeviceLease::vectors`], counted.
    pub(super) fn call<T>(
        &mut self,
        lease: &mut DeviceLease,
        cost: Cost,
        stored: Option<SegmentRows<'_>>,
        call: impl Fn(&dyn Vectors, Option<(&Resident, usize)>, &mut RunStats) -> Result<T, DeviceError>,
    ) -> Result<T> {
        let started = Instant::now();
        let result = lease.vectors(stored, call);
        self.seconds += started.elapsed().as_secs_f64();
        self.cost = self.cost.plus(cost, 1.0);
        if let Some(at) = stored {
            self.resident_bytes +=
                cost.input_bytes * f64::from(at.segment.is_kept(&[at.part], lease.device()));
            self.stored = Some((at.segment.clone(), at.part));
        }
        result
    }
}

#[derive(Debug)]
pub(super) struct VectorScheduler {
    placement: Placement,
    device_metrics: Arc<DeviceMetrics>,
    threads: usize,
    /// Of all pieces, if that is known.
    rows: Option<usize>,
    started: Instant,
    state: Mutex<VectorSchedulerState>,
}

#[derive(Debug, Default)]
struct VectorSchedulerState {
    done: f64,
    /// The CPU's seconds in its calls and outside them, and the operations that those did.
    on_cpu: [f64; 3],
    grants: Vec<VectorGrant>,
    gpus: BTreeMap<DeviceId, ObservedRates>,
    /// The addresses of the cache entries that an upload has been started for.
    uploads_started: HashSet<usize>,
}

#[derive(Debug)]
struct VectorGrant {
    device: DeviceId,
    queues: usize,
    part: GpuShare,
}

#[derive(Debug, Default)]
struct ObservedRates {
    pieces: usize,
    calibration: Calibration,
    /// The bytes of a row that its last piece did not upload.
    kept_bytes: f64,
}

impl VectorScheduler {
    pub(super) fn new(
        placement: &Placement,
        device_metrics: &Arc<DeviceMetrics>,
        threads: usize,
        rows: Option<usize>,
    ) -> Arc<Self> {
        Arc::new(Self {
            placement: placement.clone(),
            device_metrics: device_metrics.clone(),
            threads,
            rows,
            started: Instant::now(),
            state: Mutex::default(),
        })
    }

    /// Starts `work` on `rows` rows as a task of its own, which ends when the result is dropped.
    pub(super) fn start<T, F>(
        self: &Arc<Self>,
        pool: &DevicePool,
        rows: usize,
        work: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut DeviceLease, &mut WorkDone) -> Result<T> + Send + 'static,
    {
        let work = move |lease: &mut DeviceLease| {
            let (started, mut work_done) = (Instant::now(), WorkDone::default());
            lease.rows = rows;
            let result = work(lease, &mut work_done)?;
            Ok((
                result,
                work_done,
                lease.device(),
                started.elapsed().as_secs_f64(),
            ))
        };
        let (scheduler, pool) = (self.clone(), pool.clone());
        spawn(async move {
            if !scheduler.placement.is_adaptive() {
                return Ok(pool.run(work).await?.0);
            }
            let (chosen, permit) = scheduler.choose();
            let tasks_in_flight = permit.as_ref().map_or(1, Permit::tasks_in_flight);
            let (result, work_done, device, seconds) = pool.run_on(chosen, work).await?;
            drop(permit);
            scheduler.note(
                rows as f64,
                work_done,
                (device == chosen).then_some(device),
                seconds,
                tasks_in_flight,
            );
            Ok(result)
        })
    }

    fn choose(&self) -> (DeviceId, Option<Permit>) {
        let (state, admission) = (lock(&self.state), &self.placement.registry.admission);
        let try_acquire = |must_run: bool| {
            state.grants.iter().find_map(|grant| {
                let is_timed = state
                    .gpus
                    .get(&grant.device)
                    .is_some_and(|gpu| gpu.calibration.slowdown().is_some());
                let (queues, is_sole) = if is_timed {
                    (grant.queues, grant.part.is_sole)
                } else {
                    (1, false)
                };
                let permit = admission.try_acquire(
                    grant.device,
                    std::ptr::from_ref(self).addr(),
                    queues,
                    must_run && is_sole,
                )?;
                Some((grant.device, Some(permit)))
            })
        };
        try_acquire(false)
            .or_else(|| try_acquire(true))
            .unwrap_or((DeviceId::CPU, None))
    }

    /// `device` is unknown if the CPU took over.
    fn note(
        &self,
        rows: f64,
        work_done: WorkDone,
        device: Option<DeviceId>,
        seconds: f64,
        tasks_in_flight: usize,
    ) {
        let (state, operations) = (&mut *lock(&self.state), work_done.cost.operations());
        state.done += rows;
        if device == Some(DeviceId::CPU) {
            let more = [work_done.seconds, seconds - work_done.seconds, operations];
            state
                .on_cpu
                .iter_mut()
                .zip(more)
                .for_each(|(sum, more)| *sum += more);
        } else if let Some(grant) = state
            .grants
            .iter()
            .find(|grant| Some(grant.device) == device)
        {
            let gpu = state.gpus.entry(grant.device).or_default();
            (gpu.pieces, gpu.kept_bytes) = (gpu.pieces + 1, work_done.resident_bytes / rows);
            // Its first piece also loads the programs and allocates.
            if gpu.pieces > 1 {
                gpu.calibration.observe(
                    work_done.seconds,
                    grant
                        .part
                        .row_cost
                        .morsel_seconds(rows, tasks_in_flight as f64),
                );
            }
            let device = grant.device;
            work_done
                .stored
                .into_iter()
                .for_each(|stored| self.cache_column(state, device, stored));
        }
        let [kernel, other, counted] = state.on_cpu;
        if operations > 0.0 && counted > 0.0 {
            let job = RemainingWork {
                rows: self
                    .rows
                    .map_or(state.done, |all| (all as f64 - state.done).max(0.0)),
                threads: self.threads as f64,
                kernel: kernel / counted * operations / rows,
                other: other / counted * operations / rows,
                cost: Cost::default().plus(work_done.cost, 1.0 / rows),
            };
            self.review(state, &job, rows);
        } else {
            lock(&self.device_metrics.decision_log).verdict = Some(Decision::LeftOut(
                "no GPU has a form of this work".to_owned(),
            ));
        }
    }

    /// `rows` are those of the piece that has just ended.
    fn review(&self, state: &mut VectorSchedulerState, job: &RemainingWork, rows: f64) {
        let registry = &self.placement.registry;
        let cards = registry
            .known_gpus()
            .unwrap_or_else(|| Arc::new(vec![KnownGpu::unknown()]));
        let usable = cards
            .iter()
            .filter(|card| card.failure().is_none() && !self.device_metrics.has_failed(card.name));
        let (cards, mut statistics) = (Vec::from_iter(usable), lock(&registry.vectors));
        let readiness = |card: &KnownGpu| {
            statistics
                .readiness
                .get(&card.name)
                .copied()
                .unwrap_or_default()
        };
        let (ready, cold): (Vec<&KnownGpu>, Vec<&KnownGpu>) = cards
            .iter()
            .partition(|card| readiness(card) == Readiness::Ready);
        let gpu_states = |cards: &[&KnownGpu], credit: f64| {
            Vec::from_iter(
                cards
                    .iter()
                    .map(|card| self.gpu_state(state, card, readiness(card), credit)),
            )
        };
        let (present, all) = (
            choose(job, &gpu_states(&ready, 0.0)),
            gpu_states(&cards, statistics.regret),
        );
        let (best_case, free) = (
            choose(job, &all),
            choose(&RemainingWork { rows: 1e15, ..*job }, &all),
        );
        let wanted = best_case
            .parts
            .iter()
            .map(|part| cards[part.candidate])
            .filter(|card| readiness(card) == Readiness::Cold);
        let wanted: Vec<&KnownGpu> = wanted.collect();
        let grants = present.parts.iter().map(|&part| VectorGrant {
            device: ready[part.candidate].name,
            queues: self.queues(ready[part.candidate]),
            part,
        });
        let (grants, mut decision_log): (Vec<_>, _) =
            (grants.collect(), lock(&self.device_metrics.decision_log));
        let now = Seconds(self.started.elapsed().as_secs_f64());
        for grant in grants
            .iter()
            .filter(|grant| !state.gpus.contains_key(&grant.device))
        {
            let [alone, with] = [job.on_cpu(), present.seconds].map(Seconds);
            decision_log.add(format!(
                "{} took pieces from {now} on, to cut the {alone} ahead to {with}",
                grant.device
            ));
        }
        decision_log.verdict = Some(match best_case.runner_up {
            _ if cards.is_empty() => Decision::NoGpu,
            Some((index, with_gpu)) => Decision::TooLittleGain {
                rows: job.rows + state.done,
                on_cpu: RemainingWork {
                    rows: job.rows + state.done,
                    ..*job
                }
                .on_cpu(),
                gpu: cards[index].name,
                is_measured: cards[index].profile.is_some(),
                with_gpu: with_gpu
                    + RemainingWork {
                        rows: state.done,
                        ..*job
                    }
                    .on_cpu(),
                setup: all[index].setup,
            },
            None if best_case.parts.is_empty() => Decision::TooLight(job.cost),
            None => Decision::LeftOut("the work ended before a GPU was ready".to_owned()),
        });
        drop(decision_log);
        grants
            .iter()
            .for_each(|grant| _ = state.gpus.entry(grant.device).or_default());
        state.grants = grants;
        if !cold.is_empty() {
            statistics.regret += rows * (present.per_row - free.per_row).max(0.0);
        }
        for card in wanted {
            if !registry.has_listed() {
                background::list(self.placement.clone());
            } else if self.prepare(card.name) {
                statistics.readiness.insert(card.name, Readiness::Preparing);
            }
        }
    }

    fn queues(&self, card: &KnownGpu) -> usize {
        MemoryBudget::of(
            self.placement
                .gpu_memory
                .unwrap_or(card.memory_bytes / 2)
                .min(card.memory_bytes),
        )
        .queues
    }

    fn gpu_state(
        &self,
        state: &VectorSchedulerState,
        card: &KnownGpu,
        readiness: Readiness,
        credit: f64,
    ) -> GpuState {
        let (profile, gpu) = (card.profile_or_best(), state.gpus.get(&card.name));
        let setup = f64::from(!card.is_open) * profile.open
            + f64::from(readiness != Readiness::Ready) * profile.compile;
        GpuState {
            profile,
            queues: self.queues(card) as f64,
            kept_bytes: gpu.map_or(0.0, |gpu| gpu.kept_bytes),
            kept_share: f64::from(gpu.is_some_and(|gpu| gpu.kept_bytes > 0.0)),
            setup: (setup - credit).max(0.0),
            slowdown: [gpu
                .and_then(|gpu| gpu.calibration.slowdown())
                .unwrap_or(1.0); 2],
            has_joined: state.grants.iter().any(|grant| grant.device == card.name),
        }
    }

    /// Opens `device` and checks its programs in the background. Returns whether that has started.
    fn prepare(&self, device: DeviceId) -> bool {
        let placement = self.placement.clone();
        background::spawn(move || {
            let gpu = placement
                .registry
                .open_and_calibrate(device, placement.gpu_memory);
            let result = gpu.and_then(|gpu| gpu.vectors(gpu.limit(placement.gpu_memory)));
            if let Err(error) = &result {
                placement.registry.fail(device, error);
                placement.warn(&format!("auto leaves out {device}: {error}"));
            }
            let mut statistics = lock(&placement.registry.vectors);
            statistics.readiness.insert(
                device,
                if result.is_ok() {
                    Readiness::Ready
                } else {
                    Readiness::Cold
                },
            );
            statistics.regret = 0.0;
        })
    }

    /// Uploads a column of a table in the background, if the settings have it stay on a GPU.
    fn cache_column(
        &self,
        state: &mut VectorSchedulerState,
        device: DeviceId,
        (segment, part): (Segment, (usize, ColumnPart)),
    ) {
        let (placement, since, cache_entry) = (
            self.placement.clone(),
            self.started,
            segment.cache_entry(part, device),
        );
        let is_wanted = placement.keep_on_gpu == KeepOnGpu::Always
            || placement.keep_on_gpu == KeepOnGpu::Reused && segment.is_reused();
        if is_wanted
            && !cache_entry.is_filled()
            && state
                .uploads_started
                .insert(Arc::as_ptr(&cache_entry).addr())
        {
            background::spawn(move || {
                let copy = placement.registry.open(device).and_then(|gpu| {
                    let (gpu, limit_bytes, uploads) =
                        (&*gpu, gpu.limit(placement.gpu_memory), KeepOnGpu::Always);
                    ColumnCache {
                        gpu,
                        device,
                        limit_bytes,
                        since,
                        uploads,
                    }
                    .copy(&segment, part, &mut RunStats::default())
                });
                copy.err()
                    .iter()
                    .for_each(|error| placement.registry.fail(device, error));
            });
        }
    }
}
