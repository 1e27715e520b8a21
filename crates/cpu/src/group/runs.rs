//! Rows that lie together and have the same key, as those of sorted logs and metrics do.
//!
//! Row by row, each would wait for the one before it to store the group's state. As a *run* they need one search of
//! the index, and are folded in vectors.

use std::ops::Range;

use manylane_kernel::Fold;

use super::{add_moment, add_pair};
use crate::Isa;
use crate::layout::{MAX_TILE_ROWS, Mask};

/// The least mean length from which runs repay finding them.
const MIN_ROWS: usize = 24;

/// The most in one tile.
pub(super) const MAX_RUNS: usize = MAX_TILE_ROWS / MIN_ROWS + 1;

/// The rows that are compared, or added, at once.
const LANES: usize = 16;

/// Fills `runs` with the rows that are `alive`. Returns `false`, after a short sample, if their runs are short.
pub(super) fn find(
    isa: Isa,
    keys: &[&[u64]],
    rows: usize,
    alive: &Mask,
    runs: &mut Vec<Range<usize>>,
) -> bool {
    runs.clear();
    isa.run(
        #[inline(always)]
        || {
            let (mut start, mut found) = (0, 0);
            while start < rows {
                let is_alive = alive[start / 64] >> (start % 64) & 1 == 1;
                let mut end = next_change(alive, start, is_alive).min(rows);
                if is_alive {
                    end = end_of_key(keys, start..end);
                    runs.push(start..end);
                }
                // The first may be the end of a longer one, and the last the start of one.
                if end < rows && end < found * MIN_ROWS {
                    return false;
                }
                (start, found) = (end, found + 1);
            }
            runs.len() <= MAX_RUNS
        },
    )
}

/// The first row from `start` on whose bit is not `bit`.
#[inline(always)]
fn next_change(mask: &Mask, start: usize, bit: bool) -> usize {
    let mut ahead = u64::MAX << (start % 64);
    for (index, &word) in mask.iter().enumerate().skip(start / 64) {
        let changes = if bit { !word } else { word } & std::mem::replace(&mut ahead, u64::MAX);
        if changes != 0 {
            return 64 * index + changes.trailing_zeros() as usize;
        }
    }
    MAX_TILE_ROWS
}

/// The first of `rows` whose key is not that of the first, or else their end.
#[inline(always)]
fn end_of_key(keys: &[&[u64]], rows: Range<usize>) -> usize {
    let mut end = rows.end;
    // The last key is often the finest, and then bounds the search in the others.
    for key in keys.iter().rev() {
        let (first, words) = (key[rows.start], &key[rows.start..end]);
        let is_same = |words: &&[u64; LANES]| words.iter().fold(0, |all, x| all | (x ^ first)) == 0;
        let same = LANES * words.as_chunks().0.iter().take_while(is_same).count();
        end = rows.start + same + words[same..].iter().take_while(|&&x| x == first).count();
    }
    end
}

/// Adds the `rows` of `operands`, which are those of `folds`, to one group's `state`.
pub(super) fn fold(
    isa: Isa,
    folds: &[Fold],
    mut operands: &[&[u64]],
    rows: Range<usize>,
    mut state: &mut [u64],
) {
    isa.run(
        #[inline(always)]
        move || {
            for &fold in folds {
                let (values, mut own) = (&operands[0][rows.clone()], [0; 8]);
                match fold {
                    Fold::Sum(_) => own[0] = values.iter().fold(0, |sum, x| x.wrapping_add(sum)),
                    Fold::Max(_) => own[0] = values.iter().fold(0, |most, &x| x.max(most)),
                    Fold::FloatSum(_) => own[0] = float_sum(values).to_bits(),
                    Fold::WideSum(_) => [own[0], own[1]] = wide_sum(values),
                    Fold::Moments(..) => {
                        operands = &operands[1..];
                        let pairs = values.iter().zip(&operands[0][rows.clone()]);
                        for (&x, _) in pairs.filter(|(_, counts)| **counts != 0) {
                            add_moment(&mut own, f64::from_bits(x));
                        }
                    }
                    Fold::PairMoments(..) => {
                        for row in rows.clone().filter(|&row| operands[2][row] != 0) {
                            add_pair(&mut own, operands[0][row], operands[1][row]);
                        }
                        operands = &operands[2..];
                    }
                }
                fold.merge(state, &own);
                (operands, state) = (&operands[1..], &mut state[fold.words()..]);
            }
        },
    );
}

#[inline(always)]
fn float_sum(values: &[u64]) -> f64 {
    let ((whole, rest), mut lanes) = (values.as_chunks::<LANES>(), [0.0; LANES]);
    for values in whole {
        for lane in 0..LANES {
            lanes[lane] += f64::from_bits(values[lane]);
        }
    }
    let quarters = std::array::from_fn::<f64, 4, _>(|lane| {
        (lanes[lane] + lanes[lane + 4]) + (lanes[lane + 8] + lanes[lane + 12])
    });
    let rest = rest.iter().map(|&x| f64::from_bits(x));
    rest.fold(quarters.iter().sum(), |sum, x| sum + x)
}

/// The halves are summed apart, so that nothing carries. With the sign bit flipped each value is 2^63 too large.
#[inline(always)]
fn wide_sum(values: &[u64]) -> [u64; 2] {
    let (low, high) = values.iter().fold((0_u64, 0_u64), |(low, high), x| {
        (low + (x & 0xffff_ffff), high + ((x ^ (1 << 63)) >> 32))
    });
    let sum = i128::from(low) + (i128::from(high) << 32) - ((values.len() as i128) << 63);
    [sum as u64, (sum >> 64) as u64]
}
