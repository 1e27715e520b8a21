//! Aggregates over frames: each value becomes a state, a device folds those, and each total becomes a value.
//!
//! Frames only move forwards, so a fold combines a backward scan with a forward one. That costs the same at
//! any width, and nothing is ever subtracted.

use std::borrow::Cow;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use datafusion::arrow::buffer::{Buffer, NullBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::Result;
use manylane_common::batch::bytes;
use manylane_cpu::wide;
use manylane_functions::number::{Total, sum_overflow};
use manylane_kernel::group::wide as decimal;
use manylane_kernel::ordered::{Combine, Frames};
use manylane_lower::kernel_type;

use crate::batch::arrays::{array, decimal_array, word_array};
use crate::batch::kernel_columns::pack;
use crate::batch::ranks::{dense_ranks, fill_nulls, fixed_ranks, unrank};
use crate::device::pool::DeviceLease;

/// The type in which a mean adds `BIGINT`s.
const WIDE: DataType = DataType::Decimal128(38, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WindowAggregate {
    Count,
    Sum,
    Average,
    Extreme {
        is_max: bool,
    },
    /// A variance or a standard deviation.
    Spread {
        is_sample: bool,
        is_root: bool,
    },
}

/// For each frame, the number of its values and their state.
pub(super) struct FrameTotals {
    counts: Vec<u64>,
    states: Vec<u64>,
}

/// What an aggregate reads.
pub(super) struct AggregateInput<'a> {
    /// Absent for `count(*)`.
    pub values: Option<&'a ArrayRef>,
    pub rows: usize,
    /// One total, which stands in for the first row.
    pub first: Option<&'a FrameTotals>,
}

impl AggregateInput<'_> {
    fn nulls(&self) -> Option<NullBuffer> {
        self.values?
            .logical_nulls()
            .filter(|nulls| nulls.null_count() > 0)
    }

    fn counts(
        &self,
        lease: &mut DeviceLease,
        frames: &Frames,
        is_result: bool,
    ) -> Result<Vec<u64>> {
        let mut ones = match self.nulls() {
            Some(nulls) => nulls.iter().map(u64::from).collect(),
            None if is_result || self.first.is_some() => vec![1; self.rows],
            None => {
                return Ok(wide::zip(frames.starts(), frames.ends(), |start, end| {
                    (end - start).into()
                }));
            }
        };
        if let Some(first) = self.first {
            ones[0] = first.counts[0];
        }
        lease.fold(Combine::AddInt, &ones, frames)
    }
}

impl WindowAggregate {
    /// For any but an extreme.
    pub(super) fn totals(
        self,
        lease: &mut DeviceLease,
        input: &AggregateInput<'_>,
        frames: &Frames,
    ) -> Result<FrameTotals> {
        let counts = input.counts(lease, frames, self == Self::Count)?;
        let Some(values) = input.values.filter(|_| self != Self::Count) else {
            let states = Vec::new();
            return Ok(FrameTotals { counts, states });
        };
        let values = &match values.data_type() {
            DataType::Int32 => cast(values, &DataType::Int64)?,
            DataType::Int64 if self == Self::Average => cast(values, &WIDE)?,
            _ => values.clone(),
        };
        let words = bytes(values).expect("a term is a number");
        let (combine, mut states) = match (self, values.data_type()) {
            (Self::Spread { .. }, _) => {
                // The distance of an infinity from itself is NaN, as is the variance of any frame with one.
                let moments = |&x: &f64| [1.0, x, x * 0.0 + 0.0].map(f64::to_bits);
                let floats = values.as_primitive::<Float64Type>().values().iter();
                (
                    Combine::Moments,
                    Cow::Owned(floats.map(moments).collect::<Vec<_>>().into_flattened()),
                )
            }
            (_, DataType::Float64) => (Combine::AddFloat, Cow::Borrowed(words.typed_data())),
            (_, DataType::Decimal128(..)) => (Combine::AddWide, Cow::Borrowed(words.typed_data())),
            _ => (Combine::AddInt, Cow::Borrowed(words.typed_data())),
        };
        let width = combine.words();
        if let Some(nulls) = input.nulls() {
            let states = states.to_mut();
            (!nulls.inner())
                .set_indices()
                .for_each(|row| states[row * width..][..width].fill(0));
        }
        if let Some(first) = input.first {
            states.to_mut()[..width].copy_from_slice(&first.states);
        }
        let (terms, ty) = (&states, values.data_type());
        let states = lease.fold(combine, terms, frames)?;
        if !ty.is_floating() && has_wrapped(lease, terms, &states, ty, frames)? {
            return Err(sum_overflow(ty));
        }
        Ok(FrameTotals { counts, states })
    }

