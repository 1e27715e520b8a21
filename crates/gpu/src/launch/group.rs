//! Runs a grouping kernel, with a table that is cleared before the launch and collected after it.
//!
//! A launch that fills its table counts for nothing. It is repeated with a larger table or, once
//! that is as large as it may be, on fewer rows.

use manylane_kernel::{DeviceError, Fold, Groups, Outcome, Value};

use super::runner::MorselRun;
use super::workspace::Slot;
use crate::driver::{Driver, Result};
use crate::layout::{Slots, Status};

/// The slots of a runner's first table, and the factor by which a full one grows.
pub const FIRST_SLOTS: usize = 1 << 12;
const GROWTH: usize = 8;

impl<D: Driver> MorselRun<'_, D> {
    pub(super) fn group(&mut self, keys: &[Value], folds: &[Fold]) -> Result<Outcome> {
        let layout = Slots::of(keys, folds);
        let mut groups = Groups::new(keys.len(), folds);
        let mut rows = self.piece_rows();
        if rows == 0 {
            return Ok(Outcome::Grouped(groups));
        }
        let largest = 1 << (self.buffer_bytes / (8 * layout.words)).max(2).ilog2();
        let wanted = 1 << self.morsel.room.saturating_mul(2).clamp(2, largest).ilog2();
        let mut slots = self.sizing.slots.min(wanted);
        self.upload(0..rows)?;
        loop {
            self.workspace
                .reserve(Slot::Out, 8 * slots * layout.words)?;
            self.sweep(slots, [layout.words, 0], [Slot::In, Slot::Out])?;
            // SAFETY: the rows are uploaded, and `out` holds a table of so many slots.
            let status = unsafe { self.launch(0..rows, &[slots as u64]) }?;
            if let Some(row) = status.failed_row {
                return Ok(Outcome::Failed { row });
            } else if status.counter == 0 {
                break;
            } else if slots < wanted {
                slots = wanted.min(slots * GROWTH);
            } else if rows > 1 {
                rows /= 2;
                self.upload(0..rows)?;
            } else if slots < largest {
                slots = largest.min(slots * GROWTH);
            } else {
                return Err(DeviceError::Declined(format!(
                    "one row of this join makes more groups than {} has room for; raise \
                     `--gpu-memory`",
                    self.program.context.info.name
                )));
            }
        }
        self.workspace
            .reserve(Slot::Compacted, 8 * slots * layout.words)?;
        let words = [layout.words, layout.key_words];
        let count = (self.sweep(slots, words, [Slot::Out, Slot::Compacted])?).counter;
        let taken =
            (self.workspace).download(Slot::Compacted, 0, 8 * count * layout.words, self.stats)?;
        groups.words.resize(count * groups.stride, 0);
        let unpacked = groups.words.chunks_exact_mut(groups.stride);
        for (slot, group) in taken.chunks_exact(layout.words).zip(unpacked) {
            layout.unpack(slot, group);
        }
        let is_crowded = 2 * count > slots;
        self.sizing.slots = self.sizing.slots.max(slots << usize::from(is_crowded));
        if rows < self.morsel.rows() {
            self.note_piece(rows, is_crowded && slots >= wanted);
        }
        Ok(self.stopped(Outcome::Grouped(groups), rows, 0))
    }

    /// Runs `print/c/sweep.h` with `words` as its parameters.
    fn sweep(&mut self, slots: usize, words: [usize; 2], buffers: [Slot; 2]) -> Result<Status> {
        let sweeper = self.program.helper.as_ref();
        let sweeper = sweeper.expect("a grouping kernel has a sweeper");
        let (header, parameters) = (sweeper.header(slots), words.map(|words| words as u64));
        // SAFETY: both callers have reserved a whole table for each buffer that it touches.
        unsafe { (self.workspace).launch(sweeper, header, &parameters, buffers, &[], self.stats) }
    }
}
