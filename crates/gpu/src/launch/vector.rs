//! [`Vectors`] on a GPU. Rows go in pieces that fit a queue's buffers, and a matrix in strips of columns.
//!
//! The tiled product and the radix-2 transform are in the shared C. cuBLAS and cuFFT are not used, since no card has
//! been there to test them.

use std::f64::consts::PI;
use std::ops::Range;
use std::sync::Arc;

use manylane_kernel::vector::{
    Element, Floats, List, Lists, Map, Matrix, Prefilter, Transform, UNDERFLOWS, VectorRows,
    Vectors, gpus_transform,
};
use manylane_kernel::{DeviceError, RunStats};

use super::cache::Cache;
use super::lists::PackedLists;
use super::workspace::{Slot, Workspace};
use super::{DeviceContext, EntryPoint};
use crate::driver::{Driver, Result};
use crate::layout::Header;
use crate::memory::MemoryBudget;
use crate::print::VectorProgram;

/// As in `product.h`: the columns of a tile, and the rows and the columns of a lane.
const TILE: usize = 128;
const PER_LANE: usize = 8;

/// The most multiplications in one launch of a product, which keeps it short on a GPU that drives a display.
const MAX_LAUNCH_PRODUCTS: usize = 1 << 34;

/// The slot of a kernel's second operand.
const SIDE: Slot = Slot::Compacted;

pub(super) type Programs<D> = Cache<VectorProgram, Arc<EntryPoint<D>>>;

pub(super) struct GpuVectors<D: Driver> {
    context: Arc<DeviceContext<D>>,
    programs: Arc<Programs<D>>,
    budget: MemoryBudget,
}

/// One program at work on some rows.
struct VectorLaunch<'a, D: Driver> {
    entry: Arc<EntryPoint<D>>,
    rows: VectorRows<'a>,
    /// With the position there of the first row.
    copy: Option<(&'a D::Buffer, usize)>,
    /// The most rows in a launch.
    piece_rows: usize,
}

impl<D: Driver> GpuVectors<D> {
    pub(super) fn new(
        context: &Arc<DeviceContext<D>>,
        programs: &Arc<Programs<D>>,
        limit_bytes: u64,
    ) -> Self {
        Self {
            context: context.clone(),
            programs: programs.clone(),
            budget: MemoryBudget::of(limit_bytes),
        }
    }

    /// How many things of this size fit a buffer. There is at least one.
    fn room_for(&self, len_bytes: usize) -> Result<usize> {
        match self.context.buffer_bytes(self.budget) / len_bytes {
            0 => Err(self.context.too_small(len_bytes)),
            count => Ok(count),
        }
    }

