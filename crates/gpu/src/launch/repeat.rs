//! Runs a kernel that emits each row any number of times.
//!
//! One launch counts what each row would emit. The host sums the counts into positions, and a
//! second launch writes as many rows as there is room for, in order.

use manylane_kernel::Outcome;

use super::emit;
use super::runner::MorselRun;
use super::workspace::Slot;
use crate::driver::{Driver, Result};
use crate::layout::stride;

impl<D: Driver> MorselRun<'_, D> {
    pub(super) fn emit_repeated(&mut self) -> Result<Outcome> {
        let (program, morsel) = (self.program, self.morsel);
        let mut emitted = emit::nothing(program);
        let rows = self.piece_rows();
        if rows == 0 {
            return Ok(Outcome::Emitted(emitted));
        }
        self.upload(0..rows)?;
        self.workspace.reserve(Slot::Out, 8 * rows)?;
        // SAFETY: with no room, the sink writes only a count for each row.
        if let Some(row) = unsafe { self.launch(0..rows, &[0, 0]) }?.failed_row {
            return Ok(Outcome::Failed { row });
        }

        let room = morsel.room.clamp(1, self.launch_rows) as u64;
        let (end, mut passed) = (morsel.skip + room, 0);
        let (mut parameters, mut rest) = (vec![0, 0], (rows, 0));
        for (row, &count) in (self
            .workspace
            .download(Slot::Out, 0, 8 * rows, self.stats)?)
        .iter()
        .enumerate()
        {
            // The iterations that are skipped get positions that wrap to beyond the room.
            parameters.push(u64::wrapping_sub(passed, morsel.skip));
            if passed <= end && passed + count > end {
                rest = (row, end - passed);
            }
            passed += count;
        }
        emitted.rows = passed.min(end).saturating_sub(morsel.skip) as usize;
        let (stride, layout) = (stride(emitted.rows), &program.layout);
        if stride * layout.output_bytes > 0 {
            parameters[..2].copy_from_slice(&[emitted.rows as u64, stride as u64]);
            self.workspace
                .reserve(Slot::Out, stride * layout.output_bytes)?;
            // SAFETY: there is a position for each row, and room for those that are written.
            unsafe { self.launch(0..rows, &parameters) }?;
            let kept = emitted.rows;
            emit::download(
                layout,
                self.workspace,
                Slot::Out,
                kept,
                &mut emitted,
                self.stats,
            )?;
        }
        // Every row that is counted is computed twice, so few should be left over.
        if rest.0 < morsel.rows() {
            self.note_piece(rows.min(rest.0 + 1), false);
        }
        Ok(self.stopped(Outcome::Emitted(emitted), rest.0, rest.1))
    }
}
