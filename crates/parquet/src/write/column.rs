//! Encodes one flat column, in pages of version 1 with a dictionary or in `PLAIN`.

use std::cell::RefCell;

use arrow::array::{ArrayRef, BinaryViewArray, ByteView, MAX_INLINE_VIEW_LEN};
use arrow::datatypes::DataType;
use bytes::Bytes;
use parquet::basic::{BoundaryOrder, Compression, Encoding, PageType, Type};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{
    ColumnChunkMetaData, ColumnIndexBuilder, OffsetIndexBuilder, PageEncodingStats,
};
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};
use parquet::schema::types::ColumnDescPtr;

use super::bounds::{self, Bounds, Order};
use super::dictionary::{Dictionary, is_worth_trying};
use super::values::{self, PageValues, Part};
use crate::header::{DATA_PAGE, DICTIONARY_PAGE, PageHeader};
use crate::{codec, hybrid};

/// A thread keeps scratch space of up to so many bytes.
const KEPT_BYTES: usize = 4 << 20;

thread_local! {
    /// For a page, and for the same compressed.
    static SCRATCH: RefCell<[Vec<u8>; 2]> = RefCell::default();
}

/// What the writer's properties say of one column.
#[derive(Debug)]
pub(super) struct ColumnFormat {
    column: ColumnDescPtr,
    order: Order,
    /// The bytes of a value, unless it is a string.
    width: Option<usize>,
    codec: Compression,
    /// The most rows and bytes.
    page_size: (usize, usize),
    /// Absent if there is to be none.
    dictionary_bytes: Option<usize>,
    /// The longest bound of a chunk, and of a page.
    bound_bytes: [usize; 2],
}

/// A page whose place in the dictionary is settled, so that any thread can encode it.
pub(super) struct PlannedPage {
    values: PageValues,
    codes: Option<PageCodes>,
}

struct PageCodes {
    codes: Vec<u32>,
    width: usize,
    /// For strings, their bounds and the sum of their lengths.
    measured: Option<(Option<Bounds>, usize)>,
}

/// A page as the file has it.
#[derive(Debug)]
pub struct EncodedPage {
    bytes: Bytes,
    /// With its header.
    unpacked_bytes: usize,
    kind: (PageType, Encoding),
    rows: usize,
    nulls: usize,
    bounds: Option<Bounds>,
    string_bytes: Option<i64>,
}

impl EncodedPage {
    /// The memory that it holds.
    pub fn len_bytes(&self) -> usize {
        size_of::<Self>() + self.bytes.len()
    }
}

/// What the pieces of a chunk pass on from one to the next.
#[derive(Debug, Default)]
pub(super) struct ChunkState {
    has_started: bool,
    has_codes: bool,
    dictionary: Option<Dictionary>,
}

impl ColumnFormat {
    /// Absent for a type or a property that only the parquet crate writes.
    pub(super) fn new(
        column: ColumnDescPtr,
        ty: &DataType,
        properties: &WriterProperties,
    ) -> Option<Self> {
        use DataType as D;
        let order = match ty {
            D::Int8 | D::Int16 | D::Int32 | D::Int64 | D::Date32 | D::Time32(_) | D::Time64(_) => {
                Order::Signed
            }
            D::Timestamp(..) | D::Duration(_) | D::Decimal128(..) => Order::Signed,
            D::UInt8 | D::UInt16 | D::UInt32 | D::UInt64 => Order::Unsigned,
            D::Float32 | D::Float64 => Order::Float,
            D::Utf8 | D::LargeUtf8 | D::Utf8View => Order::Text,
            D::Binary | D::LargeBinary | D::BinaryView => Order::Bytes,
            _ => return None,
        };
        let width = match column.physical_type() {
            Type::INT32 | Type::FLOAT => Some(4),
            Type::INT64 | Type::DOUBLE => Some(8),
            Type::BYTE_ARRAY => None,
            _ => return None,
        };
        let path = column.path();
        let is_usual = properties.writer_version() == WriterVersion::PARQUET_1_0
            && codec::is_known(properties.compression(path))
            && properties.encoding(path).is_none()
            && properties.bloom_filter_properties(path).is_none()
            && properties.statistics_enabled(path) == EnabledStatistics::Page;
        let bound_bytes = [
            properties.statistics_truncate_length(),
            properties.column_index_truncate_length(),
        ];
        is_usual.then(|| Self {
            order,
            width,
            codec: properties.compression(path),
            page_size: (
                properties.data_page_row_count_limit(),
                properties.column_data_page_size_limit(path),
            ),
            dictionary_bytes: (properties.dictionary_enabled(path))
                .then(|| properties.column_dictionary_page_size_limit(path)),
            bound_bytes: bound_bytes.map(|len| len.unwrap_or(usize::MAX)),
            column: column.clone(),
        })
    }

