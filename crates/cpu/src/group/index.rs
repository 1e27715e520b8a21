//! Finds the group of each row, and adds those that are new.
//!
//! While the keys seen so far span a small range, the index is an array with a cell for each
//! possible key. Otherwise it is a hash table. The choice is made again whenever the index is
//! outgrown, so its cost is spread over the groups that came since.

use manylane_kernel::Groups;
use manylane_kernel::table::{mix, prefetch};

use crate::Isa;
use crate::layout::{MAX_TILE_ROWS, Mask};

/// An array of this many cells is used for however few groups: it fits an L2 cache.
const CACHED_CELLS: u64 = 1 << 18;

/// A larger array has at most this many cells for each group, which is twice a hash table's size.
const CELLS_PER_GROUP: u64 = 16;

/// From this size on, groups are asked for ahead of the folds. Below it they are in cache already.
const PREFETCHED_BYTES: usize = 1 << 19;

/// The values that a key word may have in an array: `len` of them from `least` on, wrapping.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct KeyRange {
    least: u64,
    len: u64,
}

pub(super) enum GroupIndex {
    /// The number of each key's group, or zero. A last cell stands for all keys outside the spans.
    Array {
        spans: Vec<KeyRange>,
        cells: Vec<u32>,
    },
    /// Each slot is the high half of a hash and then a group's number, or zero. At most half are
    /// taken, and their count is a power of two.
    Hash { slots: Vec<u64> },
}

impl Default for GroupIndex {
    fn default() -> Self {
        Self::Hash { slots: Vec::new() }
    }
}

impl GroupIndex {
    pub fn len_bytes(&self) -> usize {
        match self {
            Self::Array { cells, .. } => 4 * cells.len(),
            Self::Hash { slots } => 8 * slots.len(),
        }
    }

    /// An index of no groups, with this one's slots if it is a hash table.
    pub fn emptied(&mut self) -> Self {
        match std::mem::take(self) {
            Self::Hash { mut slots } => {
                slots.fill(0);
                Self::Hash { slots }
            }
            Self::Array { .. } => Self::default(),
        }
    }

    /// Writes each row's group to `numbers`, which are zero. They stay so for dropped rows.
    pub fn number(
        &mut self,
        isa: Isa,
        groups: &mut Groups,
        keys: &[&[u64]],
        alive: &Mask,
        numbers: &mut [u32],
    ) {
        loop {
            let is_done = match self {
                Self::Array { spans, cells } => {
                    in_array(isa, spans, cells, groups, keys, alive, numbers)
                }
                Self::Hash { slots } if slots_for(groups.len()) > slots.len() => false,
                Self::Hash { slots } => {
                    let search = match keys.len() {
                        1 => in_hash::<1>,
                        2 => in_hash::<2>,
                        3 => in_hash::<3>,
                        _ => in_hash::<0>,
                    };
                    search(isa, slots, groups, keys, alive, numbers);
                    true
                }
            };
            if is_done {
                break;
            }
            self.grow(groups, keys, alive);
        }
        if 8 * groups.words.len() > PREFETCHED_BYTES {
            let (start, stride) = (groups.words.as_ptr().addr(), 8 * groups.stride);
            for &number in &*numbers {
                prefetch(start + (number as usize + 1) * stride - 1);
            }
        }
    }

