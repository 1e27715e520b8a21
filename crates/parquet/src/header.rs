//! The header of a page, which is checked before anything is reserved for what it states.

use std::io::{Error, Result};

use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::ColumnChunkMetaData;

use crate::error::{damaged, reserve};
use crate::thrift::{STRUCT, put_varint, walk};

/// A page may unpack to so much even if its chunk states less, as some writers' do.
const SMALL_PAGE_BYTES: i64 = 4 << 20;

/// For a larger page, the allocator is asked first.
const SURE_BYTES: i64 = 64 << 20;

/// The kinds of page, as the format numbers them.
pub(crate) const DATA_PAGE: i64 = 0;
pub(crate) const DICTIONARY_PAGE: i64 = 2;
pub(crate) const DATA_PAGE_V2: i64 = 3;

/// What a page says of itself.
#[derive(Debug, Default)]
pub struct PageHeader {
    pub(crate) kind: i64,
    pub(crate) unpacked_bytes: i64,
    /// The length of what follows the header.
    pub packed_bytes: i64,
    pub(crate) checksum: Option<u32>,
    /// Those of a data page, with its NULLs.
    pub values: i64,
    /// That of the values, as the format numbers it.
    pub encoding: i64,
    pub(crate) level_encoding: i64,
    /// Those of a dictionary.
    pub(crate) entries: i64,
    /// The lengths of the repetition and definition levels, which version 2 leaves uncompressed.
    pub(crate) level_bytes: [i64; 2],
    pub(crate) is_uncompressed: bool,
}

/// The error for a page of `chunk`. `why` is what the page does or is.
pub fn bad_page(chunk: &ColumnChunkMetaData, why: &str) -> Error {
    let column = chunk.column_path();
    damaged(format!("a page of the column {column} {why}"))
}

/// The most bytes that one byte can stand for. Snappy copies 64 for 3, and Zstandard repeats one 128 KiB for 4.
pub fn max_expansion(codec: Compression) -> u64 {
    match codec {
        Compression::UNCOMPRESSED => 1,
        Compression::SNAPPY => 22,
        Compression::LZ4 | Compression::LZ4_RAW => 255,
        Compression::GZIP(_) => 1032,
        Compression::ZSTD(_) => 1 << 15,
        Compression::BROTLI(_) | Compression::LZO => u64::MAX,
    }
}

/// Fails unless so many bytes of `codec` can unpack to so many, and there is room for those.
pub fn check_expansion(packed_bytes: usize, unpacked_bytes: u64, codec: Compression) -> Result<()> {
    if unpacked_bytes > max_expansion(codec).saturating_mul(packed_bytes as u64) {
        return Err(damaged(format!(
            "it says that {packed_bytes} bytes unpack to {unpacked_bytes}"
        )));
    }
    if unpacked_bytes > SURE_BYTES as u64 {
        std::hint::black_box(reserve(unpacked_bytes.try_into().unwrap_or(usize::MAX))?);
    }
    Ok(())
}

impl PageHeader {
    /// Takes one from the start of `bytes`, if it is whole.
    pub fn take(bytes: &mut &[u8]) -> Option<Self> {
        let mut header = Self::default();
        let len = walk(bytes, |fields, value| match (fields, value) {
            ([1], Some(value)) => header.kind = value,
            ([2], Some(value)) => header.unpacked_bytes = value,
            ([3], Some(value)) => header.packed_bytes = value,
            ([4], Some(value)) => header.checksum = Some(value as u32),
            ([5 | 8, 1], Some(value)) => header.values = value,
            ([5 | 7, 2] | [8, 4], Some(value)) => header.encoding = value,
            ([5, 3], Some(value)) => header.level_encoding = value,
            ([7, 1], Some(value)) => header.entries = value,
            ([8, 5], Some(value)) => header.level_bytes[1] = value,
            ([8, 6], Some(value)) => header.level_bytes[0] = value,
            ([8, 7], Some(value)) => header.is_uncompressed = value == 0,
            _ => {}
        })?;
        *bytes = &bytes[len..];
        Some(header)
    }

    /// Checks it against the page's `body`, and against `chunk`, which has `values_left` from here on.
    pub fn check(&self, body: &[u8], chunk: &ColumnChunkMetaData, values_left: i64) -> Result<()> {
        if (self.checksum).is_some_and(|stated| stated != crc32fast::hash(body)) {
            return Err(bad_page(chunk, "fails its checksum"));
        }
        let len_bytes = match chunk.compression() {
            Compression::UNCOMPRESSED => self.packed_bytes,
            _ => self.unpacked_bytes,
        };
        let most_bytes = (chunk.uncompressed_size()).max(self.packed_bytes.max(SMALL_PAGE_BYTES));
        // An entry takes a byte at least, unless it is one of the two booleans.
        if !(0..=most_bytes.min(i32::MAX.into())).contains(&len_bytes)
            || !(0..=values_left).contains(&self.values)
            || !(0..=len_bytes.saturating_add(2)).contains(&self.entries)
        {
            return Err(bad_page(chunk, "states a size that it cannot have"));
        }
        check_expansion(body.len(), len_bytes as u64, chunk.compression())
    }

    /// Appends it, as that of a dictionary or of a data page of version 1.
    pub(crate) fn put(&self, bytes: &mut Vec<u8>) {
        let put_fields = |values: &[i64], bytes: &mut Vec<u8>| {
            for &value in values {
                // The next field, an i32 that is not negative.
                bytes.push(0x15);
                put_varint((value as u64) << 1, bytes);
            }
        };
        put_fields(&[self.kind, self.unpacked_bytes, self.packed_bytes], bytes);
        if self.kind == DICTIONARY_PAGE {
            bytes.push(4 << 4 | STRUCT);
            put_fields(&[self.entries, self.encoding], bytes);
        } else {
            let levels = Encoding::RLE as i64;
            bytes.push(2 << 4 | STRUCT);
            put_fields(&[self.values, self.encoding, levels, levels], bytes);
        }
        bytes.extend([0, 0]);
    }
}
