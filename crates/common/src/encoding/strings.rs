//! Dictionary encoding of strings: zero is NULL, and each new string gets the next code.
//!
//! A kernel never sees a string. Where one is a key, the kernel gets its code.

use std::hash::BuildHasher;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, MAX_INLINE_VIEW_LEN, StringViewArray, downcast_dictionary_array,
};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::{
    ArrowNativeType, BinaryViewType, ByteViewType, DataType, StringViewType,
};
use datafusion::common::{Result, resources_err};
use foldhash::fast::FixedState;
use manylane_cpu::wide;
use manylane_kernel::NOT_FOUND;
use manylane_kernel::table::{mix, prefetch};

use super::{PerDictionary, by_key, decode};

/// A table of up to this many slots is in cache.
const SPARSE_SLOTS: usize = 1 << 16;

/// An array of its strings starts another buffer after so many bytes.
const BUFFER_BYTES: usize = 4 << 20;

/// A hash table, with linear probing, from strings to their codes.
#[derive(Debug)]
pub struct StringDictionary {
    /// For each code, Arrow's view of a short string, or the length and the start of a long one.
    heads: Vec<u128>,
    /// Where each code's string ends in `text`.
    ends: Vec<usize>,
    text: String,
    /// The high half of a hash and then a code, or zero. At most an eighth are taken while the table
    /// is small, which keeps the branches of a search predictable, and then at most half.
    slots: Vec<u64>,
}

impl Default for StringDictionary {
    fn default() -> Self {
        Self {
            heads: vec![0],
            ends: vec![0],
            text: String::new(),
            slots: vec![0; 256],
        }
    }
}

/// One string of an array, ready to be looked for.
struct LookupKey<'a> {
    head: u128,
    /// All of a string that its head does not hold.
    long: Option<&'a str>,
    hash: u64,
    row: usize,
    is_null: bool,
}

impl<'a> LookupKey<'a> {
    #[inline(always)]
    fn new(array: &'a StringViewArray, row: usize, view: u128) -> Self {
        if view as u32 <= MAX_INLINE_VIEW_LEN {
            return Self {
                head: view,
                long: None,
                row,
                is_null: false,
                hash: mix(view as u64 ^ mix((view >> 64) as u64)),
            };
        }
        let text = array.value(row);
        Self {
            head: u128::from(view as u64),
            long: Some(text),
            row,
            is_null: false,
            hash: FixedState::default().hash_one(text.as_bytes()),
        }
    }
}

impl StringDictionary {
    /// The number of strings, without NULL.
    #[inline]
    pub fn len(&self) -> usize {
        self.heads.len() - 1
    }

    /// Whether it has no string.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The memory that it has allocated.
    pub fn len_bytes(&self) -> usize {
        24 * self.heads.capacity() + self.text.capacity() + 8 * self.slots.len()
    }

    #[inline]
    fn bytes(&self, code: u32) -> &[u8] {
        let code = code as usize;
        &self.text.as_bytes()[self.ends[code.saturating_sub(1)]..self.ends[code]]
    }

    /// The strings that have these codes.
    pub fn array(&self, codes: &[u32]) -> ArrayRef {
        let (mut bytes, mut buffers) = (Vec::new(), Vec::new());
        let view = |&code: &u32| {
            let head = self.heads[code as usize];
            if head as u32 <= MAX_INLINE_VIEW_LEN {
                return head;
            }
            if bytes.is_empty() {
                bytes.reserve(
                    (codes.len() * self.text.len().div_ceil(self.len())).min(BUFFER_BYTES),
                );
            }
            let place = (bytes.len() as u128) << 96 | (buffers.len() as u128) << 64;
            bytes.extend_from_slice(self.bytes(code));
            if bytes.len() >= BUFFER_BYTES {
                buffers.push(Buffer::from_vec(std::mem::take(&mut bytes)));
            }
            head | place
        };
        let views = Vec::from_iter(codes.iter().map(view)).into();
        buffers.push(Buffer::from_vec(bytes));
        let nulls = codes
            .contains(&0)
            .then(|| codes.iter().map(|&code| code != 0).collect());
        // SAFETY: each head is that of a string, and a long one is given the place that its text was copied to.
        Arc::new(unsafe { StringViewArray::new_unchecked(views, buffers, nulls) })
    }

