//! Strength reduction: an operation with a constant operand becomes cheaper ones.

use super::divide;
use crate::{BinaryOp, Builder, CompareOp, Instruction, MathFunction, Op, Scalar, Value};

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
        Some(b.compare(ieee, x, y))
    } else if x_is_number {
        let reversed = b.compare(opposite, y, x);
        Some(b.not(reversed))
    } else {
        None
    }
}
