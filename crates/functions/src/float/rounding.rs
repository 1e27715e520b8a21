//! `round` and `trunc` of a float. Halves go away from zero, as in DuckDB.
//!
//! PostgreSQL leaves a float's halves to the platform, and takes a `numeric`'s away from zero. Many of its `numeric`s, such as
//! the mean of integers, are floats here.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{AsArray, Float64Array};
use datafusion::arrow::compute::{binary, cast};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Float64Type, Int64Type};
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use manylane_kernel::MathFunction;
use manylane_kernel::math::evaluate;

/// A function of a float, and perhaps of the decimals to keep, which gives a float of the same type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatRounding {
    /// As `round`.
    Nearest,
    /// As `trunc`.
    TowardZero,
}

impl FloatRounding {
    /// How `function` rounds, if it is one of these.
    pub fn of(function: &ScalarUDF) -> Option<Self> {
        function.inner().downcast_ref().copied()
    }

    /// As a function for a plan.
    pub fn udf(self) -> Arc<ScalarUDF> {
        Arc::new(self.into())
    }

    /// What a number is multiplied by to keep so many `digits`, or divided by if they are negative.
    pub fn scale(digits: i64) -> f64 {
        let exponent = digits.max((-f64::MAX_10_EXP).into()).unsigned_abs();
        evaluate(MathFunction::Power, 10.0, exponent as f64)
    }

    /// A number that cannot be scaled stays as it is.
    fn to_digits(self, x: f64, digits: i64, scale: f64) -> f64 {
        let whole = match self {
            Self::Nearest => f64::round,
            Self::TowardZero => f64::trunc,
        };
        let rounded = match digits {
            0.. => whole(x * scale) / scale,
            _ => whole(x / scale) * scale,
        };
        if rounded.is_finite() { rounded } else { x }
    }
}

impl ScalarUDFImpl for FloatRounding {
    fn name(&self) -> &str {
        match self {
            Self::Nearest => "float_round",
            Self::TowardZero => "float_trunc",
        }
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> =
            LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
        &ANY
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        let is_nullable = call.arg_fields.iter().any(|field| field.is_nullable());
        let ty = call.arg_fields[0].data_type().clone();
        Ok(Field::new(self.name(), ty, is_nullable).into())
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arguments = ColumnarValue::values_to_arrays(&call.args)?;
        let floats = cast(&arguments[0], &DataType::Float64)?;
        let floats = floats.as_primitive::<Float64Type>();
        let rounded: Float64Array = match (self, arguments.get(1)) {
            (Self::Nearest, None) => floats.unary(f64::round),
            (Self::TowardZero, None) => floats.unary(f64::trunc),
            (_, Some(digits)) => {
                let digits = cast(digits, &DataType::Int64)?;
                let digits = digits.as_primitive::<Int64Type>();
                let usual = digits.values().first().copied().unwrap_or(0);
                let usual_scale = Self::scale(usual);
                binary(floats, digits, |x, digits| match digits == usual {
                    true => self.to_digits(x, digits, usual_scale),
                    false => self.to_digits(x, digits, Self::scale(digits)),
                })?
            }
        };
        Ok(cast(&rounded, call.return_type())?.into())
    }
}