    /// Each row takes at most `row_bytes` of any buffer but that of its own numbers.
    fn launch<'a>(
        &self,
        program: VectorProgram,
        rows: VectorRows<'a>,
        row_bytes: usize,
    ) -> Result<VectorLaunch<'a, D>> {
        let (context, lists, has_f64) = (
            &self.context,
            rows.lists,
            self.context.info.capabilities.f64,
        );
        if !has_f64 && [program.precision(), lists.element()].contains(&Element::F64) {
            return Err(context.info.lacks("f64 (64-bit floats)"));
        }
        let may_be_empty = program == VectorProgram::Prefilter;
        check(
            lists
                .iter()
                .all(|list| list.len() == rows.len || may_be_empty && list.is_empty())
                && rows.len > 0,
        )?;
        let copy = rows.copy.map(|(resident, first)| {
            let copy = context.copy(resident)?;
            let fits = copy.element == Some(lists.element()) && copy.rows >= first + lists.rows();
            fits.then_some((&copy.allocation.buffer, first))
        });
        check(!matches!(copy, Some(None)))?;
        let input_bytes = 8 + (rows.len * lists.element().len_bytes()).next_multiple_of(8);
        let compile = || {
            context
                .entry(&program.source(D::API, has_f64))
                .map(Arc::new)
        };
        Ok(VectorLaunch {
            piece_rows: self.room_for(row_bytes.max(input_bytes))?,
            entry: self.programs.get(&program, compile)?,
            copy: copy.flatten(),
            rows,
        })
    }

    /// The product with `matrix`, or with `cutoffs` the prefilter's bits, into `to`, which has a slice for each row.
    fn multiply(
        &self,
        rows: VectorRows<'_>,
        matrix: Matrix<'_>,
        prefilter: Option<(&[f32], [u64; 3])>,
        to: &mut [u8],
        stats: &mut RunStats,
    ) -> Result<()> {
        let (precision, [down, across]) = (matrix.numbers.element, matrix.strides());
        let (size, depth) = (
            precision.len_bytes(),
            rows.len + usize::from(prefilter.is_some()),
        );
        check(matrix.numbers.len() == rows.len * matrix.columns && precision != Element::F16)?;
        let program = prefilter.map_or(VectorProgram::Product(precision), |_| {
            VectorProgram::Prefilter
        });
        let result_bytes =
            |columns: usize| prefilter.map_or(columns * size, |_| columns.div_ceil(8));
        let strip_columns = PER_LANE * self.room_for(PER_LANE * depth * size)?;
        let widest = strip_columns.min(matrix.columns);
        let mut launch = self.launch(program, rows, result_bytes(widest))?;
        launch.piece_rows = launch
            .piece_rows
            .min((MAX_LAUNCH_PRODUCTS / (widest * depth)).max(TILE));
        let tile_rows = launch.entry.lanes / (TILE / PER_LANE) * PER_LANE;
        if tile_rows == 0 {
            return Err(self.context.info.lacks("work-groups of 16 lanes"));
        }
        self.context.with_workspace(self.budget, |workspace| {
            for first in (0..matrix.columns).step_by(strip_columns) {
                let columns = strip_columns.min(matrix.columns - first);
                let number = |place: usize, column: usize| match prefilter {
                    Some((cutoffs, _)) if place == rows.len => cutoffs[first + column].into(),
                    _ => matrix.numbers.get(place * down + (first + column) * across),
                };
                upload(workspace, precision, [depth, columns], number, stats)?;
                let mut parameters = vec![columns as u64];
                parameters.extend(prefilter.iter().flat_map(|prefilter| prefilter.1));
                let (row_bytes, strip_bytes) =
                    (result_bytes(matrix.columns), result_bytes(columns));
                for piece in launch.pieces() {
                    let header =
                        launch.tiles(piece.len().div_ceil(tile_rows) * columns.div_ceil(TILE));
                    // SAFETY: these are the parameters of `product.h`, its matrix is in place, and it reads no
                    // number outside a span.
                    let got = unsafe {
                        launch.run(
                            workspace,
                            piece.clone(),
                            header,
                            &parameters,
                            strip_bytes,
                            stats,
                        )
                    }?;
                    for (row, got) in piece.zip(got.chunks_exact(strip_bytes)) {
                        to[row * row_bytes + result_bytes(first)..][..strip_bytes]
                            .copy_from_slice(got);
                    }
                }
            }
            Ok(())
        })
    }
}

fn check(fits: bool) -> Result<()> {
    let message = "cannot work on vectors: they do not have the lengths or types given";
    fits.then_some(())
        .ok_or_else(|| DeviceError::Failed(message.to_owned()))
}

/// Fills the side's slot with a matrix, row after row.
fn upload<D: Driver>(
    workspace: &mut Workspace<D>,
    precision: Element,
    [rows, columns]: [usize; 2],
    number: impl Fn(usize, usize) -> f64,
    stats: &mut RunStats,
) -> Result<()> {
    let len_bytes = (rows * columns * precision.len_bytes()).next_multiple_of(8);
    workspace.upload(SIDE, len_bytes, stats, |words| {
        for (at, (row, column)) in (0..rows)
            .flat_map(|row| (0..columns).map(move |column| (row, column)))
            .enumerate()
        {
            match precision {
                Element::F64 => words[at] = number(row, column).to_bits(),
                _ => bytemuck::cast_slice_mut(words)[at] = number(row, column) as f32,
            }
        }
    })
}

