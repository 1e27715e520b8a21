//! Decodes chosen rows of a flat column chunk.
//!
//! A [`ColumnReader`] moves forward through the rows of one row group. It reads, checks and unpacks a page only once a row
//! of it is asked for, and the dictionary only once a page needs it. Each page goes from the file to the batch while it is
//! in the cache. Strings stay in their page, or come as codes into the dictionary.
//!
//! | Module | Job |
//! |---|---|
//! | `pages` | Finds, reads and unpacks a page |
//! | `numbers`, `strings` | The values in `PLAIN`, and the lookup of dictionary codes |
//! | `spread` | Makes room for the NULLs among them |
//! | `transcode` | The other encodings, by way of `PLAIN` |

mod numbers;
mod pages;
mod spread;
mod strings;
mod transcode;

use std::io;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::datatypes::DataType;
use manylane_cpu::wide;
use parquet::basic::{Encoding, Type};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::page_index::offset_index::PageLocation;
use parquet::schema::types::ColumnDescriptor;

use crate::bits::PADDING;
use crate::error::{CUT_SHORT, PageFault};
use crate::header::{DATA_PAGE_V2, bad_page};
use crate::hybrid::HybridDecoder;
use numbers::{BigEndian, LittleEndian, NumberDecoder};
use pages::{Page, PageReader};
use strings::StringDecoder;

/// The bytes of a file.
pub trait FileBytes: Send + Sync {
    /// Appends those from `at` on to `bytes`, which has room. Their count is in `len`.
    fn append(&self, at: u64, len: RangeInclusive<usize>, bytes: &mut Vec<u8>) -> io::Result<()>;
}

/// A column chunk of a file. Its footer must have been checked: the chunk lies in the file, and has a value for each row.
#[derive(Clone, Debug)]
pub struct ChunkPlace {
    /// With the page index, if there is one.
    pub footer: Arc<ParquetMetaData>,
    /// The number of the row group.
    pub group: usize,
    /// The number of the column, among the schema's leaves.
    pub column: usize,
}

impl ChunkPlace {
    /// What the footer says of it.
    pub fn chunk(&self) -> &ColumnChunkMetaData {
        self.footer.row_group(self.group).column(self.column)
    }

    /// Its data pages. There are none without an index.
    pub fn page_locations(&self) -> &[PageLocation] {
        let index = self.footer.offset_index();
        let index = index.and_then(|groups| groups.get(self.group)?.get(self.column));
        index.map_or(&[], |index| index.page_locations())
    }
}

/// Some of a page's values, by their indices among those that are not NULL.
enum Pick<'a> {
    All(Range<usize>),
    /// They ascend.
    Some(&'a [u32]),
}

impl Pick<'_> {
    fn end(&self) -> usize {
        match self {
            Self::All(all) => all.end,
            Self::Some(indices) => indices.last().map_or(0, |&last| last as usize + 1),
        }
    }
}

/// Values in `PLAIN`.
struct PlainValues {
    /// It has [`PADDING`] after `bytes`.
    page: Buffer,
    /// Those of the values from index `next` on.
    bytes: Range<usize>,
    next: usize,
}

impl PlainValues {
    fn new(page: Buffer, start: usize) -> Self {
        Self {
            bytes: start..page.len() - PADDING,
            page,
            next: 0,
        }
    }
}

