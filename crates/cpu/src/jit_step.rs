//! Runs a JIT region, which is one compiled loop, as one step of a plan.
//!
//! Values that begin and end within it never leave the processor's registers. If it reaches the end of
//! the kernel it may do the sink's work too, and if it also begins at the start it is the whole pipeline,
//! which needs no tiles.

use std::ops::Range;
use std::sync::Arc;

use manylane_kernel::{Chunk, Column, Op, ReduceOp, Reduction, Scalar, Type, Value};

use crate::jit::{COPIES, CompiledRegion, JitRegion, Routine};
use crate::layout::{CacheLine, MAX_TILE_ROWS, Mask};
use crate::number::Number;
use crate::output;
use crate::prefetch::Prefetcher;
use crate::sink::Sink;
use crate::tile::{Register, Tile, first_set};

/// The most rows in one call that reads the columns in place.
pub(crate) const MAX_DIRECT_ROWS: usize = 8 * MAX_TILE_ROWS;

const ALL_TRUE: [u64; MAX_DIRECT_ROWS / 64] = [u64::MAX; MAX_DIRECT_ROWS / 64];
static ALL_TRUE_STREAM: [u64; MAX_DIRECT_ROWS / 64] = ALL_TRUE;

static IN_ORDER: [u16; MAX_DIRECT_ROWS] = {
    let (mut rows, mut row) = ([0; MAX_DIRECT_ROWS], 0);
    while row < MAX_DIRECT_ROWS {
        (rows[row], row) = (row as u16, row + 1);
    }
    rows
};

/// What the steps of one tile share, beside its registers.
pub(crate) struct StepContext<'a> {
    pub first_row: u64,
    pub threshold: u64,
    pub sink: &'a mut Sink,
}

/// A region with its code and its own memory.
pub(crate) struct JitStep {
    region: JitRegion,
    routine: Arc<Routine>,
    inputs: Vec<Register>,
    outputs: Vec<Register>,
    can_fail: bool,
    slots: Vec<u64>,
    scratch: Vec<CacheLine>,
}

impl JitStep {
    /// With the registers of its inputs and its outputs.
    pub fn new(
        (region, routine): CompiledRegion,
        inputs: Vec<Register>,
        outputs: Vec<Register>,
    ) -> Self {
        let can_fail = region
            .code()
            .any(|(_, instruction)| matches!(instruction.op, Op::Fail(_)));
        Self {
            scratch: vec![CacheLine([0; 8]); routine.scratch_lines],
            slots: Vec::new(),
            can_fail,
            region,
            routine,
            inputs,
            outputs,
        }
    }

    /// Whether the sink is left nothing to do with a tile.
    pub fn is_sink(&self) -> bool {
        self.region.is_sink()
    }

    /// Whether it goes from the columns to the sink.
    pub fn is_whole(&self) -> bool {
        self.is_sink() && self.region.range.start == 0
    }

    /// Gives the first of the tile's rows that fails.
    ///
    /// # Safety
    /// The tile and the sink are those of this step's plan, whose earlier steps have run.
    pub unsafe fn run(
        &mut self,
        tile: &mut Tile,
        prefetcher: &mut Prefetcher,
        context: StepContext<'_>,
    ) -> Option<usize> {
        let (mut alive, mut failing) = (*tile.alive(), Mask::default());
        let origins = tile
            .origins()
            .map_or(IN_ORDER.as_ptr(), |origins| origins.as_ptr());
        self.begin_slots([&mut alive, &mut failing], origins, &context);
        let registers = self.inputs.iter().chain(&self.outputs);
        (self.slots).extend(registers.map(|&register| address(tile.source(register).start)));
        if !self.region.prefetches.is_empty() {
            self.slots.extend(prefetcher.delegate(tile.rows()));
        }
        // SAFETY: the caller's promise. The slots are in the region's order, and a source has whole blocks.
        unsafe { self.call(tile.rows(), context.sink) };
        tile.keep(alive);
        self.can_fail.then(|| first_set(&failing)).flatten()
    }

