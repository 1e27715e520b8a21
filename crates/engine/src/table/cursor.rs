//! One partition's way through a table's batches.
//!
//! Where the order of the rows does not matter, as under an aggregate, partitions use [`WorkStealing`]. One
//! that has finished steals the end of another's batches, so that no core waits for a slower one.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use manylane_common::lock;

use super::segment::Segment;

/// The batches that a cursor has yet to give.
type BatchRange = Mutex<Range<usize>>;

/// The shares of the cursors that are running, each with the address of its query's context.
#[derive(Debug, Default)]
pub(crate) struct WorkStealing(Mutex<Vec<(usize, Weak<BatchRange>)>>);

/// Gives batches in their compact forms.
pub struct Cursor {
    share: Arc<BatchRange>,
    stealing: Option<(Arc<WorkStealing>, usize)>,
    /// Where the next batch lies.
    segment: Segment,
    row: usize,
    /// The rows that may still be given, if there is a limit.
    left: Option<usize>,
}

impl Cursor {
    /// `segment` is any of the table's.
    pub(super) fn new(segment: Segment, batches: Range<usize>, fetch: Option<usize>) -> Self {
        let mut cursor = Self {
            share: Arc::default(),
            stealing: None,
            segment,
            row: 0,
            left: fetch,
        };
        cursor.move_to(batches);
        cursor
    }

    fn move_to(&mut self, batches: Range<usize>) {
        let rows = &self.segment.rows;
        let index = (rows.spans).partition_point(|span| span.batches.end <= batches.start);
        let first = rows
            .spans
            .get(index)
            .map_or(batches.start, |span| span.batches.start);
        self.row = rows.batches[first..batches.start]
            .iter()
            .map(RecordBatch::num_rows)
            .sum();
        self.segment.index = index;
        *lock(&self.share) = batches;
    }

    /// Shares work with those of `stealing` that run in the same `context`, unless it has a limit of its own.
    pub(crate) fn join(&mut self, stealing: &Arc<WorkStealing>, context: &Arc<TaskContext>) {
        if self.left.is_none() {
            let (query, mut shares) = (Arc::as_ptr(context).addr(), lock(&stealing.0));
            shares.retain(|(_, share)| share.strong_count() > 0);
            shares.push((query, Arc::downgrade(&self.share)));
            self.stealing = Some((stealing.clone(), query));
        }
    }

    /// Once it has ended, steals the later half of the longest share of its query. Returns whether there was
    /// one.
    pub(crate) fn steal(&mut self) -> bool {
        let half_of_longest = |(stealing, query): &(Arc<WorkStealing>, usize)| {
            let shares = lock(&stealing.0);
            let ours = shares.iter().filter(|(other, _)| other == query);
            let longest = ours
                .filter_map(|(_, share)| share.upgrade())
                .max_by_key(|share| lock(share).len())?;
            let mut theirs = lock(&longest);
            let middle = theirs.end - theirs.len() / 2;
            Some(middle..std::mem::replace(&mut theirs.end, middle))
        };
        let taken = self.stealing.as_ref().and_then(half_of_longest);
        taken
            .filter(|taken| !taken.is_empty())
            .map(|taken| self.move_to(taken))
            .is_some()
    }

    /// The segment of the next batch, and the position there of its first row.
    pub(crate) fn location(&self) -> Option<(&Segment, usize)> {
        (!lock(&self.share).is_empty()).then_some((&self.segment, self.row))
    }
}

impl Iterator for Cursor {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let left = self.left.unwrap_or(usize::MAX);
        let index = lock(&self.share).next().filter(|_| left > 0)?;
        let (rows, columns) = (&self.segment.rows, &self.segment.columns);
        let len = rows.batches[index].num_rows();
        let batch = rows.batches[index].project(columns).map_err(Into::into);
        self.left = self.left.map(|left| left.saturating_sub(len));
        self.row += len;
        if self.row == self.segment.rows() {
            (self.segment.index, self.row) = (self.segment.index + 1, 0);
        }
        Some(batch.map(|batch| {
            if left < len {
                batch.slice(0, left)
            } else {
                batch
            }
        }))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{ArrayRef, AsArray, Int32Array};
    use datafusion::arrow::datatypes::Int32Type;

    use super::*;
    use crate::table::segment::Snapshot;

    #[test]
    fn work_stealing_gives_each_batch_once_and_only_to_its_own_query() {
        let batch = |n| {
            RecordBatch::try_from_iter([("n", Arc::new(Int32Array::from(vec![n; 3])) as ArrayRef)])
        };
        let mut rows = Snapshot::default();
        rows.append((0..8).map(|n| batch(n).unwrap()).collect());
        let segment = Segment {
            rows: Arc::new(rows),
            columns: [0].into(),
            index: 0,
            was_read: false,
        };
        let (stealing, ours, theirs) = (Arc::default(), Arc::default(), Arc::default());
        let shares = [(0..1, &ours), (1..8, &ours), (0..8, &theirs)];
        let [mut quick, mut slow, mut stranger] = shares.map(|(batches, context)| {
            let mut cursor = Cursor::new(segment.clone(), batches, None);
            cursor.join(&stealing, context);
            cursor
        });
        let numbers = |cursor: &mut Cursor| -> Vec<i32> {
            cursor
                .map(|batch| {
                    batch
                        .unwrap()
                        .column(0)
                        .as_primitive::<Int32Type>()
                        .value(0)
                })
                .collect()
        };
        assert_eq!(numbers(&mut quick), [0]);
        assert!(quick.steal());
        assert_eq!(quick.location().map(|location| location.1), Some(15));
        assert_eq!(
            [numbers(&mut quick), numbers(&mut slow)],
            [vec![5, 6, 7], vec![1, 2, 3, 4]]
        );
        assert!(!quick.steal());
        assert_eq!(numbers(&mut stranger).len(), 8);
    }
}
