//! Where things lie in the three buffers that every launch takes. The printer and the launcher
//! both follow this, and so does `print/c/common.h`.
//!
//! - `control` holds 64-bit words: a [`Header`], then the arguments.
//! - `in` holds the columns that the code reads, one after another, with booleans as bitmaps.
//! - `out` holds the emitted columns, widest first, and then whether each row was kept. Booleans
//!   take a byte here, so that no two lanes write to one byte. For a reducing kernel it holds one
//!   word per reduction and work-group.
//!
//! All columns of a buffer have room for the same number of rows, the [`stride`]. So a column's
//! place is the stride times a constant, and needs no argument of its own.

use std::cmp::Reverse;

use manylane_kernel::{Kernel, Op, ReduceOp, Reduction, Sink, Type};

/// The most lanes in a work-group.
pub const MAX_LANES: usize = 256;

/// Strides are multiples of this, which aligns each column for coalesced access.
pub const ALIGN_ROWS: usize = 256;

/// The first failing row, while no row has failed.
pub const NO_FAILURE: u32 = u32::MAX;

/// The number of rows that each column has room for, when it holds `rows`.
pub fn stride(rows: usize) -> usize {
    rows.next_multiple_of(ALIGN_ROWS)
}

/// The start of the `control` buffer.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// The number of rows in this launch.
    pub rows: usize,
    /// The number of consecutive rows that each work-group takes.
    pub group_rows: usize,
    /// The index of the first row.
    pub first_row: u64,
}

impl Header {
    pub const WORDS: usize = 5;

    /// The number of work-groups.
    pub fn groups(self) -> usize {
        self.rows.div_ceil(self.group_rows)
    }

    /// The header's words. The kernel lowers the first to its first failing row.
    pub fn words(self) -> [u64; Self::WORDS] {
        let Self {
            rows,
            group_rows,
            first_row,
        } = self;
        [
            NO_FAILURE.into(),
            rows as u64,
            group_rows as u64,
            stride(rows) as u64,
            first_row,
        ]
    }
}

/// A column of `in`.
#[derive(Clone, Copy, Debug)]
pub struct Input {
    /// Its index among the kernel's columns.
    pub column: usize,
    pub ty: Type,
    /// The width of a row in all columns before it.
    pub before_bits: usize,
}

/// A column of `out`.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub ty: Type,
    /// The width of a row in all columns before it.
    pub before_bytes: usize,
}

/// The places of one kernel's columns.
#[derive(Clone, Debug)]
pub struct Layout {
    pub inputs: Vec<Input>,
    /// The width of a row in all inputs.
    pub input_bits: usize,
    /// In the sink's order. A reducing kernel has none.
    pub outputs: Vec<Output>,
    /// The width of a row in all outputs, which is also the place of the column of kept flags.
    pub output_bytes: usize,
}

impl Layout {
    pub fn of(kernel: &Kernel) -> Self {
        let (mut inputs, mut input_bits) = (Vec::new(), 0);
        for (_, instruction) in kernel.code() {
            if let Op::Column(column) = instruction.op {
                inputs.push(Input {
                    column,
                    ty: instruction.ty,
                    before_bits: input_bits,
                });
                input_bits += instruction.ty.bits() as usize;
            }
        }

        let emitted = match kernel.sink() {
            Sink::Emit(values) => values.as_slice(),
            Sink::Reduce(_) => &[],
        };
        let mut outputs: Vec<_> = emitted
            .iter()
            .map(|&value| Output {
                ty: kernel.ty(value),
                before_bytes: 0,
            })
            .collect();
        let mut widest_first: Vec<_> = outputs.iter_mut().collect();
        widest_first.sort_by_key(|output| Reverse(output.ty.len_bytes(1)));
        let mut output_bytes = 0;
        for output in widest_first {
            output.before_bytes = output_bytes;
            output_bytes += output.ty.len_bytes(1);
        }
        Self {
            inputs,
            input_bits,
            outputs,
            output_bytes,
        }
    }

    /// The size of `in` for `rows` rows.
    pub fn input_len_bytes(&self, rows: usize) -> usize {
        stride(rows) / 8 * self.input_bits
    }
}

/// The type of a reduction's result.
pub fn result_type(kernel: &Kernel, reduction: &Reduction) -> Type {
    match reduction.op {
        ReduceOp::Count => Type::I64,
        ReduceOp::Sum | ReduceOp::Min | ReduceOp::Max => kernel.ty(reduction.value),
    }
}
