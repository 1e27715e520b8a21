//! Tests and changes of many strings at once.
//!
//! The long strings of a batch mostly lie one after another in a few buffers, as in the pages that they were read from. One
//! pass with vector instructions over those bytes is several times as fast as a call for each string.

use std::ops::Range;

use datafusion::arrow::array::{Array, ByteView, MAX_INLINE_VIEW_LEN, StringViewArray};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer};
use manylane_cpu::wide;
use memchr::memmem::Finder;

/// A pass over the buffers may take in so many bytes for each that is a string's.
const MAX_SPARSENESS: usize = 4;

/// The high bit of each byte of a view that may be text: all twelve of a short string.
const HIGH_BITS: u128 = u128::from_le_bytes([0x80; 16]) << 32;

fn long(view: u128) -> Option<ByteView> {
    (view as u32 > MAX_INLINE_VIEW_LEN).then(|| view.into())
}

/// The part of each buffer that the strings lie in. Absent if they are too little of that.
fn spans(strings: &StringViewArray) -> Option<Vec<Range<usize>>> {
    let mut spans = vec![
        Range {
            start: usize::MAX,
            end: 0
        };
        strings.data_buffers().len()
    ];
    let (mut used, mut current, mut start, mut end) = (0, 0, usize::MAX, 0);
    let mut merge = |buffer: u32, start: usize, end: usize| {
        if let Some(span) = spans.get_mut(buffer as usize) {
            *span = span.start.min(start)..span.end.max(end);
        }
    };
    for view in strings.views().iter().filter_map(|&view| long(view)) {
        if view.buffer_index != current {
            merge(current, start, end);
            (current, start, end) = (view.buffer_index, usize::MAX, 0);
        }
        let (offset, len) = (view.offset as usize, view.length as usize);
        (used, start, end) = (used + len, start.min(offset), end.max(offset + len));
    }
    merge(current, start, end);
    spans
        .iter_mut()
        .for_each(|span| span.start = span.start.min(span.end));
    (spans.iter().map(Range::len).sum::<usize>() <= MAX_SPARSENESS * used).then_some(spans)
}

fn is_ascii_within(strings: &StringViewArray, spans: Option<&[Range<usize>]>) -> bool {
    let is_plain = |(buffer, span): (&Buffer, &Range<usize>)| buffer[span.clone()].is_ascii();
    // The length before a string of a page may look like no ASCII, so only a yes is certain.
    if spans.is_some_and(|spans| strings.data_buffers().iter().zip(spans).all(is_plain)) {
        wide::all(strings.views(), |view| {
            long(view).is_some() | (view & HIGH_BITS == 0)
        })
    } else {
        strings.bytes_iter().all(<[u8]>::is_ascii)
    }
}

/// Whether all are ASCII. What lies under a NULL counts too.
pub fn is_ascii(strings: &StringViewArray) -> bool {
    is_ascii_within(strings, spans(strings).as_deref())
}

/// `strings` in upper case or else in lower. Absent unless they are ASCII, and lie close together.
pub fn in_ascii_case(strings: &StringViewArray, is_upper: bool) -> Option<StringViewArray> {
    let spans = spans(strings).filter(|spans| is_ascii_within(strings, Some(spans)))?;
    let first = if is_upper { b'a' } else { b'A' };
    let change = move |byte: u8| byte ^ u8::from(byte.wrapping_sub(first) < 26) << 5;
    let buffers = strings.data_buffers().iter().zip(&spans);
    let buffers =
        buffers.map(|(buffer, span)| Buffer::from_vec(wide::map(&buffer[span.clone()], change)));
    let views = strings.views().iter().map(|&view| {
        // No byte carries into the next, since each is below 128. A sum has its high bit if the byte is past a bound.
        let past = |word: u64, bound: u8| word.wrapping_add(u64::from_le_bytes([0x80 - bound; 8]));
        let changed = |word: u64| {
            word ^ (past(word, first) & !past(word, first + 26) & 0x8080_8080_8080_8080) >> 2
        };
        let head = changed(view as u64 >> 32 << 32) | u64::from(view as u32);
        let tail = match long(view) {
            Some(own) => {
                (view >> 64) as u64 - ((spans[own.buffer_index as usize].start as u64) << 32)
            }
            None => changed((view >> 64) as u64),
        };
        u128::from(head) | u128::from(tail) << 64
    });
    let (views, buffers) = (Vec::from_iter(views).into(), Vec::from_iter(buffers));
    // SAFETY: each view has its old length, its text changed as in its buffer, and its place in that span. ASCII stays ASCII.
    Some(unsafe { StringViewArray::new_unchecked(views, buffers, strings.nulls().cloned()) })
}