/// Gathers the values of one batch, without its NULLs.
trait ValueDecoder: Send {
    /// The bytes that a value takes in `PLAIN`, if all take the same.
    fn width(&self) -> Option<usize>;
    fn start(&mut self, rows: usize);
    fn set_dictionary(&mut self, page: PlainValues, entries: usize) -> Result<(), PageFault>;
    fn dictionary(&mut self) -> ArrayRef;
    fn add_codes(&mut self, codes: &[u32]) -> Result<(), PageFault>;
    fn add_plain(&mut self, page: &mut PlainValues, pick: Pick<'_>) -> Result<(), PageFault>;
    /// There are as many values as `nulls` has valid rows.
    fn finish(&mut self, nulls: Option<NullBuffer>) -> ArrayRef;
}

fn check_codes(codes: &[u32], entries: usize) -> Result<(), PageFault> {
    let most = wide::run(
        #[inline(always)]
        || codes.iter().fold(0, |most, &code| most.max(code)),
    );
    match codes.is_empty() || (most as usize) < entries {
        true => Ok(()),
        false => Err("has a code that is not in the dictionary"),
    }
}

fn decoder(column: &ColumnDescriptor, ty: &DataType) -> Option<Box<dyn ValueDecoder>> {
    use DataType as D;
    let (own, width) = (ty.clone(), column.type_length() as usize);
    Some(match (column.physical_type(), ty) {
        _ if column.max_rep_level() > 0 || column.max_def_level() > 1 => return None,
        (Type::INT32, D::Int8 | D::Int16 | D::Int32 | D::UInt8 | D::UInt16 | D::UInt32)
        | (Type::INT32, D::Date32 | D::Time32(_))
        | (Type::FLOAT, D::Float32) => NumberDecoder::<i32, LittleEndian>::boxed(own, 4),
        (Type::INT64, D::Int64 | D::UInt64 | D::Timestamp(..) | D::Time64(_) | D::Duration(_))
        | (Type::DOUBLE, D::Float64) => NumberDecoder::<i64, LittleEndian>::boxed(own, 8),
        (Type::INT32, D::Decimal128(..)) => {
            NumberDecoder::<i32, LittleEndian>::boxed(D::Decimal32(9, 0), 4)
        }
        (Type::INT64, D::Decimal128(..)) => {
            NumberDecoder::<i64, LittleEndian>::boxed(D::Decimal64(18, 0), 8)
        }
        (Type::FIXED_LEN_BYTE_ARRAY, D::Decimal128(..)) => match width {
            1..=8 => NumberDecoder::<i64, BigEndian>::boxed(D::Decimal64(18, 0), width),
            9..=16 => NumberDecoder::<i128, BigEndian>::boxed(own, width),
            _ => return None,
        },
        (Type::BYTE_ARRAY, D::Utf8View | D::Utf8 | D::LargeUtf8) => StringDecoder::boxed(true),
        (Type::BYTE_ARRAY, D::BinaryView | D::Binary | D::LargeBinary) => {
            StringDecoder::boxed(false)
        }
        _ => return None,
    })
}

/// Whether a [`ColumnReader`] can read `column` as a `ty`.
pub fn is_readable(column: &ColumnDescriptor, ty: &DataType) -> bool {
    decoder(column, ty).is_some()
}

/// The page that the reader is in.
struct DataPage {
    rows: Range<usize>,
    validity: Option<BooleanBuffer>,
    /// A row of the page, and the values before it.
    counted: (usize, usize),
    values: PageValues,
}

enum PageValues {
    Plain(PlainValues),
    Codes(HybridDecoder),
}

impl DataPage {
    fn new(
        (Page { header, bytes }, rows): (Page, Range<usize>),
        is_optional: bool,
        width: Option<usize>,
    ) -> Result<Self, PageFault> {
        let (end, page) = (bytes.len() - PADDING, Buffer::from_vec(bytes));
        let [repetitions, definitions] = header.level_bytes.map(|len| len as usize);
        let has_runs = header.kind == DATA_PAGE_V2 || header.level_encoding == Encoding::RLE as i64;
        let levels = match () {
            () if header.kind == DATA_PAGE_V2 => repetitions..repetitions + definitions,
            () if !is_optional => 0..0,
            () if has_runs => 4..4 + bytemuck::pod_read_unaligned::<u32>(&page[..4]) as usize,
            () => 0..rows.len().div_ceil(8),
        };
        let start = Some(levels.end)
            .filter(|&start| start <= end)
            .ok_or(CUT_SHORT)?;
        let validity = match (is_optional, has_runs) {
            (false, _) => None,
            (true, true) => {
                HybridDecoder::new(page.clone(), levels, 1)?.into_validity(rows.len())?
            }
            (true, false) => Some(BooleanBuffer::new(page.clone(), 0, rows.len())),
        };
        let count = validity
            .as_ref()
            .map_or(rows.len(), BooleanBuffer::count_set_bits);
        let is = |known: Encoding| header.encoding == known as i64;
        let values = if is(Encoding::PLAIN) {
            PageValues::Plain(PlainValues::new(page, start))
        } else if is(Encoding::RLE_DICTIONARY) || is(Encoding::PLAIN_DICTIONARY) {
            let width = page[start].into();
            PageValues::Codes(HybridDecoder::new(page, end.min(start + 1)..end, width)?)
        } else {
            let plain = transcode::to_plain(header.encoding, &page[start..end], count, width)?;
            PageValues::Plain(PlainValues::new(Buffer::from_vec(plain), 0))
        };
        Ok(Self {
            validity: validity.filter(|_| count < rows.len()),
            rows,
            counted: (0, 0),
            values,
        })
    }

    /// The values before `row`, which is counted from the start of the page and never goes back.
    #[inline(always)]
    fn values_before(&mut self, row: usize) -> usize {
        let (Some(valid), (last, count)) = (&self.validity, self.counted) else {
            return row;
        };
        let more = match row - last {
            0 => 0,
            1 => valid.value(last).into(),
            len => valid
                .inner()
                .count_set_bits_offset(valid.offset() + last, len),
        };
        self.counted = (row, count + more);
        count + more
    }
}

/// Reads one column chunk. After an error it must not be used.
pub struct ColumnReader {
    pages: PageReader,
    decoder: Box<dyn ValueDecoder>,
    has_dictionary: bool,
    page: Option<DataPage>,
    /// Scratch space.
    indices: Vec<u32>,
    codes: Vec<u32>,
}

impl ColumnReader {
    /// Absent unless the column [is readable](is_readable) as `ty`.
    pub fn new(file: Arc<dyn FileBytes>, place: ChunkPlace, ty: &DataType) -> Option<Self> {
        Some(Self {
            decoder: decoder(place.chunk().column_descr(), ty)?,
            pages: PageReader::new(file, place),
            has_dictionary: false,
            page: None,
            indices: Vec::new(),
            codes: Vec::new(),
        })
    }