    fn key_bytes(&self) -> usize {
        self.bound_bytes[0]
            .max(self.bound_bytes[1])
            .saturating_add(1)
    }

    pub(super) fn cut(&self, arrays: &[ArrayRef]) -> Result<Vec<PageValues>> {
        let pages = values::cut(arrays, self.width, self.page_size)?;
        match self.column.max_def_level() == 0 && pages.iter().any(|it| it.validity.is_some()) {
            true => Err(self.error("has a NULL, which its type does not allow")),
            false => Ok(pages),
        }
    }

    fn error(&self, why: &str) -> ParquetError {
        ParquetError::General(format!("the column {} {why}", self.column.path()))
    }

    /// Gives `pages` their codes, for as long as the dictionary has room. `is_last` says that the chunk ends with them.
    pub(super) fn plan(
        &self,
        state: &mut ChunkState,
        pages: Vec<PageValues>,
        is_last: bool,
    ) -> Vec<PlannedPage> {
        if !std::mem::replace(&mut state.has_started, true) {
            let is_worthwhile = |&most: &usize| is_worth_trying(&pages, self.width, most, is_last);
            state.dictionary = self
                .dictionary_bytes
                .filter(is_worthwhile)
                .map(Dictionary::new);
        }
        let plan = |values: PageValues| {
            let codes = state.dictionary.as_mut().and_then(|dictionary| {
                let codes = dictionary.codes(&values, self.width)?;
                Some(PageCodes {
                    width: (dictionary.len().max(2) - 1).ilog2() as usize + 1,
                    measured: self
                        .width
                        .is_none()
                        .then(|| dictionary.measure(&codes, self.key_bytes())),
                    codes,
                })
            });
            state.has_codes |= codes.is_some();
            PlannedPage { values, codes }
        };
        pages.into_iter().map(plan).collect()
    }

    /// The page whose bytes `fill` appends.
    fn seal(
        &self,
        mut header: PageHeader,
        fill: impl FnOnce(&mut Vec<u8>),
    ) -> Result<(Bytes, usize)> {
        let [mut page, mut packed] = SCRATCH.take();
        page.clear();
        packed.clear();
        fill(&mut page);
        codec::pack(self.codec, &page, &mut packed)?;
        if i32::try_from(page.len().max(packed.len())).is_err() {
            return Err(self.error("has more than the 2 GB of a page in a few rows"));
        }
        (header.unpacked_bytes, header.packed_bytes) = (page.len() as i64, packed.len() as i64);
        let mut bytes = Vec::with_capacity(packed.len() + 32);
        header.put(&mut bytes);
        let unpacked_bytes = bytes.len() + page.len();
        bytes.extend_from_slice(&packed);
        if page.capacity() <= KEPT_BYTES {
            SCRATCH.set([page, packed]);
        }
        Ok((bytes.into(), unpacked_bytes))
    }

    /// Appends `page`, which becomes several if its strings are long and have no codes.
    pub(super) fn encode(&self, page: PlannedPage, to: &mut Vec<EncodedPage>) -> Result<()> {
        if page.codes.is_some() {
            to.push(self.encode_one(page.values, page.codes)?);
            return Ok(());
        }
        for values in page.values.cut_by_bytes(self.page_size.1)? {
            to.push(self.encode_one(values, None)?);
        }
        Ok(())
    }

