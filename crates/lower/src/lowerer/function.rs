//! Lowers DataFusion's scalar functions, with its results and its errors.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::DataType;
use datafusion::functions::{core, math};
use datafusion::logical_expr::ScalarUDF;
use datafusion::physical_expr::ScalarFunctionExpr;
use manylane_common::ExprRef;
use manylane_common::hash::{MIX_STEPS, NULL_WORD, STEP, hash_words};
use manylane_functions::time::TimeFunction;
use manylane_kernel::{BinaryOp, CompareOp, MathFunction, Scalar, Type, UnaryOp, Value};

use super::decimal::digits;
use super::expr::literal;
use super::{Lowerer, SqlValue};
use crate::not_fused::{Lowered, NotFused};
use crate::types::kernel_type;
use crate::vector::function::VectorFunction;
use crate::vector::udf::metric_of;

/// The math function of the IR that `function` lowers to, if any. Its last bits may differ from DataFusion's.
pub fn math_function_of(function: &ScalarUDF) -> Option<MathFunction> {
    match Builtin::of(function)? {
        Builtin::Math(function) => Some(function),
        _ => None,
    }
}

/// A function that has a kernel form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Builtin {
    Math(MathFunction),
    Abs,
    Signum,
    Sqrt,
    Floor,
    Ceil,
    Round,
    Trunc,
    Radians,
    Degrees,
    IsNan,
    Least,
    Greatest,
    NullIf,
    Hash,
}

impl Builtin {
    /// Goes by the implementation, so that a user's function with a built-in's name is left alone.
    fn of(function: &ScalarUDF) -> Option<Self> {
        type Table = HashMap<String, (Arc<ScalarUDF>, Builtin)>;
        static TABLE: LazyLock<Table> = LazyLock::new(|| {
            use {Builtin as B, MathFunction as M};
            let builtins = [
                (math::exp(), B::Math(M::Exp)),
                (math::ln(), B::Math(M::Ln)),
                (math::log2(), B::Math(M::Log2)),
                (math::log10(), B::Math(M::Log10)),
                (math::power(), B::Math(M::Power)),
                (math::sin(), B::Math(M::Sin)),
                (math::cos(), B::Math(M::Cos)),
                (math::tan(), B::Math(M::Tan)),
                (math::asin(), B::Math(M::Asin)),
                (math::acos(), B::Math(M::Acos)),
                (math::atan(), B::Math(M::Atan)),
                (math::atan2(), B::Math(M::Atan2)),
                (math::tanh(), B::Math(M::Tanh)),
                (math::abs(), B::Abs),
                (math::signum(), B::Signum),
                (math::sqrt(), B::Sqrt),
                (math::floor(), B::Floor),
                (math::ceil(), B::Ceil),
                (math::round(), B::Round),
                (math::trunc(), B::Trunc),
                (math::radians(), B::Radians),
                (math::degrees(), B::Degrees),
                (math::isnan(), B::IsNan),
                (core::least(), B::Least),
                (core::greatest(), B::Greatest),
                (core::nullif(), B::NullIf),
                (hash_words(), B::Hash),
            ];
            builtins
                .into_iter()
                .map(|entry| (entry.0.name().to_owned(), entry))
                .collect()
        });
        let (known, builtin) = TABLE.get(function.name())?;
        (**known == *function).then_some(*builtin)
    }
}

