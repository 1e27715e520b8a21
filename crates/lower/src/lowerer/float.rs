//! Lowers the functions of [`manylane_functions::float`], to the same bits and the same failing rows.
//!
//! A domain costs one comparison, or none where the argument is evidently inside it.

use datafusion::physical_expr::ScalarFunctionExpr;
use manylane_common::ExprRef;
use manylane_functions::float::{FloatRounding, Math, NormalForm};
use manylane_kernel::{BinaryOp, CompareOp, MathFunction, Op, Scalar, Type, UnaryOp, Value};

use super::expr::literal;
use super::{Lowerer, SqlValue};
use crate::not_fused::{Lowered, NotFused};

impl Lowerer {
    /// `call`, if its function is one of those.
    pub(super) fn float_call(
        &mut self,
        call: &ScalarFunctionExpr,
        mask: Value,
    ) -> Option<Lowered<SqlValue>> {
        let (function, arguments) = (call.fun(), call.args());
        Some(if let Some(function) = Math::of(function) {
            self.math(function, call, mask)
        } else if let Some(rounding) = FloatRounding::of(function) {
            self.round_float(rounding, arguments, mask)
        } else {
            // Kernels take all NaNs for one.
            let form = NormalForm::of(function)?;
            self.operand(&arguments[0], mask).map(|a| match form {
                NormalForm::OneNan => a,
                NormalForm::Key => a.with_value(self.unsigned_zero(a.value)),
            })
        })
    }

    fn math(
        &mut self,
        function: Math,
        call: &ScalarFunctionExpr,
        mask: Value,
    ) -> Lowered<SqlValue> {
        use MathFunction as F;
        let (a, second) = (self.operand(&call.args()[0], mask)?, call.args().get(1));
        let is_power = function == Math::Kernel(F::Power);
        let b = match second {
            Some(b) => self.constant_if(b, mask, |b| is_power && b.as_float() == 2.0)?,
            None => a.clone(),
        };
        let (x, y, valid) = (a.value, b.value, self.and(a.valid, b.valid));
        if a.ty != *call.return_type() || b.ty != a.ty {
            let name = call.name();
            return Err(NotFused::no_form(format_args!("{name} of {}", a.ty)));
        }
        let (value, is_outside) = match (function, second) {
            (Math::Kernel(F::Power), Some(exponent)) => (
                self.b.math(F::Power, x, y),
                self.power_is_undefined(x, y, literal(exponent)),
            ),
            (Math::Kernel(function), _) => {
                // Checking first frees the argument's register for the function's own code.
                let is_outside = self.leaves_domain(function, x);
                self.fail(mask, valid, is_outside);
                (self.b.math(function, x, y), self.never)
            }
            (Math::Log, None) => (self.b.math(F::Log10, x, x), self.leaves_domain(F::Log10, x)),
            (Math::Log, Some(_)) => self.logarithm(x, y),
            (Math::Cot, _) => {
                let (one, tangent) = (self.b.constant(1.0), self.b.math(F::Tan, x, x));
                let value = self.b.binary(BinaryOp::Div, one, tangent);
                (value, self.leaves_domain(F::Tan, x))
            }
            (Math::Sqrt, _) => (
                self.b.unary(UnaryOp::Sqrt, x),
                self.b.compare_with(CompareOp::IeeeLt, x, 0),
            ),
            (Math::Radians, _) => (self.scaled(x, 1_f64.to_radians()), self.never),
            (Math::Degrees, _) => (self.scaled(x, 1_f64.to_degrees()), self.never),
            (Math::Sign, _) => {
                let zero = self.b.constant(0.0);
                (self.sign_or(x, zero), self.never)
            }
            _ => {
                let name = call.name();
                return Err(NotFused::no_form(format_args!("the function {name}")));
            }
        };
        self.fail(mask, valid, is_outside);
        Ok(SqlValue::new(value, valid, a.ty))
    }

    /// Whether `x` is outside the domain of a `function` of one argument.
    fn leaves_domain(&mut self, function: MathFunction, x: Value) -> Value {
        use MathFunction as F;
        let limit = match function {
            F::Ln | F::Log2 | F::Log10 if self.is_evidently_positive(x) => return self.never,
            F::Ln | F::Log2 | F::Log10 => return self.b.compare_with(CompareOp::IeeeLe, x, 0),
            F::Sin | F::Cos | F::Tan if !self.is_evidently_finite(x) => f64::MAX,
            F::Asin | F::Acos => 1.0,
            _ => return self.never,
        };
        let size = match self.b.op(x) {
            Op::Unary(UnaryOp::Sqrt | UnaryOp::Abs, _) => x,
            _ => self.b.unary(UnaryOp::Abs, x),
        };
        let limit = self.b.constant(limit);
        self.b.compare(CompareOp::IeeeLt, limit, size)
    }

    /// The value of a constant, or that which an argument has in this kernel's runs.
    fn known_float(&self, x: Value) -> Option<f64> {
        match self.b.op(x) {
            Op::Argument(index) => Some(self.arguments[index].as_float()),
            _ => self.b.as_constant(x).map(Scalar::as_float),
        }
    }

