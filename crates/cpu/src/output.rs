//! Appends a tile's rows to an output column.

use std::mem::MaybeUninit;
use std::slice;

use manylane_kernel::{ColumnBuf, Type};

use crate::layout::{BLOCK_ROWS, MAX_TILE_ROWS};
use crate::loops::{Block, BlockSource};
use crate::number::{Number, with_type};
use crate::ops::canonical;
use crate::{Isa, bits};

/// An empty column with room for `rows`.
pub(crate) fn with_capacity(ty: Type, rows: usize) -> ColumnBuf {
    ColumnBuf {
        ty,
        rows: 0,
        words: Vec::with_capacity(ty.len_bytes(rows.next_multiple_of(BLOCK_ROWS)) / 8),
    }
}

/// Appends the first `rows` of `values`, with NaN made canonical.
///
/// # Safety
/// `values` holds blocks of the column's type for at least `rows` rows, and `rows` fits in a tile.
pub(crate) unsafe fn append(isa: Isa, column: &mut ColumnBuf, values: BlockSource, rows: usize) {
    // SAFETY: the caller's promise, and each arm reads the type that it matched.
    unsafe {
        match column.ty {
            Type::Bool => {
                let mut words = [0; MAX_TILE_ROWS / 64];
                for (index, word) in words[..rows.div_ceil(64)].iter_mut().enumerate() {
                    *word = *values.block(index);
                }
                bits::append(column, &words, rows);
            }
            ty if ty.is_float() => {
                with_type!(ty, T: Float, append_numbers(isa, column, values, rows, canonical::<T>));
            }
            ty => with_type!(ty, T: Width, append_numbers(isa, column, values, rows, |x: T| x)),
        }
    }
}

/// # Safety
/// As for [`append`]; `T` and `R` are as wide as the column's type.
unsafe fn append_numbers<T: Number, R: Number>(
    isa: Isa,
    column: &mut ColumnBuf,
    values: BlockSource,
    rows: usize,
    finish: impl Fn(T) -> R,
) {
    // SAFETY: there is room for the blocks, which may be uninitialised as `MaybeUninit`.
    let output: &mut [Block<MaybeUninit<R>>] =
        unsafe { slice::from_raw_parts_mut(room(column, rows).cast(), rows.div_ceil(BLOCK_ROWS)) };
    isa.run_into(
        output,
        #[inline(always)]
        move |output| {
            for (index, output) in output.iter_mut().enumerate() {
                // SAFETY: the caller vouches for `values`.
                let block: &Block<T> = unsafe { values.block(index) };
                for row in 0..BLOCK_ROWS {
                    output[row].write(finish(block[row]));
                }
            }
        },
    );
    // SAFETY: the loop has written the rows.
    unsafe { extend(column, rows) };
}

/// The end of a column of numbers, with room after it for `rows` more in whole blocks.
pub(crate) fn room(column: &mut ColumnBuf, rows: usize) -> *mut u8 {
    let reach_bytes = (column.ty).len_bytes(column.rows + rows.next_multiple_of(BLOCK_ROWS));
    column
        .words
        .reserve(reach_bytes.div_ceil(8) - column.words.len());
    let start = column.words.as_mut_ptr().cast::<u8>();
    start.wrapping_add(column.ty.len_bytes(column.rows))
}

/// Counts `rows` more.
///
/// # Safety
/// They have been written to the column's [`room`].
pub(crate) unsafe fn extend(column: &mut ColumnBuf, rows: usize) {
    let len_bytes = column.ty.len_bytes(column.rows + rows);
    let len_words = len_bytes.div_ceil(8);
    // SAFETY: the caller's promise. The rows may end inside a word, whose rest is cleared.
    unsafe {
        let bytes = column.words.as_mut_ptr().cast::<u8>();
        if !len_bytes.is_multiple_of(8) {
            bytes
                .add(len_bytes)
                .write_bytes(0, len_words * 8 - len_bytes);
        }
        column.words.set_len(len_words);
    }
    column.rows += rows;
}
