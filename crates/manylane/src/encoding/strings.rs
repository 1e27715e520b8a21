//! Numbers strings: zero is NULL, and each new string gets the next code.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, MAX_INLINE_VIEW_LEN, StringViewArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, resources_err};
use manylane_kernel::NOT_FOUND;
use manylane_kernel::table::mix;

use super::{PerDictionary, by_key, decode};

#[derive(Debug)]
pub(crate) struct Strings {
    /// For each code, Arrow's view of a short string, or the length and the start of a long one.
    heads: Vec<u128>,
    /// Where each code's string ends in `text`.
    ends: Vec<usize>,
    text: String,
    /// The high half of a hash and then a code, or zero. At most an eighth are taken while the table
    /// is small, which keeps the branches of a search predictable, and then at most half.
    slots: Vec<u64>,
}

impl Default for Strings {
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
struct Sought<'a> {
    head: u128,
    /// All of a string that its head does not hold.
    long: Option<&'a str>,
    hash: u64,
}

impl<'a> Sought<'a> {
    #[inline(always)]
    fn new(array: &'a StringViewArray, row: usize, view: u128) -> Self {
        if view as u32 <= MAX_INLINE_VIEW_LEN {
            return Self {
                head: view,
                long: None,
                hash: mix(view as u64 ^ mix((view >> 64) as u64)),
            };
        }
        let text = array.value(row);
        let (words, _) = text.as_bytes().as_chunks();
        let words = words.iter().chain(text.as_bytes().last_chunk());
        Self {
            head: u128::from(view as u64),
            long: Some(text),
            hash: words.fold(view as u64, |hash, word| {
                mix(hash ^ u64::from_le_bytes(*word))
            }),
        }
    }
}

impl Strings {
    /// The number of strings, without NULL.
    pub(crate) fn len(&self) -> usize {
        self.heads.len() - 1
    }

    pub(crate) fn len_bytes(&self) -> usize {
        24 * self.heads.capacity() + self.text.capacity() + 8 * self.slots.len()
    }

    fn get(&self, code: u32) -> Option<&str> {
        let code = code as usize;
        Some(&self.text[self.ends[code.checked_sub(1)?]..self.ends[code]])
    }

    /// The strings that have these codes.
    pub(crate) fn array(&self, codes: impl Iterator<Item = u32>) -> ArrayRef {
        Arc::new(
            codes
                .map(|code| self.get(code))
                .collect::<StringViewArray>(),
        )
    }

    /// The code of each row of `array`, which adds those that are new.
    pub(crate) fn insert(
        &mut self,
        array: &ArrayRef,
        known: &mut PerDictionary<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        if self.len() + 4 * array.len() >= 1 << 31 {
            return resources_err!("a key has more than 2,000 million distinct strings");
        }
        codes(array, known, |views| {
            each_row(views, |row, sought| match self.search(&sought) {
                Ok(code) => code,
                Err(slot) => self.add(slot, &sought, views.value(row)),
            })
        })
    }

    /// The code of each row of `array`, or [`NOT_FOUND`].
    pub(crate) fn find(
        &self,
        array: &ArrayRef,
        known: &mut PerDictionary<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        codes(array, known, |views| {
            each_row(views, |_, sought| self.search(&sought).unwrap_or(NOT_FOUND))
        })
    }

    /// The string's code, or else the slot where it belongs.
    #[inline(always)]
    fn search(&self, sought: &Sought<'_>) -> Result<u32, usize> {
        let mut at = (sought.hash >> 32) as usize;
        loop {
            at &= self.slots.len() - 1;
            let (slot, code) = (self.slots[at], self.slots[at] as u32);
            if slot == 0 {
                return Err(at);
            }
            if (slot ^ sought.hash) >> 32 == 0
                && self.heads[code as usize] == sought.head
                && (sought.long.is_none() || self.get(code) == sought.long)
            {
                return Ok(code);
            }
            at += 1;
        }
    }

    #[inline(never)]
    fn add(&mut self, slot: usize, sought: &Sought<'_>, text: &str) -> u32 {
        const SPARSE_SLOTS: usize = 1 << 16;
        let code = self.heads.len();
        self.heads.push(sought.head);
        self.text += text;
        self.ends.push(self.text.len());
        self.slots[slot] = sought.hash >> 32 << 32 | code as u64;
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

/// The codes of an array of any string type, given those of views.
fn codes(
    array: &ArrayRef,
    known: &mut PerDictionary<Vec<u32>>,
    of_views: impl FnOnce(&StringViewArray) -> Vec<u32>,
) -> Result<Vec<u32>> {
    let of_plain = |array| {
        Ok(of_views(
            decode(array, &DataType::Utf8View)?.as_string_view(),
        ))
    };
    match array.as_any_dictionary_opt().map(|d| d.values()) {
        Some(values) if known.pays(values, array.len()) => {
            let with_null = || of_plain(values).map(|codes| [codes, vec![0]].concat());
            Ok(by_key(array, known.get(values, with_null)?))
        }
        _ => of_plain(array),
    }
}

#[inline(always)]
fn each_row<'a>(
    array: &'a StringViewArray,
    mut code: impl FnMut(usize, Sought<'a>) -> u32,
) -> Vec<u32> {
    let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
    let rows = array.views().iter().enumerate();
    rows.map(
        |(row, &view)| match nulls.is_some_and(|nulls| nulls.is_null(row)) {
            true => 0,
            false => code(row, Sought::new(array, row, view)),
        },
    )
    .collect()
}
