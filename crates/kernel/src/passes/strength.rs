//! Strength reduction: an operation with a constant operand becomes cheaper ones.

use super::divide;
use super::simplify::is_never_negative;
use crate::{BinaryOp, Builder, CompareOp, Instruction, MathFunction, Op, Scalar, UnaryOp, Value};

pub(super) fn reduce(b: &mut Builder, Instruction { op, ty }: Instruction) -> Option<Value> {
    match op {
        Op::Math(MathFunction::Power, x, y) if b.as_constant(y)? == Scalar::from(2.0) => {
            Some(b.binary(BinaryOp::Mul, x, x))
        }
        Op::Binary(BinaryOp::Div, x, y) if ty.is_float() => {
            let reciprocal = exact_reciprocal(b.as_constant(y)?)?;
            let reciprocal = b.constant(reciprocal);
            Some(b.binary(BinaryOp::Mul, x, reciprocal))
        }
        Op::Binary(BinaryOp::Div, x, y) => divide::quotient(b, x, b.as_constant(y)?.as_int()),
        Op::Binary(BinaryOp::Rem, x, y) if ty.is_integer() => {
            divide::remainder(b, x, b.as_constant(y)?.as_int())
        }
        Op::Binary(BinaryOp::Mul, x, y) if ty.is_integer() => {
            multiply_by_shift(b, x, y).or_else(|| multiply_by_shift(b, y, x))
        }
        Op::Compare(op, x, y) if b.ty(x).is_float() => compare_with_number(b, op, x, y),
        _ => None,
    }
}

/// The reciprocal of a power of two, if it is finite: multiplying by it rounds as dividing does.
fn exact_reciprocal(divisor: Scalar) -> Option<Scalar> {
    let reciprocal = Scalar::float(divisor.ty(), divisor.as_float().recip());
    let is_power_of_two = |x: f64| x.is_normal() && x.to_bits() << 12 == 0;
    (is_power_of_two(divisor.as_float()) && is_power_of_two(reciprocal.as_float()))
        .then_some(reciprocal)
}

fn multiply_by_shift(b: &mut Builder, x: Value, factor: Value) -> Option<Value> {
    let bits = b.as_constant(factor)?.bits();
    bits.is_power_of_two()
        .then(|| b.binary_with(BinaryOp::Shl, x, bits.ilog2().into()))
}

/// With one side known not to be NaN, one IEEE comparison gives the total order's answer.
fn compare_with_number(b: &mut Builder, op: CompareOp, x: Value, y: Value) -> Option<Value> {
    let is_number = |value| b.as_constant(value).is_some_and(|c| !c.is_nan());
    let (x_is_number, y_is_number) = (is_number(x), is_number(y));
    let (ieee, opposite) = match op {
        CompareOp::Eq if x_is_number || y_is_number => {
            return Some(b.compare(CompareOp::IeeeEq, x, y));
        }
        CompareOp::Lt => (CompareOp::IeeeLt, CompareOp::IeeeLe),
        CompareOp::Le => (CompareOp::IeeeLe, CompareOp::IeeeLt),
        _ => return None,
    };
    if y_is_number {
        Some(below(b, ieee, x, y))
    } else if x_is_number {
        let reversed = below(b, opposite, y, x);
        Some(b.not(reversed))
    } else {
        None
    }
}

/// `x op bound` for `IeeeLt` or `IeeeLe` and a constant bound.
fn below(b: &mut Builder, op: CompareOp, x: Value, bound: Value) -> Value {
    if let Op::Unary(UnaryOp::Sqrt, square) = b.op(x)
        && is_never_negative(b, square)
        && let Some(limit) = b.as_constant(bound).and_then(|c| least_square_past(op, c))
    {
        let limit = b.constant(limit);
        return b.compare(CompareOp::IeeeLt, square, limit);
    }
    b.compare(op, x, bound)
}

/// The least float, from zero up, whose rounded root is not `op bound`. Squaring the bound would
/// miss it by a rounding; as roots ascend with the bits, a bisection finds it exactly.
fn least_square_past(op: CompareOp, bound: Scalar) -> Option<Scalar> {
    let square = |bits| Scalar::from_bits(bound.ty(), bits);
    let is_past = |bits| !op.evaluate(UnaryOp::Sqrt.evaluate(square(bits)), bound);
    let (mut low, mut high) = (0, Scalar::float(bound.ty(), f64::INFINITY).bits());
    while low < high {
        let middle = low.midpoint(high);
        if is_past(middle) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    is_past(high).then(|| square(high))
}