    /// Whether `x` is above zero or NaN, as `1 + abs(y)` is.
    pub(super) fn is_evidently_positive(&self, x: Value) -> bool {
        let is_positive = |x| self.known_float(x).is_some_and(|x| x > 0.0);
        let is_never_negative = |x| match self.b.op(x) {
            Op::Unary(UnaryOp::Abs | UnaryOp::Sqrt, _) | Op::Math(MathFunction::Exp, ..) => true,
            Op::Math(MathFunction::Power, _, exponent) => self.known_float(exponent) == Some(2.0),
            Op::Binary(BinaryOp::Mul, a, b) => a == b,
            _ => false,
        };
        match self.b.op(x) {
            Op::Binary(BinaryOp::Add, a, b) => {
                is_positive(a) && is_never_negative(b) || is_never_negative(a) && is_positive(b)
            }
            _ => is_positive(x),
        }
    }

    /// Whether `x` is an integer, or a fraction of one.
    fn is_evidently_finite(&self, mut x: Value) -> bool {
        loop {
            x = match self.b.op(x) {
                Op::Convert(from) => return !self.b.ty(from).is_float(),
                Op::Binary(BinaryOp::Mul, a, b)
                    if self.known_float(b).is_some_and(|b| b.abs() <= 1.0) =>
                {
                    a
                }
                _ => return false,
            }
        }
    }

    /// Whether `x` is zero and `y` negative, or `x` negative and `y` a fraction. A `known` exponent rules out one or both.
    fn power_is_undefined(&mut self, x: Value, y: Value, known: Option<Scalar>) -> Value {
        let (is_negative, is_fraction) = match known.map(Scalar::as_float) {
            Some(y) => [y < 0.0, y.fract().abs() > 0.0]
                .map(|holds| if holds { self.always } else { self.never })
                .into(),
            None => {
                let whole = self.b.unary(UnaryOp::Trunc, y);
                let [whole, size] = [whole, y].map(|y| self.b.unary(UnaryOp::Abs, y));
                (
                    self.b.compare_with(CompareOp::IeeeLt, y, 0),
                    self.b.compare(CompareOp::IeeeLt, whole, size),
                )
            }
        };
        let is_zero = self.b.compare_with(CompareOp::IeeeEq, x, 0);
        let is_below_zero = self.b.compare_with(CompareOp::IeeeLt, x, 0);
        let infinite = self.and(is_zero, is_negative);
        let complex = self.and(is_below_zero, is_fraction);
        self.or(infinite, complex)
    }

    /// The logarithm of `x`, which is whole if `x` is a whole power of `base`, and whether it is undefined.
    fn logarithm(&mut self, base: Value, x: Value) -> (Value, Value) {
        let [below, above] = [base, x].map(|x| self.b.math(MathFunction::Log10, x, x));
        let quotient = self.b.binary(BinaryOp::Div, above, below);
        let whole = self.b.unary(UnaryOp::Round, quotient);
        let power = self.b.math(MathFunction::Power, base, whole);
        let is_exact = self.b.compare(CompareOp::IeeeEq, power, x);
        let whole = self.unsigned_zero(whole);
        let [of_base, of_x] = [base, x].map(|x| self.leaves_domain(MathFunction::Log10, x));
        let (is_one, is_outside) = (
            self.b.compare_with(CompareOp::IeeeEq, base, 1),
            self.or(of_base, of_x),
        );
        (
            self.select(is_exact, whole, quotient),
            self.or(is_outside, is_one),
        )
    }

    fn scaled(&mut self, x: Value, factor: f64) -> Value {
        let factor = self.b.constant(Scalar::float(self.b.ty(x), factor));
        self.b.binary(BinaryOp::Mul, x, factor)
    }

    /// 1 or -1 by the sign of `x`, and `otherwise` for zero and NaN.
    pub(super) fn sign_or(&mut self, x: Value, otherwise: Value) -> Value {
        let [zero, one, minus_one] = [0, 1, -1].map(|n| self.b.constant_like(x, n));
        let is_positive = self.b.compare(CompareOp::IeeeLt, zero, x);
        let is_negative = self.b.compare(CompareOp::IeeeLt, x, zero);
        let rest = self.select(is_negative, minus_one, otherwise);
        self.select(is_positive, one, rest)
    }

    fn round_float(
        &mut self,
        rounding: FloatRounding,
        arguments: &[ExprRef],
        mask: Value,
    ) -> Lowered<SqlValue> {
        let a = self.operand(&arguments[0], mask)?;
        let op = match rounding {
            FloatRounding::Nearest => UnaryOp::Round,
            FloatRounding::TowardZero => UnaryOp::Trunc,
        };
        let value = match arguments.get(1).map(literal) {
            None => self.b.unary(op, a.value),
            Some(Some(digits)) => self.round_to_digits(op, a.value, digits.as_int() as i64),
            Some(None) => return Err(NotFused::no_form("rounding to a varying number of digits")),
        };
        Ok(a.with_value(value))
    }

    fn round_to_digits(&mut self, op: UnaryOp, narrow: Value, digits: i64) -> Value {
        let x = self.b.convert(narrow, Type::F64);
        let [there, back] = match digits {
            0.. => [BinaryOp::Mul, BinaryOp::Div],
            _ => [BinaryOp::Div, BinaryOp::Mul],
        };
        let scale = self.b.constant(FloatRounding::scale(digits));
        let scaled = self.b.binary(there, x, scale);
        let whole = self.b.unary(op, scaled);
        let rounded = self.b.binary(back, whole, scale);
        let (size, most) = (
            self.b.unary(UnaryOp::Abs, rounded),
            self.b.constant(f64::MAX),
        );
        let is_finite = self.b.compare(CompareOp::IeeeLe, size, most);
        let value = self.select(is_finite, rounded, x);
        self.b.convert(value, self.b.ty(narrow))
    }
}