    /// The code of each row of `array`. New strings are added. `cache` keeps the codes of a dictionary array's values.
    pub fn insert(
        &mut self,
        array: &ArrayRef,
        cache: &mut PerDictionary<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        if self.len() + 4 * array.len() >= 1 << 31 {
            return resources_err!("a key has more than 2,000 million distinct strings");
        }
        codes(array, cache, |views| {
            let mut codes = Vec::with_capacity(views.len());
            for_each_block(views, |block| {
                self.prefetch(block);
                codes.extend(block.iter().map(|key| match self.search(key) {
                    Ok(code) => code,
                    Err(slot) => self.add(slot, key, views.value(key.row)),
                }));
            });
            codes
        })
    }

    /// Adds the values of a dictionary. Returns whether their codes are 1, 2, 3 and so on.
    pub fn follows(
        &mut self,
        values: &ArrayRef,
        cache: &mut PerDictionary<Vec<u32>>,
    ) -> Result<bool> {
        let with_null = || Ok([self.insert(values, &mut Default::default())?, vec![0]].concat());
        let codes = &cache.get(values, with_null)?[..values.len()];
        Ok(is_counting(codes))
    }

    /// The code of each row of `array`, or [`NOT_FOUND`].
    pub fn find(&self, array: &ArrayRef, cache: &mut PerDictionary<Vec<u32>>) -> Result<Vec<u32>> {
        codes(array, cache, |views| {
            let mut codes = Vec::with_capacity(views.len());
            for_each_block(views, |block| {
                self.prefetch(block);
                codes.extend(
                    block
                        .iter()
                        .map(|key| self.search(key).unwrap_or(NOT_FOUND)),
                );
            });
            codes
        })
    }

