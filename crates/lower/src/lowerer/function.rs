//! Lowers DataFusion's scalar functions, with its results and its errors.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::DataType;
use datafusion::functions::{core, math};
use datafusion::logical_expr::ScalarUDF;
use datafusion::physical_expr::ScalarFunctionExpr;
use manylane_common::ExprRef;
use manylane_common::hash::{MIX_STEPS, NULL_WORD, STEP, hash_words};
use manylane_functions::float::FloatNullIf;
use manylane_functions::time::TimeFunction;
use manylane_kernel::{BinaryOp, CompareOp, Type, UnaryOp, Value};

use super::decimal::digits;
use super::expr::literal;
use super::{Lowerer, SqlValue};
use crate::not_fused::{Lowered, NotFused};
use crate::vector::function::VectorFunction;
use crate::vector::udf::metric_of;

/// A function that has a kernel form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Builtin {
    Abs,
    Signum,
    Floor,
    Ceil,
    Round,
    Trunc,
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
            use Builtin as B;
            let builtins = [
                (math::abs(), B::Abs),
                (math::signum(), B::Signum),
                (math::floor(), B::Floor),
                (math::ceil(), B::Ceil),
                (math::round(), B::Round),
                (math::trunc(), B::Trunc),
                (math::isnan(), B::IsNan),
                (core::least(), B::Least),
                (core::greatest(), B::Greatest),
                (core::nullif(), B::NullIf),
                (Arc::new(FloatNullIf.into()), B::NullIf),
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
        if let Some(lowered) = self.float_call(call, mask) {
            return lowered;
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
            (Builtin::Round, [digits]) if a.ty.is_integer() => literal(digits)
                .filter(|digits| digits.as_int() >= 0)
                .map(|_| a.clone()),
            (Builtin::Abs, []) if digits(&a.ty).is_some() => {
                Some(self.decimal_sign(&a, true, mask))
            }
            (_, []) if a.ty.is_floating() => self.float_function(builtin, &a),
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
        let equal = self.compare(CompareOp::Eq, a, &b);
        let equal = self.and(equal, b.valid);
        Ok(SqlValue {
            valid: self.and_not(a.valid, equal),
            ..a.clone()
        })
    }

    fn float_function(&mut self, builtin: Builtin, a: &SqlValue) -> Option<SqlValue> {
        let x = a.value;
        let value = match builtin {
            Builtin::Abs => self.b.unary(UnaryOp::Abs, x),
            Builtin::Floor => self.b.unary(UnaryOp::Floor, x),
            Builtin::Ceil => self.b.unary(UnaryOp::Ceil, x),
            Builtin::Signum => {
                let zero_or_nan = self.unsigned_zero(x);
                self.sign_or(x, zero_or_nan)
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