    fn encode_one(&self, values: PageValues, codes: Option<PageCodes>) -> Result<EncodedPage> {
        let encoding = if codes.is_some() {
            Encoding::RLE_DICTIONARY
        } else {
            Encoding::PLAIN
        };
        let header = PageHeader {
            kind: DATA_PAGE,
            values: values.rows as i64,
            encoding: encoding as i64,
            ..PageHeader::default()
        };
        let (nulls, mut value_bytes) = (values.null_count(), 0);
        let (bytes, unpacked_bytes) = self.seal(header, |page| {
            if self.column.max_def_level() > 0 {
                hybrid::encode_validity(values.validity.as_ref(), values.rows, page);
            }
            let start = page.len();
            match &codes {
                Some(PageCodes { codes, width, .. }) => {
                    page.push(*width as u8);
                    hybrid::encode(codes, *width, page);
                }
                None => values.parts.iter().for_each(|part| put_plain(part, page)),
            }
            value_bytes = page.len() - start;
        })?;
        let (bounds, string_bytes) = match (self.width, codes.and_then(|codes| codes.measured)) {
            (Some(4), _) => (bounds::of_half_words(&values, self.order), None),
            (Some(_), _) => (bounds::of_words(&values, self.order), None),
            (None, Some((bounds, len_bytes))) => (bounds, Some(len_bytes)),
            (None, None) => (
                bounds::of_views(&values, self.key_bytes()),
                Some(value_bytes - 4 * (values.rows - nulls)),
            ),
        };
        Ok(EncodedPage {
            bytes,
            unpacked_bytes,
            kind: (PageType::DATA_PAGE, encoding),
            rows: values.rows,
            nulls,
            bounds,
            string_bytes: string_bytes.map(|len| len as i64),
        })
    }

    /// The dictionary's page, if the chunk has one.
    pub(super) fn encode_dictionary(&self, state: ChunkState) -> Result<Option<EncodedPage>> {
        let encode = |dictionary: Dictionary| {
            let header = PageHeader {
                kind: DICTIONARY_PAGE,
                entries: dictionary.len() as i64,
                encoding: Encoding::PLAIN as i64,
                ..PageHeader::default()
            };
            let (bytes, unpacked_bytes) =
                self.seal(header, |page| page.extend_from_slice(&dictionary.page))?;
            Ok(EncodedPage {
                bytes,
                unpacked_bytes,
                kind: (PageType::DICTIONARY_PAGE, Encoding::PLAIN),
                rows: 0,
                nulls: 0,
                bounds: None,
                string_bytes: None,
            })
        };
        state
            .dictionary
            .filter(|_| state.has_codes)
            .map(encode)
            .transpose()
    }