impl Lowerer {
    pub(super) fn function(&mut self, call: &ScalarFunctionExpr, mask: Value) -> Lowered<SqlValue> {
        if let Some(metric) = metric_of(call.fun()) {
            return self.measure(metric, call.args(), mask);
        }
        if let Some(function) = TimeFunction::of(call.fun()) {
            return self.time_function(function, call, mask);
        }
        let name = call.name();
        if VectorFunction::of(call.fun()).is_some() {
            return Err(NotFused(format!(
                "{name} uses a device only where it runs on every row of a projection"
            )));
        }
        let builtin = Builtin::of(call.fun())
            .ok_or_else(|| NotFused::no_form(format_args!("the function {name}")))?;
        let Some((first, rest)) = call.args().split_first() else {
            return Err(NotFused::no_form(format_args!("{name} without arguments")));
        };
        if builtin == Builtin::Hash {
            return self.hash(call.args(), mask);
        }
        let a = self.operand(first, mask)?;
        let result = match (builtin, rest) {
            (Builtin::Least, _) => Some(self.extreme(BinaryOp::Min, a.clone(), rest, mask)?),
            (Builtin::Greatest, _) => Some(self.extreme(BinaryOp::Max, a.clone(), rest, mask)?),
            (Builtin::NullIf, [b]) => Some(self.null_if(&a, b, mask)?),
            (Builtin::Math(function), [b]) => self.binary_math(function, &a, b, mask)?,
            (Builtin::Round | Builtin::Trunc, [digits]) if !a.ty.is_decimal() => {
                let digits = literal(digits).ok_or_else(|| {
                    NotFused::no_form(format_args!("{name} to a varying number of digits"))
                })?;
                self.round_to(builtin, &a, digits)
            }
            (Builtin::Abs, []) if digits(&a.ty).is_some() => {
                Some(self.decimal_sign(&a, true, mask))
            }
            (_, []) if a.ty.is_floating() => self.float_function(builtin, &a, mask),
            (_, []) if a.ty.is_integer() => self.integer_function(builtin, &a, mask),
            _ => None,
        };
        let result = result.filter(|result| result.ty == *call.return_type());
        result.ok_or_else(|| NotFused::no_form(format_args!("this {name} of {}", a.ty)))
    }

    fn hash(&mut self, words: &[ExprRef], mask: Value) -> Lowered<SqlValue> {
        let mut state = self.b.constant(0_u64);
        for word in words {
            let a = self.operand(word, mask)?;
            let (word, of_null) = (self.key_word(&a), self.b.constant(NULL_WORD));
            let word = self.select(a.valid, word, of_null);
            state = self.b.binary_with(BinaryOp::Add, state, STEP.into());
            state = self.b.binary(BinaryOp::Xor, state, word);
            for (shift, factor) in MIX_STEPS {
                let high = self.b.binary_with(BinaryOp::Shr, state, shift.into());
                state = self.b.binary(BinaryOp::Xor, state, high);
                state = self.b.binary_with(BinaryOp::Mul, state, factor.into());
            }
        }
        let half = self.b.binary_with(BinaryOp::Shr, state, 1);
        Ok(SqlValue::new(
            self.b.convert(half, Type::I64),
            self.always,
            DataType::Int64,
        ))
    }

    /// `least` and `greatest`, which skip NULLs.
    fn extreme(
        &mut self,
        op: BinaryOp,
        mut best: SqlValue,
        rest: &[ExprRef],
        mask: Value,
    ) -> Lowered<SqlValue> {
        let op = match (op, &best.ty) {
            (BinaryOp::Min, DataType::Boolean) => BinaryOp::And,
            (_, DataType::Boolean) => BinaryOp::Or,
            _ => op,
        };
        for next in rest {
            let next = self.typed(next, &best.ty, mask)?;
            let of_both = if best.ty.is_decimal() {
                let is_less = self.compare(CompareOp::Lt, &best, &next);
                let [then, otherwise] = if op == BinaryOp::Min {
                    [&best, &next]
                } else {
                    [&next, &best]
                };
                self.choose(is_less, then, otherwise)
            } else {
                best.with_value(self.b.binary(op, best.value, next.value))
            };
            let so_far = self.choose(next.valid, &of_both, &best);
            best = SqlValue {
                valid: self.or(best.valid, next.valid),
                ..self.choose(best.valid, &so_far, &next)
            };
        }
        Ok(best)
    }

    fn null_if(&mut self, a: &SqlValue, b: &ExprRef, mask: Value) -> Lowered<SqlValue> {
        let b = self.typed(b, &a.ty, mask)?;
        let equal = self.identical(a, &b);
        let equal = self.and(equal, b.valid);
        Ok(SqlValue {
            valid: self.and_not(a.valid, equal),
            ..a.clone()
        })
    }

    fn binary_math(
        &mut self,
        function: MathFunction,
        a: &SqlValue,
        b: &ExprRef,
        mask: Value,
    ) -> Lowered<Option<SqlValue>> {
        let is_power = function == MathFunction::Power;
        let b = self.constant_if(b, mask, |exponent| is_power && exponent.as_float() == 2.0)?;
        if !(a.ty.is_floating() && a.ty == b.ty && function.arity() == 2) {
            return Ok(None);
        }
        let valid = self.and(a.valid, b.valid);
        if is_power {
            let zero_base = self.b.compare_with(CompareOp::IeeeEq, a.value, 0);
            let negative_exponent = self.b.compare_with(CompareOp::IeeeLt, b.value, 0);
            let undefined = self.and(zero_base, negative_exponent);
            self.fail(mask, valid, undefined);
        }
        let value = self.b.math(function, a.value, b.value);
        Ok(Some(SqlValue::new(value, valid, a.ty.clone())))
    }

