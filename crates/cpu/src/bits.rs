//! Booleans packed into words: reading them from a bitmap, listing them, and appending them.

use manylane_kernel::{ColumnBuf, Type};

use crate::Isa;
use crate::layout::Mask;

/// The number of bits set.
pub(crate) fn count(isa: Isa, words: &[u64]) -> usize {
    isa.run(
        #[inline(always)]
        || words.iter().map(|word| word.count_ones() as usize).sum(),
    )
}

/// Sets the first `rows` bits of `words` and clears the rest.
pub(crate) fn fill(words: &mut [u64], rows: usize) {
    for (index, word) in words.iter_mut().enumerate() {
        *word = match rows.saturating_sub(index * 64) {
            64.. => u64::MAX,
            rest => (1 << rest) - 1,
        };
    }
}

/// Copies the bitmap from bit `offset` on into `words`. Past its end they get zeros.
pub(crate) fn load(words: &mut [u64], bitmap: &[u8], offset: usize) {
    for (index, word) in words.iter_mut().enumerate() {
        let rest = bitmap.get(offset / 8 + index * 8..).unwrap_or_default();
        let window = rest.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 16];
            padded[..rest.len()].copy_from_slice(rest);
            padded
        });
        *word = (u128::from_le_bytes(window) >> (offset % 8)) as u64;
    }
}

/// For each byte, the positions of its set bits.
static POSITIONS: [[u16; 8]; 256] = {
    let mut table = [[0; 8]; 256];
    let mut byte = 0;
    while byte < 256 {
        let (mut rest, mut found) = (byte as u8, 0);
        while rest != 0 {
            table[byte][found] = rest.trailing_zeros() as u16;
            rest &= rest - 1;
            found += 1;
        }
        byte += 1;
    }
    table
};

/// Writes the positions of the set bits to the start of `positions`, which has room for every bit,
/// and returns their number. It has no branch on single bits, so it costs the same at any density.
pub(crate) fn list(isa: Isa, words: &[u64], positions: &mut [u16]) -> usize {
    isa.run(
        #[inline(always)]
        || {
            let mut found = 0;
            for (index, word) in words.iter().enumerate().filter(|(_, word)| **word != 0) {
                for (byte_index, byte) in word.to_le_bytes().into_iter().enumerate() {
                    let first = (index * 64 + byte_index * 8) as u16;
                    let listed = POSITIONS[usize::from(byte)].map(|bit| bit.wrapping_add(first));
                    positions[found..found + 8].copy_from_slice(&listed);
                    found += byte.count_ones() as usize;
                }
            }
            found
        },
    )
}

/// Copies the bits at `positions` to the start of `to`.
pub(crate) fn gather(words: &Mask, to: &mut Mask, positions: &[u16]) {
    for (index, positions) in positions.chunks(64).enumerate() {
        let bit = |&position: &u16| words[usize::from(position / 64)] >> (position % 64) & 1;
        to[index] = positions
            .iter()
            .rev()
            .fold(0, |word, position| word << 1 | bit(position));
    }
}

/// Appends the first `rows` bits of `words` to a column of booleans.
pub(crate) fn append(column: &mut ColumnBuf, words: &[u64], rows: usize) {
    debug_assert_eq!(column.ty, Type::Bool);
    let used = column.rows % 64;
    let words = &words[..rows.div_ceil(64)];
    if used == 0 {
        column.words.extend_from_slice(words);
    } else {
        let mut carry = column.words.pop().unwrap_or_default() & ((1 << used) - 1);
        for word in words {
            column.words.push(carry | word << used);
            carry = word >> (64 - used);
        }
        column.words.push(carry);
    }
    column.rows += rows;
    column.words.truncate(column.rows.div_ceil(64));
}
