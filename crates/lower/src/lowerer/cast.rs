//! Lowers `CAST` and `TRY_CAST`, by Arrow's rules.

use datafusion::arrow::datatypes::DataType;
use manylane_common::ExprRef;
use manylane_common::types::per_second;
use manylane_kernel::{BinaryOp, CompareOp, Scalar, Type, UnaryOp, Value};

use super::calendar::{CALENDAR_DAYS, SECONDS_PER_DAY};
use super::{Lowerer, SqlValue};
use crate::not_fused::{Lowered, NotFused};
use crate::types::value_type;

impl Lowerer {
    /// A value that does not fit becomes NULL if `safe`, and otherwise fails its row.
    pub(super) fn cast(
        &mut self,
        expr: &ExprRef,
        to: &DataType,
        safe: bool,
        mask: Value,
    ) -> Lowered<SqlValue> {
        use DataType as T;
        let a = self.operand_or_half(expr, mask)?;
        let target = value_type(to)?;
        let plain = |ty: &DataType| ty.is_numeric() && !ty.is_decimal() || *ty == T::Boolean;
        let (value, fits) = match (&a.ty, to) {
            (from, to) if from == to => return Ok(a),
            (from, to)
                if (from.is_decimal() || to.is_decimal()) && ![from, to].contains(&&T::Float16) =>
            {
                let (result, fits) = self.decimal_cast(&a, to)?;
                return Ok(self.fitted(result, fits, safe, mask));
            }
            (from, to) if plain(from) && plain(to) => self.number(a.value, target),
            (T::Date32, T::Int32 | T::Int64)
            | (T::Int32 | T::Int64, T::Date32)
            | (T::Date64 | T::Timestamp(..), T::Int64)
            | (T::Int64, T::Date64 | T::Timestamp(_, None)) => self.number(a.value, target),
            // Giving a zone to a time without one shifts it, by rules that kernels do not have.
            (T::Timestamp(from, from_zone), T::Timestamp(unit, zone))
                if from_zone.is_some() || zone.is_none() =>
            {
                let (from, to) = (per_second(*from), per_second(*unit));
                match from > to {
                    true => (
                        self.b.binary_with(BinaryOp::Div, a.value, from / to),
                        self.always,
                    ),
                    false => self.scale(a.value, to / from),
                }
            }
            (T::Date32, T::Timestamp(unit, None)) => {
                let days = self.b.convert(a.value, Type::I64);
                self.scale(days, SECONDS_PER_DAY * per_second(*unit))
            }
            (T::Timestamp(unit, None), T::Date32) => {
                let days = self
                    .floor_divide(a.value, SECONDS_PER_DAY * per_second(*unit))
                    .0;
                // Arrow refuses a day outside its calendar even in TRY_CAST.
                let known = self.within(days, CALENDAR_DAYS);
                let unknown = self.not(known);
                self.fail(mask, a.valid, unknown);
                (self.b.convert(days, Type::I32), self.always)
            }
            (from, to) => return Err(NotFused::no_form(format_args!("casting {from} to {to}"))),
        };
        let result = self.round_half(SqlValue::new(value, a.valid, to.clone()));
        Ok(self.fitted(result, fits, safe, mask))
    }

    /// Where `result` does not fit, it is NULL if `safe`, and otherwise fails in the rows of `mask`.
    pub(super) fn fitted(
        &mut self,
        mut result: SqlValue,
        fits: Value,
        safe: bool,
        mask: Value,
    ) -> SqlValue {
        if safe {
            result.valid = self.and(result.valid, fits);
        } else {
            let overflows = self.not(fits);
            self.fail(mask, result.valid, overflows);
        }
        result
    }

    /// `a` as the type `to`, and whether it fits.
    fn number(&mut self, a: Value, to: Type) -> (Value, Value) {
        let from = self.b.ty(a);
        let fits = if !to.is_integer() || from == Type::Bool {
            self.always
        } else if from.is_float() {
            // Both bounds are zero or a power of two, so either float type holds them exactly.
            let (least, greatest) = to.range();
            let [low, high] =
                [least, greatest + 1].map(|n| self.b.constant(Scalar::float(from, n as f64)));
            let whole = self.b.unary(UnaryOp::Trunc, a);
            let above = self.b.compare(CompareOp::IeeeLe, low, whole);
            let below = self.b.compare(CompareOp::IeeeLt, whole, high);
            self.and(above, below)
        } else {
            self.within(a, to.range())
        };
        (self.b.convert(a, to), fits)
    }

    /// Whether the integer `a` lies between two bounds, both included.
    pub(super) fn within(&mut self, a: Value, (low, high): (i128, i128)) -> Value {
        let (least, greatest) = self.bounds(a);
        let mut fits = self.always;
        if low > least {
            let low = self.b.constant_like(a, low);
            fits = self.b.compare(CompareOp::Le, low, a);
        }
        if high < greatest {
            let below = self.b.compare_with(CompareOp::Le, a, high);
            fits = self.and(fits, below);
        }
        fits
    }

    /// The `I64` `a` times `factor`, and whether that fits.
    pub(super) fn scale(&mut self, a: Value, factor: i128) -> (Value, Value) {
        let (least, greatest) = Type::I64.range();
        let fits = self.within(a, (least / factor, greatest / factor));
        (self.b.binary_with(BinaryOp::Mul, a, factor), fits)
    }
}
