//! The rows at which one bucket ends and the next starts. They are taken evenly from a sorted sample.
//!
//! A splitter has only as many keys as it takes to tell it from the one before. So most rows find their bucket
//! by the first key alone, and a window's partition is split only if it is larger than a bucket.

use datafusion::arrow::array::{Array, ArrayRef, UInt32Array, make_comparator};
use datafusion::arrow::compute::{SortOptions, concat, take};
use datafusion::common::Result;
use manylane_kernel::table::mix;

use super::SortContext;
use super::unify::RawColumn;
use crate::batch::ranks::{self, dense_ranks, has_fixed_ranks, normalise, saturated_place};

/// The rows in the sample, for each bucket.
const OVERSAMPLING: usize = 16;

/// The first key's range is cut into up to 2¹³ cells, most of which hold no splitter.
const CELL_BITS: u32 = 13;

pub(super) struct Splitters {
    encoders: Vec<KeyEncoder>,
    /// Each splitter's [places](ranks::places).
    rows: Vec<Vec<u64>>,
    /// The first place of each.
    firsts: Vec<u64>,
    /// For each cell, the splitters in earlier ones.
    cells: Vec<u16>,
    cell_shift: u32,
}

/// Gives one key's places.
struct KeyEncoder {
    column: usize,
    options: SortOptions,
    /// For a type without fixed ranks, the splitters' distinct values, in order. A place then says which of
    /// them a value is, or lies between.
    boundaries: Option<ArrayRef>,
}

impl KeyEncoder {
    fn places(&self, column: &dyn Array) -> Result<Vec<u64>> {
        let Some(boundaries) = &self.boundaries else {
            return Ok(ranks::places(column, self.options).expect("the type has fixed ranks"));
        };
        let compare = make_comparator(boundaries, column, self.options)?;
        let indices: Vec<usize> = (0..boundaries.len()).collect();
        let place = |row| match indices.binary_search_by(|&boundary| compare(boundary, row)) {
            Ok(boundary) => 2 * boundary as u64 + 3,
            Err(next) => 2 * next as u64 + 2,
        };
        Ok((0..column.len()).map(place).collect())
    }
}

impl Splitters {
    /// For about so many `buckets`. `batches` have the input's columns, and `rows` rows in all.
    pub(super) fn choose(
        batches: &[Vec<RawColumn>],
        rows: usize,
        buckets: usize,
        sort_context: &SortContext,
    ) -> Result<Self> {
        let sample = sample(
            batches,
            rows,
            rows.min(buckets * OVERSAMPLING),
            sort_context,
        )?;
        let words = normalise(
            sample
                .iter()
                .zip(sort_context.keys.all().map(|key| key.options)),
        )?;
        let words: Vec<&[u64]> = words.iter().map(|(word, _)| &word[..]).collect();
        let order = match words.is_empty() {
            true => Vec::new(),
            false => sort_context.pool.host().sort(&words)?,
        };
        let chosen = order
            .iter()
            .copied()
            .step_by(order.len().div_ceil(buckets).max(1));
        let chosen = UInt32Array::from_iter_values(chosen);
        let (mut encoders, mut places) = (Vec::new(), Vec::new());
        for (key, column) in sort_context.keys.all().zip(&sample) {
            let column = take(column, &chosen, None)?;
            let is_fixed = has_fixed_ranks(column.data_type());
            let encoder = KeyEncoder {
                column: key.column,
                options: key.options,
                boundaries: (!is_fixed)
                    .then(|| boundaries(&column, key.options))
                    .transpose()?,
            };
            places.push(encoder.places(&column)?);
            encoders.push(encoder);
        }
        let shorten = |row: usize| {
            let differs = |key: &usize| places[*key][row] != places[*key][row - 1];
            let last = (0..places.len()).find(differs)?;
            let is_exact = |key: usize| places[key][row] != saturated_place(encoders[key].options);
            let kept = places[..=last].iter().map(|key| key[row]);
            (0..last).all(is_exact).then(|| kept.collect())
        };
        let rows: Vec<Vec<u64>> = (1..chosen.len()).filter_map(shorten).collect();
        encoders.truncate(rows.iter().map(Vec::len).max().unwrap_or(0));
        let firsts: Vec<u64> = rows.iter().map(|row| row[0]).collect();
        let span = firsts.last().map_or(0, |last| last - firsts[0]);
        let cell_shift = (u64::BITS - span.leading_zeros()).saturating_sub(CELL_BITS);
        let before =
            |cell| firsts.partition_point(|first| (first - firsts[0]) >> cell_shift < cell);
        Ok(Self {
            cells: (0..=(span >> cell_shift) + 1)
                .map(|cell| before(cell) as u16)
                .collect(),
            encoders,
            rows,
            firsts,
            cell_shift,
        })
    }

