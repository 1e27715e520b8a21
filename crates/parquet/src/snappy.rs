//! Unpacks Snappy's [raw format](https://github.com/google/snappy/blob/main/format_description.txt), where most of the
//! time of a scan goes.
//!
//! A stream is a series of *elements*: literals, and copies of earlier output. A column of numbers has a short literal and
//! a short copy for each value, so the time goes into finding the next element. One loop therefore takes both from a
//! single load, and another takes any short elements. Both write more bytes than an element has, and so stop before
//! either end. What they leave, and all that is damaged, goes to a safe function.

use std::io::{Error, Result};
use std::ptr::copy;

/// A step of a quick loop reads and writes fewer bytes than these.
const INPUT_MARGIN: usize = 32;
const OUTPUT_MARGIN: usize = 128;

/// If the loop for numbers has given no more bytes than this, the other takes so many steps before it is tried again.
const SHORT_RUN_BYTES: usize = 32;
const STEPS_AFTER_SHORT_RUN: usize = 64;

/// What the first byte of an element says, if that is a copy with an offset of one or two bytes.
#[derive(Clone, Copy)]
struct CopyTag {
    /// Over 64 for any other element.
    len: u16,
    high_offset: u16,
    offset_mask: u16,
}

const COPY_TAGS: [CopyTag; 256] = {
    let mut all = [CopyTag {
        len: 255,
        high_offset: 0,
        offset_mask: 0,
    }; 256];
    let mut tag = 0;
    while tag < 256 {
        match tag & 3 {
            1 => {
                all[tag as usize] = CopyTag {
                    len: (tag >> 2 & 7) + 4,
                    high_offset: tag >> 5 << 8,
                    offset_mask: 0xff,
                }
            }
            2 => {
                all[tag as usize] = CopyTag {
                    len: (tag >> 2) + 1,
                    high_offset: 0,
                    offset_mask: 0xffff,
                }
            }
            _ => {}
        }
        tag += 1;
    }
    all
};

/// The length and the offset of the copy that starts in the low byte of `word`.
#[inline(always)]
fn parse_copy(word: usize) -> (usize, usize) {
    let tag = COPY_TAGS[word & 0xff];
    (
        tag.len.into(),
        (tag.high_offset | (word >> 8) as u16 & tag.offset_mask).into(),
    )
}

fn damaged() -> Error {
    Error::other("it is not valid Snappy")
}

/// Appends the `len` bytes that `packed` stands for.
pub(crate) fn unpack(packed: &[u8], len: usize, to: &mut Vec<u8>) -> Result<()> {
    if snap::raw::decompress_len(packed)? != len {
        return Err(Error::other("it has another length than it states"));
    }
    let header = packed
        .iter()
        .position(|&byte| byte < 0x80)
        .ok_or_else(damaged)?;
    let (mut rest, start) = (&packed[header + 1..], to.len());
    to.reserve(len);
    while !rest.is_empty() {
        let written = to.len() - start;
        // SAFETY: `len` bytes from `start` are allocated and ours alone, and `written` of them are initialised. The
        // loops give the count of those that are initialised after them.
        let read = unsafe {
            let mut cursor = Cursor {
                input: rest,
                read: 0,
                output: to.as_mut_ptr().add(start),
                len,
                written,
            };
            cursor.run();
            to.set_len(start + cursor.written);
            cursor.read
        };
        rest = unpack_element(&rest[read..], to, start, len).ok_or_else(damaged)?;
    }
    (to.len() == start + len).then_some(()).ok_or_else(damaged)
}