    /// DataFusion scales by a power of ten, rounds, and scales back, all in the float's own type.
    fn round_to(&mut self, builtin: Builtin, a: &SqlValue, digits: Scalar) -> Option<SqlValue> {
        let digits = i32::try_from(digits.as_int())
            .ok()
            .filter(|_| digits.ty().is_integer())?;
        let factor = match kernel_type(&a.ty).ok()? {
            Type::F32 => Scalar::from(10_f32.powi(digits)),
            Type::F64 => Scalar::from(10_f64.powi(digits)),
            _ => return (builtin == Builtin::Round && digits >= 0).then(|| a.clone()),
        };
        let op = match builtin {
            Builtin::Round => UnaryOp::Round,
            _ => UnaryOp::Trunc,
        };
        let factor = self.b.constant(factor);
        let scaled = self.b.binary(BinaryOp::Mul, a.value, factor);
        let whole = self.b.unary(op, scaled);
        Some(a.with_value(self.b.binary(BinaryOp::Div, whole, factor)))
    }

    fn float_function(&mut self, builtin: Builtin, a: &SqlValue, mask: Value) -> Option<SqlValue> {
        let (x, ty) = (a.value, self.b.ty(a.value));
        let zero = self.b.constant_like(x, 0);
        let value = match builtin {
            Builtin::Math(function) if function.arity() == 1 => self.b.math(function, x, x),
            Builtin::Abs => self.b.unary(UnaryOp::Abs, x),
            Builtin::Floor => self.b.unary(UnaryOp::Floor, x),
            Builtin::Ceil => self.b.unary(UnaryOp::Ceil, x),
            Builtin::Round => self.b.unary(UnaryOp::Round, x),
            Builtin::Trunc => {
                // DataFusion's trunc(-0.0) is 0.0, though trunc(-0.5) and trunc(-0.0, 0) are -0.0.
                let unsigned_zero = self.b.binary(BinaryOp::Add, x, zero);
                self.b.unary(UnaryOp::Trunc, unsigned_zero)
            }
            Builtin::Sqrt => {
                let negative = self.b.compare(CompareOp::IeeeLt, x, zero);
                self.fail(mask, a.valid, negative);
                self.b.unary(UnaryOp::Sqrt, x)
            }
            Builtin::Signum => {
                let [one, minus_one] = [1, -1].map(|n| self.b.constant_like(x, n));
                let positive = self.b.compare(CompareOp::IeeeLt, zero, x);
                let negative = self.b.compare(CompareOp::IeeeLt, x, zero);
                let zero_or_nan = self.b.binary(BinaryOp::Add, x, zero);
                let rest = self.select(negative, minus_one, zero_or_nan);
                self.select(positive, one, rest)
            }
            Builtin::Radians | Builtin::Degrees => {
                let factor = match (builtin, ty) {
                    (Builtin::Radians, Type::F32) => Scalar::from(1_f32.to_radians()),
                    (Builtin::Radians, _) => Scalar::from(1_f64.to_radians()),
                    (_, Type::F32) => Scalar::from(1_f32.to_degrees()),
                    _ => Scalar::from(1_f64.to_degrees()),
                };
                let factor = self.b.constant(factor);
                self.b.binary(BinaryOp::Mul, x, factor)
            }
            Builtin::IsNan => {
                let is_number = self.b.compare(CompareOp::IeeeEq, x, x);
                return Some(SqlValue::boolean(self.not(is_number), a.valid));
            }
            _ => return None,
        };
        Some(a.with_value(value))
    }

    fn integer_function(
        &mut self,
        builtin: Builtin,
        a: &SqlValue,
        mask: Value,
    ) -> Option<SqlValue> {
        let ty = self.b.ty(a.value);
        match builtin {
            Builtin::Abs if ty.is_signed() => {
                let least = self.b.compare_with(CompareOp::Eq, a.value, ty.range().0);
                self.fail(mask, a.valid, least);
                Some(a.with_value(self.b.unary(UnaryOp::Abs, a.value)))
            }
            Builtin::Abs | Builtin::Round | Builtin::Trunc | Builtin::Floor | Builtin::Ceil => {
                Some(a.clone())
            }
            _ => None,
        }
    }
}
