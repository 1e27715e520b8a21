//! `round`, `trunc`, `floor` and `ceil` of a decimal, to a fixed number of decimals. The result has no others.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, i256};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, internal_err};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use manylane_common::types::sql_type;

use super::arithmetic::{long_digits, with_type};
use super::decimal::{Digits, divide, is_long, power_of_ten};

/// A function of a decimal and a literal `BIGINT`: the decimals to keep. They are fewer than it has, and may be
/// negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounding {
    /// With halves away from zero.
    Nearest,
    /// As `trunc`.
    TowardZero,
    /// As `floor`.
    Down,
    /// As `ceil`.
    Up,
}

impl Rounding {
    pub(super) const ALL: [Self; 4] = [Self::Nearest, Self::TowardZero, Self::Down, Self::Up];

    /// How `function` rounds, if it is one of these.
    pub fn of(function: &ScalarUDF) -> Option<Self> {
        function.inner().downcast_ref().copied()
    }

    /// As a function for a plan.
    pub fn udf(self) -> Arc<ScalarUDF> {
        Arc::new(self.into())
    }

    fn quotient(self, digits: i256, unit: i256) -> Option<i256> {
        let rest = || (digits % unit).signum();
        match self {
            Self::Nearest => divide(digits, i256::ONE, unit),
            Self::TowardZero => Some(digits / unit),
            Self::Down => Some(digits / unit + rest().min(i256::ZERO)),
            Self::Up => Some(digits / unit + rest().max(i256::ZERO)),
        }
    }
}

impl ScalarUDFImpl for Rounding {
    fn name(&self) -> &str {
        match self {
            Self::Nearest => "decimal_round",
            Self::TowardZero => "decimal_trunc",
            Self::Down => "decimal_floor",
            Self::Up => "decimal_ceil",
        }
    }

    fn signature(&self) -> &Signature {
        static TWO: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(2, Volatility::Immutable));
        &TWO
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("the type of {} depends on a value", self.name())
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        let (decimal, ty) = (&call.arg_fields[0], call.arg_fields[0].data_type());
        let (Some(own), Some(&ScalarValue::Int64(Some(kept)))) =
            (Digits::of(ty), call.scalar_arguments[1])
        else {
            return internal_err!("{} takes a decimal and a literal", self.name());
        };
        let digits = Digits {
            whole: own.whole + u8::from(*self != Self::TowardZero),
            scale: kept.max(0) as u8,
        };
        let ty = digits.data_type(is_long(ty));
        Ok(Field::new(self.name(), ty, decimal.is_nullable()).into())
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (decimals, ty) = (call.args[0].to_array(call.number_rows)?, call.return_type());
        let (Some(own), &ColumnarValue::Scalar(ScalarValue::Int64(Some(kept)))) =
            (Digits::of(decimals.data_type()), &call.args[1])
        else {
            return internal_err!("{} takes a decimal and a literal", self.name());
        };
        let overflow =
            || exec_datafusion_err!("overflow: a rounded number does not fit {}", sql_type(ty));
        let [unit, zeros] = [i64::from(own.scale) - kept, (-kept).max(0)]
            .map(|power| power_of_ten(u8::try_from(power).ok()?));
        let (unit, zeros) = unit.zip(zeros).ok_or_else(overflow)?;
        let rounded = long_digits(&decimals).try_unary(|digits| {
            let quotient = self.quotient(digits, unit);
            (quotient.and_then(|quotient| quotient.checked_mul(zeros))).ok_or_else(overflow)
        })?;
        Ok(with_type(rounded, ty).map_err(|_| overflow())?.into())
    }
}
