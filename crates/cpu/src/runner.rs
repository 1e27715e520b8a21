//! The tile executor: takes a morsel through a plan, one tile at a time.
//!
//! Every `unsafe` call here rests on two facts. The plan was made from a verified kernel, so each
//! register holds the type that its readers expect; and `run` has checked that the morsel fits.

use std::sync::Arc;
use std::time::Instant;

use manylane_kernel::{
    Chunk, DeviceError, Groups, Holding, Kernel, Morsel, Outcome, Rest, RunStats, Runner, Table,
    Type,
};

use crate::jit_step::{Compiled, MAX_DIRECT_ROWS, Surroundings, is_readable};
use crate::layout::{BLOCK_ROWS, MAX_TILE_ROWS, Mask};
use crate::lookahead::Lookahead;
use crate::plan::{Plan, Step};
use crate::sink::Sink;
use crate::tile::{Live, Register, Role, Stash, Tile, first_set};
use crate::{Cpu, bits};

/// After so many turns a run stops with its tile, even if a filter has dropped them all, so that it can be cancelled.
const MAX_TURNS: usize = 1 << 22;

pub(crate) struct TileRunner {
    plan: Plan,
    /// The columns that the plan reads: the register, the index and the type of each.
    loads: Vec<(Register, usize, Type)>,
    state: State,
    /// What to generate code for, once so many more rows have come.
    pending: Option<(Arc<Kernel>, Vec<Table>, usize)>,
    has_machine_code: bool,
}

/// All that a run changes.
struct State {
    cpu: Cpu,
    tile: Tile,
    lookahead: Lookahead,
    sink: Sink,
    stretches: Vec<Compiled>,
    /// Those that no `Each` is using.
    stashes: Vec<Stash>,
    /// The row index of the tile's first row.
    first_row: u64,
    threshold: u64,
    /// The first of the tile's rows that is known to fail.
    failed: Option<usize>,
    /// For a plan that repeats rows.
    tally: Option<Tally>,
}

/// Counts the rows that reach the sink, to say where a run stopped.
#[derive(Clone, Copy, Default)]
struct Tally {
    /// The position in the morsel of the tile's first row.
    position: usize,
    to_skip: u64,
    room: usize,
    turns: usize,
    /// The last row that reached the sink, and how often it has.
    last: Rest,
}

impl Runner for TileRunner {
    fn run(&mut self, morsel: &Morsel<'_>, stats: &mut RunStats) -> Result<Outcome, DeviceError> {
        if !(morsel.fits(&self.plan.columns) && morsel.has_lists(&self.plan.lists)) {
            return Err(DeviceError::Failed(
                "cpu: the morsel does not fit the kernel".into(),
            ));
        }
        let started = Instant::now();
        self.generate_if_due(morsel.rows());
        let outcome = self.run_tiles(morsel);
        if self.has_machine_code {
            stats.machine_code_rows += match outcome {
                Outcome::Stopped(_, rest) => rest.row,
                _ => morsel.rows(),
            } as u64;
        }
        stats.kernel_time += started.elapsed();
        Ok(outcome)
    }

    fn held(&self) -> Holding {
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
            .machine_code
            .after_rows()
            .filter(|_| cpu.isa.width().is_some());
        Self {
            pending: due.map(|rows| (Arc::new(kernel), tables.to_vec(), rows)),
            ..Self::planned(plan, sink, Vec::new(), cpu)
        }
    }

    /// Moves to a plan with machine code, if enough rows have come and the system allows it.
    fn generate_if_due(&mut self, rows: usize) {
        let is_due = |(.., left): &mut (_, _, usize)| {
            *left = left.saturating_sub(rows);
            *left == 0
        };
        let cpu = self.state.cpu;
        if let Some((kernel, tables, _)) = self.pending.take_if(is_due)
            && let Some(routines) = crate::jit::routines(&kernel, cpu)
        {
            let reports_kept = self.plan.reports_kept;
            let (plan, mut sink, stretches) =
                Plan::new(&kernel, &tables, reports_kept, cpu.isa, routines);
            *self = Self {
                has_machine_code: sink.inherit(&mut self.state.sink) || !stretches.is_empty(),
                ..Self::planned(plan, sink, stretches, cpu)
            };
        }
    }

