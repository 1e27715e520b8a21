//! Runs a morsel: in one launch, or in several if it is too large for the buffers.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use manylane_kernel::vector::ListType;
use manylane_kernel::{
    DeviceError, Morsel, Outcome, Reduction, ResumePoint, RunStats, Runner, Scalar, Sink, Table,
};

use super::group::FIRST_SLOTS;
use super::lists::PackedLists;
use super::pack::pack;
use super::tables::Tables;
use super::workspace::{Slot, Workspace};
use super::{GpuProgram, emit};
use crate::driver::{Driver, Result};
use crate::layout::{Header, Input, RESIDENT_COLUMNS, Status, result_type, stride};
use crate::memory::MemoryBudget;

pub struct GpuRunner<D: Driver> {
    program: Arc<GpuProgram<D>>,
    /// The bits of each argument.
    arguments: Vec<u64>,
    tables: Vec<Table>,
    /// The tables on the device, from the first run on.
    uploaded: Option<Arc<Tables<D>>>,
    limit_bytes: Option<u64>,
    sizing: SinkSizing,
}

/// What a sink that can be filled has needed in earlier runs.
pub struct SinkSizing {
    /// The most rows to try in one launch.
    piece_rows: usize,
    /// For a grouping sink, the size of its table.
    pub slots: usize,
}

/// One morsel in one workspace.
pub struct MorselRun<'a, D: Driver> {
    pub workspace: &'a mut Workspace<D>,
    pub program: &'a GpuProgram<D>,
    pub morsel: &'a Morsel<'a>,
    pub stats: &'a mut RunStats,
    pub sizing: &'a mut SinkSizing,
    pub buffer_bytes: usize,
    pub launch_rows: usize,
    arguments: &'a [u64],
    tables: Option<&'a Tables<D>>,
    /// For each input, its resident copy.
    copies: &'a [Option<&'a D::Buffer>],
}

impl<D: Driver> GpuRunner<D> {
    /// The kernel takes these arguments and tables.
    pub fn new(program: Arc<GpuProgram<D>>, arguments: &[Scalar], tables: &[Table]) -> Self {
        Self {
            program,
            arguments: arguments.iter().map(|a| a.bits()).collect(),
            tables: tables.to_vec(),
            uploaded: None,
            limit_bytes: None,
            sizing: SinkSizing {
                piece_rows: usize::MAX,
                slots: FIRST_SLOTS,
            },
        }
    }
}

/// For each input of `program`, its resident copy. There is no result unless all that the kernel
/// would read is there.
fn copies<'a, D: Driver>(
    program: &GpuProgram<D>,
    morsel: &'a Morsel<'_>,
) -> Option<Vec<Option<&'a D::Buffer>>> {
    let end = morsel.resident_row.checked_add(morsel.rows())?;
    let copies = program.layout.inputs.iter().map(|&Input { column, ty }| {
        let Some(resident) = morsel.copy(column) else {
            return Some(None);
        };
        let copy = program.context.copy(resident)?;
        let has_type = copy.ty == ty && copy.element == program.list(column).map(|ty| ty.element);
        let fits = column < RESIDENT_COLUMNS && has_type && copy.rows >= end;
        fits.then_some(Some(&copy.allocation.buffer))
    });
    let fits = morsel.fits_unless_resident(program.kernel.columns())
        && morsel.has_lists(program.kernel.lists());
    copies.collect::<Option<_>>().filter(|_| fits)
}

