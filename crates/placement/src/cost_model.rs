//! The cost model: which GPUs would shorten a job, and by how much. It reads no clock and no device, so it
//! can be tested on any machine's figures. All times are in seconds.
//!
//! Two things bound the rate. The host's threads must do all that is outside the kernel, run the
//! kernel on their own rows, and pack and unpack the GPUs' rows. And each GPU goes no faster than the
//! slowest of its link, its memory and its arithmetic. So a GPU is of use only if feeding it a row
//! costs a thread less than computing that row.

use manylane_gpu::Profile;
use manylane_kernel::Cost;

/// Bytes a second that one thread packs or unpacks while the other cores are busy too.
pub const HOST_COPY: f64 = 6e9;

/// A vector unit does about this many operations in the time that one byte is packed. A kernel with
/// fewer for each byte to copy stays on the CPU, however slow the CPU was measured to be.
const MIN_OPERATIONS_PER_BYTE: f64 = 0.5;

/// A word at a scattered place costs a GPU this much of its memory's bandwidth, and a CPU this many
/// operations.
const SCATTERED_BYTES: f64 = 32.0;
const SCATTERED_OPERATIONS: f64 = 8.0;

/// What a morsel costs whatever its size: two changes of thread, and a few calls that wait.
const HANDOVER: f64 = 40e-6;
const WAITS_PER_MORSEL: f64 = 3.0;

/// The part of the time that a GPU must save to be brought in, and then to stay.
const GAIN_TO_JOIN: f64 = 0.05;
const GAIN_TO_STAY: f64 = 0.02;

/// A GPU that would take this much of the rows takes them all, if alone it needs at most this much of the
/// CPU's time. A batch on the CPU would only delay it.
const SOLE_SHARE: f64 = 0.95;
const SOLE_TIME: f64 = 0.7;

/// The fewest rows in a morsel.
const BATCH_ROWS: f64 = 32_768.0;

/// A morsel may take this part of the time ahead.
const MORSEL_SHARE: f64 = 0.5;

/// The work ahead of a pipeline.
#[derive(Clone, Copy, Debug)]
pub struct RemainingWork {
    /// The input rows that are left.
    pub rows: f64,
    /// The host's threads that work on them.
    pub threads: f64,
    /// One thread's time for a row in the kernel.
    pub kernel: f64,
    /// Its time for a row in all else that its partition waits for.
    pub other: f64,
    /// The kernel's bytes and operations for a row.
    pub cost: Cost,
}

/// A GPU as it stands.
#[derive(Clone, Copy, Debug)]
pub struct GpuState {
    /// Its measured speeds.
    pub profile: Profile,
    /// The morsels that it takes at once.
    pub queues: f64,
    /// The bytes of a resident row that need no upload.
    pub kept_bytes: f64,
    /// The part of the rows that are resident.
    pub kept_share: f64,
    /// The time until it can take its first morsel.
    pub setup: f64,
    /// For each [`InputMode`], how many times as long as its profile says it was seen to take.
    pub slowdown: [f64; 2],
    /// Whether it takes morsels already.
    pub has_joined: bool,
}

/// Which rows a GPU takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputMode {
    /// Any, uploading what it lacks.
    Streamed = 0,
    /// Only those that it keeps.
    Resident = 1,
}

/// What a row costs on one GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowCost {
    /// Which rows these costs are for.
    pub mode: InputMode,
    /// A host thread's time to pack and unpack.
    feed: f64,
    /// The time in the link and in the kernel together, and in the slowest stage.
    passage: f64,
    stage: f64,
    /// The device's time, with all its queues in use.
    pub device: f64,
    /// For each morsel.
    latency: f64,
    start: f64,
    max_share: f64,
}

/// A GPU's part in a [`DeviceChoice`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuShare {
    /// Its index among the candidates that [`choose`] was given.
    pub candidate: usize,
    /// What a row costs on it.
    pub row_cost: RowCost,
    /// The part of the rows that it takes, once all have started.
    pub share: f64,
    /// Whether the CPU should leave it every row that it can take.
    pub is_sole: bool,
    /// The most rows for a morsel. More could keep the query waiting for the GPU at its end.
    pub most_rows: f64,
}

