//! What a cast does to a float before it narrows. Arrow would cut its fraction, or let it become infinite.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Float32Type, Float64Type};
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};

/// A function of one float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Narrowing {
    /// The nearest whole number, and of two the even one, in the float's own type.
    Whole,
    /// A `DOUBLE` as a `REAL`, or an error if it is too large.
    Real,
    /// The same, with NULL for the error.
    TryReal,
}

impl Narrowing {
    pub(super) const ALL: [Self; 3] = [Self::Whole, Self::Real, Self::TryReal];

    /// What `function` does, if it is one of these.
    pub fn of(function: &ScalarUDF) -> Option<Self> {
        function.inner().downcast_ref().copied()
    }

    /// As a function for a plan.
    pub fn udf(self) -> Arc<ScalarUDF> {
        Arc::new(self.into())
    }
}

impl ScalarUDFImpl for Narrowing {
    fn name(&self) -> &str {
        match self {
            Self::Whole => "nearest_whole",
            Self::Real => "to_real",
            Self::TryReal => "try_to_real",
        }
    }

    fn signature(&self) -> &Signature {
        static ONE: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &ONE
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(match self {
            Self::Whole => types[0].clone(),
            _ => DataType::Float32,
        })
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        let float = &call.arg_fields[0];
        let ty = self.return_type(&[float.data_type().clone()])?;
        let is_nullable = float.is_nullable() || *self == Self::TryReal;
        Ok(Field::new(self.name(), ty, is_nullable).into())
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let floats = cast(
            &call.args[0].to_array(call.number_rows)?,
            &DataType::Float64,
        )?;
        let floats = floats.as_primitive::<Float64Type>();
        let real = |x: f64| Some(x as f32).filter(|real| real.is_finite() || !x.is_finite());
        let overflow = |x| exec_datafusion_err!("overflow: {x:e} does not fit REAL");
        let result: ArrayRef = match self {
            Self::Whole => {
                let whole = floats.unary::<_, Float64Type>(f64::round_ties_even);
                cast(&whole, call.return_type())?
            }
            Self::Real => Arc::new(
                floats.try_unary::<_, Float32Type, _>(|x| real(x).ok_or_else(|| overflow(x)))?,
            ),
            Self::TryReal => Arc::new(floats.unary_opt::<_, Float32Type>(real)),
        };
        Ok(result.into())
    }
}
