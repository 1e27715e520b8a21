//! Inverse sine, cosine and tangent. Each reduces to a polynomial on [-1/2, 1/2].

use super::Lanes;
use super::arithmetic::{Wide, at_least, at_most, flip_sign, polynomial, rough_reciprocal, two_to};
use super::coefficients::{ASIN, ATAN, HALF_PI};

const QUARTER_PI: [f64; 2] = [HALF_PI[0] / 2.0, HALF_PI[1] / 2.0];

#[inline(always)]
pub fn asin<L: Lanes>(x: L) -> L {
    let Folded { outer, s, z } = Folded::new(x);
    let (cube, factor) = (s * z, polynomial(z, &ASIN));
    let inner = cube.fma(factor, s);

    let quarter_pi = x.constant(QUARTER_PI[0]);
    let high = quarter_pi - s;
    // One Newton step from what was really subtracted undoes two roundings: that and the root's.
    let root = quarter_pi - high;
    let low = (-root)
        .fma(root, z)
        .fma(rough_reciprocal(root, -1), -QUARTER_PI[1]);
    let half = high - cube.fma(factor, low);
    flip_sign(L::select(outer, half + half, inner), x.to_bits())
}

/// `pi/2 - asin(x)` in the middle, `2 asin(s)` near 1 and `2 (pi/2 - asin(s))` near -1.
#[inline(always)]
pub fn acos<L: Lanes>(x: L) -> L {
    let Folded { outer, s, z } = Folded::new(x);
    let zero = x.constant(0.0);
    let s = L::select(outer, flip_sign(s, x.to_bits()), -x);
    let right_angles = L::select(x.constant(0.5).less(x), zero, x.constant(1.0));
    let sum = Wide::sum(right_angles * x.constant(HALF_PI[0]), s);
    let low = right_angles.fma(HALF_PI[1], sum.low);
    let low = L::select(outer, (-s).fma(s, z).fma(rough_reciprocal(s, -1), low), low);
    let angle = sum.high + (s * z).fma(polynomial(z, &ASIN), low);
    angle + L::select(outer, angle, zero)
}

/// The argument of the inverse sine's polynomial: `|x|` up to 1/2, and `sqrt((1 - |x|) / 2)`
/// beyond, where `asin|x| = pi/2 - 2 asin(s)`.
struct Folded<L: Lanes> {
    /// Whether `|x|` is beyond 1/2.
    outer: L::Mask,
    /// NaN if `|x|` is beyond 1.
    s: L,
    /// The square of `s`. Where `s` is a rounded root, this is exact.
    z: L,
}

impl<L: Lanes> Folded<L> {
    #[inline(always)]
    fn new(x: L) -> Self {
        let magnitude = x.abs();
        let folded = magnitude.fma(-0.5, 0.5);
        // The two forms cross at 1/2, so a minimum chooses, which is cheaper than a select.
        Folded {
            outer: x.constant(0.5).less(magnitude),
            s: at_most(folded.sqrt(), magnitude),
            z: at_most(folded, x * x),
        }
    }
}

#[inline(always)]
pub fn atan<L: Lanes>(x: L) -> L {
    // The result rounds to pi/2 long before this.
    let rise = at_most(x.abs(), x.constant(two_to(100)));
    flip_sign(Slope::new(rise, x.constant(1.0)).angle(), x.to_bits())
}

#[inline(always)]
pub fn atan2<L: Lanes>(y: L, x: L) -> L {
    let (rise, run) = (y.abs(), x.abs());
    let (endless_rise, endless_run) = (rise.equal(f64::INFINITY), run.equal(f64::INFINITY));
    // Scaling keeps sums finite and the division's remainder normal. Whatever it flushes to zero
    // is too small beside the other side to count, as is any finite side beside an infinite one.
    let small = (rise + run).less(two_to(400));
    let scale = L::select(small, x.constant(two_to(200)), x.constant(two_to(-200)));
    let scale = L::select(endless_rise | endless_run, x.constant(0.0), scale);
    let rise = L::select(endless_rise, x.constant(1.0), rise * scale);
    let run = L::select(endless_run, x.constant(1.0), run * scale);
    // Two zeros make a level line, not 0/0.
    let run = at_least(run, x.constant(two_to(-1000)));

    let Slope { eighths, ratio } = Slope::new(rise, run);
    let leftwards = L::top_bit(x.to_bits());
    let mirrored = Slope {
        eighths: L::select(leftwards, x.constant(4.0) - eighths, eighths),
        ratio: Wide {
            high: flip_sign(ratio.high, x.to_bits()),
            low: flip_sign(ratio.low, x.to_bits()),
        },
    };
    flip_sign(mirrored.angle(), y.to_bits())
}

/// A direction as `eighths * pi/4 + atan(ratio)`, with `|ratio| <= 1/2`.
struct Slope<L> {
    eighths: L,
    ratio: Wide<L>,
}

impl<L: Lanes> Slope<L> {
    /// Turns a direction in the first quadrant back by none, one or two eighths of a circle.
    #[inline(always)]
    fn new(rise: L, run: L) -> Self {
        let (zero, one) = (rise.constant(0.0), rise.constant(1.0));
        let upper = run.less(rise);
        let (long, short) = (L::select(upper, rise, run), L::select(upper, run, rise));
        // Sides within a factor of two have an exact difference.
        let diagonal = long.less(short + short);
        let divisor = Wide::sum(long, L::select(diagonal, short, zero));
        let dividend = L::select(diagonal, rise - run, L::select(upper, -run, rise));

        let high = dividend / divisor.high;
        let remainder = (-high).fma(divisor.low, (-high).fma(divisor.high, dividend));
        let low = remainder * rough_reciprocal(divisor.high, 0);
        Slope {
            eighths: L::select(diagonal, one, L::select(upper, rise.constant(2.0), zero)),
            ratio: Wide { high, low },
        }
    }

    #[inline(always)]
    fn angle(self) -> L {
        let Wide { high: q, low } = self.ratio;
        let z = q * q;
        // The product is exact: the constant ends in three zero bits.
        let sum = Wide::sum(self.eighths * q.constant(QUARTER_PI[0]), q);
        // The derivative of atan is about 1 - z.
        let low = self.eighths.fma(QUARTER_PI[1], sum.low) + (-z).fma(low, low);
        sum.high + (q * z).fma(polynomial(z, &ATAN), low)
    }
}
