//! The count, means and central moments of pairs of numbers, merged as by Chan, Golub and LeVeque.
//!
//! Only differences from a mean are squared, so a constant has no variance at all, however large it is.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, UInt64Array};
use datafusion::arrow::datatypes::{Float64Type, UInt64Type};

use super::sliding::Summary;

/// Of a variable `x` and, for the aggregates of two, a variable `y` that comes before it in the call.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moments {
    pub count: u64,
    pub mean_x: f64,
    /// The sum of squared distances from the mean.
    pub xx: f64,
    pub mean_y: f64,
    pub yy: f64,
    /// The sum of products of those distances.
    pub xy: f64,
}

impl Moments {
    /// The columns of a partial state after its count. An aggregate of one variable has the first two, as kernels
    /// give them.
    pub(super) const FIELDS: [&str; 5] = ["mean", "m2", "mean_y", "m2_y", "co_moment"];

    pub(super) fn of(y: f64, x: f64) -> Self {
        // The distance of an infinity from itself is NaN.
        let [xx, yy] = [x, y].map(|value| value * 0.0 + 0.0);
        Self {
            count: 1,
            mean_x: x,
            xx,
            mean_y: y,
            yy,
            xy: xx + yy,
        }
    }

    /// Those of each row of a call's `arguments`. A row with a NULL counts for nothing.
    pub(super) fn of_rows(arguments: &[ArrayRef]) -> impl Iterator<Item = Self> {
        let [y, x] = [0, arguments.len() - 1].map(|at| arguments[at].as_primitive::<Float64Type>());
        let pairs = y.iter().zip(x).map(|(y, x)| y.zip(x));
        pairs.map(|pair| pair.map_or_else(Self::default, |(y, x)| Self::of(y, x)))
    }

    /// Those in each row of a partial state.
    pub(super) fn of_states(states: &[ArrayRef]) -> impl Iterator<Item = Self> {
        let counts = states[0].as_primitive::<UInt64Type>();
        let columns = [1, 2, 3, 4, 5]
            .map(|at| (states.get(at)).map(|column| column.as_primitive::<Float64Type>()));
        (0..counts.len()).map(move |row| {
            let [mean_x, xx, mean_y, yy, xy] =
                columns.map(|column| column.map_or(0.0, |column| column.value(row)));
            Self {
                count: if counts.is_valid(row) {
                    counts.value(row)
                } else {
                    0
                },
                mean_x,
                xx,
                mean_y,
                yy,
                xy,
            }
        })
    }

    /// `all` as a partial state, with so many of the [`FIELDS`](Self::FIELDS).
    pub(super) fn states(all: &[Self], fields: usize) -> Vec<ArrayRef> {
        let counts = UInt64Array::from_iter_values(all.iter().map(|moments| moments.count));
        let column = |at: usize| {
            let values = all
                .iter()
                .map(|m| [m.mean_x, m.xx, m.mean_y, m.yy, m.xy][at]);
            Arc::new(Float64Array::from_iter_values(values)) as ArrayRef
        };
        let counts = std::iter::once(Arc::new(counts) as ArrayRef);
        counts.chain((0..fields).map(column)).collect()
    }
}

impl Summary for Moments {
    #[inline]
    fn merge(self, other: Self) -> Self {
        if self.count == 0 || other.count == 0 {
            return if self.count == 0 { other } else { self };
        }
        let count = self.count + other.count;
        let share = other.count as f64 / count as f64;
        let mean = |own: f64, other: f64| match other - own {
            step if step.is_finite() => own + step * share,
            _ => own * (1.0 - share) + other * share,
        };
        let (dx, dy) = (other.mean_x - self.mean_x, other.mean_y - self.mean_y);
        let weight = self.count as f64 * share;
        Self {
            count,
            mean_x: mean(self.mean_x, other.mean_x),
            xx: self.xx + other.xx + dx * dx * weight,
            mean_y: mean(self.mean_y, other.mean_y),
            yy: self.yy + other.yy + dy * dy * weight,
            xy: self.xy + other.xy + dx * dy * weight,
        }
    }
}
