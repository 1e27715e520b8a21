//! A stable radix sort that goes by the leading bits in which rows differ, and then refines the ties.
//!
//! So the work depends on the number of rows, and hardly on the length of the key. Rows that are found
//! in order, or in reverse, are not sorted.

use manylane_kernel::ordered::reference::compare;

use crate::wide;

/// The most bits in a pass, whose counters then fit the L1 cache.
const DIGIT_BITS: u32 = 11;

/// With this many more bits than it takes to number the rows, few are left tied.
const SPARE_BITS: u32 = 5;

/// Fewer rows are compared.
const MIN_RADIX_ROWS: usize = 48;

pub(super) fn partition(parts: &[u16]) -> Vec<u32> {
    let most = parts.iter().copied().max().unwrap_or(0);
    let mut next = vec![0; usize::from(most) + 1];
    parts.iter().for_each(|&part| next[usize::from(part)] += 1);
    to_starts(&mut next);
    let mut rows = vec![0; parts.len()];
    for (row, &part) in (0..).zip(parts) {
        let place = &mut next[usize::from(part)];
        rows[*place as usize] = row;
        *place += 1;
    }
    rows
}

fn to_starts(counts: &mut [u32]) {
    let mut passed = 0;
    for count in counts {
        passed += std::mem::replace(count, passed);
    }
}

pub(super) fn sort(keys: &[&[u64]]) -> Vec<u32> {
    let len = keys[0].len();
    let mut rows: Vec<u32> = (0..len as u32).collect();
    let (mut items, mut spare) = (vec![0; len], vec![0; len]);
    // Ranges of `rows` that tie on the keys before some place. A stack, since keys may be many.
    let mut pending = vec![(0..len, 0)];
    while let Some((range, place)) = pending.pop() {
        let (start, keys) = (range.start, &keys[place..]);
        let (rows, items) = (&mut rows[range.clone()], &mut items[range.clone()]);
        if rows.len() < MIN_RADIX_ROWS {
            rows.sort_by(|&a, &b| compare(keys, a, b));
            continue;
        }
        let is_settled = order_by_leading_bits(keys[0], rows, items, &mut spare[range]);
        let (skipped, mut at) = (usize::from(is_settled), 0);
        if skipped == keys.len() {
            continue;
        }
        for ties in items.chunk_by(u64::eq) {
            match &mut rows[at..at + ties.len()] {
                [_] => {}
                [a, b] if compare(keys, *a, *b).is_gt() => std::mem::swap(a, b),
                [_, _] => {}
                _ => pending.push((start + at..start + at + ties.len(), place + skipped)),
            }
            at += ties.len();
        }
    }
    rows
}

/// Puts `rows` in the order of some leading bits of `key`, and leaves those in `items`. Returns whether
/// they are all the bits in which the rows differ.
fn order_by_leading_bits(
    key: &[u64],
    rows: &mut [u32],
    items: &mut [u64],
    spare: &mut [u64],
) -> bool {
    for (item, &row) in items.iter_mut().zip(&*rows) {
        *item = key[row as usize];
    }
    if items.is_sorted() {
        return true;
    }
    if items.is_sorted_by(|a, b| a > b) {
        items.reverse();
        rows.reverse();
        return true;
    }
    let (least, most) = wide::span(items);
    let (differing, numbering) = ((most - least).ilog2() + 1, rows.len().ilog2() + 1);
    let digit_bits = DIGIT_BITS.min(numbering);
    let passes = differing.min(numbering + SPARE_BITS).div_ceil(digit_bits);
    let bits = differing.min(passes * digit_bits).min(32);
    for (item, &row) in items.iter_mut().zip(&*rows) {
        *item = (*item - least) >> (differing - bits) << 32 | u64::from(row);
    }
    let digit_bits = bits.div_ceil(passes);
    for (pass, shift) in (32..32 + bits).step_by(digit_bits as usize).enumerate() {
        match pass % 2 {
            0 => spread(items, spare, shift, digit_bits),
            _ => spread(spare, items, shift, digit_bits),
        }
    }
    if bits.div_ceil(digit_bits) % 2 == 1 {
        items.copy_from_slice(spare);
    }
    for (item, row) in items.iter_mut().zip(rows) {
        (*row, *item) = (*item as u32, *item >> 32);
    }
    bits == differing
}

/// One pass, on the digit of so many `bits` at `shift`.
fn spread(from: &[u64], to: &mut [u64], shift: u32, bits: u32) {
    const DIGITS: usize = 1 << DIGIT_BITS;
    let mask = ((1 << bits) - 1) & (DIGITS - 1);
    let (mut next, digit) = ([0_u32; DIGITS], |item: u64| (item >> shift) as usize & mask);
    from.iter().for_each(|&item| next[digit(item)] += 1);
    to_starts(&mut next[..=mask]);
    for &item in from {
        let place = &mut next[digit(item)];
        to[*place as usize] = item;
        *place += 1;
    }
}