    /// Group prefetching: asks for all that the searches for `block` will read, one level of indirection at a time.
    #[inline(always)]
    fn prefetch(&self, block: &[LookupKey<'_>]) {
        if self.slots.len() <= SPARSE_SLOTS {
            return;
        }
        let slot =
            |key: &LookupKey<'_>| &self.slots[(key.hash >> 32) as usize & (self.slots.len() - 1)];
        block
            .iter()
            .for_each(|key| prefetch(std::ptr::from_ref(slot(key)).addr()));
        let likely = || {
            let alike = block.iter().filter(|key| (slot(key) ^ key.hash) >> 32 == 0);
            alike.map(|key| *slot(key) as u32 as usize)
        };
        for code in likely() {
            prefetch(self.heads.as_ptr().addr() + 16 * code);
            prefetch(self.ends.as_ptr().addr() + 8 * code);
        }
        likely().for_each(|code| {
            prefetch(self.text.as_ptr().addr() + self.ends[code.saturating_sub(1)])
        });
    }

    /// The string's code, or else the slot where it belongs.
    #[inline(always)]
    fn search(&self, key: &LookupKey<'_>) -> Result<u32, usize> {
        if key.is_null {
            return Ok(0);
        }
        let mut at = (key.hash >> 32) as usize;
        loop {
            at &= self.slots.len() - 1;
            let (slot, code) = (self.slots[at], self.slots[at] as u32);
            if slot == 0 {
                return Err(at);
            }
            if (slot ^ key.hash) >> 32 == 0
                && self.heads[code as usize] == key.head
                && key
                    .long
                    .is_none_or(|long| self.bytes(code) == long.as_bytes())
            {
                return Ok(code);
            }
            at += 1;
        }
    }

    #[inline(never)]
    fn add(&mut self, slot: usize, key: &LookupKey<'_>, text: &str) -> u32 {
        let code = self.heads.len();
        self.heads.push(key.head);
        self.text += text;
        self.ends.push(self.text.len());
        self.slots[slot] = key.hash >> 32 << 32 | code as u64;
        let len = self.slots.len();
        if code * if len < SPARSE_SLOTS { 8 } else { 2 } > len {
            for slot in std::mem::replace(&mut self.slots, vec![0; 2 * len]) {
                let mut at = (slot >> 32) as usize;
                while slot != 0 && self.slots[at & (2 * len - 1)] != 0 {
                    at += 1;
                }
                self.slots[at & (2 * len - 1)] |= slot;
            }
        }
        code as u32
    }
}

/// `array`, or a copy of it if it is of views that keep far more bytes alive than they show.
pub fn compact_views(array: &ArrayRef) -> ArrayRef {
    fn compacted<T: ByteViewType>(array: &ArrayRef) -> Option<ArrayRef> {
        /// A batch may start and end in pages that it has little of.
        const SLACK_BYTES_PER_ROW: usize = 64;
        let views = array.as_byte_view_opt::<T>()?;
        let held: usize = views
            .data_buffers()
            .iter()
            .map(|buffer| buffer.capacity())
            .sum();
        let extra = held.checked_sub(SLACK_BYTES_PER_ROW * views.len())?;
        (extra > 4 * views.total_buffer_bytes_used()).then(|| Arc::new(views.gc()) as _)
    }
    (compacted::<StringViewType>(array))
        .or_else(|| compacted::<BinaryViewType>(array))
        .unwrap_or_else(|| array.clone())
}

fn is_counting(codes: &[u32]) -> bool {
    let misses = codes
        .iter()
        .enumerate()
        .map(|(at, &code)| code ^ (at as u32 + 1));
    misses.fold(0, |all, miss| all | miss) == 0
}

fn keys_plus_one(array: &dyn Array) -> Vec<u32> {
    downcast_dictionary_array!(
        array => wide::map(array.keys().values(), |key| key.as_usize() as u32 + 1),
        other => unreachable!("{other} is no dictionary")
    )
}

/// The codes of an array of any string type, given those of views.
fn codes(
    array: &ArrayRef,
    cache: &mut PerDictionary<Vec<u32>>,
    of_views: impl FnOnce(&StringViewArray) -> Vec<u32>,
) -> Result<Vec<u32>> {
    let of_plain = |array| {
        Ok(of_views(
            decode(array, &DataType::Utf8View)?.as_string_view(),
        ))
    };
    match array.as_any_dictionary_opt().map(|d| d.values()) {
        Some(values) if cache.is_worthwhile(values, array.len()) => {
            let with_null = || of_plain(values).map(|codes| [codes, vec![0]].concat());
            let codes = cache.get(values, with_null)?;
            // The usual case for a table in memory, and one that needs no table.
            let are_in_order = codes.len() <= array.len() && is_counting(&codes[..values.len()]);
            Ok(match are_in_order && array.null_count() == 0 {
                true => keys_plus_one(array),
                false => by_key(array, codes),
            })
        }
        _ => of_plain(array),
    }
}

#[inline(always)]
fn for_each_block<'a>(array: &'a StringViewArray, mut f: impl FnMut(&[LookupKey<'a>])) {
    const BLOCK_ROWS: usize = 64;
    let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
    let mut block = Vec::with_capacity(BLOCK_ROWS);
    for (index, views) in array.views().chunks(BLOCK_ROWS).enumerate() {
        block.clear();
        block.extend((index * BLOCK_ROWS..).zip(views).map(|(row, &view)| {
            let is_null = nulls.is_some_and(|nulls| nulls.is_null(row));
            LookupKey {
                is_null,
                ..LookupKey::new(array, row, if is_null { 0 } else { view })
            }
        }));
        f(&block);
    }
}
