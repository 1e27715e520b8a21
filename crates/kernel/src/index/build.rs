//! The steps that build an [`Index`](super::Index). Each splits a large build side among threads, and gives the same
//! rows in the same order however many there are.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::{Digit, Numbering, Reserve};
use crate::parallel::{self, map_values, part_len};
use crate::table::{home_slot, prefetch};
use crate::{Table, Type};

const PREFETCHED_KEYS: usize = 24;

/// Each key as one word, and the bound that they all lie below.
pub(super) fn pack<E>(
    words: Vec<Vec<u64>>,
    threads: usize,
    reserve: Reserve<'_, E>,
) -> Result<(Vec<Digit>, Vec<u64>, u128), E> {
    const WORD: u128 = 1 << 64;
    let renumber = |words: &mut Vec<u64>| {
        let (table, numbers, distinct) = number(words, threads, reserve)?;
        *words = map_values(&numbers, threads, u64::from);
        Ok((Some(table), distinct.max(1) as u128))
    };
    let (mut digits, mut keys, mut range) = (Vec::new(), Vec::new(), 1_u128);
    for mut column in words {
        // As signed numbers, so that small negative ones lie beside small positive ones.
        let (signed, len): (&[i64], _) = (
            bytemuck::cast_slice(&column),
            part_len(column.len(), threads),
        );
        let widen = |(least, greatest): (i64, i64), (low, high): (i64, i64)| {
            (least.min(low), greatest.max(high))
        };
        let bounds = parallel::map(signed.chunks(len), |part| {
            part.iter().map(|&it| (it, it)).reduce(widen)
        });
        let (least, greatest) = bounds
            .into_iter()
            .flatten()
            .reduce(widen)
            .unwrap_or_default();
        let (mut least, greatest) = (least as u64, greatest as u64);
        let mut radix = u128::from(greatest.wrapping_sub(least)) + 1;
        let (mut renumber_key, mut renumber_word) = (None, None);
        if range.saturating_mul(radix) > WORD && range > 1 << 32 {
            (renumber_key, range) = renumber(&mut keys)?;
        }
        if range * radix > WORD {
            (renumber_word, radix) = renumber(&mut column)?;
            least = 0;
        }
        let earlier = keys.chunks(len).chain(std::iter::repeat(&[][..]));
        parallel::map(column.chunks_mut(len).zip(earlier), |(words, keys)| {
            words
                .iter_mut()
                .for_each(|word| *word = word.wrapping_sub(least));
            for (word, key) in words.iter_mut().zip(keys) {
                *word += key.wrapping_mul(radix as u64);
            }
        });
        (keys, range) = (column, range * radix);
        digits.push(Digit {
            renumber_key,
            renumber_word,
            least,
            reach: (radix - 1) as u64,
        });
    }
    Ok((digits, keys, range))
}

/// Numbers keys that lie below `range` by their order. Also gives the count of distinct ones.
pub(super) fn rank(keys: &[u64], range: usize, threads: usize) -> (Numbering, Vec<u32>, usize) {
    // Each thread has a bitmap of its own, and together they are no larger than the keys' numbers will be.
    let len = part_len(keys.len(), threads.min(32 * keys.len() / range.max(1)));
    let bitmaps = parallel::map(keys.chunks(len), |keys| {
        let mut words = vec![0_u32; range.div_ceil(32)];
        keys.iter()
            .for_each(|key| words[(key / 32) as usize] |= 1 << (key % 32));
        words
    });
    let (mut words, mut distinct) = (vec![0_u64; range.div_ceil(32)], 0);
    for bitmap in bitmaps {
        (words.iter_mut().zip(bitmap)).for_each(|(word, bits)| *word |= u64::from(bits));
    }
    for word in &mut words {
        let present = word.count_ones();
        *word |= distinct << 32;
        distinct += u64::from(present);
    }
    if distinct as usize == range {
        return (
            Numbering::Direct,
            map_values(keys, threads, |key| key as u32),
            range,
        );
    }
    let numbers = map_values(keys, threads, |key| {
        let word = words[(key / 32) as usize];
        (word >> 32) as u32 + (word as u32 & ((1 << (key % 32)) - 1)).count_ones()
    });
    let ranks = Numbering::Ranks(Table::new(Type::U64, words));
    (ranks, numbers, distinct as usize)
}

/// Numbers keys as they first appear, in a table for `Op::Find`. Also gives their count.
pub(super) fn number<E>(
    keys: &[u64],
    threads: usize,
    reserve: Reserve<'_, E>,
) -> Result<(Table, Vec<u32>, usize), E> {
    /// If at most one in a hundred of so many keys repeats another, there are too many for a table in the cache.
    const SAMPLED_KEYS: usize = 4096;
    if part_len(keys.len(), threads) < keys.len() {
        let mut sample = Vec::from_iter(
            keys.iter()
                .step_by(keys.len() / SAMPLED_KEYS)
                .take(SAMPLED_KEYS),
        );
        sample.sort_unstable();
        sample.dedup();
        if sample.len() >= SAMPLED_KEYS - SAMPLED_KEYS / 100 {
            return number_together(keys, threads, reserve);
        }
    }
    number_in_turn(keys, reserve)
}

