//! The number that a metric gives for two vectors.
//!
//! Terms are taken in `f64` and added from the first to the last, as DataFusion's functions do it. So every
//! device gives their bits, and a vector unit works on several rows rather than along one.

use super::{List, Number};
use crate::opcodes::opcodes;
use crate::with_number;

/// What [`Metric::Cosine`] gives if a vector is zero. No angle has this value.
pub const NO_ANGLE: f64 = f64::NEG_INFINITY;

opcodes! {
    /// How two vectors are compared.
    Metric {
        /// One less the cosine of their angle, or [`NO_ANGLE`].
        Cosine = "cosine",
        /// Their Euclidean distance.
        L2 = "l2",
        /// Their inner product.
        Dot = "dot",
    }
}

/// A metric's sum, and for the cosine each vector's sum of squares.
pub type Sums = [f64; 3];

impl Metric {
    /// `sums` with the terms of one more place.
    #[inline(always)]
    pub fn add(self, [sum, of_a, of_b]: Sums, a: f64, b: f64) -> Sums {
        match self {
            Self::Cosine => [sum + a * b, of_a + a * a, of_b + b * b],
            Self::L2 => [sum + (a - b) * (a - b), of_a, of_b],
            Self::Dot => [sum + a * b, of_a, of_b],
        }
    }

    /// The result, once all terms have been added to zeros.
    #[inline(always)]
    pub fn finish(self, [sum, of_a, of_b]: Sums) -> f64 {
        match self {
            Self::Cosine if of_a == 0.0 || of_b == 0.0 => NO_ANGLE,
            Self::Cosine => 1.0 - sum / (of_a.sqrt() * of_b.sqrt()),
            Self::L2 => sum.sqrt(),
            Self::Dot => sum,
        }
    }

    /// The result over as many numbers as the shorter vector has.
    pub fn measure(self, a: List<'_>, b: List<'_>) -> f64 {
        self.finish(with_number!(a.element, A => with_number!(b.element, B => {
            let pairs = a.numbers::<A>().iter().zip(b.numbers::<B>());
            pairs.fold([0.0; 3], |sums, (&a, &b)| self.add(sums, Number::to_f64(a), Number::to_f64(b)))
        })))
    }

    /// A result as a *cost*, of which less is better, or a cost as its result.
    pub fn cost(self, score: f64) -> f64 {
        if self == Self::Dot { -score } else { score }
    }

    /// The operations for each place.
    pub const fn operations(self) -> f64 {
        match self {
            Self::Cosine => 6.0,
            Self::L2 => 3.0,
            Self::Dot => 2.0,
        }
    }
}