    /// Makes room for the keys of the rows that are `alive`.
    #[cold]
    fn grow(&mut self, groups: &Groups, keys: &[&[u64]], alive: &Mask) {
        let known = || (0..).zip(groups.iter()).skip(1);
        let most_cells = CACHED_CELLS.max(CELLS_PER_GROUP * groups.len() as u64);
        let mut spans = Vec::new();
        let len = keys.iter().enumerate().try_fold(1_u64, |len, (word, key)| {
            let values = known().map(|(_, group)| group[word]);
            let values = values.chain(set_bits(alive).map(|row| key[row]));
            let old = match &*self {
                Self::Array { spans, .. } => Some(spans[word]),
                Self::Hash { .. } => None,
            };
            spans.push(span(values, old, most_cells.min(1 << 31) / len)?);
            Some(len * spans[word].len)
        });
        let old = std::mem::take(self);
        *self = if let Some(len) = len {
            drop(old);
            let mut cells = vec![0; len as usize + 1];
            for (number, group) in known() {
                let digits = spans.iter().zip(group);
                let cell = digits.fold(0, |at, (s, word)| at * s.len + word.wrapping_sub(s.least));
                cells[cell as usize] = number;
            }
            Self::Array { spans, cells }
        } else {
            let len = (3 * slots_for(groups.len()) / 2).next_power_of_two();
            let mut slots = vec![0; len];
            let put = |slot: u64| {
                let mut at = home(slot, len);
                while slots[at] != 0 {
                    at = (at + 1) & (len - 1);
                }
                slots[at] = slot;
            };
            let slot = |(number, group): (u32, &[u64])| {
                let hash = group[..keys.len()]
                    .iter()
                    .fold(0, |hash, word| mix(hash ^ word));
                hash >> 32 << 32 | u64::from(number)
            };
            match old {
                // In the order of their hashes, so both tables are read from start to end.
                Self::Hash { slots: old } => old.into_iter().filter(|&s| s != 0).for_each(put),
                Self::Array { .. } => known().map(slot).for_each(put),
            }
            Self::Hash { slots }
        };
    }
}

/// The fewest slots for so many groups and those of one more tile. A table that fits the cache is
/// kept sparser, since each collision is a mispredicted branch.
fn slots_for(groups: usize) -> usize {
    const SPARSE_SLOTS: usize = 1 << 15;
    (2 * (groups + MAX_TILE_ROWS)).max(SPARSE_SLOTS.min(8 * groups))
}

/// A span of at most `most` values that holds `values`. One that outgrows `old` at least doubles.
fn span(values: impl Iterator<Item = u64>, old: Option<KeyRange>, most: u64) -> Option<KeyRange> {
    // As signed numbers, so that small negative ones lie beside small positive ones.
    let (mut least, mut greatest) = (i64::MAX, i64::MIN);
    for value in values {
        (least, greatest) = (least.min(value as i64), greatest.max(value as i64));
        if greatest.abs_diff(least) >= most {
            return None;
        }
    }
    let (least, needed) = (least as u64, greatest.abs_diff(least).saturating_add(1));
    let span = match old {
        None => KeyRange { least, len: needed },
        Some(old) if least.wrapping_sub(old.least).saturating_add(needed) <= old.len => old,
        Some(old) => {
            let len = needed.max(2 * old.len);
            let grows_down = (least.wrapping_sub(old.least) as i64) < 0;
            let least = least.wrapping_sub(if grows_down { len - needed } else { 0 });
            KeyRange { least, len }
        }
    };
    (span.len <= most).then_some(span)
}

#[inline(always)]
fn set_bits(mask: &Mask) -> impl Iterator<Item = usize> {
    mask.iter().enumerate().flat_map(|(index, &word)| {
        let rest = |&word: &u64| Some(word & (word - 1)).filter(|&rest| rest != 0);
        std::iter::successors((word != 0).then_some(word), rest)
            .map(move |word| index * 64 + word.trailing_zeros() as usize)
    })
}

/// Appends a group with the key of `row`, and gives its number.
#[inline(always)]
fn append(groups: &mut Groups, keys: &[&[u64]], row: usize, count: &mut u32) -> u32 {
    let start = groups.words.len();
    groups.words.resize(start + groups.stride, 0);
    for (word, key) in groups.words[start..].iter_mut().zip(keys) {
        *word = key[row];
    }
    *count += 1;
    *count - 1
}

