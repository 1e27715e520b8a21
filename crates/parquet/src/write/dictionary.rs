//! The dictionary of a column chunk, and the sample that says whether to build one.

use std::hash::BuildHasher;

use arrow::array::{Array, BinaryViewArray, MAX_INLINE_VIEW_LEN};
use foldhash::fast::FixedState;
use manylane_cpu::wide;
use manylane_kernel::table::mix;

use super::bounds::{self, Bounds};
use super::values::{PageValues, Part};

/// The sample has the values whose hash starts with so many zeros. So it has all rows of a value or none, and counts
/// distinct values alike whether they come in runs, in cycles or at random.
const SAMPLE_BITS: u32 = 6;

/// Fewer values are not worth a sample.
const MIN_SAMPLED: usize = 1 << 13;

const EMPTY: u32 = u32::MAX;

/// The values that have a bit each in one word.
const BLOCK: usize = 64;

/// A bit for each of at most [`BLOCK`] `truths`. A list of their indices would be slower, since some processors hold back
/// each load until they know the address of the store before it.
#[inline(always)]
fn mask(truths: impl Iterator<Item = bool>) -> u64 {
    truths
        .enumerate()
        .fold(0, |all, (at, truth)| all | u64::from(truth) << at)
}

#[inline(always)]
fn set_bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let at = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(at)
    })
}

/// Adds the hash and the length of those values that belong in the sample.
#[inline(always)]
fn draw(hashes: &[u64], len_bytes: impl Fn(usize) -> usize, sample: &mut Vec<(u64, usize)>) {
    for (start, block) in (0..).step_by(BLOCK).zip(hashes.chunks(BLOCK)) {
        let is_drawn = wide::run(
            #[inline(always)]
            || mask(block.iter().map(|hash| hash >> (64 - SAMPLE_BITS) == 0)),
        );
        for at in set_bits(is_drawn) {
            if sample.last().is_none_or(|last| last.0 != block[at]) {
                sample.push((block[at], len_bytes(start + at)));
            }
        }
    }
}

/// Whether the chunk that starts with `pages` should have a dictionary of up to `most_bytes`. It may have no other pages.
pub(super) fn is_worth_trying(
    pages: &[PageValues],
    width: Option<usize>,
    most_bytes: usize,
    is_all: bool,
) -> bool {
    let (mut sample, mut count, mut coded) = (Vec::new(), 0, 0);
    for part in pages.iter().flat_map(|page| &page.parts) {
        let (hashes, views) = match (part, width) {
            (Part::Words(words), Some(4)) => (
                wide::map(words.typed_data(), |it: u32| mix(it.into())),
                &[][..],
            ),
            (Part::Words(words), _) => (wide::map(words.typed_data(), mix), &[][..]),
            (Part::Strings(strings), _) => {
                let views = strings.views().iter().enumerate();
                (
                    views
                        .map(|(row, &view)| mix(hash(strings, row, view)))
                        .collect(),
                    &strings.views()[..],
                )
            }
            (Part::Coded(keys, _), _) => {
                coded += keys.len();
                continue;
            }
        };
        count += hashes.len();
        draw(
            &hashes,
            |row| width.unwrap_or_else(|| 4 + views[row] as u32 as usize),
            &mut sample,
        );
    }
    if count < MIN_SAMPLED.max(coded) {
        return true;
    }
    sample.sort_unstable();
    sample.dedup();
    let entries = sample.len().max(1) << SAMPLE_BITS;
    let entry_bytes = sample.iter().map(|it| it.1).sum::<usize>() << SAMPLE_BITS;
    let code_bytes = count * (entries.ilog2() as usize + 1) / 8;
    let plain_bytes = entry_bytes as f64 * count as f64 / entries as f64;
    // Values that have not repeated yet may still do so, if the dictionary has room to wait for that.
    sample.is_empty()
        || ((entry_bytes + code_bytes) as f64) < 0.9 * plain_bytes
        || !is_all && entry_bytes < most_bytes / 10 * 9
}

/// The first slot to look at for `key`, in its low bits.
#[inline(always)]
fn home(key: u64) -> usize {
    (mix(key) >> 32) as usize
}

#[inline(always)]
fn short_key(view: u128) -> u64 {
    view as u64 ^ mix((view >> 64) as u64)
}