    /// For each bucket, how many keys its first row may need to differ from the last of the bucket before.
    pub(super) fn depths(&self) -> Vec<usize> {
        [0].into_iter()
            .chain(self.rows.iter().map(Vec::len))
            .collect()
    }

    /// The bucket of each row, unless there is only one.
    pub(super) fn buckets(&self, columns: &[ArrayRef]) -> Result<Option<Vec<u16>>> {
        let places = self
            .encoders
            .iter()
            .map(|encoder| encoder.places(&columns[encoder.column]));
        let places = places.collect::<Result<Vec<_>>>()?;
        let (Some(first), Some(&least)) = (places.first(), self.firsts.first()) else {
            return Ok(None);
        };
        let last_cell = self.cells.len() as u64 - 2;
        let by_first = |&place: &u64| {
            let cell = (place.saturating_sub(least) >> self.cell_shift).min(last_cell) as usize;
            let (from, to) = (
                usize::from(self.cells[cell]),
                usize::from(self.cells[cell + 1]),
            );
            (match to - from {
                // The last cell holds a splitter, so there is always one at `from`.
                0 | 1 => from + usize::from(self.firsts[from] <= place),
                _ => from + self.firsts[from..to].partition_point(|&first| first <= place),
            }) as u16
        };
        let mut buckets: Vec<u16> = first.iter().map(by_first).collect();
        if places.len() > 1 {
            for (row, bucket) in buckets.iter_mut().enumerate() {
                let is_passed = |splitter: &Vec<u64>| {
                    splitter
                        .iter()
                        .copied()
                        .le(places.iter().map(|key| key[row]))
                };
                let candidates = &self.rows[..usize::from(*bucket)];
                if !candidates.last().is_none_or(is_passed) {
                    *bucket = candidates.partition_point(is_passed) as u16;
                }
            }
        }
        Ok(Some(buckets))
    }
}

/// The keys of `count` rows. Each is from its own stratum of the input, at a pseudo-random offset, so that
/// periodic data cannot bias it.
fn sample(
    batches: &[Vec<RawColumn>],
    rows: usize,
    count: usize,
    sort_context: &SortContext,
) -> Result<Vec<ArrayRef>> {
    let pick = |n: usize| n * rows / count + (mix(n as u64) >> 32) as usize % (rows / count);
    let (mut picks, mut start) = ((0..count).map(pick).peekable(), 0);
    let mut parts = vec![Vec::new(); sort_context.keys.all().count()];
    for batch in batches {
        let end = start + batch[0].array.len();
        let own = std::iter::from_fn(|| picks.next_if(|&row| row < end));
        let own =
            UInt32Array::from_iter_values(own.map(|row| (row - start) as u32).collect::<Vec<_>>());
        for (parts, key) in parts
            .iter_mut()
            .zip(sort_context.keys.all())
            .filter(|_| !own.is_empty())
        {
            parts.push(batch[key.column].sample(&own)?);
        }
        start = end;
    }
    let unite =
        |parts: &Vec<ArrayRef>| Ok(concat(&parts.iter().map(|a| &**a).collect::<Vec<_>>())?);
    parts.iter().map(unite).collect()
}

/// The distinct values of `column`, in the order of `options`.
fn boundaries(column: &ArrayRef, options: SortOptions) -> Result<ArrayRef> {
    let (mut rows, compare) = (
        dense_ranks(column)?.1,
        make_comparator(column, column, options)?,
    );
    rows.sort_by(|&a, &b| compare(a as usize, b as usize));
    Ok(take(column, &UInt32Array::from(rows), None)?)
}
