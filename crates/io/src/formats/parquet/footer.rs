//! Reads a file's footer, refuses what cannot be true, and mends what writers are known to get wrong.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{HashMap, Result, Statistics, exec_err};
use datafusion::execution::cache::cache_manager::FileMetadata;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::FOOTER_SIZE;
use datafusion::parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, FooterTail, ParquetMetaData, ParquetMetaDataReader,
    RowGroupMetaData,
};
use manylane_common::scan::damaged;
use manylane_parquet::thrift;

use super::types::{self, Int96Check, TypeOptions};
use super::{page_index, statistics};
use crate::stores::pinned::PinnedFile;

/// So much of a file's end is read at once, in the hope that it holds the footer and the page index.
const TAIL_BYTES: u64 = 512 << 10;

/// A list takes two levels.
const MAX_SCHEMA_DEPTH: usize = 256;

const MAGIC_BYTES: i64 = 4;

pub(super) struct Footer {
    pub metadata: Arc<ParquetMetaData>,
    /// Those that it was read with.
    pub options: TypeOptions,
    /// For each column.
    pub int96_checks: Vec<Option<Int96Check>>,
    /// What planning has derived from it: its schema, and its statistics for the schema that they were last asked for in.
    pub schema: OnceLock<SchemaRef>,
    pub statistics: Mutex<Option<(SchemaRef, Statistics)>>,
    /// The start of each column chunk, with its row group and its column, in the file's order.
    chunks: Vec<(u64, usize, usize)>,
}

/// The end of a file, and the means to read the rest.
pub(super) struct Tail<'a> {
    pub file: &'a PinnedFile,
    start: u64,
    bytes: Bytes,
}

impl Tail<'_> {
    pub(super) async fn range(&self, range: Range<u64>) -> Result<Bytes> {
        match range.start.checked_sub(self.start) {
            Some(start) if range.start <= range.end && range.end <= self.file.meta.size => {
                Ok((self.bytes).slice(start as usize..(range.end - self.start) as usize))
            }
            _ => self.file.range(range).await,
        }
    }
}

impl Footer {
    pub(super) async fn read(file: &PinnedFile, options: TypeOptions) -> Result<Self> {
        let (size, start) = (file.meta.size, file.meta.size.saturating_sub(TAIL_BYTES));
        let bytes = file.range(start..size).await?;
        let last = (bytes.last_chunk()).ok_or_else(|| damaged("it is too short for Parquet"))?;
        let last = FooterTail::try_new(last)?;
        if last.is_encrypted_footer() {
            return exec_err!("it is encrypted, which is not supported");
        }
        let (tail, end) = (Tail { file, start, bytes }, size - FOOTER_SIZE as u64);
        let data_end = (end.checked_sub(last.metadata_length() as u64))
            .ok_or_else(|| damaged("its footer is longer than the file"))?;
        let encoded = tail.range(data_end..end).await?;
        let encoded = check_lengths(encoded)?;
        let mut builder = ParquetMetaDataReader::decode_metadata(&encoded)?.into_builder();
        let mut groups = builder.take_row_groups();
        let about = builder.build().file_metadata().clone();
        groups.retain(|group| {
            group.num_rows() != 0 || group.columns().iter().any(|it| it.num_values() != 0)
        });
        let groups = groups.into_iter();
        let groups = groups.map(|group| mend_group(group, &about, data_end));
        let groups = groups.collect::<Result<Vec<_>>>()?;
        // Some writers leave the file's count at zero. Those of the row groups are borne out by their columns.
        let mut counts = groups.iter().map(RowGroupMetaData::num_rows);
        let rows = (counts.try_fold(0, i64::checked_add))
            .ok_or_else(|| damaged("it counts more rows than there can be"))?;
        let typed = types::settle(&about, &groups, &tail, options).await?;
        let about = FileMetaData::new(
            about.version(),
            rows,
            about.created_by().map(str::to_owned),
            typed.key_values,
            typed.schema,
            about.column_orders().cloned(),
        );
        let mut chunks = Vec::new();
        for (place, group) in groups.iter().enumerate() {
            let columns = group.columns().iter().enumerate();
            chunks.extend(columns.map(|(column, chunk)| (chunk.byte_range().0, place, column)));
        }
        chunks.sort_unstable();
        let metadata = page_index::add(ParquetMetaData::new(about, groups), &tail).await?;
        Ok(Self {
            metadata: Arc::new(metadata),
            options,
            int96_checks: typed.int96_checks,
            schema: OnceLock::new(),
            statistics: Mutex::default(),
            chunks,
        })
    }

