//! Reads a file's page index, and keeps the parts of it that can be trusted.

use std::ops::Range;

use datafusion::common::Result;
use datafusion::parquet::DecodeResult;
use datafusion::parquet::data_type::AsBytes;
use datafusion::parquet::file::metadata::{
    ColumnChunkMetaData, PageIndexPolicy, ParquetMetaData, ParquetMetaDataPushDecoder,
};
use datafusion::parquet::file::page_index::column_index::{
    ColumnIndexMetaData, PrimitiveColumnIndex,
};
use datafusion::parquet::file::page_index::offset_index::PageLocation;
use datafusion::parquet::schema::types::ColumnDescriptor;
use manylane_common::scan::damaged;
use manylane_parquet::thrift;

use super::footer::Tail;
use super::statistics::{are_in_order, has_known_order};

/// Where the index of the pages' bounds is, and that of their places.
fn ranges(chunk: &ColumnChunkMetaData) -> impl Iterator<Item = Range<u64>> {
    let both = [
        chunk.column_index_offset().zip(chunk.column_index_length()),
        chunk.offset_index_offset().zip(chunk.offset_index_length()),
    ];
    let range = |(start, len): (i64, i32)| start as u64..(start as u64).saturating_add(len as u64);
    both.into_iter().flatten().map(range)
}

/// `metadata` with its page index, or else without a trace of one, so that DataFusion does not read it for itself.
pub(super) async fn add(metadata: ParquetMetaData, tail: &Tail<'_>) -> Result<ParquetMetaData> {
    let chunks = || metadata.row_groups().iter().flat_map(|it| it.columns());
    let is_whole = chunks().all(|chunk| chunk.offset_index_length().is_some_and(|len| len > 0));
    let span = (chunks().flat_map(ranges)).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    let Some(span) = span else {
        return Ok(metadata);
    };
    if !is_whole || span.end > tail.file.meta.size {
        return without_index(metadata);
    }
    let bytes = tail.range(span.clone()).await?;
    let is_readable = |range: Range<u64>| {
        let part = &bytes[(range.start - span.start) as usize..(range.end - span.start) as usize];
        thrift::walk(part, |_, _| {}).is_some()
    };
    if !chunks().flat_map(ranges).all(is_readable) {
        return without_index(metadata);
    }
    let mut decoder =
        ParquetMetaDataPushDecoder::try_new_with_metadata(tail.file.meta.size, metadata)?
            .with_page_index_policy(PageIndexPolicy::Optional);
    decoder.push_range(span, bytes)?;
    match decoder.try_decode()? {
        DecodeResult::Data(metadata) => keep_sound(metadata),
        _ => Err(damaged("its page index cannot be decoded")),
    }
}

fn without_index(metadata: ParquetMetaData) -> Result<ParquetMetaData> {
    let mut builder = metadata.into_builder();
    let mut groups = builder.take_row_groups();
    for chunk in groups.iter_mut().flat_map(|group| group.columns_mut()) {
        *chunk = (chunk.clone().into_builder())
            .set_column_index_offset(None)
            .set_offset_index_offset(None)
            .build()?;
    }
    let builder = builder.set_column_index(None).set_offset_index(None);
    Ok(builder.set_row_groups(groups).build())
}

fn keep_sound(metadata: ParquetMetaData) -> Result<ParquetMetaData> {
    let about = metadata.file_metadata().clone();
    let mut builder = metadata.into_builder();
    let (Some(mut bounds), Some(places)) = (builder.take_column_index(), builder.offset_index())
    else {
        return without_index(builder.build());
    };
    for ((group, places), bounds) in builder.row_groups().iter().zip(places).zip(&mut bounds) {
        for (column, chunk) in group.columns().iter().enumerate() {
            let pages = places[column].page_locations();
            if !are_in_place(pages, chunk, group.num_rows()) {
                return without_index(builder.build());
            }
            if !has_known_order(&about, column, false)
                || !is_sound(&bounds[column], chunk.column_descr(), pages.len())
            {
                bounds[column] = ColumnIndexMetaData::NONE;
            }
        }
    }
    Ok(builder.set_column_index(Some(bounds)).build())
}

/// Whether `pages` follow each other to the end of `chunk`, and through its rows.
fn are_in_place(pages: &[PageLocation], chunk: &ColumnChunkMetaData, rows: i64) -> bool {
    let (start, len) = chunk.byte_range();
    let end = |page: &PageLocation| page.offset.saturating_add(page.compressed_page_size.into());
    let follows = |pair: &[PageLocation]| {
        end(&pair[0]) == pair[1].offset && pair[0].first_row_index < pair[1].first_row_index
    };
    pages
        .first()
        .zip(pages.last())
        .is_some_and(|(first, last)| {
            (first.first_row_index == 0 && first.offset >= start as i64)
                && (last.first_row_index < rows && end(last) == (start + len) as i64)
                && pages.iter().all(|page| page.compressed_page_size > 0)
                && pages.windows(2).all(follows)
        })
}

fn is_sound(index: &ColumnIndexMetaData, column: &ColumnDescriptor, pages: usize) -> bool {
    use ColumnIndexMetaData as I;
    fn bounds<T: AsBytes>(index: &PrimitiveColumnIndex<T>, page: usize) -> Option<[&[u8]; 2]> {
        Some([index.min_value(page)?, index.max_value(page)?].map(T::as_bytes))
    }
    let is_page_sound = |page: usize| {
        let bounds = match index {
            I::BOOLEAN(index) => bounds(index, page),
            I::INT32(index) => bounds(index, page),
            I::INT64(index) => bounds(index, page),
            I::FLOAT(index) => bounds(index, page),
            I::DOUBLE(index) => bounds(index, page),
            I::BYTE_ARRAY(index) | I::FIXED_LEN_BYTE_ARRAY(index) => {
                (index.min_value(page).zip(index.max_value(page))).map(Into::into)
            }
            I::NONE | I::INT96(_) => return false,
        };
        match (bounds, index.null_count(page)) {
            (_, Some(..0)) => false,
            (Some([min, max]), _) => are_in_order(column, min, max),
            // A writer that has no bounds for a page may call it a page of NULLs.
            (None, nulls) => column.max_def_level() > 0 && nulls.is_some_and(|nulls| nulls > 0),
        }
    };
    !matches!(index, I::NONE)
        && index.num_pages() == pages as u64
        && index.null_counts().is_none_or(|nulls| nulls.len() == pages)
        && (0..pages).all(is_page_sound)
}
