//! Boolean helpers. They fold constants at once, so that a value which cannot be NULL is known as
//! such while lowering goes on.

use datafusion::arrow::datatypes::DataType;
use manylane_kernel::{CompareOp, UnaryOp, Value};

use super::{Lowerer, Operand};

impl Lowerer {
    pub(super) fn and(&mut self, a: Value, b: Value) -> Value {
        if a == self.always || b == self.never || a == b {
            b
        } else if b == self.always || a == self.never {
            a
        } else {
            self.b.and(a, b)
        }
    }

    pub(super) fn or(&mut self, a: Value, b: Value) -> Value {
        if a == self.never || b == self.always || a == b {
            b
        } else if b == self.never || a == self.always {
            a
        } else {
            self.b.or(a, b)
        }
    }

    pub(super) fn not(&mut self, a: Value) -> Value {
        if a == self.always {
            self.never
        } else if a == self.never {
            self.always
        } else {
            self.b.not(a)
        }
    }

    pub(super) fn and_not(&mut self, a: Value, b: Value) -> Value {
        let b = self.not(b);
        self.and(a, b)
    }

    pub(super) fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Value {
        if then == otherwise || condition == self.always {
            then
        } else if condition == self.never {
            otherwise
        } else {
            self.b.select(condition, then, otherwise)
        }
    }

    /// SQL's `IS TRUE`.
    pub(super) fn is_true(&mut self, a: &Operand) -> Value {
        self.and(a.valid, a.value)
    }

    /// SQL's `IS FALSE`.
    pub(super) fn is_false(&mut self, a: &Operand) -> Value {
        self.and_not(a.valid, a.value)
    }

    /// Equality as `NULLIF` and `CASE x WHEN` have it, where `-0.0` is not `0.0`.
    pub(super) fn identical(&mut self, a: Value, b: Value) -> Value {
        let [a, b] = [a, b].map(|value| match self.b.ty(value) {
            ty if ty.is_float() => {
                let value = self.b.unary(UnaryOp::Canonical, value);
                self.b.bitcast(value, ty.unsigned())
            }
            _ => value,
        });
        self.b.compare(CompareOp::Eq, a, b)
    }

    /// Fails the rows of `mask` whose operands are `valid` and that meet `condition`.
    pub(super) fn fail(&mut self, mask: Value, valid: Value, condition: Value) {
        let counted = self.and(mask, valid);
        let failed = self.and(counted, condition);
        if failed != self.never {
            self.b.fail(failed);
        }
    }
}

impl Operand {
    pub(super) fn boolean(value: Value, valid: Value) -> Self {
        Self {
            value,
            valid,
            ty: DataType::Boolean,
        }
    }

    /// Another value of this type, which is NULL where this one is.
    pub(super) fn with_value(&self, value: Value) -> Self {
        Self {
            value,
            ..self.clone()
        }
    }
}