/// Appends the first element of `input` to the output, which starts at `start` and may have `len` bytes. Gives the rest.
fn unpack_element<'a>(
    input: &'a [u8],
    to: &mut Vec<u8>,
    start: usize,
    len: usize,
) -> Option<&'a [u8]> {
    let (&tag, rest) = input.split_first()?;
    let (tag, written) = (usize::from(tag), to.len() - start);
    let extra = [(tag >> 2).saturating_sub(59), 1, 2, 4][tag & 3];
    let (number, rest) = rest.split_at_checked(extra)?;
    let number = (number.iter().rev()).fold(0, |all, &byte| all << 8 | usize::from(byte));
    let (mut count, offset) = match tag & 3 {
        0 => {
            let count = if extra == 0 { tag >> 2 } else { number }.checked_add(1)?;
            let (literal, rest) = rest
                .split_at_checked(count)
                .filter(|_| count <= len - written)?;
            to.extend_from_slice(literal);
            return Some(rest);
        }
        3 => ((tag >> 2) + 1, number),
        _ => parse_copy(number << 8 | tag),
    };
    if offset == 0 || offset > written || count > len - written {
        return None;
    }
    let from = to.len() - offset;
    while count > 0 {
        let part = count.min(to.len() - from);
        to.extend_from_within(from..from + part);
        count -= part;
    }
    Some(rest)
}

struct Cursor<'a> {
    input: &'a [u8],
    read: usize,
    /// Has room for `len` bytes, of which `written` are initialised.
    output: *mut u8,
    len: usize,
    written: usize,
}

