//! `hash`, whose results are the same on every device and in every release. `docs/functions.md` defines it.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, ScalarUDF, cast, lit};
use manylane_common::hash::{hash_bytes, hash_words};
use manylane_functions::text::{HostFunction, Nulls};

use super::FunctionMacro;
use super::calls::Shared;

/// Arrow's cast of the first argument to the type of the second. A `CAST` is corrected, and so may give other words.
pub(super) static STABLE_CAST: Shared = Shared::new(|| {
    HostFunction::new(
        "stable_cast",
        "a value, a value of the new type",
        |types| Some((types.to_vec(), types.get(1)?.clone())),
        |call| call.args[0].cast_to(call.return_type(), None),
    )
    .with_nulls(Nulls::OfFirst)
    .build()
});

pub(crate) fn hash() -> ScalarUDF {
    ScalarUDF::from(FunctionMacro {
        name: "hash",
        usage: "values that are no lists or structs",
        returns: |types| (!types.iter().any(DataType::is_nested)).then_some(DataType::Int64),
        expand: |values, types| {
            Ok(hash_words().call(
                values
                    .into_iter()
                    .zip(types)
                    .map(|(value, ty)| word(value, ty))
                    .collect(),
            ))
        },
    })
}

/// `value` as a `BIGINT`, signed or not, or a `DOUBLE`.
fn word(value: Expr, ty: &DataType) -> Expr {
    use DataType as T;
    let of_bytes = |value| hash_bytes().call(vec![value]);
    let of_text =
        |value| of_bytes(STABLE_CAST.call(vec![value, lit(ScalarValue::new_utf8view(""))]));
    match ty {
        // Such a literal was a `DOUBLE` when these words were defined.
        _ if let Some(ScalarValue::Decimal128(Some(digits), _, 0)) = value.as_literal()
            && i64::try_from(*digits).is_err()
            && u64::try_from(*digits).is_err() =>
        {
            lit(*digits as f64)
        }
        T::Dictionary(_, values) => word(cast(value, *values.clone()), values),
        T::UInt64 => value,
        T::Date32 | T::Date64 => cast(cast(cast(value, T::Date32), T::Int32), T::Int64),
        T::Timestamp(_, zone) => cast(
            cast(value, T::Timestamp(TimeUnit::Microsecond, zone.clone())),
            T::Int64,
        ),
        T::Decimal32(_, 0) | T::Decimal64(_, 0) | T::Decimal128(_, 0) | T::Decimal256(_, 0) => {
            of_text(value)
        }
        _ if ty.is_integer() || matches!(ty, T::Boolean | T::Null) => cast(value, T::Int64),
        _ if ty.is_numeric() => cast(value, T::Float64),
        _ if ty.is_string() || ty.is_binary() => of_bytes(value),
        _ => of_text(value),
    }
}
