//! Samples of a table's columns, for the planner's estimates.
//!
//! A sample is taken from a few *windows* of consecutive rows, since a page must be unpacked whole for any of its
//! rows. All columns of a table are sampled at the same rows, so a condition on several sees how they go together.

use std::ops::Range;
use std::sync::OnceLock;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::common::Result;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use foldhash::HashMap;
use manylane_common::encoding::strings::compact_views;
use manylane_kernel::table::mix;

/// Enough to see a condition that one row in a thousand meets, and to count a few million distinct values.
pub(crate) const SAMPLE_ROWS: usize = 4096;

/// With fewer from each part, two rows of a sample would hardly ever lie in one short run of equal values.
const ROWS_PER_PART: usize = 8;

/// So many of `rows`, or all: a few at random from each of equal parts. They ascend, and are the same each time.
pub(crate) fn sampled_rows(rows: Range<usize>, count: usize) -> impl Iterator<Item = usize> {
    let count = count.min(rows.len());
    (0..count).step_by(ROWS_PER_PART).flat_map(move |first| {
        let own = first..count.min(first + ROWS_PER_PART);
        let [start, end] = [own.start, own.end]
            .map(|it| (it as u128 * rows.len() as u128 / count as u128) as usize);
        let slack = end - start - own.len();
        let mut gaps = Vec::from_iter(
            own.map(|it| (mix(mix(it as u64 + 1) >> 16) >> 16) as usize % (slack + 1)),
        );
        gaps.sort_unstable();
        (rows.start + start..).zip(gaps).map(|(row, gap)| row + gap)
    })
}

/// Some consecutive rows of a table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SampleWindow {
    pub rows: usize,
    /// Those of them that are in the sample.
    pub sampled: usize,
}

#[derive(Debug)]
pub(crate) struct ColumnSample {
    /// In the column's declared type, one window after another.
    pub values: ArrayRef,
    hashes: Vec<u64>,
    windows: Vec<SampleWindow>,
    counts: OnceLock<DistinctCounts>,
}

/// What is estimated from the repeats in a sample.
#[derive(Clone, Copy, Debug)]
struct DistinctCounts {
    /// The distinct values of each window, added up, for each row of the windows.
    runs_per_row: f64,
    /// Of the sample, once the repeats within each window are left out.
    across: Frequencies,
}

#[derive(Clone, Copy, Debug, Default)]
struct Frequencies {
    len: f64,
    distinct: f64,
    /// The values that occur once.
    single: f64,
}

impl Frequencies {
    fn count(hashes: impl Iterator<Item = u64>) -> HashMap<u64, u32> {
        let mut counts = HashMap::default();
        counts.reserve(hashes.size_hint().1.unwrap_or(0));
        hashes.for_each(|hash| *counts.entry(hash).or_default() += 1);
        counts
    }

    fn of(counts: &HashMap<u64, u32>) -> Self {
        Self {
            len: counts.values().sum::<u32>().into(),
            distinct: counts.len() as f64,
            single: counts.values().filter(|&&count| count == 1).count() as f64,
        }
    }

    /// The distinct values among the `rows` that were sampled, by Haas and Stokes's estimator Duj1.
    fn distinct_in(self, rows: f64) -> f64 {
        let share = (self.len / rows.max(1.0)).min(1.0);
        let repeats = self.len - self.single + self.single * share;
        (self.len * self.distinct / repeats.max(f64::MIN_POSITIVE)).max(1.0)
    }
}

impl ColumnSample {
    pub(crate) fn new(values: &ArrayRef, windows: Vec<SampleWindow>) -> Result<Self> {
        let (values, mut hashes) = (compact_views(values), vec![0; values.len()]);
        create_hashes([&values], &RandomState::with_seed(0), &mut hashes)?;
        Ok(Self {
            values,
            hashes,
            windows,
            counts: OnceLock::new(),
        })
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.values.get_array_memory_size() + 8 * self.hashes.len()
    }

    /// The distinct combinations of `columns` in a table of so many `rows`.
    pub(crate) fn distinct(columns: &[&Self], rows: f64) -> f64 {
        let counts = match columns {
            [only] => *only.counts.get_or_init(|| Self::counts(columns)),
            _ => Self::counts(columns),
        };
        counts.across.distinct_in(rows * counts.runs_per_row)
    }

    /// The same among the `rows` that pass a condition, of which the sample has those that are `passing`.
    pub(crate) fn distinct_among(
        columns: &[&Self],
        passing: impl Iterator<Item = usize>,
        rows: f64,
    ) -> f64 {
        Frequencies::of(&Frequencies::count(
            passing.map(|row| Self::hash(columns, row)),
        ))
        .distinct_in(rows)
    }

    /// Whether its windows have hardly a value in common, so that they say little of the rows between them.
    pub(crate) fn is_clustered(&self, rows: f64) -> bool {
        let across = self.counts.get_or_init(|| Self::counts(&[self])).across;
        let covered: usize = self.windows.iter().map(|window| window.rows).sum();
        (covered as f64) < rows / 2.0 && across.single > 0.99 * across.len
    }

    fn hash(columns: &[&Self], row: usize) -> u64 {
        (columns.iter()).fold(0, |hash, column| mix(hash) ^ column.hashes[row])
    }

    /// A value's repeats often lie together, as do the lines of an order. So each window's are counted apart first.
    fn counts(columns: &[&Self]) -> DistinctCounts {
        let (mut start, mut runs, mut covered, mut across) = (0, 0.0, 0.0, Vec::new());
        for window in &columns[0].windows {
            let rows = (start..start + window.sampled)
                .filter(|&row| columns.len() > 1 || columns[0].values.is_valid(row));
            let counts = Frequencies::count(rows.map(|row| Self::hash(columns, row)));
            let own = Frequencies::of(&counts);
            runs += own.distinct_in(window.rows as f64 * own.len / window.sampled.max(1) as f64);
            (start, covered) = (start + window.sampled, covered + window.rows as f64);
            across.extend(counts.into_keys());
        }
        DistinctCounts {
            runs_per_row: runs / f64::max(covered, 1.0),
            across: Frequencies::of(&Frequencies::count(across.into_iter())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::UInt64Array;

    use super::*;

    #[test]
    fn distinct_values_are_counted_within_a_factor_of_two_however_they_lie() {
        const ROWS: usize = 4_000_000;
        let window = SampleWindow {
            rows: 1 << 15,
            sampled: SAMPLE_ROWS / 4,
        };
        let cases = [
            ((|row| row) as fn(u64) -> u64, 4e6),
            (|row| row / 8, 5e5),
            (|row| row % 7, 7.0),
            (|row| (mix(row) >> 32) % 100_000, 1e5),
            (|row| (mix(row / 12) >> 32) % 20_000, 2e4),
        ];
        for (value, distinct) in cases {
            let starts = (0..4).map(|index| index * ROWS / 4);
            let rows =
                starts.flat_map(|start| sampled_rows(start..start + window.rows, window.sampled));
            let values: ArrayRef = Arc::new(UInt64Array::from_iter_values(
                rows.map(|row| value(row as u64)),
            ));
            let sample = ColumnSample::new(&values, vec![window; 4]).unwrap();
            let ratio = ColumnSample::distinct(&[&sample], ROWS as f64) / distinct;
            assert!((0.5..2.0).contains(&ratio), "{ratio} of {distinct}");
        }
    }
}
