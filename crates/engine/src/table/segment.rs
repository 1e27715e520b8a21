//! Cuts a table's rows into segments, whose columns GPUs may keep.
//!
//! The GPUs' copies of a column belong to its [`CacheEntries`]. Whatever changes the rows replaces those, so
//! a copy cannot be stale, and it is freed with the last scan that could read it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use manylane_common::batch::{batch_bytes, record_batch};
use manylane_common::encoding::decoded;
use manylane_common::lock;
use manylane_common::memory::MemoryCounter;
use manylane_gpu::CacheEntry;
use manylane_lower::ColumnPart;
use manylane_placement::DeviceId;

use super::sample::TableSamples;

/// A table has about this many segments, unless they would have fewer or more rows than these. A large
/// segment takes few launches, and a small one is soon uploaded.
const SEGMENTS: usize = 64;
const MIN_ROWS: usize = 1 << 20;
const MAX_ROWS: usize = 1 << 24;

/// A batch of so many rows or bytes is scanned as fast as a longer one.
const MAX_UNITED_ROWS: usize = 1 << 13;
const MAX_UNITED_BYTES: usize = 1 << 20;

/// The copies of one column of one segment.
type CacheEntries = Arc<Mutex<HashMap<(ColumnPart, DeviceId), Arc<CacheEntry>>>>;

/// A table's rows at one time.
#[derive(Clone, Debug, Default)]
pub(super) struct Snapshot {
    pub batches: Vec<RecordBatch>,
    pub spans: Vec<SegmentSpan>,
    pub samples: Arc<TableSamples>,
}

#[derive(Clone, Debug)]
pub(super) struct SegmentSpan {
    pub batches: Range<usize>,
    pub rows: usize,
    /// Whether it is of a [`Piece`](crate::Piece) that no earlier table had.
    is_new: bool,
    /// For each column.
    cached: Vec<CacheEntries>,
}

impl Snapshot {
    pub(super) fn len(&self) -> usize {
        self.spans.iter().map(|span| span.rows).sum()
    }

    /// Only the last segment can change, and only while it is small.
    pub(super) fn append(&mut self, batches: Vec<RecordBatch>) {
        let total = self.len() + batches.iter().map(RecordBatch::num_rows).sum::<usize>();
        let full = (total / SEGMENTS).clamp(MIN_ROWS, MAX_ROWS);
        self.samples.grow(total);
        let mut is_new = false;
        for batch in batches.into_iter().filter(|batch| batch.num_rows() > 0) {
            let (end, limit) = (self.batches.len() + 1, if is_new { full } else { MIN_ROWS });
            let last = self.spans.pop_if(|last| last.rows < limit);
            let (start, rows) = last.map_or((end - 1, 0), |last| (last.batches.start, last.rows));
            self.spans.push(SegmentSpan {
                batches: start..end,
                rows: rows + batch.num_rows(),
                is_new: false,
                cached: batch
                    .columns()
                    .iter()
                    .map(|_| CacheEntries::default())
                    .collect(),
            });
            self.batches.push(batch);
            is_new = true;
        }
    }

    /// Unites the last batches while they are short and about as long as each other. So each row of many small `INSERT`s
    /// is copied a few times, and a scan has few batches to go through. Returns the bytes that this has saved.
    pub(super) fn unite_last(&mut self, schema: &SchemaRef, batch_rows: usize) -> Result<isize> {
        let mut saved = 0;
        while let Some(span) = self.spans.last_mut().filter(|span| span.batches.len() > 1)
            && let [.., earlier, last] = &self.batches[..]
            && earlier.num_rows() <= 2 * last.num_rows()
            && earlier.num_rows() + last.num_rows() <= MAX_UNITED_ROWS.min(batch_rows)
            && batch_bytes(earlier) + batch_bytes(last) <= MAX_UNITED_BYTES
        {
            let both = [decoded(earlier, schema)?, decoded(last, schema)?];
            let (_, columns, rows) = concat_batches(schema, &both)?.into_parts();
            let own = |column: ArrayRef| {
                column
                    .as_string_view_opt()
                    .map_or(column.clone(), |it| Arc::new(it.gc()))
            };
            let united = record_batch(schema, columns.into_iter().map(own).collect(), rows)?;
            let len_bytes =
                |batch: &RecordBatch| MemoryCounter::default().add(batch.columns()) as isize;
            saved += len_bytes(earlier) + len_bytes(last) - len_bytes(&united);
            span.batches.end -= 1;
            self.batches.splice(span.batches.end - 1.., [united]);
        }
        Ok(saved)
    }

    /// Adds the segments of `other` as they are, with their cache entries.
    pub(super) fn share(&mut self, other: &Self, is_new: bool) {
        let start = self.batches.len();
        self.batches.extend_from_slice(&other.batches);
        self.spans
            .extend(other.spans.iter().map(|span| SegmentSpan {
                batches: start + span.batches.start..start + span.batches.end,
                is_new,
                ..span.clone()
            }));
        let rows = self.len();
        self.samples.grow(rows);
    }

    /// Gives a column other arrays, one for each batch.
    pub(super) fn renew(&mut self, column: usize, arrays: &[ArrayRef]) {
        for span in &mut self.spans {
            let is_kept = |at: usize| Arc::ptr_eq(self.batches[at].column(column), &arrays[at]);
            if !span.batches.clone().all(is_kept) {
                span.cached[column] = CacheEntries::default();
            }
        }
    }
}

/// One segment, with the columns that a scan reads.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub(super) rows: Arc<Snapshot>,
    pub(super) columns: Arc<[usize]>,
    pub(super) index: usize,
    /// Whether an earlier query has read the table.
    pub(super) was_read: bool,
}

impl Segment {
    fn span(&self) -> &SegmentSpan {
        &self.rows.spans[self.index]
    }

    /// Whether an earlier query has read these rows.
    pub(crate) fn is_reused(&self) -> bool {
        self.was_read && !self.span().is_new
    }

    pub(crate) fn rows(&self) -> usize {
        self.span().rows
    }

    pub(crate) fn arrays(&self, column: usize) -> impl Iterator<Item = &ArrayRef> {
        let batches = self.rows.batches[self.span().batches.clone()].iter();
        batches.map(move |batch| batch.column(self.columns[column]))
    }

    /// The place for `device`'s copy of a part of a column.
    pub(crate) fn cache_entry(
        &self,
        (column, part): (usize, ColumnPart),
        device: DeviceId,
    ) -> Arc<CacheEntry> {
        let mut entries = lock(&self.span().cached[self.columns[column]]);
        entries.entry((part, device)).or_default().clone()
    }

    pub(crate) fn is_kept(&self, parts: &[(usize, ColumnPart)], device: DeviceId) -> bool {
        (parts.iter()).all(|&part| self.cache_entry(part, device).is_filled())
    }
}