    fn planned(plan: Plan, sink: Sink, stretches: Vec<Compiled>, cpu: Cpu) -> Self {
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
            state: State {
                cpu,
                tile: Tile::new(cpu.isa, &plan.roles),
                lookahead: Lookahead::new(plan.steps_on_all_rows()),
                sink,
                stretches,
                stashes: Vec::new(),
                first_row: 0,
                threshold: 0,
                failed: None,
                tally: repeats.then(Tally::default),
            },
            plan,
            pending: None,
            has_machine_code: false,
        }
    }

    fn run_tiles(&mut self, morsel: &Morsel<'_>) -> Outcome {
        let Self {
            plan, loads, state, ..
        } = self;
        state.sink.start(morsel.rows());
        state.stretches.iter_mut().for_each(Compiled::start);
        (state.threshold, state.failed) = (morsel.threshold, None);
        if let Some(tally) = &mut state.tally {
            *tally = Tally {
                to_skip: morsel.skip,
                room: morsel.room.max(1),
                turns: 0,
                last: Rest {
                    row: 0,
                    skip: morsel.skip,
                },
                position: 0,
            };
        }
        let is_one_loop = matches!(plan.steps[..], [Step::Stretch(0)])
            && state.stretches[0].is_whole()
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
                let around = Surroundings {
                    first_row: morsel.first_row.wrapping_add(position as u64),
                    threshold: morsel.threshold,
                    sink: &mut state.sink,
                };
                // SAFETY: the morsel fits, and the rest was checked just above.
                let failed =
                    unsafe { state.stretches[0].run_directly(chunk, rows.clone(), around) };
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
                state.lookahead.clear();
                for &(register, index, ty) in loads.iter() {
                    // SAFETY: the morsel fits, and it is borrowed until the run ends.
                    unsafe { state.tile.load(register, ty, chunk.columns[index], start) };
                    state.lookahead.add(ty, chunk.columns[index], start + rows);
                }
                state.run_steps(&plan.steps, 0, (chunk, start));
                if let Some(row) = state.failed {
                    return Outcome::Failed {
                        row: position + row,
                    };
                }
                state.sink.end_tile(&state.tile, rows);
                position += rows;
                match &mut state.tally {
                    Some(Tally { room: 0, last, .. }) => {
                        return Outcome::Stopped(Box::new(state.sink.outcome()), *last);
                    }
                    Some(tally) if tally.turns >= MAX_TURNS && position < morsel.rows() => {
                        let rest = Rest {
                            row: position,
                            skip: 0,
                        };
                        return Outcome::Stopped(Box::new(state.sink.outcome()), rest);
                    }
                    Some(tally) => tally.position = position,
                    None => {}
                }
            }
        }
        match (state.sink.outcome(), state.stretches.last()) {
            (Outcome::Reduced(_), Some(last)) if last.is_sink() => {
                Outcome::Reduced(last.totals().collect())
            }
            (outcome, _) => outcome,
        }
    }
}

impl State {
    /// Takes the tile through `steps` from the one at `first` on, and into the sink. `place` has its chunk,
    /// and the row there at which it starts.
    fn run_steps(&mut self, steps: &[Step], first: usize, place: (&Chunk<'_>, usize)) {
        for (index, step) in steps.iter().enumerate().skip(first) {
            self.lookahead.reach(index + 1);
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
                        return self.lookahead.reach(steps.len());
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
                Step::Stretch(number) => {
                    let around = Surroundings {
                        first_row: self.first_row,
                        threshold: self.threshold,
                        sink: &mut self.sink,
                    };
                    // SAFETY: it was planned with these steps and this sink.
                    let failed =
                        unsafe { self.stretches[number].run(tile, &mut self.lookahead, around) };
                    self.note_failure(failed);
                    if self.stretches[number].is_sink() {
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
            if let Some(tally) = &mut self.tally {
                tally.count(&mut self.tile);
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

    /// Fills the tile with the turns of its rows, and calls `rest`, as often as it takes.
    fn each(&mut self, count: Register, turn: Register, live: &Live, rest: impl Fn(&mut Self)) {
        let mut stash = self.stashes.pop().unwrap_or_default();
        // SAFETY: the verifier allows only a `U32` as the count, and the plan lists the live
        // registers with their types.
        unsafe { self.tile.stash(count, live, &mut stash) };
        let (mut rows, mut turns) = ([0; MAX_TILE_ROWS], [0; MAX_TILE_ROWS]);
        let (mut row, mut taken) = (0, 0);
        while self.tally.is_some_and(|tally| tally.room > 0) {
            let mut filled = 0;
            while row < stash.counts.len() && filled < self.cpu.tile_rows {
                if taken < stash.counts[row] {
                    (rows[filled], turns[filled]) = (row as u16, taken);
                    (filled, taken) = (filled + 1, taken + 1);
                } else {
                    (row, taken) = (row + 1, 0);
                }
            }
            if filled == 0 {
                break;
            }
            self.tally
                .iter_mut()
                .for_each(|tally| tally.turns += filled);
            // SAFETY: the stash was made from these registers and has these rows, and the plan gives
            // the turn a computed register.
            unsafe {
                self.tile.restore(live, &stash, &rows[..filled]);
                self.tile.output(turn).copy_from_slice(&turns[..filled]);
            }
            rest(self);
        }
        self.stashes.push(stash);
    }
}

impl Tally {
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
            self.last = Rest { row, skip };
        }
    }
}
