//! Rewrites the values of a page in `PLAIN`, from the encodings that allow no access to single values.

use parquet::basic::Encoding;

use crate::bits::PADDING;
use crate::error::{CUT_SHORT, PageFault, TOO_LARGE};
use crate::thrift::{signed, varint};

const BAD_LENGTHS: PageFault = "has impossible lengths";

fn room<T>(len: usize) -> Result<Vec<T>, PageFault> {
    let mut room = Vec::new();
    room.try_reserve_exact(len).map_err(|_| TOO_LARGE)?;
    Ok(room)
}

/// So many values, with [`PADDING`]. Each takes `width` bytes, unless they are strings.
pub(super) fn to_plain(
    encoding: i64,
    mut bytes: &[u8],
    count: usize,
    width: Option<usize>,
) -> Result<Vec<u8>, PageFault> {
    let is = |known: Encoding| encoding == known as i64;
    let mut plain = room(count * width.unwrap_or(0) + PADDING)?;
    match width {
        _ if count == 0 => {}
        Some(width @ (4 | 8)) if is(Encoding::DELTA_BINARY_PACKED) => {
            let values = deltas(&mut bytes, count)?;
            match width {
                4 => plain.extend(values.iter().flat_map(|&it| (it as i32).to_le_bytes())),
                _ => plain.extend_from_slice(bytemuck::cast_slice(&values)),
            }
        }
        Some(width) if is(Encoding::BYTE_STREAM_SPLIT) => {
            if bytes.len() != count * width {
                return Err(BAD_LENGTHS);
            }
            plain.resize(count * width, 0);
            for (at, stream) in bytes.chunks_exact(count).enumerate() {
                let values = plain.chunks_exact_mut(width).zip(stream);
                values.for_each(|(value, &byte)| value[at] = byte);
            }
        }
        None if is(Encoding::DELTA_LENGTH_BYTE_ARRAY) => plain = strings(&[], bytes, count, None)?,
        _ if is(Encoding::DELTA_BYTE_ARRAY) => {
            let prefixes = deltas(&mut bytes, count)?;
            plain = strings(&prefixes, bytes, count, width)?;
        }
        _ => return Err("has an encoding that its type cannot have"),
    }
    plain.extend([0; PADDING]);
    Ok(plain)
}

/// Takes `count` integers in `DELTA_BINARY_PACKED` from `bytes`. Those of 32 bits are right in their low half.
fn deltas(bytes: &mut &[u8], count: usize) -> Result<Vec<i64>, PageFault> {
    let mut values = room(count)?;
    let mut decode = || {
        let [block, miniblocks, stated] = [varint(bytes)?, varint(bytes)?, varint(bytes)?];
        let per_miniblock = u32::try_from(block.checked_div(miniblocks)?).ok()? as usize;
        if stated != count as u64 || per_miniblock == 0 || !per_miniblock.is_multiple_of(8) {
            return None;
        }
        let mut last = signed(bytes)?;
        values.push(last);
        while values.len() < count {
            let least = signed(bytes)?;
            for &width in bytes.split_off(..usize::try_from(miniblocks).ok()?)? {
                let (len, width) = (per_miniblock.min(count - values.len()), usize::from(width));
                if len == 0 {
                    break;
                }
                if width > 64 || len * width > 8 * bytes.len() {
                    return None;
                }
                let mask = ((1_u128 << width) - 1) as u64;
                values.extend((0..len).map(|index| {
                    let rest = &bytes[index * width / 8..];
                    let word = rest.first_chunk().copied().unwrap_or_else(|| {
                        std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0))
                    });
                    let delta = (u128::from_le_bytes(word) >> (index * width % 8)) as u64 & mask;
                    last = last.wrapping_add(least).wrapping_add(delta as i64);
                    last
                }));
                *bytes = bytes.get(per_miniblock * width / 8..).unwrap_or_default();
            }
        }
        Some(())
    };
    decode().ok_or(BAD_LENGTHS)?;
    Ok(values)
}

/// Strings in `DELTA_LENGTH_BYTE_ARRAY`, each after its prefix of the one before, if there are `prefixes`.
fn strings(
    prefixes: &[i64],
    mut bytes: &[u8],
    count: usize,
    width: Option<usize>,
) -> Result<Vec<u8>, PageFault> {
    let suffixes = deltas(&mut bytes, count)?;
    let lengths = || {
        let prefixes = prefixes.iter().chain(std::iter::repeat(&0));
        (prefixes.zip(&suffixes))
            .map(|(&prefix, &suffix)| (prefix as u32 as usize, suffix as u32 as usize))
    };
    let (mut total, mut left, mut last) = (PADDING, bytes.len(), 0);
    for (prefix, suffix) in lengths() {
        if prefix > last || width.is_some_and(|width| prefix + suffix != width) {
            return Err(BAD_LENGTHS);
        }
        left = left.checked_sub(suffix).ok_or(CUT_SHORT)?;
        (last, total) = (prefix + suffix, total + 4 + prefix + suffix);
    }
    // A view has 32 bits for its place.
    let (mut plain, mut last) = (
        room(u32::try_from(total).map_err(|_| TOO_LARGE)? as usize)?,
        0,
    );
    for (prefix, suffix) in lengths() {
        if width.is_none() {
            plain.extend(((prefix + suffix) as u32).to_le_bytes());
        }
        let start = std::mem::replace(&mut last, plain.len());
        plain.extend_from_within(start..start + prefix);
        plain.extend_from_slice(bytes.split_off(..suffix).ok_or(CUT_SHORT)?);
    }
    Ok(plain)
}