fn upload_lists<D: Driver>(
    workspace: &mut Workspace<D>,
    slot: Slot,
    lists: Lists<'_>,
    stats: &mut RunStats,
) -> Result<()> {
    let packed = PackedLists::new([lists], 8 * lists.rows());
    workspace.upload(slot, packed.end_bytes, stats, |words| {
        packed.write(0, words)
    })
}

impl<D: Driver> VectorLaunch<'_, D> {
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<D> {
        let (count, step) = (self.rows.lists.rows(), self.piece_rows);
        (0..count)
            .step_by(step)
            .map(move |start| start..count.min(start + step))
    }

    /// The header for a kernel whose work-groups take whole tiles.
    fn tiles(&self, count: usize) -> Header {
        Header {
            group_rows: count.div_ceil(self.entry.max_groups),
            ..self.entry.header(count)
        }
    }

    /// Runs the program on a piece, and gives its `row_bytes` for each row.
    ///
    /// # Safety
    /// With this header, these parameters of its own and what is in the side's slot, the program stays within
    /// rows of this launch's length, and writes no more than that.
    unsafe fn run<'w>(
        &self,
        workspace: &'w mut Workspace<D>,
        piece: Range<usize>,
        header: Header,
        parameters: &[u64],
        row_bytes: usize,
        stats: &mut RunStats,
    ) -> Result<&'w [u8]> {
        let (lists, len_bytes) = (
            self.rows.lists.slice(piece.clone()),
            piece.len() * row_bytes,
        );
        if self.copy.is_some() {
            stats.bytes_resident += lists
                .iter()
                .map(|list| 8 + list.bytes.len() as u64)
                .sum::<u64>();
            workspace.reserve(Slot::In, 8)?;
        } else {
            upload_lists(workspace, Slot::In, lists, stats)?;
        }
        workspace.reserve(SIDE, 8)?;
        workspace.reserve(Slot::Out, len_bytes.next_multiple_of(8))?;
        let first = self.copy.map_or(0, |(_, first)| first + piece.start);
        let common =
            [lists.element() as usize, piece.len(), self.rows.len, first].map(|n| n as u64);
        let (slots, copy) = (
            [Slot::In, Slot::Out, SIDE],
            self.copy.map(|(buffer, _)| buffer),
        );
        // SAFETY: these are the parameters of `rows.h`. `launch` has checked the rows and their copy, and the caller
        // answers for the rest.
        unsafe {
            workspace.launch(
                &self.entry,
                header,
                &[&common, parameters].concat(),
                slots,
                &[copy],
                stats,
            )
        }?;
        let words = workspace.download(Slot::Out, 0, len_bytes.next_multiple_of(8), stats)?;
        Ok(&bytemuck::cast_slice(words)[..len_bytes])
    }
}

impl<D: Driver> Vectors for GpuVectors<D> {
    fn map(
        &self,
        map: Map,
        rows: VectorRows<'_>,
        others: Lists<'_>,
        stats: &mut RunStats,
    ) -> Result<Floats> {
        let other_len = match map {
            Map::Add | Map::Subtract => Some(rows.len),
            Map::Scale => Some(1),
            Map::Normalize | Map::Relu => None,
        };
        check(other_len.is_none_or(|len| {
            others.rows() == rows.lists.rows() && others.iter().all(|other| other.len() == len)
        }))?;
        if !self.context.info.capabilities.f32_subnormals
            && [rows.lists.element(), others.element()].contains(&Element::F32)
        {
            return Err(self.context.info.lacks("subnormal f32 values"));
        }
        let (launch, row_bytes) = (
            self.launch(VectorProgram::Map, rows, 8 * (rows.len + 1))?,
            8 * rows.len,
        );
        let mut all = Floats::zeroed(Element::F64, rows.lists.rows() * rows.len);
        self.context.with_workspace(self.budget, |workspace| {
            for (piece, to) in launch
                .pieces()
                .zip(all.bytes_mut().chunks_mut(launch.piece_rows * row_bytes))
            {
                if other_len.is_some() {
                    upload_lists(workspace, SIDE, others.slice(piece.clone()), stats)?;
                }
                let header = launch
                    .entry
                    .header(piece.len() * if map == Map::Normalize { 1 } else { rows.len });
                let parameters = [map as u64, others.element() as u64];
                // SAFETY: these are the parameters of `map.h`, and the others have the lengths that it reads.
                to.copy_from_slice(unsafe {
                    launch.run(workspace, piece, header, &parameters, row_bytes, stats)
                }?);
            }
            Ok(())
        })?;
        Ok(all)
    }

