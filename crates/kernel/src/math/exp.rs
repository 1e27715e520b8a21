//! The exponential and the hyperbolic tangent.
//!
//! Both write the argument as `n ln(2) + r` with `|r| <= ln(2)/2`, so that `exp` is `2^n exp(r)`.

use std::f64::consts::LOG2_E;

use super::arithmetic::{ROUNDER, Wide, at_least, at_most, flip_sign, polynomial};
use super::coefficients::{EXP, EXP_MINUS_ONE, LN_2};
use super::{Bits, Lanes};

/// `exp` is zero from here down.
pub const UNDERFLOW: f64 = -746.0;
/// `exp` is infinite from here up.
pub const OVERFLOW: f64 = 710.0;

#[inline(always)]
pub fn exp<L: Lanes>(x: L) -> L {
    let x = at_most(at_least(x, x.constant(UNDERFLOW)), x.constant(OVERFLOW));
    let reduced = Reduced::new(x);
    let r = reduced.n.fma(-LN_2[1], reduced.r);
    reduced.scale(polynomial(r, &EXP).fma(r, 1.0).fma(r, 1.0))
}

/// `exp(x)` in about 0.6 ULP, for `x` between [`UNDERFLOW`] and [`OVERFLOW`].
#[inline(always)]
pub fn exp_wide<L: Lanes>(x: Wide<L>) -> L {
    let reduced = Reduced::new(x.high);
    let fraction = exp_minus_one(reduced.r, reduced.n.fma(-LN_2[1], x.low));
    let sum = Wide::sum(x.high.constant(1.0), fraction.high);
    reduced.scale(sum.high + (sum.low + fraction.low))
}

/// `t / (t + 2)` with `t = exp(2|x|) - 1`, which does not cancel near zero.
#[inline(always)]
pub fn tanh<L: Lanes>(x: L) -> L {
    let (one, two) = (x.constant(1.0), x.constant(2.0));
    // The result rounds to 1 from 19.1 up.
    let magnitude = at_most(x.abs(), x.constant(20.0));
    let reduced = Reduced::new(magnitude + magnitude);
    let fraction = exp_minus_one(reduced.r, reduced.n * x.constant(-LN_2[1]));
    let scale = reduced.scale(one);
    let mut t = Wide::fma(scale, fraction.high, scale - one);
    t.low = scale.fma(fraction.low, t.low);
    let mut divisor = Wide::sum(at_least(t.high, two), at_most(t.high, two));
    divisor.low = divisor.low + t.low;
    flip_sign(t.divide(divisor), x.to_bits())
}

/// An argument as `n * LN_2[0] + r`, exactly.
struct Reduced<L: Lanes> {
    n: L,
    r: L,
    /// The low bits hold `n` plus twice the exponent bias.
    biased: L::Bits,
}

impl<L: Lanes> Reduced<L> {
    #[inline(always)]
    fn new(x: L) -> Self {
        let rounder = x.constant(ROUNDER + 2046.0);
        let rounded = x.fma(LOG2_E, rounder);
        let n = rounded - rounder;
        Reduced {
            n,
            r: n.fma(-LN_2[0], x),
            biased: rounded.to_bits(),
        }
    }

    /// `value * 2^n`. Two factors reach the subnormals and infinity, and only the last rounds.
    #[inline(always)]
    fn scale(&self, value: L) -> L {
        let half = self.biased >> 1;
        value * L::from_bits(half << 52) * L::from_bits(self.biased.wrapping_sub(half) << 52)
    }
}

/// `exp(r + low) - 1` for a reduced `r`, and a `low` whose square is negligible.
#[inline(always)]
fn exp_minus_one<L: Lanes>(r: L, low: L) -> Wide<L> {
    let mut result = Wide::fma(r * r, polynomial(r, &EXP_MINUS_ONE), r);
    result.low = result.low + low.fma(result.high, low);
    result
}
