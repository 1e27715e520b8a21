//! The tile executor: takes a morsel through a plan, one tile at a time.
//!
//! Every `unsafe` call here rests on two facts. The plan was made from a verified kernel, so each
//! register holds the type that its readers expect; and `run` has checked that the morsel fits.

use std::sync::Arc;
use std::time::Instant;

use manylane_kernel::{
    Chunk, DeviceError, Groups, HeldGroups, Kernel, Morsel, Outcome, ResumePoint, RunStats, Runner,
    Table, Type,
};

use crate::jit_step::{JitStep, MAX_DIRECT_ROWS, StepContext, is_readable};
use crate::layout::{BLOCK_ROWS, MAX_TILE_ROWS, Mask};
use crate::plan::{Plan, Step};
use crate::prefetch::Prefetcher;
use crate::sink::Sink;
use crate::tile::{Live, Register, Role, SavedRegisters, Tile, first_set};
use crate::{Cpu, bits};

/// After so many iterations a run stops with its tile, even if a filter has dropped them all, so
/// that it can be cancelled.
const MAX_ITERATIONS: usize = 1 << 22;

pub(crate) struct TileRunner {
    plan: Plan,
    /// The columns that the plan reads: the register, the index and the type of each.
    loads: Vec<(Register, usize, Type)>,
    state: RunState,
    /// What to generate code for, once so many more rows have come.
    pending: Option<(Arc<Kernel>, Vec<Table>, usize)>,
    uses_jit: bool,
}

/// All that a run changes.
struct RunState {
    cpu: Cpu,
    tile: Tile,
    prefetcher: Prefetcher,
    sink: Sink,
    jit_steps: Vec<JitStep>,
    /// Those that no `Each` is using.
    spare_saves: Vec<SavedRegisters>,
    /// The row index of the tile's first row.
    first_row: u64,
    threshold: u64,
    /// The first of the tile's rows that is known to fail.
    failed: Option<usize>,
    /// For a plan that repeats rows.
    progress: Option<SinkProgress>,
}

/// Counts the rows that reach the sink, to say where a run stopped.
#[derive(Clone, Copy, Default)]
struct SinkProgress {
    /// The position in the morsel of the tile's first row.
    position: usize,
    to_skip: u64,
    room: usize,
    iterations: usize,
    /// The last row that reached the sink, and how often it has.
    last: ResumePoint,
}

impl Runner for TileRunner {
    fn run(&mut self, morsel: &Morsel<'_>, stats: &mut RunStats) -> Result<Outcome, DeviceError> {
        if !(morsel.fits(&self.plan.columns) && morsel.has_lists(&self.plan.lists)) {
            return Err(DeviceError::Failed(
                "cpu: the morsel does not fit the kernel".into(),
            ));
        }
        let started = Instant::now();
        self.jit_if_due(morsel.rows());
        let outcome = self.run_tiles(morsel);
        if self.uses_jit {
            stats.machine_code_rows += match outcome {
                Outcome::Stopped(_, rest) => rest.row,
                _ => morsel.rows(),
            } as u64;
        }
        stats.kernel_time += started.elapsed();
        Ok(outcome)
    }

    fn held(&self) -> HeldGroups {
        self.state.sink.held()
    }

    fn flush(&mut self) -> Option<Groups> {
        self.state.sink.flush()
    }
}

impl TileRunner {
    /// Runs a kernel that reads no arguments, and takes these tables.
    pub fn new(kernel: Kernel, tables: &[Table], reports_kept: bool, cpu: Cpu) -> Self {
        let (plan, sink, _) = Plan::new(&kernel, tables, reports_kept, cpu.isa, Vec::new());
        let due = cpu
            .jit_mode
            .after_rows()
            .filter(|_| cpu.isa.width().is_some());
        Self {
            pending: due.map(|rows| (Arc::new(kernel), tables.to_vec(), rows)),
            ..Self::planned(plan, sink, Vec::new(), cpu)
        }
    }

