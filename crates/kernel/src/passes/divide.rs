//! Integer division by a constant, as multiplications and shifts.
//!
//! The method is Granlund and Montgomery's, from "Division by Invariant Integers using
//! Multiplication" (1994). No vector unit divides integers, and GPUs do it in software.

use crate::BinaryOp::{Add, And, Mul, MulHigh, Shr, Sub};
use crate::{Builder, UnaryOp, Value};

/// `x / divisor`, or `None` if the divisor is zero.
pub(super) fn quotient(b: &mut Builder, x: Value, divisor: i128) -> Option<Value> {
    let magnitude = divisor.unsigned_abs();
    let quotient = match magnitude {
        0 => return None,
        1 => x,
        _ if b.ty(x).is_signed() => signed_quotient(b, x, magnitude),
        _ => unsigned_quotient(b, x, magnitude),
    };
    Some(if divisor < 0 {
        b.unary(UnaryOp::Neg, quotient)
    } else {
        quotient
    })
}

/// `x % divisor`, or `None` if the divisor is zero.
pub(super) fn remainder(b: &mut Builder, x: Value, divisor: i128) -> Option<Value> {
    let magnitude = divisor.abs();
    if magnitude > 1 && magnitude.count_ones() == 1 {
        if !b.ty(x).is_signed() {
            return Some(b.binary_with(And, x, magnitude - 1));
        }
        let biased = round_toward_zero(b, x, magnitude.ilog2());
        let multiple = b.binary_with(And, biased, -magnitude);
        return Some(b.binary(Sub, x, multiple));
    }
    let quotient = quotient(b, x, magnitude)?;
    let multiple = b.binary_with(Mul, quotient, magnitude);
    Some(b.binary(Sub, x, multiple))
}

/// Adds `2^log - 1` to a negative `x`, so that dropping its low `log` bits rounds toward zero.
fn round_toward_zero(b: &mut Builder, x: Value, log: u32) -> Value {
    let ty = b.ty(x);
    let sign = match log {
        1 => x,
        _ => b.binary_with(Shr, x, (ty.bits() - 1).into()),
    };
    let sign = b.bitcast(sign, ty.unsigned());
    let bias = b.binary_with(Shr, sign, (ty.bits() - log).into());
    let bias = b.bitcast(bias, ty);
    b.binary(Add, x, bias)
}

fn signed_quotient(b: &mut Builder, x: Value, divisor: u128) -> Value {
    let (bits, log) = (b.ty(x).bits(), divisor.next_power_of_two().ilog2());
    if divisor.is_power_of_two() {
        let biased = round_toward_zero(b, x, log);
        return b.binary_with(Shr, biased, log.into());
    }
    // The multiplier has one bit too many, so it wraps to a negative one and `x` is added back.
    let multiplier = (1 << (bits + log - 1)) / divisor + 1;
    let high = b.binary_with(MulHigh, x, multiplier as i128);
    let sum = b.binary(Add, high, x);
    let floor = b.binary_with(Shr, sum, (log - 1).into());
    let sign = b.binary_with(Shr, x, (bits - 1).into());
    b.binary(Sub, floor, sign)
}

fn unsigned_quotient(b: &mut Builder, x: Value, divisor: u128) -> Value {
    let (bits, log) = (b.ty(x).bits(), divisor.next_power_of_two().ilog2());
    if divisor.is_power_of_two() {
        return b.binary_with(Shr, x, log.into());
    }
    let multiplier = (((1 << log) - divisor) << bits) / divisor + 1;
    let high = b.binary_with(MulHigh, x, multiplier as i128);
    // `high + (x - high) / 2` is `(high + x) / 2` without the carry.
    let gap = b.binary(Sub, x, high);
    let half = b.binary_with(Shr, gap, 1);
    let mean = b.binary(Add, high, half);
    b.binary_with(Shr, mean, (log - 1).into())
}
