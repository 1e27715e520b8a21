//! Aggregates of floats over a sliding frame, which owe nothing to the rows that have left it.
//!
//! Subtracting those rows would make a sum drift, and leave it NaN after an infinity. So the frame is a queue of two
//! stacks, each with its total, and a row costs the same at any width.

use std::fmt::Debug;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::Float64Type;
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::Accumulator;

/// What is kept of some rows. The default is that of none.
pub(super) trait Summary: Copy + Debug + Default + Send + Sync + 'static {
    /// That of these rows and the `later` ones.
    fn merge(self, later: Self) -> Self;
}

/// An aggregate that is a function of a [`Summary`].
pub(super) trait Summarised: Debug + Send + Sync + 'static {
    type Summary: Summary;

    fn rows(arguments: &[ArrayRef]) -> impl Iterator<Item = Self::Summary>;

    fn finish(&self, summary: Self::Summary) -> ScalarValue;
}

#[derive(Debug)]
pub(super) struct SlidingAccumulator<A: Summarised> {
    aggregate: A,
    /// For each of the older rows, the total from it to the newest of them. The oldest is last.
    older: Vec<A::Summary>,
    newer: Vec<A::Summary>,
    newer_total: A::Summary,
}

impl<A: Summarised> SlidingAccumulator<A> {
    pub(super) fn boxed(aggregate: A) -> Box<dyn Accumulator> {
        Box::new(Self {
            aggregate,
            older: Vec::new(),
            newer: Vec::new(),
            newer_total: Default::default(),
        })
    }
}

impl<A: Summarised> Accumulator for SlidingAccumulator<A> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for row in A::rows(values) {
            self.newer.push(row);
            self.newer_total = self.newer_total.merge(row);
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for _ in 0..values[0].len() {
            if self.older.is_empty() {
                let mut total = A::Summary::default();
                self.older.extend(self.newer.drain(..).rev().map(|row| {
                    total = row.merge(total);
                    total
                }));
                self.newer_total = Default::default();
            }
            self.older.pop();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let older = self.older.last().copied().unwrap_or_default();
        Ok(self.aggregate.finish(older.merge(self.newer_total)))
    }

    fn size(&self) -> usize {
        let rows = self.older.capacity() + self.newer.capacity();
        size_of::<Self>() + rows * size_of::<A::Summary>()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        internal_err!("a window has no partial state")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        internal_err!("a window has no partial state")
    }
}

/// A count and a sum.
impl Summary for (u64, f64) {
    fn merge(self, later: Self) -> Self {
        (self.0 + later.0, self.1 + later.1)
    }
}

/// `sum` or `avg` of `DOUBLE` over a sliding frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SlidingTotal {
    /// As `sum`.
    Sum,
    /// As `avg`.
    Average,
}

impl Summarised for SlidingTotal {
    type Summary = (u64, f64);

    fn rows(arguments: &[ArrayRef]) -> impl Iterator<Item = (u64, f64)> {
        let terms = arguments[0].as_primitive::<Float64Type>().iter();
        terms.map(|term| term.map_or((0, 0.0), |term| (1, term)))
    }

    fn finish(&self, (count, sum): (u64, f64)) -> ScalarValue {
        ScalarValue::Float64((count > 0).then(|| match self {
            Self::Sum => sum,
            Self::Average => sum / count as f64,
        }))
    }
}

impl SlidingTotal {
    /// An accumulator from which rows can be retracted.
    pub fn accumulator(self) -> Box<dyn Accumulator> {
        SlidingAccumulator::boxed(self)
    }
}