    /// Moves to a plan with JIT regions, if enough rows have come and the system allows it.
    fn jit_if_due(&mut self, rows: usize) {
        let is_due = |(.., left): &mut (_, _, usize)| {
            *left = left.saturating_sub(rows);
            *left == 0
        };
        let cpu = self.state.cpu;
        if let Some((kernel, tables, _)) = self.pending.take_if(is_due)
            && let Some(routines) = crate::jit::routines(&kernel, cpu)
        {
            let reports_kept = self.plan.reports_kept;
            let (plan, mut sink, jit_steps) =
                Plan::new(&kernel, &tables, reports_kept, cpu.isa, routines);
            *self = Self {
                uses_jit: sink.inherit(&mut self.state.sink) || !jit_steps.is_empty(),
                ..Self::planned(plan, sink, jit_steps, cpu)
            };
        }
    }

    fn planned(plan: Plan, sink: Sink, jit_steps: Vec<JitStep>, cpu: Cpu) -> Self {
        let loads = plan
            .roles
            .iter()
            .enumerate()
            .filter_map(|(register, role)| match *role {
                Role::Column(index) => Some((Register(register), index, plan.columns[index])),
                _ => None,
            });
        let repeats = plan.steps.iter().any(|s| matches!(s, Step::Each { .. }));
        Self {
            loads: loads.collect(),
            state: RunState {
                cpu,
                tile: Tile::new(cpu.isa, &plan.roles),
                prefetcher: Prefetcher::new(plan.steps_on_all_rows()),
                sink,
                jit_steps,
                spare_saves: Vec::new(),
                first_row: 0,
                threshold: 0,
                failed: None,
                progress: repeats.then(SinkProgress::default),
            },
            plan,
            pending: None,
            uses_jit: false,
        }
    }

    fn run_tiles(&mut self, morsel: &Morsel<'_>) -> Outcome {
        let Self {
            plan, loads, state, ..
        } = self;
        state.sink.start(morsel.rows());
        state.jit_steps.iter_mut().for_each(JitStep::start);
        (state.threshold, state.failed) = (morsel.threshold, None);
        if let Some(progress) = &mut state.progress {
            *progress = SinkProgress {
                to_skip: morsel.skip,
                room: morsel.room.max(1),
                iterations: 0,
                last: ResumePoint {
                    row: 0,
                    skip: morsel.skip,
                },
                position: 0,
            };
        }
        let is_one_loop = matches!(plan.steps[..], [Step::Region(0)])
            && state.jit_steps[0].is_whole()
            && state
                .sink
                .emitted()
                .is_none_or(|emitted| emitted.kept.is_none());
        let mut position = 0;
        for chunk in &morsel.chunks {
            let direct_rows = match is_one_loop && is_readable(chunk) {
                true => chunk.rows / BLOCK_ROWS * BLOCK_ROWS,
                false => 0,
            };
            let most_rows = state.cpu.tile_rows * (MAX_DIRECT_ROWS / MAX_TILE_ROWS);
            for start in (0..direct_rows).step_by(most_rows) {
                let rows = start..direct_rows.min(start + most_rows);
                let context = StepContext {
                    first_row: morsel.first_row.wrapping_add(position as u64),
                    threshold: morsel.threshold,
                    sink: &mut state.sink,
                };
                // SAFETY: the morsel fits, and the rest was checked just above.
                let failed =
                    unsafe { state.jit_steps[0].run_directly(chunk, rows.clone(), context) };
                if let Some(row) = failed {
                    return Outcome::Failed {
                        row: position + row,
                    };
                }
                position += rows.len();
            }
            for start in (direct_rows..chunk.rows).step_by(state.cpu.tile_rows) {
                let rows = state.cpu.tile_rows.min(chunk.rows - start);
                state.first_row = morsel.first_row.wrapping_add(position as u64);
                state.tile.reset(rows);
                state.prefetcher.clear();
                for &(register, index, ty) in loads.iter() {
                    // SAFETY: the morsel fits, and it is borrowed until the run ends.
                    unsafe { state.tile.load(register, ty, chunk.columns[index], start) };
                    state.prefetcher.add(ty, chunk.columns[index], start + rows);
                }
                state.run_steps(&plan.steps, 0, (chunk, start));
                if let Some(row) = state.failed {
                    return Outcome::Failed {
                        row: position + row,
                    };
                }
                state.sink.end_tile(&state.tile, rows);
                position += rows;
                match &mut state.progress {
                    Some(SinkProgress { room: 0, last, .. }) => {
                        return Outcome::Stopped(Box::new(state.sink.outcome()), *last);
                    }
                    Some(progress)
                        if progress.iterations >= MAX_ITERATIONS && position < morsel.rows() =>
                    {
                        let rest = ResumePoint {
                            row: position,
                            skip: 0,
                        };
                        return Outcome::Stopped(Box::new(state.sink.outcome()), rest);
                    }
                    Some(progress) => progress.position = position,
                    None => {}
                }
            }
        }
        match (state.sink.outcome(), state.jit_steps.last()) {
            (Outcome::Reduced(_), Some(last)) if last.is_sink() => {
                Outcome::Reduced(last.totals().collect())
            }
            (outcome, _) => outcome,
        }
    }
}

