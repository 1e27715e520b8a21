//! Lowers the functions that stand for arithmetic, rounding and casts of numbers.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::ScalarFunctionExpr;
use manylane_functions::number::{Checked, Narrowing, Rounding};
use manylane_kernel::{BinaryOp, CompareOp, Op, Scalar, Type, UnaryOp, Value};

use super::expr::literal;
use super::{Lowerer, SqlValue};
use crate::not_fused::{Lowered, NotFused};

impl Lowerer {
    /// `None` if `call` is no such function.
    pub(super) fn number_function(
        &mut self,
        call: &ScalarFunctionExpr,
        mask: Value,
    ) -> Lowered<Option<SqlValue>> {
        let (function, ty) = (call.fun(), call.return_type());
        let result = match call.args() {
            [a, b] if let Some(op) = Checked::of(function) => {
                let (a, b) = (
                    self.operand_or_half(a, mask)?,
                    self.operand_or_half(b, mask)?,
                );
                match ty.is_decimal() {
                    true => self.checked_decimals(op, [&a, &b], ty, mask),
                    false => Some(self.checked_operator(op, &a, &b, mask)),
                }
            }
            [a, kept] if let Some(rounding) = Rounding::of(function) => {
                let a = self.operand(a, mask)?;
                literal(kept)
                    .and_then(|kept| self.round_decimal(rounding, &a, kept.as_int(), ty, mask))
            }
            [a] if let Some(narrowing) = Narrowing::of(function) => {
                let a = self.operand(a, mask)?;
                Some(self.narrow(narrowing, &a, mask))
            }
            _ => return Ok(None),
        };
        let no_form = || NotFused::no_form(format_args!("{} that gives {ty}", call.name()));
        result.map(Some).ok_or_else(no_form)
    }

    fn checked_operator(
        &mut self,
        op: Operator,
        a: &SqlValue,
        b: &SqlValue,
        mask: Value,
    ) -> SqlValue {
        let (value, fails) = match op {
            Operator::Plus => self.overflowing(BinaryOp::Add, a.value, b.value),
            Operator::Minus => self.overflowing(BinaryOp::Sub, a.value, b.value),
            Operator::Multiply => self.overflowing(BinaryOp::Mul, a.value, b.value),
            _ => {
                let quotient = self.b.binary(BinaryOp::Div, a.value, b.value);
                (quotient, self.divides_by_zero(a.value, b.value))
            }
        };
        let valid = self.and(a.valid, b.valid);
        self.fail(mask, valid, fails);
        self.round_half(SqlValue::new(value, valid, a.ty.clone()))
    }

    /// Of floats. NaN may be divided by zero.
    fn divides_by_zero(&mut self, a: Value, b: Value) -> Value {
        if let Some((low, high)) = self.source_bounds(b)
            && (low > 0 || high < 0)
        {
            return self.never;
        }
        if self.is_evidently_positive(b) {
            return self.never;
        }
        let is_zero = self.b.compare_with(CompareOp::IeeeEq, b, 0);
        if self.source_bounds(a).is_some() {
            return is_zero;
        }
        let is_number = self.b.compare(CompareOp::IeeeEq, a, a);
        self.and(is_zero, is_number)
    }

    /// The bounds of the integer that the float `a` was converted from, if it was.
    fn source_bounds(&self, a: Value) -> Option<(i128, i128)> {
        match self.b.op(a) {
            Op::Convert(from) if self.b.ty(from).is_integer() => Some(self.bounds(from)),
            _ => None,
        }
    }

    fn narrow(&mut self, narrowing: Narrowing, a: &SqlValue, mask: Value) -> SqlValue {
        let size = self.b.unary(UnaryOp::Abs, a.value);
        if narrowing == Narrowing::Whole {
            // Floats of this size are whole, so adding it rounds as the processor does. Only a cast reads the result,
            // so the sign of a zero does not matter.
            let ty = self.b.ty(a.value);
            let digits = if ty == Type::F32 { 23 } else { 52 };
            let large = self.b.constant(Scalar::float(ty, 2_f64.powi(digits)));
            let sum = self.b.binary(BinaryOp::Add, size, large);
            let whole = self.b.binary(BinaryOp::Sub, sum, large);
            let negated = self.b.unary(UnaryOp::Neg, whole);
            let is_negative = self.b.compare_with(CompareOp::IeeeLt, a.value, 0);
            let signed = self.select(is_negative, negated, whole);
            let is_small = self.b.compare(CompareOp::IeeeLt, size, large);
            return a.with_value(self.select(is_small, signed, a.value));
        }
        let real = self.b.convert(a.value, Type::F32);
        // From here on, a `DOUBLE` rounds to an infinite `REAL`.
        let limit = self.b.constant(f64::from(f32::MAX) + 2_f64.powi(103));
        let infinity = self.b.constant(f64::INFINITY);
        let is_large = self.b.compare(CompareOp::IeeeLe, limit, size);
        let is_finite = self.b.compare(CompareOp::IeeeLt, size, infinity);
        let overflows = self.and(is_large, is_finite);
        let fits = self.not(overflows);
        let result = SqlValue::new(real, a.valid, DataType::Float32);
        self.fitted(result, fits, narrowing == Narrowing::TryReal, mask)
    }
}
