//! The checks that every device must pass: each operation and sink against the reference.
//!
//! The back ends' tests and `manylane selftest` both run [`cases()`]. One case holds many operations,
//! because a GPU's compiler takes far longer to start than to compile one more line.

mod cases;
mod ordered;
mod random;
mod relational;
mod values;
mod vectors;

pub use cases::{cases, quick_cases};
pub use ordered::{PRIMITIVE_ROWS, PrimitiveCase};
pub use random::random_case;
pub use values::{Rng, edge_values};
pub use vectors::{VECTOR_SHAPES, VectorCase};

use crate::vector::ListsBuf;
use crate::{
    Chunk, Column, ColumnBuf, Device, DeviceError, Kernel, Morsel, Outcome, ResumePoint, RunStats,
    Runner, Scalar, Sink, Table, reference,
};

/// A kernel with data to run it on.
#[derive(Clone, Debug)]
pub struct Case {
    /// What it checks, such as `operations on i32`.
    pub name: String,
    /// The code under test.
    pub kernel: Kernel,
    /// Its arguments.
    pub arguments: Vec<Scalar>,
    /// Its tables.
    pub tables: Vec<Table>,
    /// Its input columns, of `rows` rows each.
    pub columns: Vec<ColumnBuf>,
    /// The vectors that stand for some of those, by their indices.
    pub lists: Vec<(usize, ListsBuf)>,
    /// The number of rows.
    pub rows: usize,
}

/// Why a case did not pass.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CaseError {
    /// The device declined the kernel or failed to run it.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The device's result is not the reference's.
    #[error("wrong result: {0}")]
    Mismatch(String),
}

/// Lengths on both sides of a bitmap word, a work-group and a tile.
const AWKWARD_ROWS: [usize; 9] = [0, 1, 63, 64, 65, 255, 257, 512, 513];

impl Case {
    /// Runs the case on `device`: whole, in short slices, and as one morsel of uneven chunks with
    /// little room for its result.
    pub fn check(&self, device: &dyn Device) -> Result<(), CaseError> {
        let program = device.compile(&self.kernel)?;
        let mut runner = program.start_with(&self.arguments, &self.tables)?;
        let whole = self.morsel(0, &[self.rows]);
        let slices = AWKWARD_ROWS.iter().map(|&rows| self.morsel(3, &[rows]));
        let chunked = Morsel {
            room: 100,
            ..self.morsel(1, &[5, 0, 300, 64, 1, 129])
        };
        for morsel in slices.chain([whole, chunked]) {
            let got = self.run_to_end(&mut *runner, &morsel)?;
            let want = reference::run_with(&self.kernel, &self.arguments, &self.tables, &morsel);
            if got != want {
                return Err(CaseError::Mismatch(self.describe(&morsel, &got, &want)));
            }
        }
        Ok(())
    }

    /// The outcomes of as many runs as `morsel` takes, as one.
    fn run_to_end(
        &self,
        runner: &mut dyn Runner,
        morsel: &Morsel<'_>,
    ) -> Result<Outcome, DeviceError> {
        let (mut total, mut next) = (None, Some(ResumePoint::default()));
        while let Some(at) = next.take() {
            let part = match total {
                None => morsel.clone(),
                Some(_) => morsel.part(self.kernel.columns(), at, morsel.rows()),
            };
            let mut outcome = runner.run(&part, &mut RunStats::default())?;
            if let Outcome::Stopped(piece, ResumePoint { row, skip }) = outcome {
                let row = at.row + row;
                (outcome, next) = (*piece, Some(ResumePoint { row, skip }));
            }
            total = Some(match (total, outcome) {
                (_, Outcome::Failed { row }) => Outcome::Failed { row: at.row + row },
                (None, first) => first,
                (Some(earlier), later) => self.join(earlier, later),
            });
        }
        Ok(match (total, runner.flush(), self.kernel.sink()) {
            (Some(Outcome::Grouped(mut groups)), held, Sink::Group { keys, folds }) => {
                groups.words.extend(held.into_iter().flat_map(|g| g.words));
                Outcome::Grouped(groups.normalized(keys.len(), folds))
            }
            (total, ..) => total.expect("there was a run"),
        })
    }

    fn join(&self, mut earlier: Outcome, later: Outcome) -> Outcome {
        match (&mut earlier, later, self.kernel.sink()) {
            (Outcome::Emitted(all), Outcome::Emitted(more), _) => {
                all.rows += more.rows;
                for (all, more) in all.columns.iter_mut().zip(&more.columns) {
                    let scalars: Vec<_> = all.scalars().chain(more.scalars()).collect();
                    *all = ColumnBuf::from_scalars(all.ty, &scalars);
                }
            }
            (Outcome::Reduced(all), Outcome::Reduced(more), Sink::Reduce(reductions)) => {
                for ((all, more), reduction) in all.iter_mut().zip(more).zip(reductions) {
                    *all = reduction.op.merge(*all, more);
                }
            }
            (Outcome::Grouped(all), Outcome::Grouped(more), _) => all.words.extend(more.words),
            (_, later, _) => return later,
        }
        earlier
    }

    /// Consecutive chunks of up to the given lengths, from row `start` on.
    pub fn morsel(&self, start: usize, lengths: &[usize]) -> Morsel<'_> {
        let mut next = start.min(self.rows);
        let chunks = lengths.iter().map(|&rows| {
            let rows = rows.min(self.rows - next);
            let mut columns: Vec<_> = self.columns.iter().map(|c| c.starting_at(next)).collect();
            for (index, vectors) in &self.lists {
                columns[*index] = Column::Lists(vectors.lists().slice(next..self.rows));
            }
            next += rows;
            Chunk { rows, columns }
        });
        // Row indices cross a 32-bit boundary.
        Morsel {
            threshold: u64::MAX / (2 + start as u64),
            ..Morsel::new((1 << 32) - 100 + start as u64, chunks.collect())
        }
    }

    fn describe(&self, morsel: &Morsel<'_>, got: &Outcome, want: &Outcome) -> String {
        let difference = match (self.kernel.sink(), got, want) {
            (Sink::Emit(values), Outcome::Emitted(got), Outcome::Emitted(want)) => {
                let mut columns = values.iter().zip(got.columns.iter().zip(&want.columns));
                let cell = columns.find_map(|(&value, (got, want))| {
                    let mut cells = got.scalars().zip(want.scalars()).enumerate();
                    let (row, (got, want)) = cells.find(|(_, (got, want))| got != want)?;
                    let op = self.kernel.op(value);
                    Some(format!(
                        "`{op}` gave {got:?} in output row {row}, not {want:?}"
                    ))
                });
                let counts = format!("kept {} rows, not the reference's {}", got.rows, want.rows);
                cell.filter(|_| got.kept == want.kept).unwrap_or(counts)
            }
            (_, Outcome::Grouped(got), Outcome::Grouped(want)) => {
                match got.iter().zip(want.iter()).find(|(got, want)| got != want) {
                    Some((got, want)) => format!("got the group {got:x?}, not {want:x?}"),
                    None => format!("got {} groups, not {}", got.len(), want.len()),
                }
            }
            (_, Outcome::Emitted(_), _) => format!("rows came out, not {want:?}"),
            (_, _, Outcome::Emitted(_)) => format!("got {got:?}, not rows"),
            _ => format!("got {got:?}, not {want:?}"),
        };
        format!(
            "{difference} ({} rows in {} chunks)",
            morsel.rows(),
            morsel.chunks.len()
        )
    }
}