/// All threads fill one table that has room for every row. A slot goes to the row that first swaps its number in.
fn number_together<E>(
    keys: &[u64],
    threads: usize,
    reserve: Reserve<'_, E>,
) -> Result<(Table, Vec<u32>, usize), E> {
    let (mask, len) = (
        (2 * keys.len()).next_power_of_two() - 1,
        part_len(keys.len(), threads),
    );
    reserve(16 * (mask + 1) + 4 * keys.len())?;
    let words = Vec::from_iter(vec![0; 2 * (mask + 1)].into_iter().map(AtomicU64::new));
    let (slots, mut places) = (words.as_chunks::<2>().0, vec![0_u32; keys.len()]);
    let repeats = parallel::map(
        (0..).step_by(len).zip(places.chunks_mut(len)),
        |(start, places)| {
            let mut repeats = 0;
            for (row, place) in (start..).zip(places) {
                if let Some(&ahead) = keys.get(row + PREFETCHED_KEYS) {
                    prefetch(slots.as_ptr().addr() + 16 * (home_slot(ahead) & mask));
                }
                let (key, mut at) = (keys[row], home_slot(keys[row]) & mask);
                loop {
                    let [held, first] = &slots[at];
                    match first.compare_exchange(0, row as u64 + 1, Relaxed, Relaxed) {
                        Ok(_) => held.store(key, Relaxed),
                        // The slot's key may not have been stored yet, but its row's is there.
                        Err(other) if keys[other as usize - 1] == key => {
                            first.fetch_min(row as u64 + 1, Relaxed);
                            repeats += 1;
                        }
                        Err(_) => {
                            at = (at + 1) & mask;
                            continue;
                        }
                    }
                    break *place = at as u32;
                }
            }
            repeats
        },
    );
    let distinct = keys.len() - repeats.into_iter().sum::<usize>();
    let mut numbers = Vec::from_iter(0..keys.len() as u32);
    if distinct < keys.len() {
        let firsts = map_values(&places, threads, |at| {
            slots[at as usize][1].load(Relaxed) as u32 - 1
        });
        // For a row that is the first with its key, how many such rows come before it.
        let mut count = 0;
        for (row, (number, &first)) in (0..).zip(numbers.iter_mut().zip(&firsts)) {
            (*number, count) = (count, count + u32::from(first == row));
        }
        numbers = map_values(&firsts, threads, |first| numbers[first as usize]);
        parallel::map(
            places.chunks(len).zip(numbers.chunks(len)),
            |(places, numbers)| {
                for (&at, &number) in places.iter().zip(numbers) {
                    slots[at as usize][1].store(u64::from(number) + 1, Relaxed);
                }
            },
        );
    }
    let words = Vec::from_iter(words.into_iter().map(AtomicU64::into_inner));
    Ok((Table::new(Type::U64, words), numbers, distinct))
}

fn number_in_turn<E>(keys: &[u64], reserve: Reserve<'_, E>) -> Result<(Table, Vec<u32>, usize), E> {
    /// Many rows may have few keys, so a table starts no larger than this and grows.
    const MAX_FIRST_SLOTS: usize = 1 << 19;
    fn slot_of(slots: &mut [[u64; 2]], key: u64) -> &mut [u64; 2] {
        let mask = slots.len() - 1;
        let mut at = home_slot(key) & mask;
        while slots[at][1] != 0 && slots[at][0] != key {
            at = (at + 1) & mask;
        }
        &mut slots[at]
    }
    let allocate = |len: usize| reserve(16 * len).map(|()| vec![[0; 2]; len]);
    let mut slots = allocate(
        (2 * keys.len() + 1)
            .next_power_of_two()
            .min(MAX_FIRST_SLOTS),
    )?;
    let (mut numbers, mut distinct) = (Vec::with_capacity(keys.len()), 0);
    for (row, &key) in keys.iter().enumerate() {
        if let Some(&ahead) = keys.get(row + PREFETCHED_KEYS) {
            prefetch(slots.as_ptr().addr() + 16 * (home_slot(ahead) & (slots.len() - 1)));
        }
        if 2 * distinct >= slots.len() {
            // As large as it will need to be if new keys go on coming at this rate.
            let expected = distinct as u64 * keys.len() as u64 / row as u64;
            let len = (2 * expected as usize + 1).next_power_of_two();
            let larger = allocate(len.max(2 * slots.len()))?;
            for slot in std::mem::replace(&mut slots, larger) {
                if slot[1] != 0 {
                    *slot_of(&mut slots, slot[0]) = slot;
                }
            }
        }
        let slot = slot_of(&mut slots, key);
        if slot[1] == 0 {
            distinct += 1;
            *slot = [key, distinct as u64];
        }
        numbers.push(slot[1] as u32 - 1);
    }
    Ok((Table::new(Type::U64, slots), numbers, distinct))
}

