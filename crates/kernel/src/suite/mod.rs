//! The checks that every device must pass: each operation and sink against the reference.
//!
//! The back ends' tests and `manylane selftest` both run [`cases`]. One case holds many operations,
//! because a GPU's compiler takes far longer to start than to compile one more line.

mod cases;
mod random;
mod values;

pub use cases::cases;
pub use random::random_case;
pub use values::{Rng, edge_values};

use crate::{
    Chunk, ColumnBuf, Device, DeviceError, Kernel, Morsel, Outcome, RunStats, Scalar, Sink,
    reference,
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
    /// Its input columns, of `rows` rows each.
    pub columns: Vec<ColumnBuf>,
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
    /// Runs the case on `device`: whole, in short slices, and as one morsel of uneven chunks.
    pub fn check(&self, device: &dyn Device) -> Result<(), CaseError> {
        let mut runner = device.compile(&self.kernel)?.start(&self.arguments)?;
        let whole = self.morsel(0, &[self.rows]);
        let slices = AWKWARD_ROWS.iter().map(|&rows| self.morsel(3, &[rows]));
        let chunked = self.morsel(1, &[5, 0, 300, 64, 1, 129]);
        for morsel in slices.chain([whole, chunked]) {
            let got = runner.run(&morsel, &mut RunStats::default())?;
            let want = reference::run(&self.kernel, &self.arguments, &morsel);
            if got != want {
                return Err(CaseError::Mismatch(self.describe(&morsel, &got, &want)));
            }
        }
        Ok(())
    }

    /// Consecutive chunks of up to the given lengths, from row `start` on.
    pub fn morsel(&self, start: usize, lengths: &[usize]) -> Morsel<'_> {
        let mut next = start.min(self.rows);
        let chunks = lengths.iter().map(|&rows| {
            let rows = rows.min(self.rows - next);
            let columns = self
                .columns
                .iter()
                .map(|column| column.starting_at(next))
                .collect();
            next += rows;
            Chunk { rows, columns }
        });
        // Row indices cross a 32-bit boundary.
        Morsel {
            first_row: (1 << 32) - 100 + start as u64,
            chunks: chunks.collect(),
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
