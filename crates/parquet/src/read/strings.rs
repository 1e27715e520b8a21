//! Decodes strings and bytes, as views into their pages or as codes into the chunk's dictionary.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryViewArray, DictionaryArray, Int32Array, MAX_INLINE_VIEW_LEN, StringViewArray,
};
use arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};

use super::spread::spread;
use super::{Pick, PlainValues, ValueDecoder, check_codes};
use crate::error::{CUT_SHORT, PageFault};

const NOT_TEXT: PageFault = "has text that is not UTF-8";

/// For each length up to 13, the bits of a view that come from the page as they are there.
const KEPT_BITS: [u128; 14] = {
    let (mut kept, mut len) = ([u64::MAX as u128; 14], 0);
    while len <= MAX_INLINE_VIEW_LEN as usize {
        kept[len] = u128::MAX >> (96 - 8 * len);
        len += 1;
    }
    kept
};

struct Dictionary {
    values: ArrayRef,
    views: ScalarBuffer<u128>,
    page: Buffer,
}

#[derive(Default)]
pub(super) struct StringDecoder {
    is_text: bool,
    dictionary: Option<Dictionary>,
    rows: usize,
    /// The batch so far is `codes`, until it meets a page without any. Then it is `views` into `pages`.
    codes: Vec<u32>,
    views: Vec<u128>,
    pages: Vec<Buffer>,
}

impl StringDecoder {
    pub(super) fn boxed(is_text: bool) -> Box<dyn ValueDecoder> {
        Box::new(Self {
            is_text,
            ..Self::default()
        })
    }

    fn array(
        &self,
        views: ScalarBuffer<u128>,
        pages: Vec<Buffer>,
        nulls: Option<NullBuffer>,
    ) -> ArrayRef {
        // SAFETY: each view is zero or comes from `read_views`, which checks its bounds and its text.
        unsafe {
            match self.is_text {
                true => Arc::new(StringViewArray::new_unchecked(views, pages, nulls)),
                false => Arc::new(BinaryViewArray::new_unchecked(views, pages, nulls)),
            }
        }
    }

    fn page_number(&mut self, page: &Buffer) -> u32 {
        if !self.pages.last().is_some_and(|last| last.ptr_eq(page)) {
            self.pages.push(page.clone());
        }
        self.pages.len() as u32 - 1
    }

    fn codes_to_views(&mut self) {
        self.views.reserve_exact(self.rows - self.views.len());
        if let Some(dictionary) = self.dictionary.take_if(|_| !self.codes.is_empty()) {
            let number = u128::from(self.page_number(&dictionary.page)) << 64;
            self.views.extend(self.codes.drain(..).map(|code| {
                let view = dictionary.views[code as usize];
                view | if view as u32 > MAX_INLINE_VIEW_LEN {
                    number
                } else {
                    0
                }
            }));
            self.dictionary = Some(dictionary);
        }
    }
}

/// The view of the string whose length is at `at` in `page`, which is buffer `number`, and where it ends.
#[inline(always)]
fn view_at(page: &[u8], at: usize, number: u32) -> Result<(u128, usize), PageFault> {
    // A length and the bytes after it are laid out as a short string's view is.
    let head = page
        .get(at..)
        .and_then(<[u8]>::first_chunk)
        .ok_or(CUT_SHORT)?;
    let head = u128::from_le_bytes(*head);
    let len = head as u32;
    let place = (at as u64 + 4) << 32 | u64::from(number);
    let place = std::hint::select_unpredictable(len > MAX_INLINE_VIEW_LEN, place, 0);
    let view = head & KEPT_BITS[len.min(13) as usize] | u128::from(place) << 64;
    Ok((view, at + 4 + len as usize))
}

fn check_text(bytes: &[u8]) -> Result<(), PageFault> {
    simdutf8::basic::from_utf8(bytes)
        .map(drop)
        .map_err(|_| NOT_TEXT)
}

