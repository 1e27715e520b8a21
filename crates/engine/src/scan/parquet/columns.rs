//! The bytes and the decoder of each column of a row group. A column that no row is wanted of has neither.

use std::io;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, UInt32Array};
use datafusion::arrow::compute::{concat, take};
use datafusion::common::Result;
use datafusion::parquet::arrow::arrow_reader::RowSelection;
use datafusion::parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use datafusion::physical_plan::metrics::Count;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use manylane_common::encoding::decimals;
use manylane_common::scan::{ReadAt, damaged};
use manylane_parquet::read::{ChunkPlace, ColumnReader, FileBytes};

use super::file::OpenFile;

/// A file on a disk, which is read a page at a time by the thread that decodes it.
struct OnDisk(ReadAt, Count);

impl FileBytes for OnDisk {
    fn append(&self, at: u64, len: RangeInclusive<usize>, bytes: &mut Vec<u8>) -> io::Result<()> {
        self.1.add(*len.end());
        self.0(at, *len.end(), bytes)
    }
}

/// The parts of any other file that have been fetched, each with its start, in order.
struct Fetched(Vec<(u64, bytes::Bytes)>);

impl FileBytes for Fetched {
    fn append(&self, at: u64, len: RangeInclusive<usize>, bytes: &mut Vec<u8>) -> io::Result<()> {
        let before = &self.0[..self.0.partition_point(|part| part.0 <= at)];
        let held = before
            .last()
            .and_then(|(start, part)| part.get((at - start) as usize..));
        let held = held.filter(|held| held.len() >= *len.start());
        let held = held.ok_or_else(|| {
            io::Error::new(
                io::ErrorKind::InvalidData,
                "a page is not where its index says",
            )
        })?;
        bytes.extend_from_slice(&held[..held.len().min(*len.end())]);
        Ok(())
    }
}

enum Decoder {
    Own(Box<ColumnReader>),
    Foreign(ForeignColumn),
}

pub(super) struct GroupColumns {
    file: Arc<OpenFile>,
    group: usize,
    decoders: Vec<Option<Decoder>>,
}

impl GroupColumns {
    pub(super) fn new(file: Arc<OpenFile>, group: usize) -> Self {
        let decoders = file.columns.iter().map(|_| None).collect();
        Self {
            file,
            group,
            decoders,
        }
    }

    pub(super) fn place(&self, column: usize) -> Option<ChunkPlace> {
        Some(ChunkPlace {
            footer: self.file.footer.clone(),
            group: self.group,
            column: self.file.columns[column].leaf?,
        })
    }

    /// Makes `columns` ready to be read within `ranges`. What must be fetched for that is fetched at once.
    pub(super) async fn open(
        &mut self,
        mut columns: Vec<usize>,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        columns.retain(|&column| self.decoders[column].is_none());
        if columns.is_empty() {
            return Ok(());
        }
        let (file, rows) = (
            &self.file,
            self.file.footer.row_group(self.group).num_rows(),
        );
        let selection =
            RowSelection::from_consecutive_ranges(ranges.iter().cloned(), rows as usize);
        let bytes: Arc<dyn FileBytes> = match file.on_disk().await? {
            Some(read) => Arc::new(OnDisk(read.clone(), file.metrics.bytes_scanned.clone())),
            None => {
                let places = columns.iter().filter_map(|&column| self.place(column));
                let mut wanted = Vec::from_iter(places.flat_map(|it| byte_ranges(&it, &selection)));
                wanted.sort_by_key(|range| range.start);
                let parts = file.reader()?.get_byte_ranges(wanted.clone()).await?;
                Arc::new(Fetched(
                    wanted.iter().map(|range| range.start).zip(parts).collect(),
                ))
            }
        };
        for column in columns {
            let ty = file.read_schema.field(column).data_type();
            let own = self
                .place(column)
                .and_then(|place| ColumnReader::new(bytes.clone(), place, ty));
            self.decoders[column] = Some(match own {
                Some(own) => Decoder::Own(Box::new(own)),
                None => Decoder::Foreign(ForeignColumn::new(
                    file, self.group, column, ranges, &selection,
                )?),
            });
        }
        Ok(())
    }

