//! Constant folding, and identities that hold for every operand.

use crate::{BinaryOp, Builder, CompareOp, Instruction, MathFunction, Op, Type, UnaryOp, Value};

pub(super) fn simplify(b: &mut Builder, Instruction { op, ty }: Instruction) -> Option<Value> {
    if let Some(constant) = op.evaluate(ty, |operand| b.as_constant(operand)) {
        return Some(b.constant(constant));
    }
    match op {
        Op::Unary(UnaryOp::Not, x) => match b.op(x) {
            Op::Unary(UnaryOp::Not, inner) => Some(inner),
            _ => None,
        },
        Op::Binary(op, x, y) if !ty.is_float() => integer_identity(b, op, x, y)
            .or_else(|| op.is_commutative().then(|| integer_identity(b, op, y, x))?),
        Op::Compare(CompareOp::Lt | CompareOp::IeeeLt, x, zero)
            if is_float_zero(b, zero) && is_never_negative(b, x) =>
        {
            Some(b.constant(false))
        }
        Op::Compare(op, x, y) if x == y && !b.ty(x).is_float() => {
            Some(b.constant(op != CompareOp::Lt))
        }
        Op::Select(_, x, y) if x == y => Some(x),
        Op::Select(condition, x, y) => select(b, condition, x, y),
        // An effect has no users, so returning its operand just deletes it.
        Op::Filter(keep) => b.as_constant(keep)?.as_bool().then_some(keep),
        Op::Fail(condition) => (!b.as_constant(condition)?.as_bool()).then_some(condition),
        _ => None,
    }
}

/// `x op y` for integers and booleans, where `y` is a telling constant or `x` itself.
fn integer_identity(b: &mut Builder, op: BinaryOp, x: Value, y: Value) -> Option<Value> {
    use BinaryOp::{Add, And, Mul, Or, Shl, Shr, Sub, Xor};
    if x == y {
        return matches!(op, And | Or).then_some(x);
    }
    if b.op(y) == Op::Unary(UnaryOp::Not, x) && matches!(op, And | Or) {
        return Some(b.constant_like(x, if op == Or { -1 } else { 0 }));
    }
    let constant = b.as_constant(y)?;
    let all_ones = UnaryOp::Not.evaluate(constant).bits() == 0;
    match (op, constant.as_int()) {
        (Add | Sub | Or | Xor | Shl | Shr, 0) | (Mul, 1) => Some(x),
        (Mul | And, 0) => Some(y),
        (And, _) if all_ones => Some(x),
        (Or, _) if all_ones => Some(y),
        _ => None,
    }
}

fn select(b: &mut Builder, condition: Value, x: Value, y: Value) -> Option<Value> {
    if let Some(constant) = b.as_constant(condition) {
        return Some(if constant.as_bool() { x } else { y });
    }
    if b.ty(x) == Type::Bool {
        // `c ? c : y` and `c ? true : y` are `c | y`: the validity of COALESCE has this shape.
        let is = |value, truth| b.as_constant(value).is_some_and(|c| c.as_bool() == truth);
        if x == condition || is(x, true) {
            return Some(if is(y, true) { y } else { b.or(condition, y) });
        }
        if is(y, false) {
            return Some(b.and(condition, x));
        }
    }
    match b.op(condition) {
        Op::Unary(UnaryOp::Not, inverse) => Some(b.select(inverse, y, x)),
        _ => None,
    }
}

fn is_float_zero(b: &Builder, value: Value) -> bool {
    b.ty(value).is_float() && b.as_constant(value).is_some_and(|c| c.as_float() == 0.0)
}

/// How far [`is_never_negative`] looks, which bounds its work on shared operands.
const MAX_SIGN_DEPTH: u32 = 6;

/// Whether a float is known to be NaN or at least zero. This removes the domain check from the
/// square root of a sum of squares.
pub(super) fn is_never_negative(b: &Builder, value: Value) -> bool {
    shows_no_sign(b, value, MAX_SIGN_DEPTH)
}

fn shows_no_sign(b: &Builder, value: Value, depth: u32) -> bool {
    let holds = |operand| depth > 0 && shows_no_sign(b, operand, depth - 1);
    match b.op(value) {
        Op::Constant(constant) => constant.as_float() >= 0.0,
        Op::Unary(UnaryOp::Abs | UnaryOp::Sqrt, _) | Op::Math(MathFunction::Exp, ..) => true,
        Op::Binary(BinaryOp::Mul, x, y) if x == y => true,
        Op::Binary(BinaryOp::Add | BinaryOp::Mul, x, y) | Op::Select(_, x, y) => {
            holds(x) && holds(y)
        }
        _ => false,
    }
}
