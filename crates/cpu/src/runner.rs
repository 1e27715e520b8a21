//! The tile executor: takes a morsel through a plan, one tile at a time.
//!
//! Every `unsafe` call here rests on two facts. The plan was made from a verified kernel, so each
//! register holds the type that its readers expect; and `run` has checked that the morsel fits.

use std::time::Instant;

use manylane_kernel::{
    DeviceError, Groups, Holding, Morsel, Outcome, Rest, RunStats, Runner, Type,
};

use crate::lookahead::Lookahead;
use crate::plan::{Live, Plan, Register, Role, Step};
use crate::sink::Sink;
use crate::tile::{Mask, Stash, Tile, first_set};
use crate::{Cpu, MAX_TILE_ROWS, bits};

pub(crate) struct TileRunner {
    plan: Plan,
    /// The columns that the plan reads: the register, the index and the type of each.
    loads: Vec<(Register, usize, Type)>,
    state: State,
}

/// All that a run changes.
struct State {
    cpu: Cpu,
    tile: Tile,
    lookahead: Lookahead,
    sink: Sink,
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
    /// The last row that reached the sink, and how often it has.
    last: Rest,
}

impl Runner for TileRunner {
    fn run(&mut self, morsel: &Morsel<'_>, stats: &mut RunStats) -> Result<Outcome, DeviceError> {
        if !morsel.fits(&self.plan.columns) {
            return Err(DeviceError::Failed(
                "cpu: the morsel does not fit the kernel".into(),
            ));
        }
        let started = Instant::now();
        let outcome = self.run_tiles(morsel);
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
    pub fn new(plan: Plan, sink: Sink, cpu: Cpu) -> Self {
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
                stashes: Vec::new(),
                first_row: 0,
                threshold: 0,
                failed: None,
                tally: repeats.then(Tally::default),
            },
            plan,
        }
    }

    fn run_tiles(&mut self, morsel: &Morsel<'_>) -> Outcome {
        let Self { plan, loads, state } = self;
        state.sink.start(morsel.rows());
        (state.threshold, state.failed) = (morsel.threshold, None);
        if let Some(tally) = &mut state.tally {
            *tally = Tally {
                to_skip: morsel.skip,
                room: morsel.room.max(1),
                last: Rest {
                    row: 0,
                    skip: morsel.skip,
                },
                position: 0,
            };
        }
        let mut position = 0;
        for chunk in &morsel.chunks {
            for start in (0..chunk.rows).step_by(state.cpu.tile_rows) {
                let rows = state.cpu.tile_rows.min(chunk.rows - start);
                state.first_row = morsel.first_row.wrapping_add(position as u64);
                state.tile.reset(rows);
                state.lookahead.clear();
                for &(register, index, ty) in loads.iter() {
                    // SAFETY: the morsel fits, and it is borrowed until the run ends.
                    unsafe { state.tile.load(register, ty, chunk.columns[index], start) };
                    state.lookahead.add(ty, chunk.columns[index], start + rows);
                }
                state.run_steps(&plan.steps, 0);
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
                    Some(tally) => tally.position = position,
                    None => {}
                }
            }
        }
        state.sink.outcome()
    }
}

impl State {
    /// Takes the tile through `steps` from the one at `first` on, and into the sink.
    fn run_steps(&mut self, steps: &[Step], first: usize) {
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
                    // An earlier row may yet fail at a later step.
                    let row = first_set(&failing).map(|row| tile.origin(row));
                    self.failed = self.failed.into_iter().chain(row).min();
                }
                Step::Each {
                    count,
                    output,
                    ref live,
                } => return self.each(count, output, live, |s| s.run_steps(steps, index + 1)),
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
