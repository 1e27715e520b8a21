//! Which Arrow types a kernel computes on, and as what.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use manylane_kernel::{Scalar, Type};

use crate::not_fused::{Lowered, NotFused};

/// The kernel type with the layout of `ty`. Dates, timestamps and durations are their integers, and
/// a decimal is the low word of its digits.
pub fn kernel_type(ty: &DataType) -> Lowered<Type> {
    Ok(match ty {
        DataType::Boolean => Type::Bool,
        DataType::Int8 => Type::I8,
        DataType::Int16 => Type::I16,
        DataType::Int32 | DataType::Date32 => Type::I32,
        DataType::Int64 | DataType::Date64 | DataType::Timestamp(..) => Type::I64,
        DataType::Duration(_) | DataType::Decimal128(_, 0..=38) => Type::I64,
        DataType::UInt8 => Type::U8,
        DataType::UInt16 => Type::U16,
        DataType::UInt32 => Type::U32,
        DataType::UInt64 => Type::U64,
        DataType::Float32 => Type::F32,
        DataType::Float64 => Type::F64,
        _ => return Err(NotFused::no_form(format_args!("the type {ty}"))),
    })
}

/// The same for a value that is only computed on, which may be a 16-bit float.
pub fn value_type(ty: &DataType) -> Lowered<Type> {
    match ty {
        DataType::Float16 => Ok(Type::F32),
        ty => kernel_type(ty),
    }
}

/// `value` as a kernel sees it. NULL gives zero.
pub(crate) fn kernel_scalar(value: &ScalarValue) -> Lowered<Scalar> {
    use ScalarValue as S;
    let ty = kernel_type(&value.data_type())?;
    Ok(match *value {
        S::Boolean(Some(v)) => v.into(),
        S::Int8(Some(v)) => v.into(),
        S::Int16(Some(v)) => v.into(),
        S::Int32(Some(v)) | S::Date32(Some(v)) => v.into(),
        S::Int64(Some(v))
        | S::Date64(Some(v))
        | S::TimestampSecond(Some(v), _)
        | S::TimestampMillisecond(Some(v), _)
        | S::TimestampMicrosecond(Some(v), _)
        | S::TimestampNanosecond(Some(v), _) => v.into(),
        S::DurationSecond(Some(v))
        | S::DurationMillisecond(Some(v))
        | S::DurationMicrosecond(Some(v))
        | S::DurationNanosecond(Some(v)) => v.into(),
        S::Decimal128(Some(v), ..) => (v as i64).into(),
        S::UInt8(Some(v)) => v.into(),
        S::UInt16(Some(v)) => v.into(),
        S::UInt32(Some(v)) => v.into(),
        S::UInt64(Some(v)) => v.into(),
        S::Float32(Some(v)) => v.into(),
        S::Float64(Some(v)) => v.into(),
        _ if value.is_null() => Scalar::from_bits(ty, 0),
        _ => return Err(NotFused::no_form(format_args!("the value {value}"))),
    })
}