/// Returns whether every key lay within the spans.
fn in_array(
    isa: Isa,
    spans: &[KeyRange],
    cells: &mut [u32],
    groups: &mut Groups,
    keys: &[&[u64]],
    alive: &Mask,
    numbers: &mut [u32],
) -> bool {
    let outside = cells.len() as u32 - 1;
    let mut places = [0_u32; MAX_TILE_ROWS];
    let places = &mut places[..numbers.len()];
    isa.run_into(
        places,
        #[inline(always)]
        |places| {
            for (span, key) in spans.iter().zip(keys) {
                for (place, word) in places.iter_mut().zip(*key) {
                    let digit = word.wrapping_sub(span.least);
                    let next = place
                        .wrapping_mul(span.len as u32)
                        .wrapping_add(digit as u32);
                    let is_inside = (digit < span.len) & (*place != outside);
                    *place = if is_inside { next } else { outside };
                }
            }
        },
    );
    let mut count = groups.len() as u32;
    for (index, &word) in alive.iter().enumerate().take(numbers.len().div_ceil(64)) {
        let rows = index * 64..numbers.len().min(index * 64 + 64);
        let (numbers, places) = (&mut numbers[rows.clone()], &places[rows.clone()]);
        let mut any_new = false;
        for (number, &place) in numbers.iter_mut().zip(places) {
            // SAFETY: a place is below the product of the spans' lengths, or else `outside`, the last cell.
            *number = unsafe { *cells.get_unchecked(place as usize) };
            any_new |= *number == 0;
        }
        let mut dropped = !word & u64::MAX >> (64 - rows.len());
        while dropped != 0 {
            numbers[dropped.trailing_zeros() as usize] = 0;
            dropped &= dropped - 1;
        }
        let mut left = if any_new { word } else { 0 };
        while left != 0 {
            let row = left.trailing_zeros() as usize;
            left &= left - 1;
            let cell = &mut cells[places[row] as usize];
            if *cell == 0 {
                if places[row] == outside {
                    return false;
                }
                *cell = append(groups, keys, rows.start + row, &mut count);
            }
            numbers[row] = *cell;
        }
    }
    true
}

#[inline(always)]
fn home(hash: u64, slots: usize) -> usize {
    (hash >> (64 - slots.ilog2())) as usize
}

/// `WORDS` is the number of keys, or zero for any number.
fn in_hash<const WORDS: usize>(
    isa: Isa,
    slots: &mut [u64],
    groups: &mut Groups,
    keys: &[&[u64]],
    alive: &Mask,
    numbers: &mut [u32],
) {
    let keys = if WORDS == 0 { keys } else { &keys[..WORDS] };
    let mut hashes = [0_u64; MAX_TILE_ROWS];
    let hashes = &mut hashes[..numbers.len()];
    isa.run_into(
        hashes,
        #[inline(always)]
        |hashes| {
            for key in keys {
                for (hash, word) in hashes.iter_mut().zip(*key) {
                    *hash = mix(*hash ^ word);
                }
            }
        },
    );
    let (len, stride) = (slots.len(), groups.stride);
    if 8 * len > PREFETCHED_BYTES {
        for &hash in &*hashes {
            prefetch(slots.as_ptr().addr() + 8 * home(hash, len));
        }
        for &hash in &*hashes {
            let number = slots[home(hash, len)] as u32 as usize;
            prefetch(groups.words.as_ptr().addr() + 8 * stride * number);
        }
    }
    let mut count = groups.len() as u32;
    for (index, &word) in alive.iter().enumerate() {
        let mut left = word;
        while left != 0 {
            let row = index * 64 + left.trailing_zeros() as usize;
            left &= left - 1;
            let hash = hashes[row];
            let mut at = home(hash, len);
            numbers[row] = loop {
                let (slot, number) = (slots[at], slots[at] as u32);
                if slot == 0 {
                    let number = append(groups, keys, row, &mut count);
                    slots[at] = hash >> 32 << 32 | u64::from(number);
                    break number;
                }
                if (slot ^ hash) >> 32 == 0 {
                    let held = &groups.words[number as usize * stride..][..keys.len()];
                    if held.iter().zip(keys).all(|(&held, key)| held == key[row]) {
                        break number;
                    }
                }
                at = (at + 1) & (len - 1);
            };
        }
    }
}
