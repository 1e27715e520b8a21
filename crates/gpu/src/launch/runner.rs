//! Runs a morsel: in one launch, or in several if it is too large for the buffers.

use std::ops::Range;
use std::sync::Arc;

use manylane_kernel::{DeviceError, Morsel, Outcome, Reduction, RunStats, Runner, Scalar, Sink};

use super::pack::pack;
use super::workspace::{Slot, Workspace};
use super::{GpuProgram, emit};
use crate::driver::{Driver, Result};
use crate::layout::{Header, NO_FAILURE, result_type, stride};

pub struct GpuRunner<D: Driver> {
    workspace: Workspace<D>,
    program: Arc<GpuProgram<D>>,
    /// The bits of each argument.
    arguments: Vec<u64>,
}

impl<D: Driver> GpuRunner<D> {
    /// The arguments have the kernel's types.
    pub fn new(program: Arc<GpuProgram<D>>, arguments: &[Scalar]) -> Result<Self> {
        let workspace = Workspace::new(program.driver.clone(), program.max_buffer_bytes)?;
        Ok(Self {
            workspace,
            program,
            arguments: arguments.iter().map(|a| a.bits()).collect(),
        })
    }

    /// Runs the kernel on each piece of `morsel`, and has `collect` read the results from `out`.
    /// Stops at the first row that fails, and gives it.
    fn launch_all(
        &mut self,
        morsel: &Morsel<'_>,
        stats: &mut RunStats,
        mut collect: impl FnMut(&mut Workspace<D>, Header, &mut RunStats) -> Result<()>,
    ) -> Result<Option<usize>> {
        let (rows, launch_rows) = (morsel.rows(), self.program.launch_rows);
        for start in (0..rows).step_by(launch_rows) {
            let header = self.launch(morsel, start..rows.min(start + launch_rows), stats)?;
            if self.program.kernel.can_fail() {
                let row = self.workspace.download(Slot::Control, 0, 8, stats)?[0] as u32;
                if row != NO_FAILURE {
                    return Ok(Some(start + row as usize));
                }
            }
            collect(&mut self.workspace, header, stats)?;
        }
        Ok(None)
    }

    fn launch(
        &mut self,
        morsel: &Morsel<'_>,
        rows: Range<usize>,
        stats: &mut RunStats,
    ) -> Result<Header> {
        let GpuProgram {
            kernel,
            layout,
            entry,
            ..
        } = &*self.program;
        let header = entry.header(rows.len(), morsel.first_row.wrapping_add(rows.start as u64));
        let out_bytes = match kernel.sink() {
            Sink::Emit(_) => stride(rows.len()) * (layout.output_bytes + 1),
            Sink::Reduce(reductions) => 8 * header.groups() * reductions.len(),
        };
        let workspace = &mut self.workspace;
        workspace.reserve(Slot::Out, out_bytes)?;
        let in_bytes = layout.input_len_bytes(rows.len());
        workspace.upload(Slot::In, in_bytes, stats, |words| {
            pack(layout, morsel, rows, words)
        })?;
        // SAFETY: the entry was printed from this kernel and layout, which gave both sizes above.
        unsafe { workspace.launch(entry, header, &self.arguments, [Slot::In, Slot::Out], stats) }?;
        Ok(header)
    }
}

impl<D: Driver> Runner for GpuRunner<D> {
    fn run(&mut self, morsel: &Morsel<'_>, stats: &mut RunStats) -> Result<Outcome> {
        let program = self.program.clone();
        let kernel = &program.kernel;
        if !morsel.fits(kernel.columns()) {
            let message = "cannot run a kernel: the morsel's columns do not have its types";
            return Err(DeviceError::Failed(message.to_owned()));
        }
        let (failed, outcome) = match kernel.sink() {
            Sink::Emit(_) => {
                let mut emitted = emit::nothing(&program);
                let failed = self.launch_all(morsel, stats, |workspace, header, stats| {
                    emit::collect(&program, workspace, header.rows, &mut emitted, stats)
                })?;
                (failed, Outcome::Emitted(emitted))
            }
            Sink::Reduce(reductions) => {
                let identity = |r: &Reduction| r.op.identity(result_type(kernel, r));
                let mut totals: Vec<_> = reductions.iter().map(identity).collect();
                let failed = self.launch_all(morsel, stats, |workspace, header, stats| {
                    let len_bytes = 8 * header.groups() * reductions.len();
                    let partials = workspace.download(Slot::Out, 0, len_bytes, stats)?;
                    merge(reductions, &mut totals, partials);
                    Ok(())
                })?;
                (failed, Outcome::Reduced(totals))
            }
        };
        Ok(failed.map_or(outcome, |row| Outcome::Failed { row }))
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
