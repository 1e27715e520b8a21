//! Runs a morsel: in one launch, or in several if it is too large for the buffers.

use std::ops::Range;
use std::sync::Arc;

use manylane_kernel::{
    DeviceError, Morsel, Outcome, Reduction, Rest, RunStats, Runner, Scalar, Sink, Table,
};

use super::group::FIRST_SLOTS;
use super::pack::pack;
use super::tables::Resident;
use super::workspace::{Slot, Workspace};
use super::{GpuProgram, emit};
use crate::driver::{Driver, Result};
use crate::layout::{Header, result_type, stride};

pub struct GpuRunner<D: Driver> {
    pub(super) workspace: Workspace<D>,
    pub(super) program: Arc<GpuProgram<D>>,
    /// The bits of each argument.
    arguments: Vec<u64>,
    tables: Vec<Table>,
    /// The tables on the device, from the first run on.
    resident: Option<Arc<Resident<D>>>,
    /// For a sink that can be filled, the most rows to try in one launch.
    pub(super) piece_rows: usize,
    /// For a grouping sink, the size of table that has been needed.
    pub(super) slots: usize,
}

impl<D: Driver> GpuRunner<D> {
    /// The kernel takes these arguments and tables.
    pub fn new(
        program: Arc<GpuProgram<D>>,
        arguments: &[Scalar],
        tables: &[Table],
    ) -> Result<Self> {
        Ok(Self {
            workspace: Workspace::new(program.driver.clone(), program.max_buffer_bytes)?,
            piece_rows: program.launch_rows,
            program,
            arguments: arguments.iter().map(|a| a.bits()).collect(),
            tables: tables.to_vec(),
            resident: None,
            slots: FIRST_SLOTS,
        })
    }

    /// Notes that a launch took `rows` rows, and whether more would have been too many.
    pub(super) fn note_piece(&mut self, rows: usize, was_full: bool) {
        let most = if was_full { rows } else { 2 * rows };
        self.piece_rows = most.clamp(1, self.program.launch_rows);
    }

    /// Puts `rows` of `morsel` in `in`.
    pub(super) fn upload(
        &mut self,
        morsel: &Morsel<'_>,
        rows: Range<usize>,
        stats: &mut RunStats,
    ) -> Result<()> {
        let layout = &self.program.layout;
        let in_bytes = layout.input_len_bytes(rows.len());
        (self.workspace).upload(Slot::In, in_bytes, stats, |words| {
            pack(layout, morsel, rows, words)
        })
    }

    /// Runs the kernel from `in` to `out`.
    ///
    /// # Safety
    /// `rows` were the last to be uploaded, the sink reads `parameters`, and `out` has room for all
    /// that the sink writes with them.
    pub(super) unsafe fn launch(
        &mut self,
        morsel: &Morsel<'_>,
        rows: Range<usize>,
        parameters: &[u64],
        stats: &mut RunStats,
    ) -> Result<()> {
        let entry = &self.program.entry;
        let header = Header {
            first_row: morsel.first_row.wrapping_add(rows.start as u64),
            threshold: morsel.threshold,
            ..entry.header(rows.len())
        };
        let resident = self.resident.as_deref();
        let of_tables = resident.map_or(&[][..], |resident| &resident.parameters);
        let parameters = [&self.arguments, of_tables, parameters].concat();
        let (slots, tables) = ([Slot::In, Slot::Out], resident.map(|r| &r.buffer));
        // SAFETY: the entry was printed from this kernel and layout. The tables are where their
        // parameters say, and the caller answers for the rest.
        unsafe { (self.workspace).launch(entry, header, &parameters, slots, tables, stats) }
    }

    /// The first row of the last launch that failed.
    pub(super) fn failed_row(&mut self, stats: &mut RunStats) -> Result<Option<usize>> {
        match self.program.kernel.can_fail() {
            true => Ok(self.workspace.status(stats)?.failed_row),
            false => Ok(None),
        }
    }

