//! `+`, `-`, `*` and `/` where they may fail.
//!
//! DataFusion lets integers wrap, lets a decimal outgrow its precision, cuts a decimal quotient four digits after the
//! dividend's, and divides a float by zero. These functions stand for its operators wherever the types allow that.

use std::fmt::{self, Write};
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Datum, Decimal256Array};
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::compute::{cast, try_binary};
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, Decimal256Type, Field, FieldRef, Float64Type, i256,
};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::{Result, exec_err, internal_err};
use datafusion::logical_expr::sort_properties::{ExprProperties, SortProperties};
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};
use datafusion::physical_expr_common::datum::apply;
use manylane_common::types::sql_type;

use super::decimal::{Digits, divide, is_long, power_of_ten};

/// An operator on two integers or floats of one type, or on two decimals of one width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Checked(pub Operator);

impl Checked {
    pub(super) const ALL: [Self; 4] = [
        Self(Operator::Plus),
        Self(Operator::Minus),
        Self(Operator::Multiply),
        Self(Operator::Divide),
    ];

    /// The operator that `function` is, if it is one.
    pub fn of(function: &ScalarUDF) -> Option<Operator> {
        Some(function.inner().downcast_ref::<Self>()?.0)
    }

    pub(super) fn udf(self) -> Arc<ScalarUDF> {
        Arc::new(self.into())
    }

    /// `a op b`.
    pub fn call(self, a: Expr, b: Expr) -> Expr {
        self.udf().call(vec![a, b])
    }

    /// Writes a whole chain of calls into one string. DataFusion would copy the name of each into that of the next.
    fn write_name(self, operands: &[Expr], name: &mut String) -> fmt::Result {
        name.push_str(self.name());
        for (operand, before) in operands.iter().zip(['(', ',']) {
            name.push(before);
            match operand {
                Expr::ScalarFunction(call) if let Some(op) = Self::of(&call.func) => {
                    Self(op).write_name(&call.args, name)?;
                }
                _ => write!(name, "{}", operand.schema_name())?,
            }
        }
        name.write_char(')')
    }

    fn compute(self, a: &dyn Datum, b: &dyn Datum, ty: &DataType) -> Result<ArrayRef, ArrowError> {
        let result = match self.0 {
            Operator::Plus => numeric::add(a, b)?,
            Operator::Minus => numeric::sub(a, b)?,
            Operator::Multiply => numeric::mul(a, b)?,
            _ => {
                check_divisors(a, b)?;
                numeric::div(a, b)?
            }
        };
        check_precision(&result, ty)?;
        Ok(result)
    }

    fn evaluate(
        self,
        a: &ColumnarValue,
        b: &ColumnarValue,
        ty: &DataType,
    ) -> Result<ColumnarValue> {
        if self.0 == Operator::Divide && ty.is_decimal() {
            let arrays = ColumnarValue::values_to_arrays(&[a.clone(), b.clone()])?;
            return Ok(divide_decimals(&arrays[0], &arrays[1], ty)?.into());
        }
        apply(a, b, |a, b| self.compute(a, b, ty))
    }
}

/// Arrow checks only that a decimal fits its bits.
fn check_precision(values: &ArrayRef, ty: &DataType) -> Result<(), ArrowError> {
    match *ty {
        DataType::Decimal128(digits, _) => {
            (values.as_primitive::<Decimal128Type>()).validate_decimal_precision(digits)
        }
        DataType::Decimal256(digits, _) => {
            (values.as_primitive::<Decimal256Type>()).validate_decimal_precision(digits)
        }
        _ => Ok(()),
    }
}

/// As in PostgreSQL, only NaN may be divided by zero.
fn check_divisors(a: &dyn Datum, b: &dyn Datum) -> Result<(), ArrowError> {
    let ((a, a_is_scalar), (b, b_is_scalar)) = (a.get(), b.get());
    let b = cast(b, &DataType::Float64)?;
    let b = b.as_primitive::<Float64Type>();
    if !b.values().iter().fold(false, |any, &b| any | (b == 0.0)) {
        return Ok(());
    }
    let a = cast(a, &DataType::Float64)?;
    let a = a.as_primitive::<Float64Type>();
    let fails = |row| {
        let [i, j] = [a_is_scalar, b_is_scalar].map(|is_scalar| if is_scalar { 0 } else { row });
        a.is_valid(i) && b.is_valid(j) && b.value(j) == 0.0 && !a.value(i).is_nan()
    };
    match (0..if a_is_scalar { b.len() } else { a.len() }).any(fails) {
        true => Err(ArrowError::DivideByZero),
        false => Ok(()),
    }
}