#[inline(always)]
fn hash(strings: &BinaryViewArray, row: usize, view: u128) -> u64 {
    match view as u32 <= MAX_INLINE_VIEW_LEN {
        true => short_key(view),
        false => FixedState::default().hash_one(strings.value(row)),
    }
}

/// A hash table with linear probing, from values to their codes in the order of first use. It has only values of rows,
/// so nothing that a filter has dropped reaches the file by way of the input's dictionary.
#[derive(Debug)]
pub(super) struct Dictionary {
    /// The entries in `PLAIN`.
    pub page: Vec<u8>,
    /// It takes no other page once its own has so many bytes, and no page that would double that.
    most_bytes: usize,
    is_full: bool,
    /// For each entry, a number itself or the hash of a string.
    keys: Vec<u64>,
    /// For each string, its view if it is short, and where it starts in `page`.
    strings: Vec<(u128, usize)>,
    /// Codes. At most an eighth are taken while they fit the cache, and then a quarter.
    slots: Vec<u32>,
    /// The last entries that the input had, and the code of each that has been used.
    translated: Option<(BinaryViewArray, Vec<u32>)>,
}

impl Dictionary {
    pub(super) fn new(most_bytes: usize) -> Self {
        Self {
            page: Vec::new(),
            most_bytes,
            is_full: false,
            keys: Vec::new(),
            strings: Vec::new(),
            slots: vec![EMPTY; 256],
            translated: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    /// The code with this `key` of which `is_equal` holds, or else the slot where it belongs.
    #[inline(always)]
    fn search(&self, key: u64, is_equal: impl Fn(usize) -> bool) -> Result<u32, usize> {
        let mut at = home(key);
        loop {
            at &= self.slots.len() - 1;
            let code = self.slots[at];
            match self.keys.get(code as usize) {
                Some(&known) if known == key && is_equal(code as usize) => return Ok(code),
                Some(_) => at += 1,
                None => return Err(at),
            }
        }
    }

    #[inline(always)]
    fn add(&mut self, slot: usize, key: u64) -> u32 {
        let code = self.keys.len() as u32;
        self.keys.push(key);
        self.slots[slot] = code;
        if self.keys.len() * if self.slots.len() < 1 << 17 { 8 } else { 4 } > self.slots.len() {
            self.grow();
        }
        code
    }

    #[cold]
    fn grow(&mut self) {
        self.slots = vec![EMPTY; 4 * self.slots.len()];
        for (code, &key) in self.keys.iter().enumerate() {
            if let Err(slot) = self.search(key, |_| false) {
                self.slots[slot] = code as u32;
            }
        }
    }

    /// Appends the codes of `values`. Most are in the first slot that is looked at for their `key`, where `is_entry` knows
    /// them, so that is tried for a block without any branch. The others are left to `add`, with their index.
    #[inline(always)]
    fn add_all<T: Copy>(
        &mut self,
        values: &[T],
        codes: &mut Vec<u32>,
        (key, is_entry): (impl Fn(T) -> u64, impl Fn(&Self, usize, T) -> bool),
        add: impl Fn(&mut Self, usize) -> u32,
    ) {
        let first = usize::from(self.keys.is_empty()).min(values.len());
        codes.extend((0..first).map(|index| add(self, index)));
        let mut found = [0; BLOCK];
        for (start, block) in (first..).step_by(BLOCK).zip(values[first..].chunks(BLOCK)) {
            let (last_slot, last_code) = (self.slots.len() - 1, self.len() as u32 - 1);
            for (code, &value) in found.iter_mut().zip(block) {
                *code = self.slots[home(key(value)) & last_slot].min(last_code);
            }
            let is_missed = |(&code, &value): (&u32, &T)| !is_entry(self, code as usize, value);
            for at in set_bits(mask(found.iter().zip(block).map(is_missed))) {
                found[at] = add(self, start + at);
            }
            codes.extend_from_slice(&found[..block.len()]);
        }
    }

    fn add_words<T: bytemuck::Pod + Into<u64>>(&mut self, words: &[T], codes: &mut Vec<u32>) {
        let is_entry = |own: &Self, code: usize, word: T| own.keys[code] == word.into();
        self.add_all(words, codes, (T::into, is_entry), |own, index| {
            let word = words[index];
            own.search(word.into(), |_| true).unwrap_or_else(|slot| {
                own.page.extend_from_slice(bytemuck::bytes_of(&word));
                own.add(slot, word.into())
            })
        });
    }

    fn string(&self, code: usize) -> &[u8] {
        let (view, start) = self.strings[code];
        &self.page[start..][..view as u32 as usize]
    }

    #[inline(always)]
    fn add_string(&mut self, strings: &BinaryViewArray, row: usize, view: u128) -> u32 {
        let key = hash(strings, row, view);
        let found = match view as u32 <= MAX_INLINE_VIEW_LEN {
            true => self.search(key, |code| self.strings[code].0 == view),
            false => self.search(key, |code| self.string(code) == strings.value(row)),
        };
        found.unwrap_or_else(|slot| {
            self.is_full |= !self.keys.is_empty() && self.page.len() / 2 > self.most_bytes;
            if self.is_full {
                return 0;
            }
            self.page.extend((view as u32).to_le_bytes());
            self.strings.push((view, self.page.len()));
            self.page.extend_from_slice(strings.value(row));
            self.add(slot, key)
        })
    }

    /// The code of each value of `page`, whose numbers take `width` bytes. Absent from the first page on that it has no room for.
    pub(super) fn codes(&mut self, page: &PageValues, width: Option<usize>) -> Option<Vec<u32>> {
        let before = (self.len(), self.page.len());
        self.is_full |= self.page.len() > self.most_bytes;
        let codes = (!self.is_full).then(|| self.add_page(page, width));
        if self.is_full {
            self.keys.truncate(before.0);
            self.page.truncate(before.1);
        }
        codes.filter(|_| !self.is_full)
    }

    fn add_page(&mut self, page: &PageValues, width: Option<usize>) -> Vec<u32> {
        let mut codes = Vec::with_capacity(page.rows);
        for part in &page.parts {
            match (part, width) {
                (Part::Words(words), Some(4)) => {
                    self.add_words::<u32>(words.typed_data(), &mut codes)
                }
                (Part::Words(words), _) => self.add_words::<u64>(words.typed_data(), &mut codes),
                (Part::Strings(strings), _) => {
                    let views = strings.views();
                    let is_entry = |own: &Self, code: usize, view: u128| {
                        (own.strings[code].0 == view) & (view as u32 <= MAX_INLINE_VIEW_LEN)
                    };
                    let add = |own: &mut Self, row| own.add_string(strings, row, views[row]);
                    self.add_all(views, &mut codes, (short_key, is_entry), add);
                }
                (Part::Coded(keys, entries), _) => {
                    let known = self.translated.take();
                    let known =
                        known.filter(|(known, _)| known.to_data().ptr_eq(&entries.to_data()));
                    let mut known = known.map_or_else(|| vec![EMPTY; entries.len()], |it| it.1);
                    let start = codes.len();
                    codes.extend(keys.iter().map(|&key| known[key as usize]));
                    if !wide::all(&codes[start..], |code| code != EMPTY) {
                        let rows = codes[start..]
                            .iter_mut()
                            .zip(keys.iter().map(|&key| key as usize));
                        for (code, key) in rows.filter(|(code, _)| **code == EMPTY) {
                            if known[key] == EMPTY {
                                known[key] = self.add_string(entries, key, entries.views()[key]);
                            }
                            *code = known[key];
                        }
                    }
                    self.translated = Some((entries.clone(), known));
                }
            }
        }
        codes
    }

    /// The bounds of the strings that have these `codes`, and the sum of their lengths.
    pub(super) fn measure(&self, codes: &[u32], key_bytes: usize) -> (Option<Bounds>, usize) {
        let len_bytes = codes
            .iter()
            .map(|&code| self.strings[code as usize].0 as u32 as usize)
            .sum();
        let mut used = vec![0; self.len().div_ceil(BLOCK)];
        match &mut used[..] {
            [only] => {
                *only = wide::run(
                    #[inline(always)]
                    || {
                        codes
                            .iter()
                            .fold(0, |all, code| all | 1_u64.wrapping_shl(*code))
                    },
                );
            }
            used => {
                for run in codes.chunk_by(|a, b| a == b) {
                    used[run[0] as usize / BLOCK] |= 1 << (run[0] as usize % BLOCK);
                }
            }
        }
        let used = (used.iter().enumerate())
            .flat_map(|(index, &word)| set_bits(word).map(move |at| index * BLOCK + at));
        (
            bounds::of_strings(used.map(|code| self.string(code)), key_bytes),
            len_bytes,
        )
    }
}