/// The GPUs to use beside the CPU.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceChoice {
    /// One for each GPU that was chosen, the best first.
    pub parts: Vec<GpuShare>,
    /// The time for the job.
    pub seconds: f64,
    /// The time for each row once all have started.
    pub per_row: f64,
    /// The best GPU that was left out, and the time with it. There is none if
    /// [`is_worth_copying`] rules all out.
    pub runner_up: Option<(usize, f64)>,
}

impl RemainingWork {
    /// The time on the CPU alone.
    pub fn on_cpu(&self) -> f64 {
        self.rows * (self.kernel + self.other) / self.threads
    }

    /// The time for each row with all of `row_costs` at work, and the share of each.
    fn pace(&self, row_costs: &[RowCost]) -> (f64, Vec<f64>) {
        let mut order: Vec<usize> = (0..row_costs.len()).collect();
        order.sort_by(|&a, &b| row_costs[a].feed.total_cmp(&row_costs[b].feed));
        let mut shares = vec![0.0; row_costs.len()];
        // The host's time for each row, if the GPUs take all that they can at this pace.
        let mut host = |pace: f64| {
            let (mut left, mut time) = (1.0_f64, self.kernel + self.other);
            for &index in order.iter().filter(|&&i| row_costs[i].feed < self.kernel) {
                let gpu = &row_costs[index];
                shares[index] = left.min(gpu.max_share).min(pace / gpu.device);
                left -= shares[index];
                time -= shares[index] * (self.kernel - gpu.feed);
            }
            time / self.threads
        };
        let (mut low, mut high) = (0.0, host(0.0));
        for _ in 0..if row_costs.is_empty() { 0 } else { 20 } {
            let middle = (low + high) / 2.0;
            *(if host(middle) > middle {
                &mut low
            } else {
                &mut high
            }) = middle;
        }
        host(high);
        (high, shares)
    }

    /// The time for the job, if each of `row_costs` joins when it starts.
    fn seconds(&self, row_costs: &[RowCost]) -> f64 {
        let mut row_costs = row_costs.to_vec();
        row_costs.sort_by(|a, b| a.start.total_cmp(&b.start));
        let (mut now, mut rows) = (0.0, self.rows);
        for started in 0..=row_costs.len() {
            let pace = self.pace(&row_costs[..started]).0;
            match row_costs.get(started) {
                Some(next) if next.start < now + rows * pace => {
                    (now, rows) = (next.start, rows - (next.start - now) / pace);
                }
                _ => return now + rows * pace,
            }
        }
        now
    }
}

/// Whether `cost` has enough arithmetic for the `copied_bytes` of each row.
pub fn is_worth_copying(cost: &Cost, copied_bytes: f64) -> bool {
    let operations = cost.operations() + SCATTERED_OPERATIONS * cost.scattered;
    operations >= MIN_OPERATIONS_PER_BYTE * copied_bytes
}

impl GpuState {
    fn row_cost(&self, job: &RemainingWork, mode: InputMode) -> Option<RowCost> {
        let cost = &job.cost;
        let (kept_share, max_share) = match mode {
            InputMode::Streamed => (self.kept_share, 1.0),
            InputMode::Resident => (1.0, self.kept_share),
        };
        let up = (cost.input_bytes - kept_share * self.kept_bytes).max(0.0);
        let (down, gpu) = (cost.output_bytes, &self.profile);
        let time = |amount: f64, rate: f64| if amount > 0.0 { amount / rate } else { 0.0 };
        let [upload, download] = match gpu.shares_memory {
            true => [0.0; 2],
            false => [time(up, gpu.upload), time(down, gpu.download)],
        };
        let touched = cost.input_bytes + down + SCATTERED_BYTES * cost.scattered;
        let arithmetic = time(cost.f64, gpu.f64) + time(cost.simple, gpu.f32);
        let kernel = arithmetic.max(time(touched, gpu.memory));
        let latency = HANDOVER + WAITS_PER_MORSEL * gpu.launch;
        let mut row_cost = RowCost {
            mode,
            feed: (up + down) / HOST_COPY,
            passage: upload + kernel + download,
            stage: upload.max(kernel).max(download).max(1e-15),
            device: 0.0,
            latency,
            start: 0.0,
            max_share,
        };
        row_cost.device =
            self.slowdown[mode as usize] * row_cost.seconds_per_row(self.queues) / self.queues;
        // Each thread's first morsel must come back before the GPU has saved anything.
        let first = BATCH_ROWS * row_cost.seconds_per_row(job.threads.min(self.queues));
        row_cost.start = self.setup + latency + first;
        let is_possible = row_cost.device.is_finite() && max_share > 0.0;
        (is_possible && is_worth_copying(cost, up + down)).then_some(row_cost)
    }
}