    fn product(
        &self,
        rows: VectorRows<'_>,
        matrix: Matrix<'_>,
        stats: &mut RunStats,
    ) -> Result<Floats> {
        check(matrix.numbers.element == rows.lists.element().precision())?;
        let mut all = Floats::zeroed(rows.lists.element(), rows.lists.rows() * matrix.columns);
        self.multiply(rows, matrix, None, all.bytes_mut(), stats)?;
        Ok(all)
    }

    fn transform(
        &self,
        how: Transform,
        rows: VectorRows<'_>,
        stats: &mut RunStats,
    ) -> Result<Floats> {
        let ((reals, result_len), precision) =
            (how.lengths(rows.len), rows.lists.element().precision());
        if !gpus_transform(reals) {
            return Err(self
                .context
                .info
                .lacks(&format!("Fourier transform of the length {reals}")));
        }
        check(how == Transform::Forward || rows.len == reals + 2)?;
        let (pairs, row_bytes) = (reals / 2, result_len * precision.len_bytes());
        let launch = self.launch(VectorProgram::Transform(precision), rows, row_bytes)?;
        // So many vectors give every lane a butterfly.
        let batch = (2 * launch.entry.lanes / pairs).max(1);
        let parameters = [
            pairs.ilog2().into(),
            batch as u64,
            (how != Transform::Forward).into(),
        ];
        let mut all = Floats::zeroed(precision, rows.lists.rows() * result_len);
        self.context.with_workspace(self.budget, |workspace| {
            let twiddle =
                |k: usize, part: usize| [f64::cos, f64::sin][part](-PI * k as f64 / pairs as f64);
            upload(workspace, precision, [pairs, 2], twiddle, stats)?;
            for (piece, to) in launch
                .pieces()
                .zip(all.bytes_mut().chunks_mut(launch.piece_rows * row_bytes))
            {
                let header = launch.tiles(piece.len().div_ceil(batch));
                // SAFETY: these are the parameters of `transform.h`, its twiddle factors are in place, and the rows have
                // the length that goes with them.
                to.copy_from_slice(unsafe {
                    launch.run(workspace, piece, header, &parameters, row_bytes, stats)
                }?);
            }
            Ok(())
        })?;
        Ok(all)
    }

    fn prefilter(
        &self,
        items: VectorRows<'_>,
        prefilter: Prefilter<'_>,
        stats: &mut RunStats,
    ) -> Result<Vec<u8>> {
        let queries = Matrix {
            numbers: List::of(prefilter.queries),
            columns: prefilter.count(),
            is_transposed: true,
        };
        let (slack, metric) = (Prefilter::slack(items.len), prefilter.metric as usize);
        let parameters = [
            metric as u64,
            slack.to_bits().into(),
            UNDERFLOWS[metric].to_bits().into(),
        ];
        let mut kept = vec![0; items.lists.rows() * prefilter.item_bytes()];
        self.multiply(
            items,
            queries,
            Some((&prefilter.cutoffs(slack), parameters)),
            &mut kept,
            stats,
        )?;
        Ok(kept)
    }
}