impl RunState {
    /// Takes the tile through `steps` from the one at `first` on, and into the sink. `place` has its chunk,
    /// and the row there at which it starts.
    fn run_steps(&mut self, steps: &[Step], first: usize, place: (&Chunk<'_>, usize)) {
        for (index, step) in steps.iter().enumerate().skip(first) {
            self.prefetcher.reach(index + 1);
            let tile = &mut self.tile;
            match *step {
                Step::Compute {
                    ref run,
                    output,
                    inputs,
                } => {
                    // SAFETY: see the module's comment; the plan never makes an input the output.
                    unsafe { tile.compute(run, output, inputs) }
                }
                // SAFETY: the plan gives a row index a computed register.
                Step::RowIndex { output } => unsafe { tile.number_rows(output, self.first_row) },
                // SAFETY: and so it does a threshold.
                Step::Threshold { output } => unsafe { tile.output(output) }.fill(self.threshold),
                Step::Measure {
                    metric,
                    vectors: (column, ref other),
                    output,
                } => {
                    let (mut rows, mut results) = ([0; MAX_TILE_ROWS], [0.0; MAX_TILE_ROWS]);
                    let alive = bits::list(self.cpu.isa, tile.alive(), &mut rows);
                    let pairs = rows[..alive].iter().map(|&row| {
                        let origin = place.1 + tile.origin(row.into());
                        let vector = |column| place.0.lists(column).get(origin);
                        let other = other
                            .as_ref()
                            .map_or_else(Table::list, |&other| vector(other));
                        (usize::from(row), [vector(column), other])
                    });
                    self.cpu
                        .measure(metric, pairs, |row, result| results[row] = result);
                    // SAFETY: the plan gives the result a computed register.
                    let output = unsafe { tile.output(output) };
                    output.copy_from_slice(&results[..output.len()]);
                }
                Step::Filter {
                    keep,
                    ref live,
                    compact_below,
                } => {
                    // SAFETY: the verifier allows only a boolean here.
                    tile.keep(unsafe { tile.rows_where(keep) });
                    let left = bits::count(self.cpu.isa, tile.alive());
                    if left == 0 {
                        return self.prefetcher.reach(steps.len());
                    }
                    if (left as f32) < compact_below * tile.rows() as f32 {
                        // SAFETY: the plan lists the live registers with their types.
                        unsafe { tile.compact(live) };
                    }
                }
                Step::Fail { condition } => {
                    // SAFETY: the verifier allows only a boolean here.
                    let failing = unsafe { tile.rows_where(condition) };
                    self.note_failure(first_set(&failing));
                }
                Step::Region(number) => {
                    let context = StepContext {
                        first_row: self.first_row,
                        threshold: self.threshold,
                        sink: &mut self.sink,
                    };
                    // SAFETY: it was planned with these steps and this sink.
                    let failed =
                        unsafe { self.jit_steps[number].run(tile, &mut self.prefetcher, context) };
                    self.note_failure(failed);
                    if self.jit_steps[number].is_sink() {
                        return;
                    }
                }
                Step::Each {
                    count,
                    output,
                    ref live,
                } => {
                    return self.each(count, output, live, |s| {
                        s.run_steps(steps, index + 1, place)
                    });
                }
            }
        }
        if self.failed.is_none() {
            if let Some(progress) = &mut self.progress {
                progress.count(&mut self.tile);
            }
            // SAFETY: the sink was planned with these steps, and they have all run.
            unsafe { self.sink.add(&mut self.tile) };
        }
    }

    /// An earlier row may yet fail at a later step.
    fn note_failure(&mut self, row: Option<usize>) {
        let row = row.map(|row| self.tile.origin(row));
        self.failed = self.failed.into_iter().chain(row).min();
    }

    /// Fills the tile with the iterations of its rows, and calls `rest`, as often as it takes.
    fn each(
        &mut self,
        count: Register,
        iteration: Register,
        live: &Live,
        rest: impl Fn(&mut Self),
    ) {
        let mut saved = self.spare_saves.pop().unwrap_or_default();
        // SAFETY: the verifier allows only a `U32` as the count, and the plan lists the live
        // registers with their types.
        unsafe { self.tile.save(count, live, &mut saved) };
        let (mut rows, mut iterations) = ([0; MAX_TILE_ROWS], [0; MAX_TILE_ROWS]);
        let (mut row, mut taken) = (0, 0);
        while self.progress.is_some_and(|progress| progress.room > 0) {
            let mut filled = 0;
            while row < saved.counts.len() && filled < self.cpu.tile_rows {
                if taken < saved.counts[row] {
                    (rows[filled], iterations[filled]) = (row as u16, taken);
                    (filled, taken) = (filled + 1, taken + 1);
                } else {
                    (row, taken) = (row + 1, 0);
                }
            }
            if filled == 0 {
                break;
            }
            self.progress
                .iter_mut()
                .for_each(|progress| progress.iterations += filled);
            // SAFETY: `saved` was made from these registers and has these rows, and the plan gives
            // the iteration a computed register.
            unsafe {
                self.tile.restore(live, &saved, &rows[..filled]);
                self.tile
                    .output(iteration)
                    .copy_from_slice(&iterations[..filled]);
            }
            rest(self);
        }
        self.spare_saves.push(saved);
    }
}

impl SinkProgress {
    /// Drops the tile's rows that an earlier run gave, and counts the others.
    fn count(&mut self, tile: &mut Tile) {
        let mut alive: Mask = *tile.alive();
        for word in &mut alive {
            while self.to_skip > 0 && *word != 0 {
                *word &= *word - 1;
                self.to_skip -= 1;
            }
        }
        tile.keep(alive);
        let left = alive.iter().map(|word| word.count_ones() as usize).sum();
        self.room = self.room.saturating_sub(left);
        let backwards = (0..tile.rows()).rev();
        let backwards = backwards.filter(|row| alive[row / 64] >> (row % 64) & 1 == 1);
        let mut origins = backwards.map(|row| self.position + tile.origin(row));
        if let Some(row) = origins.next() {
            let before = if self.last.row == row {
                self.last.skip
            } else {
                0
            };
            let skip = before + 1 + origins.take_while(|&origin| origin == row).count() as u64;
            self.last = ResumePoint { row, skip };
        }
    }
}
