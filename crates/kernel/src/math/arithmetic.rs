//! Small steps that several functions share.

use super::{Bits, Lanes};

/// Adding this to a number below 2^51 rounds it to an integer, which the low bits of the sum then
/// hold in two's complement. AVX2 has no conversion between `f64` and `i64`.
pub const ROUNDER: f64 = 1.5 * two_to(52);

/// 2^`exponent`, which must be a normal number.
#[inline(always)]
pub const fn two_to(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// The unevaluated sum `high + low`, which is more precise than one float.
#[derive(Clone, Copy)]
pub struct Wide<L> {
    pub high: L,
    pub low: L,
}

impl<L: Lanes> Wide<L> {
    /// `large + small` exactly, provided that `large` is a multiple of `small`'s ULP: for example,
    /// if it is zero or the larger in magnitude.
    #[inline(always)]
    pub fn sum(large: L, small: L) -> Self {
        let high = large + small;
        let low = (large - high) + small;
        Wide { high, low }
    }

    /// `a * b` exactly, unless it underflows.
    #[inline(always)]
    pub fn product(a: L, b: L) -> Self {
        let high = a * b;
        let low = a.fma(b, -high);
        Wide { high, low }
    }

    /// `a * b + large` to twice the precision, provided that `large` is zero or dominates.
    #[inline(always)]
    pub fn fma(a: L, b: L, large: L) -> Self {
        let high = a.fma(b, large);
        let low = a.fma(b, large - high);
        Wide { high, low }
    }

    #[inline(always)]
    pub fn select(mask: L::Mask, then: Self, otherwise: Self) -> Self {
        Wide {
            high: L::select(mask, then.high, otherwise.high),
            low: L::select(mask, then.low, otherwise.low),
        }
    }

    /// The quotient in barely over half an ULP, if the low parts are a few ULP at most.
    #[inline(always)]
    pub fn divide(self, divisor: Self) -> L {
        let reciprocal = self.high.constant(1.0) / divisor.high;
        let quotient = self.high * reciprocal;
        let remainder = (-quotient).fma(divisor.high, self.high);
        let remainder = remainder + (-quotient).fma(divisor.low, self.low);
        remainder.fma(reciprocal, quotient)
    }
}

/// Horner's rule, which takes the fewest operations. The constant term comes first.
#[inline(always)]
pub fn polynomial<L: Lanes>(x: L, coefficients: &[f64]) -> L {
    let last = coefficients.len() - 1;
    let mut sum = x.constant(coefficients[last]);
    for index in (0..last).rev() {
        sum = sum.fma(x, coefficients[index]);
    }
    sum
}

/// `x`, raised to `limit` if it is below. NaN stays. One instruction on x86.
#[inline(always)]
pub fn at_least<L: Lanes>(x: L, limit: L) -> L {
    L::select(x.less(limit), limit, x)
}

/// `x`, lowered to `limit` if it is above. NaN stays. One instruction on x86.
#[inline(always)]
pub fn at_most<L: Lanes>(x: L, limit: L) -> L {
    L::select(limit.less(x), limit, x)
}

/// Negates `x` where bit 63 of `sign` is set.
#[inline(always)]
pub fn flip_sign<L: Lanes>(x: L, sign: L::Bits) -> L {
    L::from_bits(x.to_bits() ^ (sign & sign.constant(1 << 63)))
}

/// `2^exponent / x` within 5.1%, which is enough to scale a rounding error. Finite for zero.
///
/// A float's bits are nearly linear in its logarithm, so subtracting them divides. The mantissa of
/// the constant is that of `2 sqrt(6) - 3`, which balances the errors above and below.
#[inline(always)]
pub fn rough_reciprocal<L: Lanes>(x: L, exponent: i32) -> L {
    let bits = x.to_bits();
    let numerator = ((2045 + exponent) as u64) << 52 | 0xe_6238 << 32;
    L::from_bits(bits.constant(numerator).wrapping_sub(bits))
}
