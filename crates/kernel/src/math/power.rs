//! `power`, as `exp(y ln|x|)` in high and low parts, with the special cases of C99's `pow`.

use super::Lanes;
use super::arithmetic::{Wide, flip_sign};
use super::exp::{OVERFLOW, UNDERFLOW, exp_wide};
use super::log::ln_wide;

#[inline(always)]
pub fn power<L: Lanes>(x: L, y: L) -> L {
    let (zero, one) = (x.constant(0.0), x.constant(1.0));
    // Infinities count as even integers, as C99 wants.
    let integer = y.trunc().equal(y);
    let half = y * x.constant(0.5);
    let odd = integer & !half.trunc().equal(half);

    let size = unsigned_power(x.abs(), y);
    // These hold even where the product is NaN: zero times infinity, or a NaN argument.
    let is_one = y.equal(zero) | x.equal(one) | (x.equal(-1.0) & integer);
    let size = L::select(is_one, one, size);
    // Strength reduction turns a constant exponent of 2 into this product, and must not change bits.
    let size = L::select(y.equal(2.0), x * x, size);

    let complex = x.less(zero) & x.constant(f64::NEG_INFINITY).less(x) & !integer;
    let signed = flip_sign(size, L::select(odd, x, zero).to_bits());
    L::select(complex, x.constant(f64::NAN), signed)
}

#[inline(always)]
fn unsigned_power<L: Lanes>(x: L, y: L) -> L {
    let logarithm = ln_wide(x);
    let mut product = Wide::product(y, logarithm.high);
    product.low = y.fma(logarithm.low, product.low);

    let overflows = x.constant(OVERFLOW).less(product.high);
    let result = L::select(overflows, x.constant(f64::INFINITY), exp_wide(product));
    L::select(product.high.less(UNDERFLOW), x.constant(0.0), result)
}
