//! Sine, cosine and tangent of a reduced angle.

use super::Lanes;
use super::angle::Angle;
use super::arithmetic::{Wide, flip_sign, polynomial};
use super::coefficients::{COS, SIN};

/// The sine. The cosine is the sine of a quarter turn more.
#[inline(always)]
pub fn sin<L: Lanes>(angle: Angle<L>) -> L {
    let Angle {
        quadrant,
        r,
        excess,
    } = angle;
    let z = r * r;
    let cosine = cosine(angle);
    let sine = r - (-(z * r)).fma(polynomial(z, &SIN), excess * cosine.high);
    let odd = L::top_bit(quadrant << 63);
    flip_sign(
        L::select(odd, cosine.high + cosine.low, sine),
        quadrant << 62,
    )
}

/// The tangent of `x`, which reduces to `angle`.
#[inline(always)]
pub fn tan<L: Lanes>(x: L, angle: Angle<L>) -> L {
    let cosine = cosine(angle);
    let cosine = Wide::sum(cosine.high, cosine.low);
    let sine = sine(angle, cosine.high);
    let sine = Wide::sum(sine.high, sine.low);

    let sign = angle.quadrant << 63;
    let odd = L::top_bit(sign);
    let quotient = Wide::select(odd, cosine, sine).divide(Wide::select(odd, sine, cosine));
    // The sums lose the sign of zero.
    L::select(x.equal(0.0), x, flip_sign(quotient, sign))
}

/// The cosine of the remainder. The high part is `1 - r^2/2`.
#[inline(always)]
fn cosine<L: Lanes>(angle: Angle<L>) -> Wide<L> {
    let Angle { r, excess, .. } = angle;
    let z = r * r;
    let mut sum = Wide::fma(r * r.constant(-0.5), r, r.constant(1.0));
    sum.low = (z * z).fma(polynomial(z, &COS), r.fma(excess, sum.low));
    sum
}

/// The sine of the remainder, with an exact cubic term: a quotient adds the errors of both sides.
#[inline(always)]
fn sine<L: Lanes>(angle: Angle<L>, cosine: L) -> Wide<L> {
    let Angle { r, excess, .. } = angle;
    let square = Wide::product(r, r);
    let z = square.high;
    let cube = Wide::product(z, r);
    let mut sum = Wide::fma(cube.high, r.constant(SIN[0]), r);
    let low = square.low.fma(r, cube.low).fma(SIN[0], sum.low);
    sum.low = (cube.high * z).fma(polynomial(z, &SIN[1..]), (-excess).fma(cosine, low));
    sum
}
