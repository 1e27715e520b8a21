//! Logarithms.
//!
//! All write the argument as `2^e (1 + f)` with `1 + f` between `sqrt(1/2)` and `sqrt(2)`, and use
//! `ln(1 + f) = 2 atanh(s)` with `s = f / (2 + f)`. The division is cheaper than the dozen further
//! terms that a series in `f` would need.

use std::f64::consts::FRAC_1_SQRT_2;

use super::arithmetic::{Wide, polynomial, two_to};
use super::coefficients::{
    LN_2, LN_2_SHORT, LOG, LOG_PRECISE, LOG2_E, LOG10_2_SHORT, LOG10_E, TWO_THIRDS,
};
use super::{Bits, Lanes};

#[inline(always)]
pub fn ln<L: Lanes>(x: L) -> L {
    let Reduced { e, f, s } = Reduced::new(x);
    let z = s * s;
    // As 2s = f - sf, the exact f can lead, and the rounding of s touches only a fifth of the sum.
    let tail = s.fma(z.fma(polynomial(z, &LOG), -f), e * x.constant(LN_2[1]));
    // Where this last sum cancels it is exact, so the two roundings never both count in full.
    with_special_values(x, e.fma(LN_2[0], f + tail))
}

#[inline(always)]
pub fn log2<L: Lanes>(x: L) -> L {
    let reduced = Reduced::new(x);
    let sum = reduced.change_base(LOG2_E, reduced.e);
    with_special_values(x, sum.high + sum.low)
}

#[inline(always)]
pub fn log10<L: Lanes>(x: L) -> L {
    let reduced = Reduced::new(x);
    let sum = reduced.change_base(LOG10_E, reduced.e * x.constant(LOG10_2_SHORT[0]));
    with_special_values(x, sum.high + reduced.e.fma(LOG10_2_SHORT[1], sum.low))
}

/// `ln(x)` to about 66 bits, for an `x` that is not negative. `power` multiplies the error by up
/// to 745. For zero, infinity and NaN only the high part has meaning.
#[inline(always)]
pub fn ln_wide<L: Lanes>(x: L) -> Wide<L> {
    let reduced = Reduced::new(x);
    let Reduced { e, s, .. } = reduced;
    let square = Wide::product(s, s);
    let z = square.high;
    let mut cube = Wide::product(z, s);
    cube.low = square.low.fma(s, cube.low);

    let tail = polynomial(z, &LOG_PRECISE);
    let mut factor = Wide::fma(z, tail, x.constant(TWO_THIRDS[0]));
    factor.low = factor.low + square.low.fma(tail, TWO_THIRDS[1]);

    let series = Wide::fma(cube.high, factor.high, s + s);
    // The slope of atanh is 1 + z + z^2 + ...
    let lost = reduced.lost_in_division();
    let low = series.low + z.fma(z, z).fma(lost, lost);
    let low = cube.high.fma(factor.low, cube.low.fma(factor.high, low));

    let sum = Wide::sum(e * x.constant(LN_2_SHORT[0]), series.high);
    Wide {
        high: with_limits(x, sum.high),
        low: e.fma(LN_2_SHORT[1], sum.low + low),
    }
}

/// An argument in the terms of the module's documentation. All are finite for any argument.
#[derive(Clone, Copy)]
struct Reduced<L> {
    e: L,
    f: L,
    s: L,
}

impl<L: Lanes> Reduced<L> {
    #[inline(always)]
    fn new(x: L) -> Self {
        const LOWEST: u64 = FRAC_1_SQRT_2.to_bits();
        const BIAS: f64 = two_to(52) + 1023.0;

        let subnormal = x.less(f64::MIN_POSITIVE);
        let bits = L::select(subnormal, x * x.constant(two_to(52)), x).to_bits();
        let bias = L::select(subnormal, x.constant(BIAS + 52.0), x.constant(BIAS));
        // Carries into the exponent exactly when the mantissa is sqrt(2) or more.
        let bits = bits.wrapping_add(bits.constant(1f64.to_bits() - LOWEST));
        let e = L::from_bits((bits >> 52) | bits.constant(two_to(52).to_bits())) - bias;
        let fraction = bits & bits.constant((1 << 52) - 1);
        let mantissa = L::from_bits(fraction.wrapping_add(bits.constant(LOWEST)));
        let f = mantissa - x.constant(1.0);
        let s = f / (mantissa + x.constant(1.0));
        Reduced { e, f, s }
    }

    /// What `2s` lacks through rounding: the remainder times `2 / (2 + f)`, which is `1 - s`.
    #[inline(always)]
    fn lost_in_division(self) -> L {
        let remainder = (-self.s).fma(self.f, self.s.fma(-2.0, self.f));
        (-self.s).fma(remainder, remainder)
    }

    /// `whole + factor * ln(1 + f)`, precise enough that powers of the base come out exact.
    #[inline(always)]
    fn change_base(self, factor: [f64; 2], whole: L) -> Wide<L> {
        let s = self.s;
        let z = s * s;
        let tail = (s * z).fma(polynomial(z, &LOG), self.lost_in_division());
        let mut sum = Wide::fma(s, s.constant(2.0 * factor[0]), whole);
        sum.low = tail.fma(factor[0], s.fma(2.0 * factor[1], sum.low));
        sum
    }
}

/// Replaces the logarithms of zero, infinity and NaN.
#[inline(always)]
fn with_limits<L: Lanes>(x: L, logarithm: L) -> L {
    let logarithm = L::select(x.less(f64::INFINITY), logarithm, x);
    L::select(x.equal(0.0), x.constant(f64::NEG_INFINITY), logarithm)
}

#[inline(always)]
fn with_special_values<L: Lanes>(x: L, logarithm: L) -> L {
    L::select(x.less(0.0), x.constant(f64::NAN), with_limits(x, logarithm))
}
