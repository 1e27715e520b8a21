//! Parquet's hybrid of runs and bit-packing, for definition levels and dictionary codes.

use std::mem::MaybeUninit;
use std::ops::Range;

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::{BooleanBuffer, Buffer};
use manylane_cpu::wide;

use crate::bits::{self, Unpacker};
use crate::error::{CUT_SHORT, PageFault};
use crate::thrift::{put_varint, varint};

/// A decoder that only moves forward.
#[derive(Debug)]
pub(crate) struct HybridDecoder {
    /// [Padded](bits::PADDING).
    page: Buffer,
    /// The bytes after the current run.
    rest: Range<usize>,
    unpacker: Unpacker,
    /// The indices of the current run's values.
    indices: Range<usize>,
    run: Run,
}

#[derive(Clone, Copy, Debug)]
enum Run {
    Repeated(u32),
    /// From this byte of the page on.
    Packed(usize),
}

impl HybridDecoder {
    pub(crate) fn new(page: Buffer, bytes: Range<usize>, width: usize) -> Result<Self, PageFault> {
        if width > 32 {
            return Err("has codes of more than 32 bits");
        }
        Ok(Self {
            page,
            rest: bytes,
            unpacker: Unpacker::new(width),
            indices: 0..0,
            run: Run::Repeated(0),
        })
    }

    /// Moves to the run that has the value at `index`.
    #[inline(always)]
    fn seek(&mut self, index: usize) -> Result<(), PageFault> {
        while index >= self.indices.end {
            let (mut rest, width) = (&self.page[self.rest.clone()], self.unpacker.width);
            let head = varint(&mut rest).ok_or(CUT_SHORT)?;
            let count =
                u32::try_from(head >> 1).map_err(|_| "has a run that is too long")? as usize;
            let start = self.rest.end - rest.len();
            let (run, len, len_bytes) = match head & 1 {
                0 if rest.len() < width.div_ceil(8) => return Err(CUT_SHORT),
                0 => {
                    let value = bits::get(&self.page[start..], width.next_multiple_of(8), 0);
                    (Run::Repeated(value), count, width.div_ceil(8))
                }
                // Some writers leave out the end of the last group.
                _ if count * width > rest.len() => {
                    (Run::Packed(start), rest.len() * 8 / width, rest.len())
                }
                _ => (Run::Packed(start), count * 8, count * width),
            };
            (self.run, self.rest.start) = (run, start + len_bytes);
            self.indices = self.indices.end..self.indices.end + len;
        }
        Ok(())
    }

    /// Appends the values at `indices`.
    pub(crate) fn read(
        &mut self,
        indices: Range<usize>,
        to: &mut Vec<u32>,
    ) -> Result<(), PageFault> {
        // Each run is written in whole groups, and the next one overwrites what was too much.
        to.reserve(indices.len() + 8);
        let room = to.spare_capacity_mut();
        wide::run(
            #[inline(always)]
            || {
                let mut index = indices.start;
                while index < indices.end {
                    self.seek(index)?;
                    let (room, within) = (
                        &mut room[index - indices.start..],
                        index - self.indices.start,
                    );
                    let mut count = self.indices.end.min(indices.end) - index;
                    let groups = &mut room.as_chunks_mut::<8>().0[..count.div_ceil(8)];
                    let width = self.unpacker.width;
                    match self.run {
                        Run::Repeated(value) => groups.fill([MaybeUninit::new(value); 8]),
                        Run::Packed(start) if within % 8 == 0 => {
                            (self.unpacker)
                                .unpack(&self.page[start + within / 8 * width..], groups);
                        }
                        Run::Packed(start) => {
                            count = count.min(8 - within % 8);
                            for (at, value) in groups[0][..count].iter_mut().enumerate() {
                                value.write(bits::get(&self.page[start..], width, within + at));
                            }
                        }
                    }
                    index += count;
                }
                Ok::<_, PageFault>(())
            },
        )?;
        // SAFETY: the loop has written a value for each of `indices`.
        unsafe { to.set_len(to.len() + indices.len()) };
        Ok(())
    }

    /// Appends the values at `indices`, which ascend.
    pub(crate) fn pick(&mut self, indices: &[u32], to: &mut Vec<u32>) -> Result<(), PageFault> {
        /// With more than one in so many, it is quicker to unpack all.
        const DENSE: usize = 12;
        let (Some(&first), Some(&last)) = (indices.first(), indices.last()) else {
            return Ok(());
        };
        if (last - first) as usize / DENSE < indices.len() {
            let mut all = Vec::new();
            self.read(first as usize..last as usize + 1, &mut all)?;
            to.extend(indices.iter().map(|index| all[(index - first) as usize]));
            return Ok(());
        }
        for &index in indices {
            self.seek(index as usize)?;
            let within = index as usize - self.indices.start;
            to.push(match self.run {
                Run::Repeated(value) => value,
                Run::Packed(start) => bits::get(&self.page[start..], self.unpacker.width, within),
            });
        }
        Ok(())
    }

