//! Runs a grouping kernel, with a table that is cleared before the launch and collected after it.
//!
//! A launch that fills its table counts for nothing. It is repeated with a larger table or, once
//! that is as large as it may be, on fewer rows.

use manylane_kernel::{DeviceError, Fold, Groups, Morsel, Outcome, RunStats, Value};

use super::runner::{GpuRunner, stopped};
use super::workspace::Slot;
use crate::driver::{Driver, Result};
use crate::layout::Slots;

/// The slots of a runner's first table, and the factor by which a full one grows.
pub const FIRST_SLOTS: usize = 1 << 12;
const GROWTH: usize = 8;

impl<D: Driver> GpuRunner<D> {
    pub(super) fn group(
        &mut self,
        keys: &[Value],
        folds: &[Fold],
        morsel: &Morsel<'_>,
        stats: &mut RunStats,
    ) -> Result<Outcome> {
        let layout = Slots::of(keys, folds);
        let mut groups = Groups::new(keys.len(), folds);
        let mut rows = morsel.rows().min(self.piece_rows);
        if rows == 0 {
            return Ok(Outcome::Grouped(groups));
        }
        let largest = 1 << (self.program.max_buffer_bytes / (8 * layout.words)).ilog2();
        let wanted = 1 << morsel.room.saturating_mul(2).clamp(2, largest).ilog2();
        let mut slots = self.slots.min(wanted);
        self.upload(morsel, 0..rows, stats)?;
        loop {
            self.workspace
                .reserve(Slot::Out, 8 * slots * layout.words)?;
            self.sweep(slots, [layout.words, 0], [Slot::In, Slot::Out], stats)?;
            // SAFETY: `in` holds the rows, and `out` a table of so many slots.
            unsafe { self.launch(morsel, 0..rows, &[slots as u64], stats) }?;
            let status = self.workspace.status(stats)?;
            if let Some(row) = status.failed_row {
                return Ok(Outcome::Failed { row });
            } else if status.counter == 0 {
                break;
            } else if slots < wanted {
                slots = wanted.min(slots * GROWTH);
            } else if rows > 1 {
                rows /= 2;
                self.upload(morsel, 0..rows, stats)?;
            } else if slots < largest {
                slots = largest.min(slots * GROWTH);
            } else {
                return Err(DeviceError::Declined(format!(
                    "one row of this join makes more groups than {} has room for; use `--device cpu`",
                    self.program.info.name
                )));
            }
        }
        self.workspace
            .reserve(Slot::Compacted, 8 * slots * layout.words)?;
        let words = [layout.words, layout.key_words];
        self.sweep(slots, words, [Slot::Out, Slot::Compacted], stats)?;
        let count = self.workspace.status(stats)?.counter;
        let taken =
            (self.workspace).download(Slot::Compacted, 0, 8 * count * layout.words, stats)?;
        groups.words.resize(count * groups.stride, 0);
        let unpacked = groups.words.chunks_exact_mut(groups.stride);
        for (slot, group) in taken.chunks_exact(layout.words).zip(unpacked) {
            layout.unpack(slot, group);
        }
        let is_crowded = 2 * count > slots;
        self.slots = self.slots.max(slots << usize::from(is_crowded));
        if rows < morsel.rows() {
            self.note_piece(rows, is_crowded && slots >= wanted);
        }
        Ok(stopped(Outcome::Grouped(groups), morsel, rows, 0))
    }

    /// Runs `print/c/sweep.h` with `words` as its parameters.
    fn sweep(
        &mut self,
        slots: usize,
        words: [usize; 2],
        buffers: [Slot; 2],
        stats: &mut RunStats,
    ) -> Result<()> {
        let sweeper = self.program.helper.as_ref();
        let sweeper = sweeper.expect("a grouping kernel has a sweeper");
        let (header, parameters) = (sweeper.header(slots), words.map(|words| words as u64));
        // SAFETY: both callers have reserved a whole table for each buffer that it touches.
        unsafe { (self.workspace).launch(sweeper, header, &parameters, buffers, None, stats) }
    }
}