/// The digits of the decimals in `array`, as integers.
pub(super) fn long_digits(array: &ArrayRef) -> Decimal256Array {
    match array.as_primitive_opt::<Decimal128Type>() {
        Some(short) => short.unary(i256::from_i128),
        None => array.as_primitive::<Decimal256Type>().clone(),
    }
}

/// The decimals of the type `ty` that have these `digits`, or an error if one has too many.
pub(super) fn with_type(digits: Decimal256Array, ty: &DataType) -> Result<ArrayRef, ArrowError> {
    let precision = Digits::of(ty).map_or(0, Digits::precision);
    let digits = digits.with_data_type(DataType::Decimal256(precision, 0));
    digits.validate_decimal_precision(precision)?;
    Ok(match is_long(ty) {
        true => Arc::new(digits.with_data_type(ty.clone())),
        false => {
            let short = digits.unary::<_, Decimal128Type>(i256::as_i128);
            Arc::new(short.with_data_type(ty.clone()))
        }
    })
}

fn divide_decimals(a: &ArrayRef, b: &ArrayRef, ty: &DataType) -> Result<ArrayRef, ArrowError> {
    let overflow = || ArrowError::ArithmeticOverflow(String::new());
    let scale = |ty| Digits::of(ty).map_or(0, |digits| digits.scale);
    let power = scale(ty) + scale(b.data_type()) - scale(a.data_type());
    let factor = power_of_ten(power).ok_or_else(overflow)?;
    let quotients = try_binary(&long_digits(a), &long_digits(b), |a, b| match b {
        i256::ZERO => Err(ArrowError::DivideByZero),
        _ => divide(a, factor, b).ok_or_else(overflow),
    })?;
    with_type(quotients, ty)
}

impl ScalarUDFImpl for Checked {
    fn name(&self) -> &str {
        match self.0 {
            Operator::Plus => "checked_add",
            Operator::Minus => "checked_sub",
            Operator::Multiply => "checked_mul",
            _ => "checked_div",
        }
    }

    fn schema_name(&self, operands: &[Expr]) -> Result<String> {
        let mut name = String::new();
        self.write_name(operands, &mut name)?;
        Ok(name)
    }

    fn signature(&self) -> &Signature {
        static TWO: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(2, Volatility::Immutable));
        &TWO
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        match (&types[0], Digits::of(&types[0]), Digits::of(&types[1])) {
            (ty, Some(a), Some(b)) if ty.is_decimal() => {
                Ok(a.after(self.0, b).data_type(is_long(ty)))
            }
            (ty, ..) if *ty == types[1] => Ok(ty.clone()),
            _ => internal_err!("{} {} {} was not coerced", types[0], self.0, types[1]),
        }
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        let types = [0, 1].map(|at| call.arg_fields[at].data_type().clone());
        let is_nullable = call.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Field::new(self.name(), self.return_type(&types)?, is_nullable).into())
    }

    fn is_strict(&self) -> bool {
        true
    }

    fn output_ordering(&self, inputs: &[ExprProperties]) -> Result<SortProperties> {
        Ok(match (self.0, inputs[1].sort_properties) {
            (Operator::Plus | Operator::Minus, SortProperties::Singleton) => {
                inputs[0].sort_properties
            }
            _ => SortProperties::Unordered,
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (ty, op) = (call.return_type(), self.0);
        let error = match self.evaluate(&call.args[0], &call.args[1], ty) {
            Err(error) => error,
            result => return result,
        };
        let arrays = ColumnarValue::values_to_arrays(&call.args)?;
        for row in 0..arrays[0].len() {
            let [a, b] = [0, 1].map(|at| arrays[at].slice(row, 1));
            if self
                .evaluate(&a.clone().into(), &b.clone().into(), ty)
                .is_ok()
            {
                continue;
            }
            let (a, b) = (array_value_to_string(&a, 0)?, array_value_to_string(&b, 0)?);
            return match op == Operator::Divide && b.parse() == Ok(0.0) {
                true => Err(ArrowError::DivideByZero.into()),
                false => exec_err!("overflow: {a} {op} {b} does not fit {}", sql_type(ty)),
            };
        }
        Err(error)
    }
}
