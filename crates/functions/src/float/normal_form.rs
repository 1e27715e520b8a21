//! Gives equal floats the same bits.
//!
//! In SQL there is one NaN, which equals itself and is above all else, and `-0.0` equals `0.0`. Arrow compares floats
//! by IEEE 754's total order instead, where a NaN with its sign bit set is below all else. Files hold such NaNs, and on
//! x86-64 `inf - inf` is one. On operands in a [`NormalForm`] the two orders agree.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{Array, ArrayRef, ArrowNativeTypeOp, AsArray, make_array};
use datafusion::arrow::compute::kernels::cmp::eq;
use datafusion::arrow::compute::nullif;
use datafusion::arrow::datatypes::{
    ArrowPrimitiveType, DataType, FieldRef, Float16Type, Float32Type, Float64Type,
};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions::core::{greatest, least};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::sort_properties::{ExprProperties, SortProperties};
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};
use manylane_kernel::f16;

/// Whether a value of the type `ty` is a float, or holds any.
pub fn has_floats(ty: &DataType) -> bool {
    use DataType as T;
    match ty {
        T::Dictionary(_, values) => has_floats(values),
        T::List(item) | T::LargeList(item) | T::FixedSizeList(item, _) | T::Map(item, _) => {
            has_floats(item.data_type())
        }
        T::ListView(item) | T::LargeListView(item) | T::RunEndEncoded(_, item) => {
            has_floats(item.data_type())
        }
        T::Struct(fields) => fields.iter().any(|field| has_floats(field.data_type())),
        _ => ty.is_floating(),
    }
}

/// A function that changes the bits of floats at any depth, and no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NormalForm {
    /// Each NaN becomes the positive quiet one. It is for operands of which one may be the result, as in `max`.
    OneNan,
    /// `-0.0` also becomes `0.0`.
    Key,
}

impl NormalForm {
    /// Which of these `function` is, if any.
    pub fn of(function: &ScalarUDF) -> Option<Self> {
        function.inner().downcast_ref().copied()
    }

    /// What the operands of `op` need, if it compares them.
    pub fn for_operator(op: Operator) -> Option<Self> {
        use Operator::*;
        let compares = matches!(
            op,
            Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom
        );
        compares.then_some(Self::Key)
    }

    /// What the arguments of `function` need, if it compares them.
    pub fn for_function(function: &ScalarUDF) -> Option<Self> {
        (*function == *greatest() || *function == *least()).then_some(Self::OneNan)
    }

    /// What the child at `index` of a `CASE x WHEN` with so many `arms` needs. They are `x`, each `WHEN` with its
    /// `THEN`, and the `ELSE`.
    pub fn for_case(index: usize, arms: usize) -> Option<Self> {
        (index == 0 || index % 2 == 1 && index < 2 * arms).then_some(Self::Key)
    }

    /// As a function for a plan.
    pub fn udf(self) -> Arc<ScalarUDF> {
        Arc::new(self.into())
    }

    /// `expr` in this form.
    pub fn call(self, expr: Expr) -> Expr {
        Expr::ScalarFunction(ScalarFunction::new_udf(self.udf(), vec![expr]))
    }

    /// `array` in this form. Its floats are copied only if one changes.
    pub fn apply(self, array: &ArrayRef) -> Result<ArrayRef> {
        Ok(match array.data_type() {
            DataType::Float64 => self.of_floats::<Float64Type>(array, f64::NAN),
            DataType::Float32 => self.of_floats::<Float32Type>(array, f32::NAN),
            DataType::Float16 => self.of_floats::<Float16Type>(array, f16::NAN),
            ty if has_floats(ty) => {
                let data = array.to_data();
                let children = (data.child_data().iter())
                    .map(|child| Ok(self.apply(&make_array(child.clone()))?.to_data()));
                let children = children.collect::<Result<_>>()?;
                make_array(data.into_builder().child_data(children).build()?)
            }
            _ => array.clone(),
        })
    }

    /// `value` in this form.
    pub fn apply_to_scalar(self, value: &ScalarValue) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&self.apply(&value.to_array()?)?, 0)
    }

    fn of_floats<T: ArrowPrimitiveType>(self, array: &ArrayRef, nan: T::Native) -> ArrayRef {
        // Adding `-0.0` changes nothing, and adding `0.0` changes only `-0.0`.
        let zero = match self {
            Self::OneNan => T::Native::ZERO.neg_wrapping(),
            Self::Key => T::Native::ZERO,
        };
        let normal = |x: T::Native| match x.partial_cmp(&x) {
            Some(_) => x.add_wrapping(zero),
            None => nan,
        };
        let floats = array.as_primitive::<T>();
        match (floats.values().iter()).fold(true, |all, &x| all & normal(x).is_eq(x)) {
            true => array.clone(),
            false => Arc::new(floats.unary::<_, T>(normal)),
        }
    }
}

impl ScalarUDFImpl for NormalForm {
    fn name(&self) -> &str {
        match self {
            Self::OneNan => "one_nan",
            Self::Key => "float_key",
        }
    }

    fn signature(&self) -> &Signature {
        static ONE: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &ONE
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        let field = call.arg_fields[0].as_ref().clone();
        Ok(field.with_name(self.name()).into())
    }

    fn is_strict(&self) -> bool {
        true
    }

    /// A table that is declared to be in order is taken to be in SQL's.
    fn output_ordering(&self, inputs: &[ExprProperties]) -> Result<SortProperties> {
        Ok(inputs[0].sort_properties)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(match &call.args[0] {
            ColumnarValue::Array(array) => self.apply(array)?.into(),
            ColumnarValue::Scalar(value) => self.apply_to_scalar(value)?.into(),
        })
    }
}

/// `nullif` of two floats of one type, by SQL's equality.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FloatNullIf;

impl ScalarUDFImpl for FloatNullIf {
    fn name(&self) -> &str {
        "float_nullif"
    }

    fn signature(&self) -> &Signature {
        static TWO: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(2, Volatility::Immutable));
        &TWO
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arguments = ColumnarValue::values_to_arrays(&call.args)?;
        let [a, b] = [0, 1].map(|at| NormalForm::Key.apply(&arguments[at]));
        Ok(nullif(&arguments[0], &eq(&a?, &b?)?)?.into())
    }
}
