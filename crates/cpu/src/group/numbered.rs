//! A table of groups for a caller that keeps something of every row, and so must know each one's group.

use manylane_kernel::{Fold, Groups, HeldGroups};

use super::GroupTable;
use crate::layout::{MAX_TILE_ROWS, Mask};
use crate::{Isa, bits};

/// Does the work of a grouping sink on rows that a kernel has emitted.
pub struct NumberedGroups {
    table: GroupTable,
    /// For each row, its group in `table`.
    numbers: Vec<u32>,
}

impl NumberedGroups {
    /// For a sink of so many `key_words`.
    pub fn new(key_words: usize, folds: &[Fold]) -> Self {
        Self {
            table: GroupTable::new(Isa::best(), key_words, folds),
            numbers: Vec::new(),
        }
    }

    /// Adds so many `rows`. `operands` has the keys, then what each fold reads.
    pub fn add(&mut self, operands: &[&[u64]], rows: usize) {
        let first = self.numbers.len();
        self.numbers.resize(first + rows, 0);
        self.table.rows += rows;
        for (start, numbers) in (0..)
            .step_by(MAX_TILE_ROWS)
            .zip(self.numbers[first..].chunks_mut(MAX_TILE_ROWS))
        {
            let (tile, mut alive) = (
                Vec::from_iter(operands.iter().map(|all| &all[start..][..numbers.len()])),
                Mask::default(),
            );
            bits::fill(&mut alive, numbers.len());
            self.table.add_rows(&tile, &alive, numbers);
        }
    }

    /// What it holds.
    pub fn held(&self) -> HeldGroups {
        let held = self.table.held();
        HeldGroups {
            len_bytes: held.len_bytes + 4 * self.numbers.capacity(),
            ..held
        }
    }

    /// The groups, and for each row the position of its own among them.
    pub fn finish(mut self) -> (Groups, Vec<u32>) {
        let groups = self.table.flush();
        // The last has taken the place of the one that stands for no group.
        let last = groups.len() as u32;
        (self.numbers.iter_mut()).for_each(|number| *number *= u32::from(*number != last));
        (groups, self.numbers)
    }
}