    /// Takes `rows` of `chunk` straight from its columns into the sink. Gives the first of them that fails.
    ///
    /// # Safety
    /// This is all of its plan, and the sink is that plan's. The chunk fits the kernel and is
    /// [readable](is_readable). `rows` are whole blocks within it, and at most [`MAX_DIRECT_ROWS`].
    pub unsafe fn run_directly(
        &mut self,
        chunk: &Chunk<'_>,
        rows: Range<usize>,
        context: StepContext<'_>,
    ) -> Option<usize> {
        let (mut alive, mut failing) = (ALL_TRUE, [0; MAX_DIRECT_ROWS / 64]);
        self.begin_slots([&mut alive, &mut failing], IN_ORDER.as_ptr(), &context);
        let kernel = &self.region.kernel;
        let at = |value: Value, row: usize| match kernel.op(value) {
            Op::Column(index) => match chunk.columns[index] {
                Column::Values(bytes) => {
                    address(bytes.as_ptr()) + kernel.ty(value).len_bytes(row) as u64
                }
                Column::Bits { bytes, offset } => {
                    address(bytes.as_ptr()) + ((offset + row) / 8) as u64
                }
                Column::Lists(lists) => address(lists.spans.as_ptr()) + 8 * row as u64,
                Column::AllTrue => address(ALL_TRUE_STREAM.as_ptr()),
            },
            op => unreachable!("a whole kernel has no input from {op}"),
        };
        (self.slots).extend(
            self.region
                .inputs
                .iter()
                .map(|&input| at(input, rows.start)),
        );
        let prefetches = self.region.prefetches.iter();
        (self.slots).extend(prefetches.map(|&column| at(column, rows.start + MAX_TILE_ROWS)));
        // SAFETY: the caller's promise. The slots are in the region's order, and it has no outputs.
        unsafe { self.call(rows.len(), context.sink) };
        self.can_fail.then(|| first_set(&failing)).flatten()
    }

    fn begin_slots(
        &mut self,
        masks: [&mut [u64]; 2],
        origins: *const u16,
        context: &StepContext<'_>,
    ) {
        let [alive, failing] = masks.map(|mask| address(mask.as_mut_ptr()));
        self.slots.clear();
        (self.slots).extend([
            alive,
            failing,
            address(origins),
            context.first_row,
            context.threshold,
        ]);
    }

    /// # Safety
    /// The slots are filled up to the emitted columns, with streams of whole blocks for `rows`.
    unsafe fn call(&mut self, rows: usize, sink: &mut Sink) {
        let mut emitted = sink.emitted().filter(|_| !self.region.emitted.is_empty());
        for column in emitted.iter_mut().flat_map(|emitted| &mut emitted.columns) {
            self.slots.push(address(output::room(column, rows)));
        }
        // SAFETY: the caller's promise, and each column has room for whole blocks.
        unsafe { self.routine.call(&self.slots, &mut self.scratch, rows) };
        if let Some(emitted) = emitted {
            // SAFETY: the code has filled that room.
            (emitted.columns.iter_mut()).for_each(|column| unsafe { output::extend(column, rows) });
            emitted.rows += rows;
        }
    }

    /// Begins a morsel.
    pub fn start(&mut self) {
        for (reduction, lines) in self
            .region
            .totals
            .iter()
            .zip(self.scratch.chunks_mut(COPIES))
        {
            let identity = reduction
                .op
                .identity(self.region.kernel.ty(reduction.value));
            let lane = match (identity.ty(), reduction.op) {
                (Type::F64, ReduceOp::Sum) => identity.bits(),
                (Type::F64, _) => identity.as_float().key() as u64,
                _ => identity.as_int() as u64,
            };
            lines.fill(CacheLine([lane; 8]));
        }
    }

    /// The result of each reduction that it does, over the morsel.
    pub fn totals(&self) -> impl Iterator<Item = Scalar> {
        let totals = self.region.totals.iter().zip(self.scratch.chunks(COPIES));
        totals.map(|(&Reduction { op, value, .. }, lines)| {
            let identity = op.identity(self.region.kernel.ty(value));
            let lanes = lines
                .iter()
                .flat_map(|line| &line.0[..self.region.width.lanes()]);
            let (ty, lanes) = (identity.ty(), lanes.copied());
            let place = |&lane: &u64| {
                if ty == Type::U64 {
                    (lane ^ 1 << 63) as i64
                } else {
                    lane as i64
                }
            };
            let total = match op {
                ReduceOp::Sum if ty == Type::F64 => {
                    Some(lanes.map(f64::from_bits).sum::<f64>().to_bits())
                }
                ReduceOp::Sum | ReduceOp::Count => lanes.reduce(u64::wrapping_add),
                ReduceOp::Min => lanes.min_by_key(place),
                ReduceOp::Max => lanes.max_by_key(place),
            };
            let total = total.map(|total| match (ty, op) {
                (Type::F64, ReduceOp::Min | ReduceOp::Max) => f64::from_key(total as i64).into(),
                _ => Scalar::from_bits(ty, total),
            });
            total.unwrap_or(identity).canonical()
        })
    }
}

/// Whether code can read all of `chunk` in place, which it cannot a bitmap that starts within a byte.
pub(crate) fn is_readable(chunk: &Chunk<'_>) -> bool {
    let is_shifted =
        |column: &Column<'_>| matches!(column, Column::Bits { offset, .. } if offset % 8 > 0);
    !chunk.columns.iter().any(is_shifted)
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}
