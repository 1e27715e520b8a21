//! Appends a tile's rows to an output column.

use manylane_kernel::{ColumnBuf, Type};

use crate::loops::Source;
use crate::number::{Number, with_type};
use crate::ops::canonical;
use crate::{BLOCK_ROWS, Isa, MAX_TILE_ROWS, bits};

/// An empty column with room for `rows`.
pub(crate) fn with_capacity(ty: Type, rows: usize) -> ColumnBuf {
    ColumnBuf {
        ty,
        rows: 0,
        words: Vec::with_capacity(ty.len_bytes(rows).div_ceil(8)),
    }
}

/// Appends the first `rows` of `values`, with NaN made canonical.
///
/// # Safety
/// `values` holds blocks of the column's type for at least `rows` rows, and `rows` fits in a tile.
pub(crate) unsafe fn append(isa: Isa, column: &mut ColumnBuf, values: Source, rows: usize) {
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
    values: Source,
    rows: usize,
    finish: impl Fn(T) -> R,
) {
    let len_words = column.ty.len_bytes(column.rows + rows).div_ceil(8);
    let added_words = len_words - column.words.len();
    column.words.reserve(added_words);
    // The rows may end inside the last word, which must be initialised all the same.
    if let Some(last) = column.words.spare_capacity_mut()[..added_words].last_mut() {
        last.write(0);
    }
    let output = column
        .words
        .as_mut_ptr()
        .cast::<R>()
        .wrapping_add(column.rows);
    isa.run(
        #[inline(always)]
        move || {
            for start in (0..rows).step_by(BLOCK_ROWS) {
                // SAFETY: the caller vouches for `values`, and `len_words` were reserved above.
                unsafe {
                    let block: &[T; BLOCK_ROWS] = values.block(start / BLOCK_ROWS);
                    for (row, &value) in block[..BLOCK_ROWS.min(rows - start)].iter().enumerate() {
                        output.add(start + row).write(finish(value));
                    }
                }
            }
        },
    );
    // SAFETY: the words were reserved, and the loop and the zero above have written all new ones.
    unsafe { column.words.set_len(len_words) };
    column.rows += rows;
}