/// Where each number's positions begin, if any has several, and the positions in the order of their
/// numbers, if that is not their own. Those of one number keep their order.
pub(super) fn arrange(
    numbers: &[u32],
    distinct: usize,
    threads: usize,
) -> (Option<Vec<u32>>, Option<Vec<u32>>) {
    let (is_unique, is_sorted) = (distinct == numbers.len(), numbers.is_sorted());
    let len = part_len(numbers.len(), threads);
    if is_unique && is_sorted {
        return (None, None);
    }
    if is_unique {
        let order = Vec::from_iter(vec![0; numbers.len()].into_iter().map(AtomicU32::new));
        parallel::map(
            (0..).step_by(len).zip(numbers.chunks(len)),
            |(start, numbers)| {
                (start..)
                    .zip(numbers)
                    .for_each(|(at, &number)| order[number as usize].store(at, Relaxed));
            },
        );
        return (
            None,
            Some(order.into_iter().map(AtomicU32::into_inner).collect()),
        );
    }
    // Each thread has a range of the numbers, and passes over the others. Few numbers are quicker for one.
    let width = part_len(distinct, if is_sorted { 1 } else { threads });
    let mut starts = vec![0_u32; distinct + 1];
    // Each entry is first a count, and then where its number's positions begin.
    let totals = parallel::map(
        (0..)
            .step_by(width)
            .zip(starts[..distinct].chunks_mut(width)),
        |(least, counts)| {
            for_each_within(numbers, least, counts.len(), |_, own| counts[own] += 1);
            counts.iter().sum::<u32>()
        },
    );
    let mut order = vec![0; if is_sorted { 0 } else { numbers.len() }];
    let (mut rest, mut before, mut parts) = (&mut order[..], 0, Vec::new());
    for ((least, counts), total) in (0..)
        .step_by(width)
        .zip(starts[..distinct].chunks_mut(width))
        .zip(totals)
    {
        parts.push((least, counts, before, rest.split_off_mut(..total as usize)));
        before += total;
    }
    parallel::map(parts, |(least, starts, before, order)| {
        let mut total = before;
        for start in &mut *starts {
            (*start, total) = (total, total + *start);
        }
        if let Some(order) = order {
            let mut next = starts.to_vec();
            for_each_within(numbers, least, next.len(), |at, own| {
                order[(next[own] - before) as usize] = at;
                next[own] += 1;
            });
        }
    });
    starts[distinct] = numbers.len() as u32;
    (Some(starts), (!is_sorted).then_some(order))
}

/// Calls `f` with the position of each number from `least` on, up to `len` of them, and with its distance from that.
#[inline(always)]
fn for_each_within(numbers: &[u32], least: u32, len: usize, mut f: impl FnMut(u32, usize)) {
    for (start, block) in (0..).step_by(64).zip(numbers.chunks(64)) {
        let is_within = |(at, number): (usize, &u32)| {
            u64::from((number.wrapping_sub(least) as usize) < len) << at
        };
        // As a mask, since a branch for each number would be mispredicted.
        let mut left = block
            .iter()
            .enumerate()
            .map(is_within)
            .fold(0, |all, bit| all | bit);
        while left != 0 {
            let at = left.trailing_zeros();
            f(start + at, (block[at as usize] - least) as usize);
            left &= left - 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::{find, mix};

    const ROWS: u64 = 300_000;

    #[test]
    fn threads_change_nothing_in_an_index() {
        let unlimited: Reserve<'_, ()> = &|_| Ok(());
        for distinct in [ROWS, 270_000, 140_000, 9] {
            let dense = Vec::from_iter((0..ROWS).map(|row| row * 7919 % ROWS % distinct * 3));
            let sparse = Vec::from_iter(dense.iter().map(|&key| mix(key)));
            let [alone, together] = [1, 4].map(|threads| {
                let (_, packed, _) =
                    pack(vec![dense.clone(), sparse.clone()], threads, unlimited).unwrap();
                let (_, ranks, _) = rank(&dense, 3 * distinct as usize, threads);
                let (table, numbers, count) = number(&sparse, threads, unlimited).unwrap();
                let found = sparse
                    .iter()
                    .map(|&key| find(table.slots(), home_slot(key), key));
                assert!(found.eq(numbers.iter().copied()) && count as u64 == distinct);
                (
                    packed,
                    arrange(&ranks, count, threads),
                    arrange(&numbers, count, threads),
                )
            });
            assert!(alone == together, "{distinct} keys");
        }
    }
}
