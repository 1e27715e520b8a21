//! The functions that give one value of the frame: `lag`, `lead`, `first_value`, `last_value` and `nth_value`.

use std::ops::Range;

use datafusion::arrow::array::{Array, ArrayRef, UInt32Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::concat;
use datafusion::common::{Result, ScalarValue};
use manylane_cpu::wide;
use manylane_kernel::ordered::{Combine, Frames};

use crate::batch::kernel_columns::pack;
use crate::device::pool::DeviceLease;

const NONE: u32 = u32::MAX;

#[derive(Debug)]
pub(super) struct ValueFunction {
    /// From 1 for the frame's first value, or from -1 for its last.
    pub nth: i64,
    pub ignores_nulls: bool,
    /// What a frame without such a value gives, if not NULL.
    pub default: Option<ScalarValue>,
}

/// The rows whose values count.
pub(super) struct CountedRows {
    nth: i64,
    /// Unless all do: the number before each position, and the rows.
    some: Option<(Vec<u64>, Vec<u32>)>,
}

impl CountedRows {
    /// The row that `frame` gives, or [`NONE`].
    #[inline(always)]
    fn find(&self, frame: Range<usize>) -> u32 {
        let nth = |within: Range<usize>| {
            let distance = self.nth.unsigned_abs() as usize;
            let at = || {
                if self.nth > 0 {
                    within.start + distance - 1
                } else {
                    within.end - distance
                }
            };
            (distance <= within.end - within.start).then(at)
        };
        match &self.some {
            None => nth(frame).map_or(NONE, |row| row as u32),
            Some((before, rows)) => nth(before[frame.start] as usize..before[frame.end] as usize)
                .map_or(NONE, |at| rows[at]),
        }
    }

    /// Whether more rows at the end of `frame` would leave its value as it is.
    pub(super) fn is_settled(&self, frame: Range<usize>) -> bool {
        self.nth > 0 && self.find(frame) != NONE
    }

    /// Counting from the end, the first row that `frame` or a later one may give.
    pub(super) fn earliest(&self, frame: Range<usize>) -> usize {
        match (self.find(frame.clone()), &self.some) {
            (NONE, None) => frame.start,
            (NONE, Some((before, rows))) => (rows.get(before[frame.start] as usize))
                .map_or(frame.end, |&row| frame.end.min(row as usize)),
            (row, _) => row as usize,
        }
    }
}

impl ValueFunction {
    pub(super) fn candidates(
        &self,
        lease: &mut DeviceLease,
        values: &ArrayRef,
    ) -> Result<CountedRows> {
        let nulls = self.ignores_nulls.then(|| values.logical_nulls()).flatten();
        let some = nulls.map(|nulls| {
            let counts: Vec<u64> = [false]
                .into_iter()
                .chain(nulls.iter())
                .map(u64::from)
                .collect();
            let before = lease.scan(Combine::AddInt, &counts, &vec![false; counts.len()]);
            before.map(|before| (before, nulls.inner().set_indices_u32().collect()))
        });
        Ok(CountedRows {
            nth: self.nth,
            some: some.transpose()?,
        })
    }

    pub(super) fn evaluate(
        &self,
        lease: &mut DeviceLease,
        values: &ArrayRef,
        candidates: &CountedRows,
        frames: &Frames,
    ) -> Result<ArrayRef> {
        let (distance, counts_up) = (
            self.nth.unsigned_abs().min(NONE.into()) as u32,
            self.nth > 0,
        );
        let of_all = move |start: u32, end: u32| match end - start >= distance {
            true if counts_up => start + distance - 1,
            true => end - distance,
            false => NONE,
        };
        let mut rows = match candidates.some {
            Some(_) => frames.iter().map(|frame| candidates.find(frame)).collect(),
            None => wide::zip(frames.starts(), frames.ends(), of_all),
        };
        let (values, instead, found) = match &self.default {
            Some(default) => (
                concat(&[values, &default.to_array()?])?,
                values.len() as u32,
                None,
            ),
            None => {
                let found = pack(&wide::map(&rows, |row| row != NONE));
                (values.clone(), 0, Some(NullBuffer::new(found)))
            }
        };
        wide::update(
            &mut rows,
            move |row| if row == NONE { instead } else { row },
        );
        lease.gather(&values, &UInt32Array::new(rows.into(), found))
    }
}