impl RowCost {
    /// The time for each row of a morsel, with so many `morsels` in flight.
    fn seconds_per_row(&self, morsels: f64) -> f64 {
        (self.feed + self.passage).max(morsels * self.stage)
    }

    /// By the profile alone, the time for a morsel of `rows` rows that is one of so many `morsels`.
    pub fn morsel_seconds(&self, rows: f64, morsels: f64) -> f64 {
        self.latency + rows * self.seconds_per_row(morsels)
    }
}

/// Adds GPUs to the CPU, the best first, for as long as each saves enough.
pub fn choose(job: &RemainingWork, candidates: &[GpuState]) -> DeviceChoice {
    let modes = candidates
        .iter()
        .enumerate()
        .flat_map(|(index, candidate)| {
            // What it keeps in full, it does not stream.
            let modes = [InputMode::Resident, InputMode::Streamed].into_iter();
            let modes = modes.take(if candidate.kept_share < 1.0 { 2 } else { 1 });
            modes.filter_map(move |mode| Some((index, candidate.row_cost(job, mode)?)))
        });
    let mut open: Vec<(usize, RowCost)> = modes.collect();
    let (mut chosen, mut row_costs, mut seconds) = (Vec::new(), Vec::new(), job.on_cpu());
    let runner_up = loop {
        let with = |&(candidate, next): &(usize, RowCost)| {
            (
                candidate,
                next,
                job.seconds(&[&row_costs[..], &[next]].concat()),
            )
        };
        let Some((candidate, next, time)) =
            open.iter().map(with).min_by(|a, b| a.2.total_cmp(&b.2))
        else {
            break None;
        };
        let gain = match candidates[candidate].has_joined {
            true => GAIN_TO_STAY,
            false => GAIN_TO_JOIN,
        };
        if time >= seconds * (1.0 - gain) {
            break Some((candidate, time));
        }
        open.retain(|&(other, _)| other != candidate);
        chosen.push(candidate);
        row_costs.push(next);
        seconds = time;
    };
    let (per_row, shares) = job.pace(&row_costs);
    let parts = chosen.into_iter().zip(row_costs).zip(shares);
    let parts = parts.map(|((candidate, row_cost), share)| {
        let alone = row_cost.start + job.rows * per_row;
        let is_sole = share >= SOLE_SHARE && alone < SOLE_TIME * job.on_cpu();
        let queues = candidates[candidate].queues;
        // What the job would wait for at its end: a morsel's whole stay, unless all is the GPU's anyway.
        let slowdown = row_cost.device * queues / row_cost.seconds_per_row(queues);
        let stay = row_cost.seconds_per_row(queues.min(2.0 * job.threads));
        let exposed = if is_sole {
            4.0 * (row_cost.feed + row_cost.passage - row_cost.stage)
        } else {
            stay
        };
        GpuShare {
            candidate,
            row_cost,
            share,
            is_sole,
            most_rows: (seconds * MORSEL_SHARE).max(row_cost.latency)
                / (slowdown * exposed.max(0.0)),
        }
    });
    DeviceChoice {
        parts: parts.collect(),
        seconds,
        per_row,
        runner_up,
    }
}