impl<D: Driver> Runner for GpuRunner<D> {
    fn run(&mut self, morsel: &Morsel<'_>, stats: &mut RunStats) -> Result<Outcome> {
        let (program, context) = (&*self.program, &self.program.context);
        let resumes = matches!(program.kernel.sink(), Sink::Emit(_)) && program.kernel.repeats();
        let Some(copies) = copies(program, morsel).filter(|_| morsel.skip == 0 || resumes) else {
            let message = "cannot run a kernel: the morsel's columns do not have its types";
            return Err(DeviceError::Failed(message.to_owned()));
        };
        let budget = MemoryBudget::of(
            *self
                .limit_bytes
                .get_or_insert_with(|| context.default_limit()),
        );
        let buffer_bytes = context.buffer_bytes(budget);
        let longest = |(column, ty): (usize, ListType)| {
            let lengths = morsel
                .chunks
                .iter()
                .map(|chunk| chunk.lists(column).slice(0..chunk.rows).longest());
            8 * (lengths.max().unwrap_or(0) * ty.element.len_bytes()).next_multiple_of(8)
        };
        let list_bits: usize = lists(program, &copies, false).map(longest).sum();
        let launch_rows =
            program.launch_rows(buffer_bytes, bits(program, &copies, false) + list_bits)?;
        // The limit may be lower than it was.
        drop(context.memory.reserve_resident(0, budget, Instant::now()));
        if self.uploaded.is_none() && !self.tables.is_empty() {
            self.uploaded = Some(program.tables.get(&self.tables, context, budget, stats)?);
        }
        context.with_workspace(budget, |workspace| {
            let mut run = MorselRun {
                workspace,
                program,
                morsel,
                stats,
                sizing: &mut self.sizing,
                buffer_bytes,
                launch_rows,
                arguments: &self.arguments,
                tables: self.uploaded.as_deref(),
                copies: &copies,
            };
            match program.kernel.sink() {
                Sink::Group { keys, folds } => run.group(keys, folds),
                Sink::Emit(_) if resumes => run.emit_repeated(),
                Sink::Emit(_) => run.emit(),
                Sink::Reduce(reductions) => run.reduce(reductions),
            }
        })
    }

    fn limit_memory(&mut self, len_bytes: u64) {
        self.limit_bytes = Some(len_bytes);
    }
}

/// The width of a row in the inputs that are resident, or in those that are not.
fn bits<D: Driver>(
    program: &GpuProgram<D>,
    copies: &[Option<&D::Buffer>],
    resident: bool,
) -> usize {
    let inputs = program.layout.inputs.iter().zip(copies);
    let chosen = inputs.filter(|(_, copy)| copy.is_some() == resident);
    chosen.map(|(input, _)| input.ty.bits() as usize).sum()
}

/// The columns of vectors among those.
fn lists<D: Driver>(
    program: &GpuProgram<D>,
    copies: &[Option<&D::Buffer>],
    resident: bool,
) -> impl Iterator<Item = (usize, ListType)> {
    let inputs = program.layout.inputs.iter().zip(copies);
    let chosen = inputs.filter(move |(_, copy)| copy.is_some() == resident);
    chosen.filter_map(|(input, _)| Some((input.column, program.list(input.column)?)))
}

