//! The candidate prefilter of a similarity join: a product in low precision rules out most pairs.
//!
//! A device *keeps* a pair unless `product * scale + shift < cutoff`, where the item gives the
//! first two [terms](Prefilter::terms) and the query the [cutoff](Prefilter::cutoffs). They allow
//! for the worst that rounding can do to the product, so a pair that is ruled out cannot be among
//! the best. The host [measures](Metric::measure) the rest, which makes a join's result the same
//! whichever device prefiltered it.
//!
//! With `e` as the *slack*, a product is off by at most `e |q| |x|`:
//!
//! | Metric | The query is | Kept if, with rounding at its worst |
//! |---|---|---|
//! | Cosine | Of length 1 | `q·x / |x| + e ≥ 1 - limit` |
//! | Dot | Of length 1 | `q·x + e |x| ≥ -limit / |q|` |
//! | L2 | As it is | `q·x - (1 - e) |x|² / 2 ≥ (1 - e) |q|² / 2 - limit² / 2` |

use super::{List, Metric, Number};
use crate::with_number;

/// A vector with a larger sum of squares could overflow an `f32`, so all of its pairs are kept.
pub const MAX_PREFILTER_SQUARES: f32 = (1_u128 << 80) as f32;

/// One with a smaller sum may be taken for zero. Under the cosine, all pairs of such an item are kept.
pub const MIN_PREFILTER_SQUARES: f32 = 1.0 / MAX_PREFILTER_SQUARES;

/// For each metric, the most that this, or flushing subnormal numbers, takes from a product.
pub const UNDERFLOWS: [f32; 3] = [0.0, 1.0 / (1_u64 << 60) as f32, 1.0 / (1_u64 << 39) as f32];

/// The bound on rounding holds while the length is far below 2²⁴. With a greater one, all is kept.
const MAX_PREFILTER_LEN: usize = 1 << 20;

/// Queries, each with the worst result that still matters.
#[derive(Clone, Copy, Debug)]
pub struct Prefilter<'a> {
    /// What compares them with items.
    pub metric: Metric,
    /// One after another, as [`prepare`](Self::prepare) gives them.
    pub queries: &'a [f32],
    /// What it returned for each.
    pub squares: &'a [f64],
    /// For each the highest [cost](Metric::cost) to keep, or infinity.
    pub limits: &'a [f64],
}

impl Prefilter<'_> {
    /// Appends `query` to `queries` in the form that the product takes, and returns its sum of squares.
    pub fn prepare(metric: Metric, query: List<'_>, queries: &mut Vec<f32>) -> f64 {
        let squares = Metric::Dot.measure(query, query);
        let is_bounded = is_bounded(metric, squares);
        let factor = if metric == Metric::L2 {
            1.0
        } else {
            squares.sqrt().recip()
        };
        let scaled = |x: f64| if is_bounded { (x * factor) as f32 } else { 0.0 };
        with_number!(query.element, T => queries.extend(query.numbers::<T>().iter().map(|&x| scaled(Number::to_f64(x)))));
        squares
    }

    /// The number of queries.
    pub fn count(&self) -> usize {
        self.limits.len()
    }

    /// The size of a bitmap of the queries.
    pub fn item_bytes(&self) -> usize {
        self.count().div_ceil(8)
    }

    /// The slack of `f32`: a unit in the last place for each term of the product and of the item's squares, and
    /// some for all other steps.
    pub fn slack(len: usize) -> f32 {
        1.25 * (len + 16) as f32 * f32::EPSILON
    }

    /// The cutoff of each query.
    pub fn cutoffs(&self, slack: f32) -> Vec<f32> {
        let is_short = self.queries.len() <= MAX_PREFILTER_LEN * self.count();
        let cutoff = |(&limit, &squares): (&f64, &f64)| match self.metric {
            _ if !(is_short && is_bounded(self.metric, squares)) => f64::NEG_INFINITY,
            Metric::Cosine => 1.0 - limit,
            Metric::Dot => -limit / squares.sqrt(),
            Metric::L2 => ((1.0 - f64::from(slack)) * squares - limit * limit) / 2.0,
        };
        let cutoffs = self.limits.iter().zip(self.squares).map(cutoff);
        cutoffs.map(|cutoff| (cutoff as f32).next_down()).collect()
    }

    /// The scale and the shift of an item with this sum of `squares`, which is a number.
    #[inline(always)]
    pub fn terms(&self, squares: f32, slack: f32) -> [f32; 2] {
        let underflow = UNDERFLOWS[self.metric as usize];
        match self.metric {
            _ if squares > MAX_PREFILTER_SQUARES => [1.0, f32::INFINITY],
            Metric::Cosine if squares < MIN_PREFILTER_SQUARES => [1.0, f32::INFINITY],
            Metric::Cosine => [squares.sqrt().recip(), slack],
            Metric::Dot => [1.0, slack * squares.sqrt() + underflow],
            Metric::L2 => [1.0, underflow - (1.0 - slack) * squares / 2.0],
        }
    }
}

fn is_bounded(metric: Metric, squares: f64) -> bool {
    squares <= MAX_PREFILTER_SQUARES.into() && (metric == Metric::L2 || squares > 1e-150)
}
