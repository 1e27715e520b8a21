//! Packs rows of a morsel's chunks into the `in` buffer's layout.

use std::ops::Range;

use manylane_kernel::{Column, Morsel, Type};

use super::bits;
use crate::layout::{Layout, stride};

/// Writes `rows` of `morsel`, which [fits](Morsel::fits) the kernel, to `words`.
pub fn pack(layout: &Layout, morsel: &Morsel<'_>, rows: Range<usize>, words: &mut [u64]) {
    let words_per_bit = stride(rows.len()) / 64;
    for input in &layout.inputs {
        let len_words = words_per_bit * input.ty.bits() as usize;
        let to = &mut words[words_per_bit * input.before_bits..][..len_words];
        if input.ty == Type::Bool {
            to.fill(0);
        }
        let mut chunk_end = 0;
        for chunk in &morsel.chunks {
            let chunk_start = chunk_end;
            chunk_end += chunk.rows;
            let shared = chunk_start.max(rows.start)..chunk_end.min(rows.end);
            if shared.is_empty() {
                continue;
            }
            let (from, at, len) = (
                shared.start - chunk_start,
                shared.start - rows.start,
                shared.len(),
            );
            match chunk.columns[input.column] {
                Column::Values(bytes) => {
                    let [from, at, len] = [from, at, len].map(|rows| input.ty.len_bytes(rows));
                    bytemuck::cast_slice_mut(to)[at..][..len]
                        .copy_from_slice(&bytes[from..][..len]);
                }
                Column::Bits { bytes, offset } => bits::copy(to, at, bytes, offset + from, len),
                Column::AllTrue => bits::set(to, at, len),
            }
        }
    }
}
