//! Boolean helpers. They fold constants at once, so that a value which cannot be NULL is known as
//! such while lowering goes on.

use datafusion::arrow::datatypes::DataType;
use manylane_kernel::{CompareOp, Type, Value};

use super::{Lowerer, SqlValue};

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
    pub(super) fn is_true(&mut self, a: &SqlValue) -> Value {
        self.and(a.valid, a.value)
    }

    /// SQL's `IS FALSE`.
    pub(super) fn is_false(&mut self, a: &SqlValue) -> Value {
        self.and_not(a.valid, a.value)
    }

    /// `then` or `otherwise`, which have one type.
    pub(super) fn choose(
        &mut self,
        condition: Value,
        then: &SqlValue,
        otherwise: &SqlValue,
    ) -> SqlValue {
        let high = then.high.or(otherwise.high).map(|_| {
            let [then, otherwise] = [then, otherwise].map(|a| self.wide(a).high);
            let high = self.select(condition, then, otherwise);
            self.b.bitcast(high, Type::I64)
        });
        SqlValue {
            value: self.select(condition, then.value, otherwise.value),
            high,
            bits: then.bits.max(otherwise.bits),
            valid: self.select(condition, then.valid, otherwise.valid),
            ty: then.ty.clone(),
        }
    }

    /// Compares the values of two operands of one type, whether they are NULL or not.
    pub(super) fn compare(&mut self, op: CompareOp, a: &SqlValue, b: &SqlValue) -> Value {
        if a.high.or(b.high).is_none() {
            return self.b.compare(op, a.value, b.value);
        }
        let (x, y) = (self.wide(a), self.wide(b));
        match op {
            CompareOp::Eq | CompareOp::IeeeEq => x.equals(&mut self.b, y),
            CompareOp::Lt | CompareOp::IeeeLt => x.is_below(&mut self.b, y, Type::I64),
            CompareOp::Le | CompareOp::IeeeLe => {
                let is_above = y.is_below(&mut self.b, x, Type::I64);
                self.not(is_above)
            }
        }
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

impl SqlValue {
    /// A value of one word.
    pub(super) fn new(value: Value, valid: Value, ty: DataType) -> Self {
        Self {
            value,
            high: None,
            bits: 0,
            valid,
            ty,
        }
    }

    pub(super) fn boolean(value: Value, valid: Value) -> Self {
        Self::new(value, valid, DataType::Boolean)
    }

    /// Another value of this type, which is NULL where this one is.
    pub(super) fn with_value(&self, value: Value) -> Self {
        Self {
            value,
            ..self.clone()
        }
    }
}
