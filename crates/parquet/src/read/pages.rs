//! Finds, reads and unpacks the pages of a column chunk. A page that is passed over costs its header at most.

use std::io::Result;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::Compression;
use parquet::column::page::PageReader as _;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::{ChunkPlace, FileBytes};
use crate::bits::PADDING;
use crate::codec;
use crate::error::{CUT_SHORT, reserve};
use crate::header::{DATA_PAGE, DATA_PAGE_V2, DICTIONARY_PAGE, PageHeader, bad_page};

/// The usual header, with statistics, is shorter.
const HEADER_BYTES: usize = 512;

/// Small pages are read so many bytes at a time.
const READ_BYTES: usize = 64 << 10;

/// A page as it is decoded.
pub(super) struct Page {
    pub header: PageHeader,
    /// Its levels and values, and then [`PADDING`].
    pub bytes: Vec<u8>,
}

pub(super) struct PageReader {
    file: Arc<dyn FileBytes>,
    pub place: ChunkPlace,
    /// What has been read last, and where it starts in the file.
    window: Vec<u8>,
    window_start: u64,
    /// Where the next page starts, in the file and in the rows.
    next_byte: u64,
    next_row: usize,
}

impl PageReader {
    pub(super) fn new(file: Arc<dyn FileBytes>, place: ChunkPlace) -> Self {
        Self {
            file,
            next_byte: place.chunk().byte_range().0,
            place,
            window: Vec::new(),
            window_start: 0,
            next_row: 0,
        }
    }

    fn bytes_from(&self, at: u64) -> usize {
        let (start, len) = self.place.chunk().byte_range();
        (start + len).saturating_sub(at) as usize
    }

    /// The bytes from `at` on: `least` of them, or more if they are at hand. A read takes `most`.
    fn fill(&mut self, at: u64, least: usize, most: usize) -> Result<&[u8]> {
        let left = self.bytes_from(at);
        if least > left {
            return Err(bad_page(self.place.chunk(), CUT_SHORT));
        }
        let skipped = at.checked_sub(self.window_start);
        let skipped = skipped.map_or(usize::MAX, |skipped| skipped as usize);
        let skipped = skipped.min(self.window.len());
        let held = self.window.len() - skipped;
        if held >= least {
            return Ok(&self.window[skipped..]);
        }
        let most = most.clamp(least, left);
        self.window.drain(..skipped);
        if self.window.capacity() < most {
            let mut larger = reserve(most + most / 8)?;
            larger.extend_from_slice(&self.window);
            self.window = larger;
        }
        self.window_start = at;
        (self.file).append(
            at + held as u64,
            least - held..=most - held,
            &mut self.window,
        )?;
        Ok(&self.window)
    }

    /// The header at `at`, and the range of the page's body.
    fn header(&mut self, at: u64) -> Result<(PageHeader, Range<u64>)> {
        let (mut least, left) = (1, self.bytes_from(at));
        while least <= left {
            let bytes = self.fill(at, least, HEADER_BYTES.max(8 * least))?;
            let mut rest = bytes;
            match PageHeader::take(&mut rest) {
                Some(header) if (0..=left as i64).contains(&header.packed_bytes) => {
                    let start = at + (bytes.len() - rest.len()) as u64;
                    let end = start + header.packed_bytes as u64;
                    return Ok((header, start..end));
                }
                Some(_) => break,
                None => least = bytes.len() + 1,
            }
        }
        let why = if left == 0 {
            "is missing"
        } else {
            "has no valid header"
        };
        Err(bad_page(self.place.chunk(), why))
    }