    /// The values of the type `ty` that `totals` stand for. Their terms have the type `of`.
    pub(super) fn finish(
        self,
        totals: FrameTotals,
        of: Option<&DataType>,
        ty: &DataType,
    ) -> Result<ArrayRef> {
        let FrameTotals { counts, mut states } = totals;
        let (len, float) = (counts.len(), f64::from_bits);
        let bits = |x: f64| if x.is_nan() { f64::NAN } else { x }.to_bits();
        let least = 1 + u64::from(matches!(
            self,
            Self::Spread {
                is_sample: true,
                ..
            }
        ));
        let nulls = (self != Self::Count)
            .then(|| enough(&counts, least))
            .flatten();
        match (self, of, ty) {
            (Self::Count, ..) => states = counts,
            (Self::Spread { is_root, .. }, ..) => {
                let spread = |(&count, state): (&u64, &[u64])| {
                    let variance =
                        float(state[2]) / (count + 1).saturating_sub(least).max(1) as f64;
                    bits(if is_root { variance.sqrt() } else { variance })
                };
                states = counts.iter().zip(states.chunks(3)).map(spread).collect();
            }
            (_, Some(&DataType::Decimal128(digits, scale)), _) => {
                let terms = DataType::Decimal128(digits, scale);
                let sums = decimal_array(&terms, states.chunks(2).map(decimal), nulls);
                let total = if self == Self::Sum {
                    Total::Sum
                } else {
                    Total::Average
                };
                return total.finish(sums, &counts, ty);
            }
            (Self::Average, Some(DataType::Int64), _) => {
                let sums = decimal_array(&WIDE, states.chunks(2).map(decimal), nulls);
                return Total::Average.finish(sums, &counts, ty);
            }
            (Self::Average, ..) => {
                states = wide::zip(&states, &counts, |sum, count| {
                    bits(f64::from_bits(sum) / count as f64)
                });
            }
            (_, _, DataType::Float64) => wide::update(&mut states, |sum| bits(f64::from_bits(sum))),
            _ => {}
        }
        array(ty, Buffer::from_vec(states), nulls, len)
    }
}

/// Whether one of the `sums` of integers or decimals has wrapped. Each number has one word or two.
fn has_wrapped(
    lease: &mut DeviceLease,
    terms: &[u64],
    sums: &[u64],
    ty: &DataType,
    frames: &Frames,
) -> Result<bool> {
    let width = 1 + usize::from(ty.is_decimal());
    let is_signed = *ty != DataType::UInt64;
    let top = |number: &[u64]| match is_signed {
        true => (number[width - 1] as i64 >> 32) as u64,
        false => number[width - 1] >> 32,
    };
    let size = |top: u64| top ^ (top as i64 >> 63) as u64;
    let most = (terms.chunks_exact(width)).fold(0, |all, term| all | size(top(term)));
    let rows = (terms.len() / width) as u64;
    if (most + 1).saturating_mul(rows) < 1 << 31 {
        return Ok(false);
    }
    // The sum of the top 32 bits cannot wrap, and the rest of each term carries at most 1 into it.
    let tops: Vec<u64> = terms.chunks_exact(width).map(top).collect();
    let tops = lease.fold(Combine::AddInt, &tops, frames)?;
    let mut both = sums.chunks_exact(width).zip(tops);
    Ok(both.any(|(sum, least)| top(sum).wrapping_sub(least) > rows))
}

/// Which of `counts` are at least `least`, unless all are.
fn enough(counts: &[u64], least: u64) -> Option<NullBuffer> {
    let is_short = !wide::all(counts, move |count| count >= least);
    is_short.then(|| pack(&wide::map(counts, move |count| count >= least)).into())
}

/// The least or the greatest of the `values` in each frame.
pub(super) fn extremes(
    lease: &mut DeviceLease,
    values: &ArrayRef,
    is_max: bool,
    frames: &Frames,
) -> Result<ArrayRef> {
    let input = AggregateInput {
        values: Some(values),
        rows: values.len(),
        first: None,
    };
    let (ty, flip) = (values.data_type(), if is_max { 0 } else { u64::MAX });
    let nulls = enough(&input.counts(lease, frames, false)?, 1);
    let mut best = |mut ranks: Vec<u64>| {
        fill_nulls(values, &mut ranks, 0);
        lease.fold(Combine::Max, &ranks, frames)
    };
    if let Some(ranks) = kernel_type(ty)
        .ok()
        .and_then(|_| fixed_ranks(values, |rank| rank ^ flip))
    {
        let mut best = best(ranks)?;
        wide::update(&mut best, move |rank| rank ^ flip);
        unrank(ty, &mut best);
        return word_array(ty, best.into_iter(), nulls);
    }
    let (ranks, firsts) = dense_ranks(values)?;
    let best = best(
        ranks
            .into_iter()
            .map(|rank| u64::from(rank) ^ flip)
            .collect(),
    )?;
    let rows = best
        .iter()
        .map(|rank| firsts.get((rank ^ flip) as usize).map_or(0, |&row| row));
    lease.gather(values, &UInt32Array::new(rows.collect(), nulls))
}
