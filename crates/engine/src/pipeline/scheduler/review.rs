//! Asks the cost model three questions: which GPUs should take morsels now, which are worth getting ready for
//! the rows ahead, and which would have been worth it for the rows behind.
//!
//! The last serves queries that are too short to repay a GPU, but come again and again. This is the
//! ski-rental rule: the time that they would have saved, the *regret*, is added up, and the GPU is warmed up
//! once that equals the cost. Whatever comes next, that loses at most as much as has been lost already.

use std::sync::Arc;
use std::time::Instant;

use manylane_common::{join, lock};
use manylane_gpu::MemoryBudget;
use manylane_placement::{
    DeviceChoice, DeviceId, GpuState, GpuStatistics, HOST_COPY, InputMode, KeepOnGpu, KnownGpu,
    Readiness, RemainingWork, RuntimeStatistics, choose, is_worth_copying,
};

use super::{AdaptiveScheduler, Grant, SURE_TIME, SchedulerState};
use crate::device::background;
use crate::metrics::decision_log::{Decision, Seconds};
use crate::pipeline::sample::KernelShape;
use crate::table::segment::Segment;

/// The rows in a GPU's first morsel until it has been timed on this kernel, and then that morsel's time.
const TRIAL_ROWS: usize = 1 << 18;
const FIRST_TIME: f64 = 0.002;

/// A GPU that may be used.
struct GpuCandidate<'a> {
    card: &'a KnownGpu,
    gpu_state: GpuState,
    is_ready: bool,
    /// Whether nothing is being done for it.
    is_idle: bool,
}