    /// The bytes of the chunk that has these data `pages`, and what the footer is to say of it if it starts a file.
    pub(super) fn close(
        &self,
        dictionary: Option<EncodedPage>,
        pages: Vec<EncodedPage>,
    ) -> Result<(Vec<Bytes>, ColumnCloseResult)> {
        let first = dictionary
            .as_ref()
            .map_or(0, |page| page.bytes.len() as i64);
        let (mut offsets, mut end) = (OffsetIndexBuilder::new(), first);
        for page in &pages {
            offsets.append_row_count(page.rows as i64);
            offsets.append_offset_and_size(end, page.bytes.len() as i32);
            offsets.append_unencoded_byte_array_data_bytes(page.string_bytes);
            end += page.bytes.len() as i64;
        }
        let all = Vec::from_iter(dictionary.iter().chain(&pages));
        let kinds = all
            .chunk_by(|a, b| a.kind == b.kind)
            .map(|alike| PageEncodingStats {
                page_type: alike[0].kind.0,
                encoding: alike[0].kind.1,
                count: alike.len() as i32,
            });
        let sum =
            |part: fn(&EncodedPage) -> usize| all.iter().map(|page| part(page)).sum::<usize>();
        let bounds = pages
            .iter()
            .filter_map(|page| page.bounds.clone())
            .reduce(Bounds::or);
        let bounds = bounds.and_then(|bounds| bounds.stated(self.order, self.bound_bytes[0]));
        let statistics = bounds::statistics(
            self.column.physical_type(),
            self.order,
            bounds,
            sum(|it| it.nulls),
        );
        let metadata = ColumnChunkMetaData::builder(self.column.clone())
            .set_compression(self.codec)
            .set_encodings(
                all.iter()
                    .map(|page| page.kind.1)
                    .chain([Encoding::RLE])
                    .collect(),
            )
            .set_page_encoding_stats(kinds.collect())
            .set_total_compressed_size(end)
            .set_total_uncompressed_size(sum(|it| it.unpacked_bytes) as i64)
            .set_num_values(sum(|it| it.rows) as i64)
            .set_dictionary_page_offset(dictionary.as_ref().map(|_| 0))
            .set_data_page_offset(first)
            .set_statistics(statistics)
            .set_unencoded_byte_array_data_bytes(pages.iter().map(|page| page.string_bytes).sum())
            .build()?;
        let closed = ColumnCloseResult {
            bytes_written: end as u64,
            rows_written: metadata.num_values() as u64,
            metadata,
            bloom_filter: None,
            column_index: self.column_index(&pages).transpose()?,
            offset_index: Some(offsets.build()),
        };
        Ok((all.iter().map(|page| page.bytes.clone()).collect(), closed))
    }

    /// Absent if a page has values but no bounds, as one of NaNs does.
    fn column_index(&self, pages: &[EncodedPage]) -> Option<Result<ColumnIndexMetaData>> {
        let (mut index, mut keys) = (
            ColumnIndexBuilder::new(self.column.physical_type()),
            Vec::new(),
        );
        for page in pages {
            if page.nulls == page.rows {
                index.append(true, Vec::new(), Vec::new(), page.nulls as i64);
                continue;
            }
            let bounds = page.bounds.as_ref()?;
            let [(min, _), (max, _)] = bounds.stated(self.order, self.bound_bytes[1])?;
            keys.push(match self.width {
                Some(_) => [bounds.min.clone(), bounds.max.clone()],
                None => [min.clone(), max.clone()],
            });
            index.append(false, min, max, page.nulls as i64);
        }
        if keys.is_sorted_by(|a, b| a[0] <= b[0] && a[1] <= b[1]) {
            index.set_boundary_order(BoundaryOrder::ASCENDING);
        } else if keys.is_sorted_by(|a, b| a[0] >= b[0] && a[1] >= b[1]) {
            index.set_boundary_order(BoundaryOrder::DESCENDING);
        }
        Some(index.build())
    }
}

fn put_plain(part: &Part, page: &mut Vec<u8>) {
    match part {
        Part::Words(words) => page.extend_from_slice(words),
        Part::Strings(strings) => strings
            .views()
            .iter()
            .for_each(|&view| put_string(strings, view, page)),
        Part::Coded(keys, entries) => {
            keys.iter()
                .for_each(|&key| put_string(entries, entries.views()[key as usize], page));
        }
    }
}

#[inline(always)]
fn put_string(strings: &BinaryViewArray, view: u128, page: &mut Vec<u8>) {
    /// A copy of a fixed length has no branch that depends on the string.
    const BLOCK: usize = 96;
    let (len, end) = (view as u32 as usize, page.len() + 4 + view as u32 as usize);
    if len <= MAX_INLINE_VIEW_LEN as usize {
        page.extend_from_slice(&view.to_le_bytes());
    } else {
        let view = ByteView::from(view);
        let from = &strings.data_buffers()[view.buffer_index as usize][view.offset as usize..];
        page.extend_from_slice(&view.length.to_le_bytes());
        match from.first_chunk::<BLOCK>() {
            Some(block) if len <= BLOCK => page.extend_from_slice(block),
            _ => page.extend_from_slice(&from[..len]),
        }
    }
    page.truncate(end);
}