    fn name<T>(&self, result: Result<T, PageFault>) -> io::Result<T> {
        result.map_err(|why| bad_page(self.pages.place.chunk(), why))
    }

    fn load_dictionary(&mut self) -> io::Result<()> {
        if !self.has_dictionary {
            let page = self.pages.dictionary()?;
            let Page { header, bytes } = self.name(page.ok_or("has codes, but no dictionary"))?;
            let entries = PlainValues::new(Buffer::from_vec(bytes), 0);
            let set = self
                .decoder
                .set_dictionary(entries, header.entries as usize);
            self.has_dictionary = self.name(set).map(|()| true)?;
        }
        Ok(())
    }

    /// The entries of the dictionary, if the footer says that every value is one of them.
    pub fn whole_dictionary(&mut self) -> io::Result<Option<ArrayRef>> {
        let chunk = self.pages.place.chunk();
        let is_whole = chunk.page_encoding_stats_mask().is_some_and(|mask| {
            mask.is_only(Encoding::RLE_DICTIONARY) || mask.is_only(Encoding::PLAIN_DICTIONARY)
        });
        if !is_whole || chunk.dictionary_page_offset().is_none() {
            return Ok(None);
        }
        self.load_dictionary()?;
        Ok(Some(self.decoder.dictionary()))
    }

    /// The values of `rows`, which are not before those of the last call. `kept` chooses among them: it ascends, and counts
    /// from their start.
    ///
    /// Strings and bytes come as views, or as a dictionary array of views. A decimal that the file has in at most eight
    /// bytes comes as its integer, in a `Decimal32` or `Decimal64` whose precision and scale mean nothing.
    pub fn read(&mut self, rows: Range<usize>, mut kept: Option<&[u32]>) -> io::Result<ArrayRef> {
        let len = kept.map_or(rows.len(), <[u32]>::len);
        self.decoder.start(len);
        let (mut validity, mut done) = (None::<BooleanBufferBuilder>, 0);
        while done < len {
            let first = rows.start + kept.map_or(done, |kept| kept[0] as usize);
            let mut page = match self.page.take().filter(|page| first < page.rows.end) {
                Some(page) => page,
                None => {
                    let is_optional = self.pages.place.chunk().column_descr().max_def_level() > 0;
                    let page =
                        DataPage::new(self.pages.seek(first)?, is_optional, self.decoder.width());
                    self.name(page)?
                }
            };
            let (start, end) = (page.rows.start, page.rows.end.min(rows.end));
            let here = kept.as_mut().and_then(|kept| {
                kept.split_off(..kept.partition_point(|&row| rows.start + (row as usize) < end))
            });
            let count = here.map_or(end - first, <[u32]>::len);
            if page.validity.is_some() && validity.is_none() {
                validity
                    .insert(BooleanBufferBuilder::new(len))
                    .append_n(done, true);
            }
            let mut indices = std::mem::take(&mut self.indices);
            indices.clear();
            let in_page = |&row: &u32| rows.start + row as usize - start;
            match (page.validity.clone().zip(validity.as_mut()), here) {
                (Some((own, all)), None) => all.append_buffer(&own.slice(first - start, count)),
                (Some((own, all)), Some(here)) => {
                    for row in here.iter().map(in_page) {
                        let is_valid = own.value(row);
                        all.append(is_valid);
                        indices.extend(is_valid.then(|| page.values_before(row) as u32));
                    }
                }
                (None, _) => {
                    indices.extend(
                        here.unwrap_or_default()
                            .iter()
                            .map(|row| in_page(row) as u32),
                    );
                    validity
                        .iter_mut()
                        .for_each(|all| all.append_n(count, true));
                }
            }
            let pick = match here {
                Some(_) => Pick::Some(&indices),
                None => {
                    Pick::All(page.values_before(first - start)..page.values_before(end - start))
                }
            };
            self.add(&mut page.values, pick)?;
            (self.page, self.indices, done) = (Some(page), indices, done + count);
        }
        let nulls = validity.map(|mut validity| NullBuffer::new(validity.finish()));
        Ok(self
            .decoder
            .finish(nulls.filter(|nulls| nulls.null_count() > 0)))
    }

    fn add(&mut self, values: &mut PageValues, pick: Pick<'_>) -> io::Result<()> {
        let added = match (values, pick) {
            (_, Pick::Some([])) => Ok(()),
            (_, Pick::All(none)) if none.is_empty() => Ok(()),
            (PageValues::Plain(plain), pick) => self.decoder.add_plain(plain, pick),
            (PageValues::Codes(hybrid), pick) => {
                self.load_dictionary()?;
                self.codes.clear();
                let read = match pick {
                    Pick::All(all) => hybrid.read(all, &mut self.codes),
                    Pick::Some(indices) => hybrid.pick(indices, &mut self.codes),
                };
                read.and_then(|()| self.decoder.add_codes(&self.codes))
            }
        };
        self.name(added)
    }
}