fn gpu_states(candidates: &[&GpuCandidate<'_>]) -> Vec<GpuState> {
    candidates
        .iter()
        .map(|candidate| candidate.gpu_state)
        .collect()
}

impl AdaptiveScheduler {
    pub(super) fn review(&self, state: &mut SchedulerState, statistics: &mut RuntimeStatistics) {
        let (Some(rates), Some(shape)) = (statistics.rates, statistics.shape::<KernelShape>())
        else {
            return;
        };
        state.reviewed = Some(Instant::now());
        // With no better guess, as much lies ahead as behind.
        let ahead = self
            .rows
            .map(|rows| rows - state.done)
            .filter(|&rows| rows >= 0.0);
        let job = RemainingWork {
            rows: ahead.unwrap_or(state.done),
            threads: (self.threads - state.ended).max(1.0),
            kernel: rates.kernel,
            other: rates.other,
            cost: shape.cost,
        };
        let cards = (self.placement.registry.known_gpus())
            .unwrap_or_else(|| Arc::new(vec![KnownGpu::unknown()]));
        let (mut all, mut left_out) = (Vec::new(), Vec::new());
        for card in cards.iter() {
            let load = || self.placement.registry.load_statistics(state.key, card);
            let record = statistics.gpus.entry(card.name).or_insert_with(load);
            match card.failure().or(record.refusal()) {
                Some(why) => left_out.push(format!("{} is left out: {why}", card.name)),
                None => all.push(self.candidate(state, card, record, &shape, &mut left_out)),
            }
        }
        state.is_disturbed = all.iter().any(|candidate| !candidate.is_idle);
        let (all, ready): (Vec<_>, Vec<_>) = (
            all.iter().collect(),
            all.iter().filter(|c| c.is_ready).collect(),
        );

        let present = choose(&job, &gpu_states(&ready));
        self.grant(state, statistics, &job, &present, &ready);
        let best_case = choose(&job, &gpu_states(&all));
        let is_sure = state.alone.iter().any(|alone| alone.wall >= SURE_TIME);
        for gpu in best_case.parts.iter().map(|part| all[part.candidate]) {
            if is_sure
                && gpu.is_idle
                && !gpu.is_ready
                && self.prepare(state, statistics, gpu.card, false)
            {
                self.log_event(format!(
                    "{} was made ready from {} on, to cut the {} ahead to {}",
                    gpu.card.name,
                    Seconds(state.started.elapsed().as_secs_f64()),
                    Seconds(job.on_cpu()),
                    Seconds(best_case.seconds)
                ));
            }
        }
        let whole = RemainingWork {
            rows: state.done + job.rows,
            threads: self.threads,
            ..job
        };
        if best_case.parts.is_empty() || !state.joined.is_empty() || !is_sure {
            self.explain(&whole, &all, left_out);
        }
        self.add_regret(state, statistics, &whole, &all, &ready);
    }

    fn candidate<'a>(
        &self,
        state: &mut SchedulerState,
        card: &'a KnownGpu,
        record: &GpuStatistics,
        shape: &KernelShape,
        left_out: &mut Vec<String>,
    ) -> GpuCandidate<'a> {
        let (profile, is_ready) = (card.profile_or_best(), record.readiness == Readiness::Ready);
        let is_idle = record.readiness != Readiness::Preparing && !record.is_caching;
        if !is_idle {
            state.kept.remove(&card.name);
        }
        let count = || {
            let kept = self
                .segments
                .iter()
                .filter(|s| s.is_kept(&shape.keepable, card.name));
            kept.map(|segment| segment.rows() as f64).sum::<f64>() / self.table_rows().max(1.0)
        };
        let kept_share = match (card.is_open && !shape.keepable.is_empty(), is_idle) {
            (false, _) => 0.0,
            (true, false) => count(),
            (true, true) => *state.kept.entry(card.name).or_insert_with(count),
        };
        let has_joined = state.joined.contains(&card.name);
        let table_bytes = state
            .sample
            .as_ref()
            .map_or(0, |sample| sample.shape.table_bytes);
        let setup = [
            (!card.is_open, profile.open),
            (!is_ready, profile.compile),
            (
                !has_joined,
                table_bytes as f64 / HOST_COPY.min(profile.upload),
            ),
        ];
        let slowdown = record.calibrations.map(|calibration| match calibration.dropped() {
            Some(speed_up) => {
                left_out.push(format!(
                    "{} is left out, as this kernel lately ran at {speed_up:.2} times the CPU's rate with it",
                    card.name
                ));
                f64::INFINITY
            }
            None => calibration.slowdown().unwrap_or(1.0),
        });
        let gpu_state = GpuState {
            profile,
            queues: self.shares(card).queues as f64,
            kept_bytes: shape.keepable_bytes,
            kept_share,
            setup: setup.iter().filter(|step| step.0).map(|step| step.1).sum(),
            slowdown,
            has_joined,
        };
        GpuCandidate {
            card,
            gpu_state,
            is_ready,
            is_idle,
        }
    }

    fn worth_keeping(&self) -> impl Iterator<Item = &Segment> {
        let always = self.placement.keep_on_gpu == KeepOnGpu::Always;
        self.segments
            .iter()
            .filter(move |segment| always || segment.is_reused())
    }

    fn table_rows(&self) -> f64 {
        self.segments
            .iter()
            .map(|segment| segment.rows() as f64)
            .sum()
    }

    fn shares(&self, card: &KnownGpu) -> MemoryBudget {
        let limit_bytes = self.placement.gpu_memory.unwrap_or(card.memory_bytes / 2);
        MemoryBudget::of(limit_bytes.min(card.memory_bytes))
    }

    /// Puts `choice` into effect.
    fn grant(
        &self,
        state: &mut SchedulerState,
        statistics: &RuntimeStatistics,
        job: &RemainingWork,
        choice: &DeviceChoice,
        ready: &[&GpuCandidate<'_>],
    ) {
        let grants = choice.parts.iter().filter_map(|part| {
            let device = ready[part.candidate].card.name;
            let is_timed = statistics.gpus[&device].calibrations[part.row_cost.mode as usize]
                .slowdown()
                .is_some();
            Some(Grant {
                device,
                is_sole: is_timed && part.is_sole,
                first_rows: match is_timed && self.is_predictable {
                    true => (FIRST_TIME / part.row_cost.device) as usize,
                    false => TRIAL_ROWS,
                },
                most_rows: part.most_rows as usize,
                part: *part,
                shape: statistics.shape::<KernelShape>()?,
            })
        });
        let old = std::mem::replace(&mut state.grants, grants.collect());
        let now = Seconds(state.started.elapsed().as_secs_f64());
        for grant in &state.grants {
            if !state.joined.contains(&grant.device) {
                state.joined.push(grant.device);
                self.log_event(format!(
                    "{} joined at {now}{}, to cut the {} ahead to {}",
                    grant.device,
                    if grant.part.row_cost.mode == InputMode::Resident {
                        " with the table on it"
                    } else {
                        ""
                    },
                    Seconds(job.on_cpu()),
                    Seconds(choice.seconds)
                ));
            }
        }
        // Near the end, a GPU leaves only because a morsel would not be back in time.
        let is_gone = |old: &&Grant| state.grants.iter().all(|new| new.device != old.device);
        for gone in old.iter().filter(is_gone) {
            let endless = choose(&RemainingWork { rows: 1e15, ..*job }, &gpu_states(ready));
            let calibration =
                statistics.gpus[&gone.device].calibrations[gone.part.row_cost.mode as usize];
            if endless
                .parts
                .iter()
                .all(|part| ready[part.candidate].card.name != gone.device)
                && let Some(slowdown) = calibration.slowdown()
            {
                self.log_event(format!(
                    "{} was dropped at {now}, as it took {slowdown:.1} times as long as its profile says",
                    gone.device
                ));
            }
        }
    }

    /// Drops the GPU that takes the fewest rows, as all together have too little `speed_up`.
    pub(super) fn drop_slowest(
        &self,
        state: &mut SchedulerState,
        statistics: &mut RuntimeStatistics,
        speed_up: f64,
    ) {
        state
            .grants
            .sort_by(|a, b| b.part.share.total_cmp(&a.part.share));
        if let Some(slowest) = state.grants.pop()
            && let Some(record) = statistics.gpus.get_mut(&slowest.device)
        {
            record.calibrations[slowest.part.row_cost.mode as usize].drop_at(speed_up);
            self.log_event(format!(
                "{} was dropped at {}, as the rate with it was {speed_up:.2} times the CPU's alone",
                slowest.device,
                Seconds(state.started.elapsed().as_secs_f64())
            ));
        }
    }

    /// Starts to get `card` ready, and to put the table on it if it `caches`. Returns whether it did,
    /// since the drivers must first be asked whether the card is there.
    fn prepare(
        &self,
        state: &mut SchedulerState,
        statistics: &mut RuntimeStatistics,
        card: &KnownGpu,
        caches: bool,
    ) -> bool {
        if !self.placement.registry.has_listed() {
            background::list(self.placement.clone());
            return false;
        }
        let warm_up = self.warm_up(state);
        let Some(sample) = state.sample.clone().filter(|_| card.name != DeviceId::CPU) else {
            return false;
        };
        let segments = if caches {
            self.worth_keeping().cloned().collect()
        } else {
            Vec::new()
        };
        warm_up.prepare(statistics, card.name, sample, segments);
        state.is_disturbed = true;
        true
    }

    /// Notes why the job as a whole does not repay a GPU.
    fn explain(&self, whole: &RemainingWork, all: &[&GpuCandidate<'_>], left_out: Vec<String>) {
        let cost = whole.cost;
        let choice = choose(whole, &gpu_states(all));
        let best = choice
            .parts
            .first()
            .map(|part| (part.candidate, choice.seconds));
        let verdict = match choice.runner_up.or(best) {
            _ if !left_out.is_empty() => Decision::LeftOut(join(left_out, "; ")),
            _ if all.is_empty() => Decision::NoGpu,
            Some((index, with_gpu)) => Decision::TooLittleGain {
                rows: whole.rows,
                on_cpu: whole.on_cpu(),
                gpu: all[index].card.name,
                is_measured: all[index].card.profile.is_some(),
                with_gpu,
                setup: all[index].gpu_state.setup,
            },
            None if is_worth_copying(&cost, cost.input_bytes + cost.output_bytes) => {
                Decision::LeftOut("the kernel needs f64, which no GPU here has".to_owned())
            }
            None => Decision::TooLight(cost),
        };
        lock(&self.device_metrics.decision_log).verdict = Some(verdict);
    }

    /// Adds to the regret for the rows since the last review, and acts on it once it is large enough.
    fn add_regret(
        &self,
        state: &mut SchedulerState,
        statistics: &mut RuntimeStatistics,
        whole: &RemainingWork,
        all: &[&GpuCandidate<'_>],
        ready: &[&GpuCandidate<'_>],
    ) {
        let rows = state.done - std::mem::replace(&mut state.counted, state.done);
        if state.is_disturbed || whole.rows <= 0.0 {
            return;
        }
        let always = self.placement.keep_on_gpu == KeepOnGpu::Always;
        let may_cache = self.worth_keeping().next().is_some();
        let table_bytes = |gpu_state: &GpuState| gpu_state.kept_bytes * self.table_rows();
        let ideal = all.iter().map(
            |GpuCandidate {
                 card, gpu_state, ..
             }| {
                let fitting =
                    (self.shares(card).resident_bytes as f64 / table_bytes(gpu_state)).min(1.0);
                let fitting = if may_cache && gpu_state.kept_bytes > 0.0 {
                    fitting
                } else {
                    0.0
                };
                GpuState {
                    setup: 0.0,
                    kept_share: gpu_state.kept_share.max(fitting),
                    ..*gpu_state
                }
            },
        );
        let ideal: Vec<GpuState> = ideal.collect();
        let (best, now) = (choose(whole, &ideal), choose(whole, &gpu_states(ready)));
        if best.seconds > 0.9 * now.seconds {
            return;
        }
        statistics.regret += (now.seconds - best.seconds) * rows / whole.rows;
        let upload = |index: usize| {
            let (gpu_state, share) = (&all[index].gpu_state, ideal[index].kept_share);
            (share - gpu_state.kept_share) * table_bytes(gpu_state)
                / HOST_COPY.min(gpu_state.profile.upload)
        };
        let cost = |index: usize| all[index].gpu_state.setup + upload(index);
        let wanted = || best.parts.iter().map(|part| part.candidate);
        let is_repaid = statistics.regret >= wanted().map(cost).sum();
        for index in wanted().filter(|&index| is_repaid || (always && upload(index) > 0.0)) {
            let (gpu, caches) = (all[index], upload(index) > 0.0);
            if (caches || !gpu.is_ready) && self.prepare(state, statistics, gpu.card, caches) {
                self.log_event(format!(
                    "{} is being {} for later runs, which it would cut from {} to {}",
                    gpu.card.name,
                    if caches {
                        "given the table"
                    } else {
                        "made ready"
                    },
                    Seconds(now.seconds),
                    Seconds(best.seconds)
                ));
                statistics.regret = 0.0;
            }
        }
    }
}