/// Which of `strings` have `needle`, which is not empty. Absent unless they lie close together and few have it.
pub fn contain(strings: &StringViewArray, needle: &str) -> Option<BooleanBuffer> {
    let (finder, views) = (Finder::new(needle), &strings.views()[..]);
    // Each match by its buffer and its place there. One may start in another, or run from one string into the next.
    let mut found = Vec::new();
    for (index, (buffer, mut span)) in strings
        .data_buffers()
        .iter()
        .zip(spans(strings)?)
        .enumerate()
    {
        while let Some(at) = finder.find(&buffer[span.clone()]) {
            if found.len() > views.len() / 4 {
                return None;
            }
            found.push((index as u64) << 32 | (span.start + at) as u64);
            span.start += at + 1;
        }
    }
    found.push(u64::MAX);
    // The first match from the start of the last string on, and the one before it plus one.
    let (mut next, mut passed) = (found[0], 0);
    Some(BooleanBuffer::collect_bool(views.len(), |row| {
        let Some(spare) = (views[row] as u32 as usize).checked_sub(needle.len()) else {
            return false;
        };
        let Some(view) = long(views[row]) else {
            return finder.find(strings.value(row).as_bytes()).is_some();
        };
        let start = u64::from(view.buffer_index) << 32 | u64::from(view.offset);
        if !(passed..=next).contains(&start) {
            let before = found.partition_point(|&at| at < start);
            (next, passed) = (found[before], found[..before].last().map_or(0, |at| at + 1));
        }
        next - start <= spare as u64
    }))
}

/// So many characters of each string, after it has skipped some. Absent unless those are few, and all of one byte.
pub fn short_parts(strings: &StringViewArray, skip: usize, len: usize) -> Option<StringViewArray> {
    let end = skip
        .checked_add(len)
        .filter(|&end| end <= MAX_INLINE_VIEW_LEN as usize)?;
    let mask = (1 << (8 * end)) - 1;
    let mut seen = 0;
    let part = |&view: &u128| {
        let head = mask
            & match long(view).filter(|_| end > 4) {
                // A long string has more than 12 bytes, and its view only the first four.
                Some(far) => {
                    let mut bytes = [0; 16];
                    bytes[..12].copy_from_slice(
                        &strings.data_buffers()[far.buffer_index as usize][far.offset as usize..]
                            [..12],
                    );
                    u128::from_le_bytes(bytes)
                }
                None => view >> 32,
            };
        seen |= head << 32;
        head >> (8 * skip) << 32 | (view as u32 as usize).min(end).saturating_sub(skip) as u128
    };
    let views: Vec<u128> = strings.views().iter().map(part).collect();
    // SAFETY: each view holds its whole string and then zeros, since a short one of `strings` does. They are ASCII.
    (seen & HIGH_BITS == 0).then(|| unsafe {
        StringViewArray::new_unchecked(views.into(), Vec::new(), strings.nulls().cloned())
    })
}

/// A few strings that their views hold whole, so that two are equal if their views are.
pub struct ShortStrings(Vec<u128>);

impl ShortStrings {
    /// Absent if `items` are too many or too long.
    pub fn new(items: &[&str]) -> Option<Self> {
        const MAX_ITEMS: usize = 16;
        let are_short = items
            .iter()
            .all(|item| item.len() <= MAX_INLINE_VIEW_LEN as usize);
        (are_short && items.len() <= MAX_ITEMS)
            .then(|| Self(StringViewArray::from_iter_values(items).views().to_vec()))
    }

    /// Which of `strings` are among these.
    pub fn find(&self, strings: &StringViewArray) -> BooleanBuffer {
        let views = &strings.views()[..];
        let is_item = |row: usize| {
            (self.0.iter()).fold(false, |is_found, item| is_found | (*item == views[row]))
        };
        BooleanBuffer::collect_bool(views.len(), is_item)
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{AsArray, UInt32Array};
    use datafusion::arrow::compute::take;
    use manylane_kernel::suite::Rng;

    use super::*;

    /// In several buffers, perhaps sliced or shuffled.
    fn strings(rng: &mut Rng) -> StringViewArray {
        let letters = rng.pick(&[
            "aAzZ@[`{bcdefgh",
            "aaaaaaaaaaaaaaaaaab ",
            "abcdefghijklmnopqrstuvwxyzé",
        ]);
        let letters: Vec<char> = letters.chars().collect();
        let text =
            |rng: &mut Rng| String::from_iter((0..rng.below(40)).map(|_| rng.pick(&letters)));
        let all =
            StringViewArray::from_iter((0..1000).map(|_| (rng.below(9) > 0).then(|| text(rng))));
        let rows = UInt32Array::from_iter_values((0..900).map(|_| rng.below(1000) as u32));
        match rng.below(2) {
            0 => all.slice(rng.below(500), rng.below(500)),
            _ => take(&all, &rows, None).unwrap().as_string_view().clone(),
        }
    }

    #[test]
    fn many_at_once_agree_with_one_at_a_time() {
        let (mut changed, mut searched) = (0, 0);
        for seed in 0..200 {
            let mut rng = Rng(seed);
            let strings = strings(&mut rng);
            assert_eq!(
                is_ascii(&strings),
                strings.bytes_iter().all(<[u8]>::is_ascii)
            );
            for (is_upper, one) in [
                (true, str::to_uppercase as fn(&str) -> String),
                (false, str::to_lowercase),
            ] {
                if let Some(got) = in_ascii_case(&strings, is_upper) {
                    got.to_data().validate_full().unwrap();
                    assert_eq!(
                        got,
                        StringViewArray::from_iter(strings.iter().map(|it| it.map(one)))
                    );
                    changed += 1;
                }
            }
            for needle in ["ab", "bb", "b b", "é", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"] {
                if let Some(got) = contain(&strings, needle) {
                    let want = (0..strings.len()).map(|row| strings.value(row).contains(needle));
                    assert_eq!(got, want.collect(), "seed {seed}, {needle}");
                    searched += 1;
                }
            }
        }
        assert!(changed > 100 && searched > 500, "{changed}, {searched}");
    }
}