    /// Its first `len` values, of one bit each. Absent if they are one run of ones.
    pub(crate) fn into_validity(mut self, len: usize) -> Result<Option<BooleanBuffer>, PageFault> {
        self.seek(0)?;
        if matches!(self.run, Run::Repeated(1)) && self.indices.end >= len {
            return Ok(None);
        }
        let mut valid = BooleanBufferBuilder::new(len.min(1 << 20));
        while valid.len() < len {
            self.seek(valid.len())?;
            let count = self.indices.end.min(len) - valid.len();
            match self.run {
                Run::Repeated(level @ (0 | 1)) => valid.append_n(count, level == 1),
                Run::Repeated(_) => return Err("has a level that its column cannot have"),
                Run::Packed(start) => valid.append_packed_range(0..count, &self.page[start..]),
            }
        }
        Ok(Some(valid.finish()))
    }
}

fn put_run(value: u32, count: usize, width: usize, bytes: &mut Vec<u8>) {
    put_varint((count as u64) << 1, bytes);
    bytes.extend_from_slice(&value.to_le_bytes()[..width.div_ceil(8)]);
}

/// Appends `values`, each of which fits `width` bits.
pub(crate) fn encode(values: &[u32], width: usize, bytes: &mut Vec<u8>) {
    // A run costs its own bytes, and the header of the bit-packed values after it.
    let least_run = (8 * (2 + width.div_ceil(8))).div_ceil(width.max(1)).max(8);
    let put_packed = |values: &[u32], bytes: &mut Vec<u8>| {
        // With a header of one byte, as most writers have it.
        for values in values.chunks(63 * 8) {
            put_varint((values.len().div_ceil(8) as u64) << 1 | 1, bytes);
            bits::pack(values, width, bytes);
        }
    };
    // Only the last bit-packed values may end within a group, so a run starts after whole groups.
    let (mut packed_from, mut at) = (0, 0);
    while let Some(group) = values[at..].first_chunk::<8>() {
        let value = group[0];
        let is_run =
            |group: &[u32; 8]| group.iter().fold(0, |all, other| all | (other ^ value)) == 0;
        if is_run(group) {
            let whole = 8 * values[at..]
                .as_chunks()
                .0
                .iter()
                .take_while(|it| is_run(it))
                .count();
            let len = whole
                + values[at + whole..]
                    .iter()
                    .take_while(|&&it| it == value)
                    .count();
            if len >= least_run {
                put_packed(&values[packed_from..at], bytes);
                put_run(value, len, width, bytes);
                (packed_from, at) = (at + len, at + len);
                continue;
            }
        }
        at += 8;
    }
    put_packed(&values[packed_from..], bytes);
}

/// Appends the definition levels of so many `rows`, after their length.
pub(crate) fn encode_validity(valid: Option<&BooleanBuffer>, rows: usize, bytes: &mut Vec<u8>) {
    /// Fewer equal bytes are shorter as they are.
    const LEAST_RUN: usize = 4;
    let start = bytes.len();
    bytes.extend([0; 4]);
    if let Some(valid) = valid {
        let bitmap = valid.sliced();
        let (bitmap, whole) = (&bitmap[..rows.div_ceil(8)], rows / 8);
        let put_packed = |bitmap: &[u8], bytes: &mut Vec<u8>| {
            if !bitmap.is_empty() {
                put_varint((bitmap.len() as u64) << 1 | 1, bytes);
                bytes.extend_from_slice(bitmap);
            }
        };
        let (mut packed_from, mut at) = (0, 0);
        for equal in bitmap[..whole].chunk_by(|a, b| a == b) {
            if equal.len() >= LEAST_RUN && matches!(equal[0], 0 | 0xff) {
                put_packed(&bitmap[packed_from..at], bytes);
                put_run((equal[0] & 1).into(), 8 * equal.len(), 1, bytes);
                packed_from = at + equal.len();
            }
            at += equal.len();
        }
        put_packed(&bitmap[packed_from..], bytes);
    } else {
        put_run(1, rows, 1, bytes);
    }
    let len = (bytes.len() - start - 4) as u32;
    bytes[start..start + 4].copy_from_slice(&len.to_le_bytes());
}