    /// The column chunk that the byte `at` is in, and its column.
    pub(super) fn chunk_at(&self, at: u64) -> Option<(&ColumnChunkMetaData, usize)> {
        let before = self.chunks.partition_point(|chunk| chunk.0 <= at);
        let (_, group, column) = *self.chunks[..before].last()?;
        Some((self.metadata.row_group(group).column(column), column))
    }
}

impl FileMetadata for Footer {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn memory_size(&self) -> usize {
        self.metadata.memory_size() + size_of_val(&*self.chunks)
    }

    fn extra_info(&self) -> HashMap<String, String> {
        HashMap::new()
    }
}

/// Refuses a list that is longer than the footer, and a schema whose tree is too wide or too deep.
/// It also gives its type to an empty list of structs, which fastparquet leaves out.
fn check_lengths(footer: Bytes) -> Result<Bytes> {
    let mut untyped = Vec::new();
    // The children of the schema's latest element, and those that each group above it has yet to get.
    let (mut children, mut awaited) = (0, Vec::<i64>::new());
    let (mut most_children, mut depth) = (0, 0);
    let whole = thrift::walk(&footer, |fields, value| match (fields, value) {
        ([2, 5], Some(count)) => children = count,
        ([4 | 5 | 7, thrift::UNTYPED_LIST], Some(left)) => {
            untyped.push(footer.len() - left as usize - 1)
        }
        ([2], None) => {
            awaited.last_mut().into_iter().for_each(|left| *left -= 1);
            awaited.push(children);
            most_children = most_children.max(std::mem::take(&mut children) as u64);
            depth = depth.max(awaited.len());
            while awaited.pop_if(|left| *left <= 0).is_some() {}
        }
        _ => {}
    });
    match whole {
        Some(len) if most_children <= len as u64 && depth > MAX_SCHEMA_DEPTH => {
            exec_err!("its schema nests deeper than the limit of {MAX_SCHEMA_DEPTH} levels")
        }
        Some(len) if most_children <= len as u64 && untyped.is_empty() => Ok(footer),
        Some(len) if most_children <= len as u64 => {
            let mut mended = footer.to_vec();
            untyped
                .into_iter()
                .for_each(|at| mended[at] = thrift::STRUCT);
            Ok(mended.into())
        }
        _ => Err(damaged("its footer cannot be decoded")),
    }
}

fn mend_group(
    group: RowGroupMetaData,
    about: &FileMetaData,
    data_end: u64,
) -> Result<RowGroupMetaData> {
    let (rows, mut builder) = (group.num_rows(), group.into_builder());
    let mend = |(column, chunk): (usize, ColumnChunkMetaData)| {
        // Some writers say that there is no dictionary with an offset of zero.
        let dictionary = (chunk.dictionary_page_offset())
            .filter(|start| (MAGIC_BYTES..chunk.data_page_offset()).contains(start));
        let chunk = chunk.into_builder().set_dictionary_page_offset(dictionary);
        let chunk = chunk.build()?;
        check_chunk(&chunk, rows, data_end)?;
        statistics::mend(chunk, column, about)
    };
    let chunks = builder.take_columns().into_iter().enumerate().map(mend);
    let chunks = chunks.collect::<Result<_>>()?;
    Ok(builder.set_column_metadata(chunks).build()?)
}

fn check_chunk(chunk: &ColumnChunkMetaData, rows: i64, data_end: u64) -> Result<()> {
    let (column, name) = (chunk.column_descr(), chunk.column_path());
    let start = (chunk.dictionary_page_offset()).unwrap_or(chunk.data_page_offset());
    let room = (data_end as i64).saturating_sub(start);
    if start < MAGIC_BYTES || !(1..=room).contains(&chunk.compressed_size()) {
        return Err(damaged(format!("the column {name} lies outside the file")));
    }
    let values = chunk.num_values();
    if rows < 1 || values < rows || values > rows && column.max_rep_level() == 0 {
        return Err(damaged(format!(
            "a row group of {rows} rows has {values} values in the column {name}"
        )));
    }
    // A batch reserves this width for each row. Only NULLs take less in the file.
    let width = i64::from(column.type_length());
    if width > chunk.uncompressed_size() && width.saturating_mul(values.min(1 << 15)) > 1 << 30 {
        return Err(damaged(format!(
            "one value of the column {name} is longer than all together"
        )));
    }
    match chunk.compression() {
        Compression::LZO => exec_err!("it is compressed with LZO, which is not supported"),
        _ => Ok(()),
    }
}