impl<D: Driver> MorselRun<'_, D> {
    /// The rows to try in the next launch of a sink that can be filled.
    pub(super) fn piece_rows(&self) -> usize {
        (self.morsel.rows().min(self.launch_rows)).min(self.sizing.piece_rows)
    }

    /// Notes that a launch took `rows` rows, and whether more would have been too many.
    pub(super) fn note_piece(&mut self, rows: usize, was_full: bool) {
        self.sizing.piece_rows = if was_full { rows } else { 2 * rows }.max(1);
    }

    /// Puts `rows` of the columns that are not resident in `in`, one after another.
    pub(super) fn upload(&mut self, rows: Range<usize>) -> Result<()> {
        let (program, words_per_bit) = (self.program, stride(rows.len()) / 64);
        self.stats.bytes_resident += (rows.len() * bits(program, self.copies, true) / 8) as u64;
        for (_, ty) in lists(program, self.copies, true) {
            self.stats.bytes_resident += rows.len() as u64 * ty.usual_bytes() as u64;
        }
        let (mut len_bytes, mut packed) = (
            8 * words_per_bit * bits(program, self.copies, false),
            Vec::new(),
        );
        for (column, _) in lists(program, self.copies, false) {
            let lists = PackedLists::of(self.morsel, column, rows.clone(), len_bytes);
            len_bytes = lists.end_bytes;
            packed.push((column, lists));
        }
        let inputs = program.layout.inputs.iter().zip(self.copies);
        (self.workspace).upload(Slot::In, len_bytes, self.stats, |mut words| {
            packed
                .iter()
                .for_each(|(_, lists)| lists.write_numbers(0, words));
            for (&Input { column, ty }, _) in inputs.filter(|(_, copy)| copy.is_none()) {
                let (to, rest) = words.split_at_mut(words_per_bit * ty.bits() as usize);
                match packed.iter().find(|(own, _)| *own == column) {
                    Some((_, lists)) => to[..rows.len()].copy_from_slice(&lists.spans),
                    None => pack(self.morsel, column, ty, rows.clone(), to),
                }
                words = rest;
            }
        })
    }

    /// Runs the kernel from its inputs to `out`.
    ///
    /// # Safety
    /// `rows` were the last to be uploaded, the sink reads `parameters`, and `out` has room for all
    /// that the sink writes with them.
    pub(super) unsafe fn launch(
        &mut self,
        rows: Range<usize>,
        parameters: &[u64],
    ) -> Result<Status> {
        let (entry, inputs) = (&self.program.entry, &self.program.layout.inputs);
        let header = Header {
            first_row: self.morsel.first_row.wrapping_add(rows.start as u64),
            threshold: self.morsel.threshold,
            ..entry.header(rows.len())
        };
        let mut buffers = vec![self.tables.map(|tables| &tables.allocation.buffer)];
        let (mut first_bits, mut packed_bits) = (Vec::new(), 0);
        for (input, &copy) in inputs.iter().zip(self.copies) {
            let bits = input.ty.bits() as usize;
            first_bits.push(match copy {
                Some(_) => bits * (self.morsel.resident_row + rows.start),
                None => packed_bits,
            } as u64);
            packed_bits += usize::from(copy.is_none()) * bits * stride(rows.len());
            buffers.extend((input.column < RESIDENT_COLUMNS).then_some(copy));
        }
        let of_tables = self.tables.map_or(&[][..], |tables| &tables.parameters);
        let parameters = [self.arguments, &first_bits, of_tables, parameters].concat();
        let slots = [Slot::In, Slot::Out];
        // SAFETY: the entry was printed from this kernel and layout. The tables and columns are where
        // their parameters say, `copies` checked the resident ones, and the caller answers for the rest.
        unsafe { (self.workspace).launch(entry, header, &parameters, slots, &buffers, self.stats) }
    }

    /// Runs the kernel on each piece of the morsel, and has `collect` read the results from `out`.
    /// Stops at the first row that fails.
    fn launch_all(
        &mut self,
        out_bytes: impl Fn(Header) -> usize,
        mut collect: impl FnMut(&mut Self, Header) -> Result<()>,
    ) -> Result<Option<Outcome>> {
        let total = self.morsel.rows();
        for start in (0..total).step_by(self.launch_rows) {
            let rows = start..total.min(start + self.launch_rows);
            let header = self.program.entry.header(rows.len());
            self.workspace.reserve(Slot::Out, out_bytes(header))?;
            self.upload(rows.clone())?;
            // SAFETY: both callers give the size that their sink writes, which has no parameters.
            if let Some(row) = unsafe { self.launch(rows, &[]) }?.failed_row {
                return Ok(Some(Outcome::Failed { row: start + row }));
            }
            collect(self, header)?;
        }
        Ok(None)
    }

    fn emit(&mut self) -> Result<Outcome> {
        let (program, mut emitted) = (self.program, emit::nothing(self.program));
        let out_bytes = |header: Header| stride(header.rows) * (program.layout.output_bytes + 1);
        let failed = self.launch_all(out_bytes, |run, header| {
            emit::collect(program, run.workspace, header.rows, &mut emitted, run.stats)
        })?;
        Ok(failed.unwrap_or(Outcome::Emitted(emitted)))
    }

    fn reduce(&mut self, reductions: &[Reduction]) -> Result<Outcome> {
        let identity = |r: &Reduction| r.op.identity(result_type(&self.program.kernel, r));
        let mut totals: Vec<_> = reductions.iter().map(identity).collect();
        let out_bytes = |header: Header| 8 * header.groups() * reductions.len();
        let failed = self.launch_all(out_bytes, |run, header| {
            let partials = (run.workspace).download(Slot::Out, 0, out_bytes(header), run.stats)?;
            merge(reductions, &mut totals, partials);
            Ok(())
        })?;
        Ok(failed.unwrap_or(Outcome::Reduced(totals)))
    }

    /// `outcome`, which is that of the morsel up to `row` and of the first `skip` iterations of that row.
    pub(super) fn stopped(&self, outcome: Outcome, row: usize, skip: u64) -> Outcome {
        match row < self.morsel.rows() {
            true => Outcome::Stopped(Box::new(outcome), ResumePoint { row, skip }),
            false => outcome,
        }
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
