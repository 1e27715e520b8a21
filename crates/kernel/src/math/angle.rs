//! Reduces an angle modulo pi/2.
//!
//! No float lies closer to a nonzero multiple of pi/2 than 2^-61, so a remainder that is right to
//! about 2^-118 is right to a small part of its ULP.

use std::f64::consts::FRAC_2_PI;

use super::Lanes;
use super::arithmetic::{ROUNDER, Wide, two_to};
use super::coefficients::{HALF_PI, TWO_OVER_PI_CHUNKS};

/// The bits in each of [`TWO_OVER_PI_CHUNKS`].
const CHUNK_BITS: i32 = 52;
/// How many chunks reach from a product's units down to 2^-150.
const WINDOW: usize = 5;

/// An angle as `n pi/2 + r - excess`.
#[derive(Clone, Copy)]
pub struct Angle<L: Lanes> {
    /// The low two bits hold `n`, plus the quarter turns that the caller asked for.
    pub quadrant: L::Bits,
    /// At most pi/4 and a little in magnitude.
    pub r: L,
    /// Below 2^-53 in magnitude. Subtracted rather than added, which keeps the sign of a zero `r`.
    pub excess: L,
}

/// Whether `x` is too large for [`Angle::moderate`]: beyond 4.4e12.
#[inline(always)]
pub fn is_huge<L: Lanes>(x: L) -> L::Mask {
    x.constant(two_to(42)).less(x.abs())
}

impl<L: Lanes> Angle<L> {
    /// Cody and Waite's reduction, with pi/2 in three parts.
    #[inline(always)]
    pub fn moderate(x: L, quarter_turns: f64) -> Self {
        let rounder = x.constant(ROUNDER + quarter_turns);
        let rounded = x.fma(FRAC_2_PI, rounder);
        let n = rounded - rounder;
        // Exact: a multiple of 2^-53 below 1, unless n is zero.
        let first = n.fma(-HALF_PI[0], x);
        // Rounding the product on its own makes `r - first` exact however much cancels.
        let r = first - n * x.constant(HALF_PI[1]);
        Angle {
            quadrant: rounded.to_bits(),
            r,
            excess: n.fma(HALF_PI[2], n.fma(HALF_PI[1], r - first)),
        }
    }

    /// Payne and Hanek's reduction: `x * 2/pi` modulo 4, from the digits of 2/pi that matter.
    #[inline(always)]
    pub fn huge(x: L, quarter_turns: f64) -> Self {
        let (mut scaled, chunks) = window(x);
        let mut sums = [x.constant(0.0); 3];
        for chunk in chunks {
            scaled = scaled * x.constant(two_to(-CHUNK_BITS));
            let product = Wide::product(scaled, chunk);
            accumulate(&mut sums, product.high);
            accumulate(&mut sums, product.low);
        }

        let rounder = x.constant(ROUNDER + quarter_turns);
        let rounded = sums[0] + rounder;
        let fraction = Wide::sum(sums[0] - (rounded - rounder), sums[1]);
        let radians = Wide::product(fraction.high, x.constant(HALF_PI[0]));
        let low = fraction.high.fma(HALF_PI[1], radians.low);
        Angle {
            quadrant: rounded.to_bits(),
            r: radians.high,
            excess: -(fraction.low + sums[2]).fma(HALF_PI[0], low),
        }
    }
}

/// Skips the chunks whose product with `x` is a multiple of 4. Returns the next ones, and `x`
/// scaled as if they were the first.
#[inline(always)]
fn window<L: Lanes>(x: L) -> (L, [L; WINDOW]) {
    let mut scale = x.constant(1.0);
    let mut chunks = [scale; WINDOW];
    for (skipped, digits) in (0..).zip(TWO_OVER_PI_CHUNKS.windows(WINDOW)) {
        // From 2^54 up, floats are multiples of 4.
        let reached = !x.abs().less(two_to(54 + CHUNK_BITS * skipped));
        scale = L::select(reached, x.constant(two_to(-CHUNK_BITS * skipped)), scale);
        for (chunk, &digit) in chunks.iter_mut().zip(digits) {
            let digit = x.constant(digit);
            *chunk = match skipped {
                0 => digit,
                _ => L::select(reached, digit, *chunk),
            };
        }
    }
    (x * scale, chunks)
}

/// Adds `term` modulo 4 to a fixed-point number. The first sum takes multiples of 2^-44 and the
/// second multiples of 2^-92, which leaves both room to stay exact. The third takes the rest.
#[inline(always)]
fn accumulate<L: Lanes>(sums: &mut [L; 3], term: L) {
    let mut rest = (term * term.constant(0.25)).trunc().fma(-4.0, term);
    for (sum, grain) in sums.iter_mut().zip([two_to(-44), two_to(-92)]) {
        let rounder = term.constant(ROUNDER * grain);
        let part = (rest + rounder) - rounder;
        *sum = *sum + part;
        rest = rest - part;
    }
    sums[2] = sums[2] + rest;
}