/// Moves to the value at `index`.
#[inline(always)]
fn skip_to(values: &mut PlainValues, index: usize) -> Result<(), PageFault> {
    let (page, mut at) = (&values.page[..values.bytes.end], values.bytes.start);
    for _ in values.next..index {
        let len = page
            .get(at..)
            .and_then(<[u8]>::first_chunk)
            .ok_or(CUT_SHORT)?;
        at += 4 + u32::from_le_bytes(*len) as usize;
    }
    (values.bytes.start, values.next) = (at, index);
    Ok(())
}

/// Appends the views of the next `count` values.
#[inline(always)]
fn read_views(
    values: &mut PlainValues,
    count: usize,
    (number, is_text): (u32, bool),
    views: &mut Vec<u128>,
) -> Result<(), PageFault> {
    let (page, end) = (&values.page[..], values.bytes.end);
    let check = |from: usize, to: usize| match page[..end].get(from..to) {
        Some(bytes) if is_text => check_text(bytes),
        bytes => bytes.map(drop).ok_or(CUT_SHORT),
    };
    let (mut at, mut unchecked) = (values.bytes.start, values.bytes.start);
    if count > values.bytes.len() / 4 {
        return Err(CUT_SHORT);
    }
    views.reserve(count);
    for room in &mut views.spare_capacity_mut()[..count] {
        let (view, next) = view_at(page, at, number)?;
        // Lengths that are ASCII are checked as text, all at once with the strings between them.
        if view as u32 & 0x8080_8080 != 0 {
            check(unchecked, at)?;
            unchecked = at + 4;
        }
        room.write(view);
        at = next;
    }
    check(unchecked, at)?;
    // SAFETY: the loop has written `count` views.
    unsafe { views.set_len(views.len() + count) };
    (values.bytes.start, values.next) = (at, values.next + count);
    Ok(())
}

impl ValueDecoder for StringDecoder {
    fn width(&self) -> Option<usize> {
        None
    }

    fn start(&mut self, rows: usize) {
        self.rows = rows;
    }

    fn set_dictionary(&mut self, mut page: PlainValues, entries: usize) -> Result<(), PageFault> {
        let mut views = Vec::new();
        read_views(&mut page, entries, (0, self.is_text), &mut views)?;
        let (views, page) = (ScalarBuffer::from(views), page.page);
        let values = self.array(views.clone(), vec![page.clone()], None);
        self.dictionary = Some(Dictionary {
            values,
            views,
            page,
        });
        Ok(())
    }

    fn dictionary(&mut self) -> ArrayRef {
        let values = self.dictionary.as_ref().map(|it| it.values.clone());
        values.unwrap_or_else(|| self.array(Vec::new().into(), Vec::new(), None))
    }

    fn add_codes(&mut self, codes: &[u32]) -> Result<(), PageFault> {
        check_codes(
            codes,
            self.dictionary.as_ref().map_or(0, |it| it.views.len()),
        )?;
        self.codes.reserve_exact(self.rows - self.codes.len());
        self.codes.extend_from_slice(codes);
        if !self.views.is_empty() {
            self.codes_to_views();
        }
        Ok(())
    }

    fn add_plain(&mut self, values: &mut PlainValues, pick: Pick<'_>) -> Result<(), PageFault> {
        self.codes_to_views();
        let kind = (self.page_number(&values.page), self.is_text);
        match pick {
            Pick::All(all) => {
                skip_to(values, all.start)?;
                read_views(values, all.len(), kind, &mut self.views)
            }
            Pick::Some(indices) => indices.chunk_by(|a, b| a + 1 == *b).try_for_each(|run| {
                skip_to(values, run[0] as usize)?;
                read_views(values, run.len(), kind, &mut self.views)
            }),
        }
    }

    fn finish(&mut self, nulls: Option<NullBuffer>) -> ArrayRef {
        if self.codes.is_empty() {
            let views = spread(std::mem::take(&mut self.views), nulls.as_ref());
            let pages = std::mem::take(&mut self.pages);
            return self.array(views.into(), pages, nulls);
        }
        let codes = Buffer::from_vec(spread(std::mem::take(&mut self.codes), nulls.as_ref()));
        let keys = Int32Array::new(codes.into(), nulls);
        // SAFETY: each key is a code that `add_codes` has checked, or zero, and there is an entry.
        Arc::new(unsafe { DictionaryArray::new_unchecked(keys, self.dictionary()) })
    }
}