    fn unpack(&mut self, header: PageHeader, body: Range<u64>) -> Result<Page> {
        let (place, len) = (self.place.clone(), (body.end - body.start) as usize);
        let chunk = place.chunk();
        let packed = &self.fill(body.start, len, READ_BYTES.max(len + HEADER_BYTES))?[..len];
        header.check(packed, chunk, chunk.num_values())?;
        let (codec, len) = match chunk.compression() {
            codec if codec != Compression::UNCOMPRESSED && !header.is_uncompressed => {
                (codec, header.unpacked_bytes as usize)
            }
            _ => (Compression::UNCOMPRESSED, len),
        };
        let [repetitions, definitions] = header.level_bytes.map(|len| len as usize);
        let levels =
            (repetitions.checked_add(definitions)).filter(|&it| it <= len.min(packed.len()));
        let levels = levels.ok_or_else(|| bad_page(chunk, CUT_SHORT))?;
        let mut bytes = reserve(len + PADDING)?;
        bytes.extend_from_slice(&packed[..levels]);
        let unpacked = match codec::is_known(codec) || len == levels {
            true => codec::unpack(codec, &packed[levels..], len - levels, &mut bytes),
            false => unpack_by_crate(chunk, &packed[levels..], len - levels, &mut bytes),
        };
        unpacked.map_err(|why| bad_page(chunk, &format!("cannot be unpacked: {why}")))?;
        bytes.extend([0; PADDING]);
        Ok(Page { header, bytes })
    }

    /// The chunk's dictionary, if it has one.
    pub(super) fn dictionary(&mut self) -> Result<Option<Page>> {
        let (header, body) = self.header(self.place.chunk().byte_range().0)?;
        (header.kind == DICTIONARY_PAGE)
            .then(|| self.unpack(header, body))
            .transpose()
    }

    /// The page that has `row`, which is past those of the last page, and its rows.
    pub(super) fn seek(&mut self, row: usize) -> Result<(Page, Range<usize>)> {
        let index = self.place.page_locations();
        let before = index.partition_point(|page| page.first_row_index as usize <= row);
        let stated_end = index.get(before).map(|next| next.first_row_index as usize);
        if let Some(page) = index[..before].last() {
            (self.next_byte, self.next_row) = (page.offset as u64, page.first_row_index as usize);
        }
        let all_rows = self.place.chunk().num_values() as usize;
        loop {
            let (header, body) = self.header(self.next_byte)?;
            self.next_byte = body.end;
            if !matches!(header.kind, DATA_PAGE | DATA_PAGE_V2) {
                continue;
            }
            let rows = self.next_row..self.next_row.saturating_add(header.values as usize);
            if rows.end > all_rows || rows.len() > i32::MAX as usize {
                return Err(bad_page(
                    self.place.chunk(),
                    "states a size that it cannot have",
                ));
            }
            if before > 0 && rows.end != stated_end.unwrap_or(all_rows) {
                return Err(bad_page(
                    self.place.chunk(),
                    "has other rows than its index states",
                ));
            }
            self.next_row = rows.end;
            if rows.end > row {
                return Ok((self.unpack(header, body)?, rows));
            }
        }
    }
}

/// The parquet crate lends its codecs only for pages, so `packed` is put to it as one.
fn unpack_by_crate(
    chunk: &ColumnChunkMetaData,
    packed: &[u8],
    len: usize,
    to: &mut Vec<u8>,
) -> Result<()> {
    let header = PageHeader {
        kind: DICTIONARY_PAGE,
        unpacked_bytes: len as i64,
        packed_bytes: packed.len() as i64,
        ..PageHeader::default()
    };
    let mut page = Vec::with_capacity(packed.len() + HEADER_BYTES);
    header.put(&mut page);
    page.extend_from_slice(packed);
    let alone = ColumnChunkMetaData::builder(chunk.column_descr_ptr())
        .set_compression(chunk.compression())
        .set_total_compressed_size(page.len() as i64)
        .build()?;
    let mut pages = SerializedPageReader::new(Arc::new(Bytes::from(page)), &alone, 0, None)?;
    if let Some(page) = pages.get_next_page()? {
        to.extend_from_slice(page.buffer());
    }
    Ok(())
}
