//! Checks pages before the parquet crate decodes them. It reserves whatever room a page asks for, and a failure to get that
//! room would end the process.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result};
use datafusion::parquet::basic::Encoding;
use datafusion::parquet::column::page::Page;
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::file::serialized_reader::SerializedPageReader;
use manylane_parquet::header::{self, PageHeader};
use manylane_parquet::thrift::varint;

/// The encodings that have a count of their own within a page, as the format numbers them.
const DELTA_STRINGS: [i64; 2] = [
    Encoding::DELTA_LENGTH_BYTE_ARRAY as i64,
    Encoding::DELTA_BYTE_ARRAY as i64,
];

fn bad_page(chunk: &ColumnChunkMetaData, why: &str) -> DataFusionError {
    header::bad_page(chunk, why).into()
}

/// Checks `bytes`, which are some whole pages of `chunk`, or all.
pub(super) fn check(bytes: &Bytes, chunk: &ColumnChunkMetaData) -> Result<()> {
    let (mut rest, mut values_left, mut has_deltas) = (&bytes[..], chunk.num_values(), false);
    while !rest.is_empty() && values_left > 0 {
        let page = PageHeader::take(&mut rest).and_then(|header| {
            let body = rest.split_off(..usize::try_from(header.packed_bytes).ok()?)?;
            Some((header, body))
        });
        let (header, body) = page.ok_or_else(|| bad_page(chunk, "has no valid header"))?;
        header.check(body, chunk, values_left)?;
        values_left -= header.values;
        has_deltas |= DELTA_STRINGS.contains(&header.encoding);
    }
    if values_left > 0 && bytes.len() as i64 == chunk.compressed_size() {
        return Err(bad_page(chunk, "is missing"));
    }
    match has_deltas {
        true => each_page(bytes, chunk, |page, values| {
            check_deltas(page, values).ok_or_else(|| bad_page(chunk, "has impossible lengths"))
        }),
        false => Ok(()),
    }
}

/// Unpacks the pages in `bytes`, and gives each to `look` with the part of it that follows its levels.
pub(super) fn each_page(
    bytes: &Bytes,
    chunk: &ColumnChunkMetaData,
    mut look: impl FnMut(&Page, &[u8]) -> Result<()>,
) -> Result<()> {
    let alone = ColumnChunkMetaData::builder(chunk.column_descr_ptr())
        .set_compression(chunk.compression())
        .set_total_compressed_size(bytes.len() as i64)
        .build()?;
    for page in SerializedPageReader::new(Arc::new(bytes.clone()), &alone, 0, None)? {
        let page = page?;
        let values = after_levels(&page, chunk);
        look(
            &page,
            values.ok_or_else(|| bad_page(chunk, "is cut short"))?,
        )?;
    }
    Ok(())
}

/// The length of the whole pages at the start of `bytes`.
pub(super) fn whole_len(bytes: &[u8]) -> usize {
    let (mut rest, mut len) = (bytes, 0);
    while let Some(header) = PageHeader::take(&mut rest)
        && rest.split_off(..header.packed_bytes as usize).is_some()
    {
        len = bytes.len() - rest.len();
    }
    len
}

fn after_levels<'a>(page: &'a Page, chunk: &ColumnChunkMetaData) -> Option<&'a [u8]> {
    let (mut rest, column) = (&page.buffer()[..], chunk.column_descr());
    match *page {
        Page::DictionaryPage { .. } => {}
        Page::DataPageV2 {
            def_levels_byte_len: definitions,
            rep_levels_byte_len: repetitions,
            ..
        } => rest = rest.get(definitions as usize + repetitions as usize..)?,
        Page::DataPage {
            num_values,
            def_level_encoding,
            rep_level_encoding,
            ..
        } => {
            for (most, encoding) in [
                (column.max_rep_level(), rep_level_encoding),
                (column.max_def_level(), def_level_encoding),
            ] {
                let len = match encoding {
                    _ if most == 0 => 0,
                    Encoding::RLE => 4 + u32::from_le_bytes(*rest.first_chunk()?) as usize,
                    _ => (num_values as usize * (most.ilog2() as usize + 1)).div_ceil(8),
                };
                rest = rest.get(len..)?;
            }
        }
    }
    Some(rest)
}

/// Absent if a list of lengths counts more than the page has values.
fn check_deltas(page: &Page, mut values: &[u8]) -> Option<()> {
    let lists = match page.encoding() {
        _ if values.is_empty() => 0,
        Encoding::DELTA_LENGTH_BYTE_ARRAY => 1,
        Encoding::DELTA_BYTE_ARRAY => 2,
        _ => 0,
    };
    for lists_after in (0..lists).rev() {
        let [block, miniblocks, count, _first] = [(); 4].map(|()| varint(&mut values));
        let count = count.filter(|&count| count <= page.num_values().into())?;
        let per_miniblock = block?.checked_div(miniblocks?).filter(|&len| len > 0)?;
        let mut left = count.saturating_sub(1);
        while lists_after > 0 && left > 0 {
            let _least_delta = varint(&mut values)?;
            for &bits in values.split_off(..usize::try_from(miniblocks?).ok()?)? {
                if left > 0 {
                    let len = per_miniblock.checked_mul(bits.into())? / 8;
                    values.split_off(..usize::try_from(len).ok()?)?;
                    left = left.saturating_sub(per_miniblock);
                }
            }
        }
    }
    Some(())
}
