//! Lowers arithmetic that fails on overflow.
//!
//! Range analysis removes most checks. Each integer has bounds, from its type or from the literals, series and narrower
//! values that it is made of. They hold in every lane, NULL or not. A result whose bounds fit its type needs no check,
//! and one with a literal needs at most two comparisons of the other operand.

use manylane_kernel::BinaryOp::{self, Add, Div, Mul, MulHigh, Rem, Shr, Sub, Xor};
use manylane_kernel::{Bind, CompareOp, Op, Scalar, Type, Value};

use super::Lowerer;

/// The least and the greatest value, both included.
pub(super) type Bounds = (i128, i128);

fn contains(outer: Bounds, inner: Bounds) -> bool {
    outer.0 <= inner.0 && inner.1 <= outer.1
}

impl Lowerer {
    /// The bounds of the integer `a`.
    pub(super) fn bounds(&self, a: Value) -> Bounds {
        let all = self.b.ty(a).range();
        let known = match self.b.op(a) {
            _ if let Some(&bounds) = self.bounds.get(&a) => bounds,
            Op::Constant(value) => (value.as_int(), value.as_int()),
            Op::Convert(from) if self.b.ty(from) == Type::Bool => (0, 1),
            Op::Convert(from) if self.b.ty(from).is_integer() => self.bounds(from),
            _ => all,
        };
        if contains(all, known) { known } else { all }
    }

    /// Whether the integer `a` is known to fit `ty`.
    pub(super) fn fits(&self, a: Value, ty: Type) -> bool {
        contains(ty.range(), self.bounds(a))
    }

    /// Notes that the integer `chosen` is `a` or `b`.
    pub(super) fn note_choice(&mut self, chosen: Value, a: Value, b: Value) {
        if self.b.ty(chosen).is_integer() {
            let (a, b) = (self.bounds(a), self.bounds(b));
            self.bounds.insert(chosen, (a.0.min(b.0), a.1.max(b.1)));
        }
    }

    /// `a op b` as the IR has it, and the bounds that it would have if it did not wrap.
    pub(super) fn bounded(&mut self, op: BinaryOp, a: Value, b: Value) -> (Value, Bounds) {
        let (result, x, y) = (self.b.binary(op, a, b), self.bounds(a), self.bounds(b));
        let size = |bounds: Bounds| bounds.0.abs().max(bounds.1.abs());
        let bounds = match op {
            Add => (x.0 + y.0, x.1 + y.1),
            Sub => (x.0 - y.1, x.1 - y.0),
            Mul => {
                let corners = [(x.0, y.0), (x.0, y.1), (x.1, y.0), (x.1, y.1)];
                let corners = corners.map(|(x, y)| x.saturating_mul(y));
                corners.iter().fold((i128::MAX, i128::MIN), |all, &n| {
                    (all.0.min(n), all.1.max(n))
                })
            }
            Div if y.0 > 0 => (x.0.min(0) / y.0, x.1.max(0) / y.0),
            Rem => (x.0.clamp(-size(y), 0), x.1.clamp(0, size(y))),
            _ => return (result, self.b.ty(result).range()),
        };
        self.bounds.insert(result, bounds);
        (result, bounds)
    }

    /// The sum, difference or product of two integers, and whether it overflows.
    pub(super) fn overflowing(&mut self, op: BinaryOp, a: Value, b: Value) -> (Value, Value) {
        let ((result, bounds), ty) = (self.bounded(op, a, b), self.b.ty(a));
        let ((least, greatest), x, y) = (ty.range(), self.bounds(a), self.bounds(b));
        let fixed = |bounds: Bounds| (bounds.0 == bounds.1).then_some(bounds.0);
        let allowed = |n: i128| match op {
            Mul if n > 0 => (least / n, greatest / n),
            Mul => (greatest / n, least / n),
            _ => (least - n, greatest - n),
        };
        let overflows = match (op, fixed(x), fixed(y)) {
            _ if contains(ty.range(), bounds) => self.never,
            (Sub, _, Some(n)) => self.is_outside(a, allowed(-n)),
            (Sub, Some(n), _) => self.is_outside(b, (n - greatest, n - least)),
            (_, _, Some(n)) => self.is_outside(a, allowed(n)),
            (_, Some(n), _) => self.is_outside(b, allowed(n)),
            (Mul, ..) => {
                let high = self.b.binary(MulHigh, a, b);
                let extension = match ty.is_signed() {
                    true => self.b.binary_with(Shr, result, (ty.bits() - 1).into()),
                    false => self.b.constant_like(high, 0),
                };
                let fits = self.b.compare(CompareOp::Eq, high, extension);
                self.not(fits)
            }
            (Add, ..) if !ty.is_signed() => self.b.compare(CompareOp::Lt, result, a),
            _ if !ty.is_signed() => self.b.compare(CompareOp::Lt, a, b),
            _ => {
                let flipped = self.b.binary(Xor, a, result);
                let other = self.b.binary(Xor, b, if op == Add { result } else { a });
                let both = self.b.and(flipped, other);
                self.b.compare_with(CompareOp::Lt, both, 0)
            }
        };
        (result, overflows)
    }

    /// The limits are arguments, so that kernels for different literals are the same.
    fn is_outside(&mut self, a: Value, (low, high): Bounds) -> Value {
        let (ty, own, mut outside) = (self.b.ty(a), self.bounds(a), self.never);
        if low > own.0 {
            let low = Bind::argument(self, Scalar::int(ty, low));
            outside = self.b.compare(CompareOp::Lt, a, low);
        }
        if high < own.1 {
            let high = Bind::argument(self, Scalar::int(ty, high));
            let above = self.b.compare(CompareOp::Lt, high, a);
            outside = self.or(outside, above);
        }
        outside
    }
}