impl Cursor<'_> {
    #[inline(always)]
    fn has_margins(&self) -> bool {
        self.read + INPUT_MARGIN <= self.input.len() && self.written + OUTPUT_MARGIN <= self.len
    }

    /// Takes elements until it meets one that it has no quick way for. It leaves at least one byte of the input.
    ///
    /// # Safety
    ///
    /// `output` must be as its field says.
    #[inline(always)]
    unsafe fn run(&mut self) {
        loop {
            let before = self.written;
            // SAFETY: the caller vouches for `output`, and each step has its margins.
            unsafe {
                while self.has_margins() && self.take_number() {}
                let is_short = self.written - before <= SHORT_RUN_BYTES;
                for _ in 0..if is_short { STEPS_AFTER_SHORT_RUN } else { 1 } {
                    if !self.has_margins() || !self.take_any() {
                        return;
                    }
                }
            }
        }
    }

    /// Takes a literal of up to four bytes and the copy after it, if that is what comes and they are short.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`], and it must have its margins.
    #[inline(always)]
    unsafe fn take_number(&mut self) -> bool {
        // SAFETY: 8 bytes are within the input's margin.
        let word = u64::from_le(unsafe {
            self.input
                .as_ptr()
                .add(self.read)
                .cast::<u64>()
                .read_unaligned()
        });
        // The bits of the literal after its first byte. Only the low six count in a shift.
        let shift = (word as u32).wrapping_mul(2);
        let (literal_len, rest) = (
            (word as usize >> 2 & 3) + 1,
            (word >> 16).wrapping_shr(shift) as usize,
        );
        let (copy_len, offset) = parse_copy(rest);
        if word & 0xf3 != 0 || literal_len + copy_len > 16 || offset < 8 || offset > self.written {
            return false;
        }
        // The literal replaces the low bytes of an earlier word. A load of just what one store wrote need not wait for it.
        let copied = (!0xff_u64).wrapping_shl(shift);
        // SAFETY: the first word that is read lies within the written bytes, by the test of `offset`, and the second ends
        // within the one that is written first. 16 bytes are within the output's margin.
        unsafe {
            let to = self.output.add(self.written).cast::<u64>();
            let from = to.byte_sub(offset);
            to.write_unaligned(
                (u64::from_le(from.read_unaligned()) & copied | word >> 8 & !copied).to_le(),
            );
            to.add(1).write_unaligned(from.add(1).read_unaligned());
        }
        self.written += literal_len + copy_len;
        self.read = (self.read + literal_len + 2) + (rest & 3);
        true
    }

    /// Takes any literal of up to 16 bytes, and then any copy with a short offset. Returns whether it can go on.
    ///
    /// # Safety
    ///
    /// As for [`Self::take_number`].
    #[inline(always)]
    unsafe fn take_any(&mut self) -> bool {
        // SAFETY: it reads at most 21 bytes of the input, and writes at most 16 + 64 + 16. A copy starts within the written
        // bytes, by the test of `offset`. What a move carries beyond its element is never counted as written.
        unsafe {
            let word_at = |at: usize| {
                u32::from_le(self.input.as_ptr().add(at).cast::<u32>().read_unaligned()) as usize
            };
            let mut word = word_at(self.read);
            if word & 3 == 0 {
                let count = (word >> 2 & 63) + 1;
                if count > 16 {
                    return false;
                }
                copy(
                    self.input.as_ptr().add(self.read + 1),
                    self.output.add(self.written),
                    16,
                );
                (self.read, self.written) = (self.read + count + 1, self.written + count);
                word = word_at(self.read);
            }
            let (count, offset) = parse_copy(word);
            if count > 64 || offset == 0 || offset > self.written {
                return false;
            }
            let to = self.output.add(self.written);
            let from = to.sub(offset);
            if count <= offset.min(32) {
                copy(from, to, 32);
            } else if count <= offset {
                copy(from, to, 64);
            } else {
                // The output repeats. Each move doubles the whole periods that lie behind it, up to its own length.
                let (mut done, mut distance) = (0, offset);
                while done < count {
                    copy(to.add(done).sub(distance), to.add(done), 16);
                    done += distance.min(16);
                    distance *= 1 + usize::from(distance < 16);
                }
            }
            (self.read, self.written) = (self.read + 1 + (word & 3), self.written + count);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use manylane_kernel::suite::Rng;

    use super::*;

    /// Numbers of some width, words, runs with a short period, and noise.
    fn page(rng: &mut Rng) -> Vec<u8> {
        let mut bytes = Vec::new();
        for _ in 0..rng.below(6) {
            let (count, width, first) = (rng.below(600), rng.pick(&[2, 4, 8, 8, 12]), rng.bits());
            let (kind, spread, period) = (
                rng.below(4),
                rng.pick(&[3, 300, 70_000, 1 << 30]),
                1 + rng.below(40),
            );
            for index in 0..count {
                let number = match kind {
                    0 => u128::from(first) + index as u128,
                    _ => rng.below(spread) as u128,
                };
                match kind {
                    0 | 1 => bytes.extend(&number.to_le_bytes()[..width]),
                    2 => bytes.extend(format!("{} ", number % 40).repeat(rng.below(9)).bytes()),
                    _ => bytes.push((index % period) as u8),
                }
            }
            bytes.extend((0..rng.pick(&[0, 0, 17, 70, 300])).map(|_| rng.bits() as u8));
        }
        bytes
    }

    fn ours(packed: &[u8], len: usize) -> Option<Vec<u8>> {
        let mut bytes = b"before".to_vec();
        let outcome = unpack(packed, len, &mut bytes);
        assert!(bytes.starts_with(b"before") && bytes.len() <= 6 + len);
        outcome.ok().map(|()| bytes.split_off(6))
    }

    #[test]
    fn whole_and_damaged_pages_give_what_the_snap_crate_gives() {
        let mut rng = Rng(1);
        for _ in 0..1500 {
            let bytes = page(&mut rng);
            let whole = snap::raw::Encoder::new().compress_vec(&bytes).unwrap();
            assert_eq!(ours(&whole, bytes.len()).as_ref(), Some(&bytes));
            assert_eq!(ours(&whole, bytes.len() + 1), None);
            for _ in 0..10 {
                let (mut packed, place) = (whole.clone(), rng.below(whole.len()));
                match rng.below(4) {
                    0 => packed.truncate(place),
                    _ => packed[place] = rng.bits() as u8,
                }
                let mut theirs = vec![0; bytes.len()];
                let count = snap::raw::Decoder::new().decompress(&packed, &mut theirs);
                let theirs = count
                    .is_ok_and(|count| count == bytes.len())
                    .then_some(theirs);
                assert_eq!(ours(&packed, bytes.len()), theirs);
            }
        }
    }

    #[test]
    fn elements_that_the_snap_crate_never_writes_are_read() {
        // A literal whose length takes four bytes, a copy whose offset does, and two literals in a row.
        let packed = [
            11,
            63 << 2,
            2,
            0,
            0,
            0,
            b'a',
            b'b',
            b'c',
            6 << 2 | 3,
            2,
            0,
            0,
            0,
            0,
            b'd',
            0,
            b'e',
        ];
        assert_eq!(ours(&packed, 11), None);
        assert_eq!(
            ours(&[&[12], &packed[1..]].concat(), 12).unwrap(),
            b"abcbcbcbcbde"
        );
    }
}
