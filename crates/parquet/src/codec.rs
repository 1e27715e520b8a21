//! Snappy and Zstandard, into buffers that are not zeroed first. Each thread keeps its codecs' tables.

use std::cell::RefCell;
use std::io::{Cursor, Error, Result};

use parquet::basic::Compression;

use crate::snappy;

thread_local! {
    static SNAPPY: RefCell<snap::raw::Encoder> = RefCell::new(snap::raw::Encoder::new());
    static ZSTD: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default();
    static UNZSTD: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

/// Whether this module has `codec`.
pub(crate) fn is_known(codec: Compression) -> bool {
    use Compression::{SNAPPY, UNCOMPRESSED, ZSTD};
    matches!(codec, UNCOMPRESSED | SNAPPY | ZSTD(_))
}

fn pack_snappy(plain: &[u8], bytes: &mut Vec<u8>) -> Result<()> {
    let most = snap::raw::max_compress_len(plain.len());
    bytes.reserve(most);
    let room = bytes.spare_capacity_mut()[..most].as_mut_ptr();
    // SAFETY: the bytes are allocated and ours alone. Snap looks at no byte of its output before it has written it.
    let room = unsafe { std::slice::from_raw_parts_mut(room.cast(), most) };
    let count = SNAPPY.with_borrow_mut(|snappy| snappy.compress(plain, room))?;
    // SAFETY: snap returns the count of bytes that it has written from the start.
    unsafe { bytes.set_len(bytes.len() + count.min(most)) };
    Ok(())
}

/// A writer into the room after the end of `bytes`.
fn at_end(bytes: &mut Vec<u8>) -> Cursor<&mut Vec<u8>> {
    let end = bytes.len() as u64;
    let mut cursor = Cursor::new(bytes);
    cursor.set_position(end);
    cursor
}

/// Appends the `len` bytes that `packed` stands for.
pub(crate) fn unpack(
    codec: Compression,
    packed: &[u8],
    len: usize,
    to: &mut Vec<u8>,
) -> Result<()> {
    let end = to.len() + len;
    match codec {
        _ if len == 0 => {}
        Compression::SNAPPY => snappy::unpack(packed, len, to)?,
        Compression::ZSTD(_) => {
            to.reserve(len);
            UNZSTD.with_borrow_mut(|zstd| zstd.decompress_to_buffer(packed, &mut at_end(to)))?;
        }
        _ => to.extend_from_slice(packed),
    }
    match to.len() == end {
        true => Ok(()),
        false => Err(Error::other("it has another length than it states")),
    }
}

/// Appends `bytes`, compressed.
pub(crate) fn pack(codec: Compression, bytes: &[u8], to: &mut Vec<u8>) -> Result<()> {
    match codec {
        Compression::SNAPPY => pack_snappy(bytes, to),
        Compression::ZSTD(level) => ZSTD.with_borrow_mut(|zstd| {
            to.reserve(zstd::zstd_safe::compress_bound(bytes.len()));
            zstd.set_compression_level(level.compression_level())?;
            zstd.compress_to_buffer(bytes, &mut at_end(to)).map(drop)
        }),
        _ => {
            to.extend_from_slice(bytes);
            Ok(())
        }
    }
}