    fn fit(&self, column: usize, array: ArrayRef) -> ArrayRef {
        decimals::fit(array, self.file.read_schema.field(column).data_type())
    }

    /// The entries of the dictionary of an open column, if it has no other values.
    pub(super) fn whole_dictionary(&mut self, column: usize) -> Result<Option<ArrayRef>> {
        let entries = match &mut self.decoders[column] {
            Some(Decoder::Own(own)) => own.whole_dictionary()?,
            _ => None,
        };
        Ok(entries.map(|entries| self.fit(column, entries)))
    }

    /// An open column's values in `rows`, or in those of them that are `kept`.
    pub(super) async fn read(
        &mut self,
        column: usize,
        rows: Range<usize>,
        kept: Option<&UInt32Array>,
    ) -> Result<ArrayRef> {
        let array = match self.decoders[column].as_mut().expect("the column is open") {
            Decoder::Own(own) => own.read(rows, kept.map(|kept| &kept.values()[..]))?,
            Decoder::Foreign(foreign) => {
                let all = foreign.read(rows).await?;
                kept.map_or(Ok(all.clone()), |kept| take(&all, kept, None))?
            }
        };
        Ok(self.fit(column, array))
    }
}

/// The dictionary of a chunk and its pages that have rows of `selection`, or else all of it.
fn byte_ranges(place: &ChunkPlace, selection: &RowSelection) -> Vec<Range<u64>> {
    let ((start, len), pages) = (place.chunk().byte_range(), place.page_locations());
    let first_page = pages.first().map_or(start + len, |page| page.offset as u64);
    let mut ranges = Vec::from_iter((start < first_page).then_some(start..first_page));
    for range in selection.scan_ranges(pages) {
        match ranges.last_mut().filter(|last| last.end == range.start) {
            Some(last) => last.end = range.end,
            None => ranges.push(range),
        }
    }
    ranges
}

/// A column that the parquet crate decodes: every row of the ranges, up to the last that is asked for.
struct ForeignColumn {
    arrays: BoxStream<'static, Result<ArrayRef>>,
    ranges: Vec<Range<usize>>,
    /// The values that have left `arrays` and `ahead`.
    passed: usize,
    ahead: Option<ArrayRef>,
}

impl ForeignColumn {
    fn new(
        file: &OpenFile,
        group: usize,
        column: usize,
        ranges: &[Range<usize>],
        selection: &RowSelection,
    ) -> Result<Self> {
        let footer = file.arrow_footer()?;
        let only = ProjectionMask::roots(footer.parquet_schema(), [file.columns[column].root]);
        let batches = ParquetRecordBatchStreamBuilder::new_with_metadata(file.reader()?, footer)
            .with_row_groups(vec![group])
            .with_projection(only)
            .with_row_selection(selection.clone())
            .with_batch_size(file.scan.batch_rows)
            .build()?;
        Ok(Self {
            arrays: batches.map(|batch| Ok(batch?.column(0).clone())).boxed(),
            ranges: ranges.to_vec(),
            passed: 0,
            ahead: None,
        })
    }

    async fn read(&mut self, rows: Range<usize>) -> Result<ArrayRef> {
        let before = self
            .ranges
            .iter()
            .take_while(|range| range.start < rows.start);
        let start: usize = before
            .map(|range| range.end.min(rows.start) - range.start)
            .sum();
        let (end, mut parts) = (start + rows.len(), Vec::new());
        while self.passed < end {
            let array = match self.ahead.take() {
                Some(array) => array,
                None => (self.arrays.try_next().await?)
                    .ok_or_else(|| damaged("a column has fewer rows than its row group"))?,
            };
            let (skipped, used) = (
                start.saturating_sub(self.passed),
                array.len().min(end - self.passed),
            );
            parts.extend((skipped < used).then(|| array.slice(skipped, used - skipped)));
            self.ahead = (used < array.len()).then(|| array.slice(used, array.len() - used));
            self.passed += used;
        }
        Ok(concat(
            &parts.iter().map(AsRef::as_ref).collect::<Vec<_>>(),
        )?)
    }
}
