//! The tile executor: takes a morsel through a plan, one tile at a time.
//!
//! Every `unsafe` call here rests on two facts. The plan was made from a verified kernel, so each
//! register holds the type that its readers expect; and `run` has checked that the morsel fits.

use std::time::Instant;

use manylane_kernel::{
    Chunk, ColumnBuf, DeviceError, Emitted, Morsel, Outcome, RunStats, Runner, Scalar, Type,
};

use crate::lookahead::Lookahead;
use crate::plan::{Finish, Plan, Register, Role, Step};
use crate::tile::{Mask, Tile};
use crate::{Cpu, bits, output};

pub(crate) struct TileRunner {
    cpu: Cpu,
    plan: Plan,
    /// The columns that the plan reads: the register, the index and the type of each.
    loads: Vec<(Register, usize, Type)>,
    /// Whether to report the rows kept. Binding arguments may have left the plan with no filter.
    filters: bool,
    tile: Tile,
    lookahead: Lookahead,
}

/// What the tiles so far have given.
#[derive(Default)]
struct Results {
    rows: usize,
    kept: Option<ColumnBuf>,
    columns: Vec<ColumnBuf>,
    folds: Vec<u64>,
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
}

impl TileRunner {
    pub fn new(plan: Plan, cpu: Cpu, filters: bool) -> Self {
        let loads = plan
            .roles
            .iter()
            .enumerate()
            .filter_map(|(register, role)| match *role {
                Role::Column(index) => Some((Register(register), index, plan.columns[index])),
                _ => None,
            });
        Self {
            cpu,
            loads: loads.collect(),
            filters,
            tile: Tile::new(cpu.isa, &plan.roles),
            lookahead: Lookahead::new(plan.steps.len()),
            plan,
        }
    }

    fn run_tiles(&mut self, morsel: &Morsel<'_>) -> Outcome {
        let mut results = self.empty_results(morsel.rows());
        let mut position = 0;
        for chunk in &morsel.chunks {
            for start in (0..chunk.rows).step_by(self.cpu.tile_rows) {
                let rows = self.cpu.tile_rows.min(chunk.rows - start);
                let first_row = morsel.first_row.wrapping_add(position as u64);
                if let Some(row) = self.run_steps(chunk, start, rows, first_row) {
                    return Outcome::Failed {
                        row: position + row,
                    };
                }
                self.collect(rows, &mut results);
                position += rows;
            }
        }
        let Results {
            rows,
            kept,
            mut columns,
            folds,
        } = results;
        match &self.plan.finish {
            Finish::Emit { .. } => {
                columns
                    .iter_mut()
                    .for_each(|column| column.words.shrink_to_fit());
                Outcome::Emitted(Emitted {
                    rows,
                    kept,
                    columns,
                })
            }
            Finish::Reduce(plans) => {
                let scalars = plans.iter().zip(folds);
                let scalars =
                    scalars.map(|(fold, bits)| Scalar::from_bits(fold.identity.ty(), bits));
                Outcome::Reduced(scalars.map(Scalar::canonical).collect())
            }
        }
    }

    fn empty_results(&self, rows: usize) -> Results {
        match &self.plan.finish {
            Finish::Emit { outputs, .. } => Results {
                kept: self
                    .filters
                    .then(|| output::with_capacity(Type::Bool, rows)),
                columns: outputs
                    .iter()
                    .map(|&(_, ty)| output::with_capacity(ty, rows))
                    .collect(),
                ..Results::default()
            },
            Finish::Reduce(folds) => Results {
                folds: folds.iter().map(|fold| fold.identity.bits()).collect(),
                ..Results::default()
            },
        }
    }

    /// Runs the code on one tile, and returns the first of its rows that failed.
    fn run_steps(
        &mut self,
        chunk: &Chunk<'_>,
        start: usize,
        rows: usize,
        first_row: u64,
    ) -> Option<usize> {
        let Self {
            cpu,
            plan,
            loads,
            tile,
            lookahead,
            ..
        } = self;
        tile.reset(rows);
        lookahead.clear();
        for &(register, index, ty) in loads.iter() {
            // SAFETY: the morsel fits, and it is borrowed until the run ends.
            unsafe { tile.load(register, ty, chunk.columns[index], start) };
            lookahead.add(ty, chunk.columns[index], start + rows);
        }
        let mut failed: Option<usize> = None;
        for (index, step) in plan.steps.iter().enumerate() {
            lookahead.reach(index + 1);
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
                Step::RowIndex { output } => unsafe { tile.number_rows(output, first_row) },
                Step::Filter {
                    keep,
                    ref live,
                    compact_below,
                } => {
                    // SAFETY: the verifier allows only a boolean here.
                    tile.keep(unsafe { tile.rows_where(keep) });
                    let left = bits::count(cpu.isa, tile.alive());
                    if left == 0 {
                        break;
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
                    failed = failed.into_iter().chain(row).min();
                }
            }
        }
        failed
    }

    /// Gives the sink what is left of a tile that began with `rows` rows.
    fn collect(&mut self, rows: usize, results: &mut Results) {
        let (isa, tile) = (self.cpu.isa, &mut self.tile);
        if let Some(kept) = &mut results.kept {
            bits::append(kept, &tile.survivors(), rows);
        }
        // The steps stop once no row is left, and the registers then hold nothing of use.
        if first_set(tile.alive()).is_none() {
            return;
        }
        match &self.plan.finish {
            Finish::Emit { outputs, live } => {
                let left = bits::count(isa, tile.alive());
                if left < tile.rows() && !live.is_empty() {
                    // SAFETY: the plan lists the live registers with their types.
                    unsafe { tile.compact(live) };
                }
                for (&(register, _), column) in outputs.iter().zip(&mut results.columns) {
                    // SAFETY: the column was made with this output's type.
                    unsafe { output::append(isa, column, tile.source(register), left) };
                }
                results.rows += left;
            }
            Finish::Reduce(folds) => {
                for (fold, result) in folds.iter().zip(&mut results.folds) {
                    // SAFETY: the mask is a boolean, and the reducer was made for the value's type.
                    unsafe {
                        let chosen = &tile.rows_where(fold.mask)[..tile.blocks()];
                        *result = fold.reducer.apply(*result, tile.source(fold.value), chosen);
                    }
                }
            }
        }
    }
}

fn first_set(mask: &Mask) -> Option<usize> {
    let index = mask.iter().position(|&word| word != 0)?;
    Some(index * 64 + mask[index].trailing_zeros() as usize)
}
