//! The host's part in joins whose rows depend on more than one pair.
//!
//! Two kinds of join end their pipeline, since the host finishes them. One gives rows of the *build* side by
//! whether they were matched: the host marks them, and the last partition to end gives the rest. The other
//! does that for *probe* rows under a residual condition, which takes all of a row's pairs.

use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch, UInt32Array, new_null_array};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer};
use datafusion::arrow::compute::take;
use datafusion::common::{JoinType, Result};
use datafusion::physical_plan::ExecutionPlan;
use manylane_common::batch::record_batch;
use manylane_common::lock;

use super::build::{BuildSide, Builds};

/// One partition's record of what the last join of its pipeline has matched.
#[derive(Default)]
pub(crate) struct Matches {
    /// A bit for each row of the build side, then one for any row without a match and one for any
    /// with a NULL key.
    marks: Vec<u64>,
    /// Whether the probe row whose pairs are coming has had one that passed.
    has_passed: bool,
}

impl Matches {
    /// Which pairs come out, given whether each `passes` and `is_last` of its probe row.
    pub(crate) fn settle(
        &mut self,
        kind: JoinType,
        passes: &BooleanBuffer,
        is_last: &BooleanBuffer,
    ) -> BooleanBuffer {
        let pairs = passes.iter().zip(is_last);
        let comes_out = pairs.map(|(passes, is_last)| {
            let is_first = passes && !self.has_passed;
            let is_alone = is_last && !passes && !self.has_passed;
            self.has_passed = (self.has_passed || passes) && !is_last;
            match kind {
                JoinType::RightSemi => is_first,
                JoinType::RightAnti => is_alone,
                JoinType::RightMark => is_first || is_alone,
                _ => passes || is_alone,
            }
        });
        comes_out.collect()
    }

    pub(crate) fn mark(&mut self, side: &BuildSide, rows: &[u32]) {
        self.marks.resize(words(side), 0);
        rows.iter()
            .for_each(|&row| set(&mut self.marks, row as usize));
    }

    /// Adds what another device has matched for this partition.
    pub(crate) fn absorb(&mut self, other: Self) {
        merge(&mut self.marks, &other.marks);
    }

    /// Ends this partition. For the last to end, gives the build side's rows that come out.
    pub(crate) fn finish(
        self,
        builds: Builds,
        batch_rows: usize,
    ) -> Option<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let side = builds.last()?;
        let mut all = lock(&side.marks);
        all.resize(words(side), 0);
        merge(&mut all, &self.marks);
        let marks = side.finish().then(|| std::mem::take(&mut *all))?;
        drop(all);
        let (is_matched, comes_out) = verdicts(side, marks);
        let mut next = 0;
        Some(std::iter::from_fn(move || {
            let rest = comes_out.slice(next, comes_out.len() - next);
            let rows = rest
                .set_indices_u32()
                .take(batch_rows)
                .map(|row| row + next as u32);
            let rows: Vec<u32> = rows.collect();
            next = *rows.last()? as usize + 1;
            Some(build_rows(builds.last()?, &rows.into(), &is_matched))
        }))
    }
}

fn words(side: &BuildSide) -> usize {
    (side.rows() + 2).div_ceil(64)
}

fn merge(all: &mut Vec<u64>, marks: &[u64]) {
    all.resize(all.len().max(marks.len()), 0);
    all.iter_mut().zip(marks).for_each(|(all, own)| *all |= own);
}

fn get(marks: &[u64], row: usize) -> bool {
    marks[row / 64] >> (row % 64) & 1 == 1
}

fn set(marks: &mut [u64], row: usize) {
    marks[row / 64] |= 1 << (row % 64);
}

/// For each row of `side`, whether it was matched and whether it comes out.
fn verdicts(side: &BuildSide, mut marks: Vec<u64>) -> (BooleanBuffer, BooleanBuffer) {
    let (join, rows) = (&side.join, side.rows());
    if join.filter().is_none() {
        // The kernel may have marked only the first row of each key.
        side.keys.index.for_each_duplicate(|first, other| {
            if get(&marks, first) {
                set(&mut marks, other);
            }
        });
    }
    let (saw_any, saw_null) = (marks.iter().any(|&word| word != 0), get(&marks, rows + 1));
    let is_matched = BooleanBuffer::new(Buffer::from_vec(marks), 0, rows);
    let comes_out = match (join.join_type(), &side.has_key) {
        (JoinType::LeftSemi, _) => is_matched.clone(),
        (JoinType::LeftMark, _) => BooleanBuffer::new_set(rows),
        // Nothing is known to be NOT IN a list with a NULL, and NULL is only outside an empty one.
        _ if join.null_aware && saw_null => BooleanBuffer::new_unset(rows),
        (_, Some(has_key)) if join.null_aware && saw_any => &!&is_matched & has_key.inner(),
        _ => !&is_matched,
    };
    (is_matched, comes_out)
}

/// The join's output for `rows` of the build side, with nothing from the probe.
fn build_rows(
    side: &BuildSide,
    rows: &UInt32Array,
    is_matched: &BooleanBuffer,
) -> Result<RecordBatch> {
    let (join, schema) = (&side.join, side.join.schema());
    let columns = schema.fields().iter().enumerate().map(|(position, field)| {
        let index = join
            .projection
            .as_ref()
            .map_or(position, |columns| columns[position]);
        Ok(match side.columns.get(index) {
            Some(column) => take(column, rows, None)?,
            None if *join.join_type() == JoinType::LeftMark => {
                let marks = rows
                    .values()
                    .iter()
                    .map(|&row| is_matched.value(row as usize));
                Arc::new(BooleanArray::new(marks.collect(), None))
            }
            None => new_null_array(field.data_type(), rows.len()),
        })
    });
    record_batch(&schema, columns.collect::<Result<_>>()?, rows.len())
}