    /// Runs the kernel on each piece of `morsel`, and has `collect` read the results from `out`.
    /// Stops at the first row that fails, and gives it.
    fn launch_all(
        &mut self,
        morsel: &Morsel<'_>,
        stats: &mut RunStats,
        out_bytes: impl Fn(Header) -> usize,
        mut collect: impl FnMut(&mut Workspace<D>, Header, &mut RunStats) -> Result<()>,
    ) -> Result<Option<usize>> {
        let (total, launch_rows) = (morsel.rows(), self.program.launch_rows);
        for start in (0..total).step_by(launch_rows) {
            let rows = start..total.min(start + launch_rows);
            let header = self.program.entry.header(rows.len());
            self.workspace.reserve(Slot::Out, out_bytes(header))?;
            self.upload(morsel, rows.clone(), stats)?;
            // SAFETY: both callers give the size that their sink writes, which has no parameters.
            unsafe { self.launch(morsel, rows, &[], stats) }?;
            if let Some(row) = self.failed_row(stats)? {
                return Ok(Some(start + row));
            }
            collect(&mut self.workspace, header, stats)?;
        }
        Ok(None)
    }
}

impl<D: Driver> Runner for GpuRunner<D> {
    fn run(&mut self, morsel: &Morsel<'_>, stats: &mut RunStats) -> Result<Outcome> {
        let program = self.program.clone();
        let kernel = &program.kernel;
        let resumes = matches!(kernel.sink(), Sink::Emit(_)) && kernel.repeats();
        if !morsel.fits(kernel.columns()) || morsel.skip > 0 && !resumes {
            let message = "cannot run a kernel: the morsel's columns do not have its types";
            return Err(DeviceError::Failed(message.to_owned()));
        }
        if self.resident.is_none() && !self.tables.is_empty() {
            let (residents, info) = (&program.residents, &program.info);
            self.resident = Some(residents.get(&self.tables, info, &mut self.workspace, stats)?);
        }
        let (failed, outcome) = match kernel.sink() {
            Sink::Group { keys, folds } => return self.group(keys, folds, morsel, stats),
            Sink::Emit(_) if resumes => return self.emit_repeated(morsel, stats),
            Sink::Emit(_) => {
                let mut emitted = emit::nothing(&program);
                let out_bytes = |h: Header| stride(h.rows) * (program.layout.output_bytes + 1);
                let failed =
                    self.launch_all(morsel, stats, out_bytes, |workspace, header, stats| {
                        emit::collect(&program, workspace, header.rows, &mut emitted, stats)
                    })?;
                (failed, Outcome::Emitted(emitted))
            }
            Sink::Reduce(reductions) => {
                let identity = |r: &Reduction| r.op.identity(result_type(kernel, r));
                let mut totals: Vec<_> = reductions.iter().map(identity).collect();
                let out_bytes = |header: Header| 8 * header.groups() * reductions.len();
                let failed =
                    self.launch_all(morsel, stats, out_bytes, |workspace, header, stats| {
                        let partials =
                            workspace.download(Slot::Out, 0, out_bytes(header), stats)?;
                        merge(reductions, &mut totals, partials);
                        Ok(())
                    })?;
                (failed, Outcome::Reduced(totals))
            }
        };
        Ok(failed.map_or(outcome, |row| Outcome::Failed { row }))
    }
}

/// `outcome`, which is that of `morsel` up to `row` and of the first `skip` turns of that row.
pub(super) fn stopped(outcome: Outcome, morsel: &Morsel<'_>, row: usize, skip: u64) -> Outcome {
    match row < morsel.rows() {
        true => Outcome::Stopped(Box::new(outcome), Rest { row, skip }),
        false => outcome,
    }
}

/// Merges the work-groups' results in their order, so that a float sum is the same on every run.
fn merge(reductions: &[Reduction], totals: &mut [Scalar], partials: &[u64]) {
    for (&bits, index) in partials.iter().zip((0..reductions.len()).cycle()) {
        let total = &mut totals[index];
        *total = reductions[index]
            .op
            .merge(*total, Scalar::from_bits(total.ty(), bits));
    }
}
