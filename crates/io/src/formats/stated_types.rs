//! Refuses the types that a damaged schema may state, and that Arrow takes without a word until a value is printed.

use datafusion::arrow::datatypes::{DataType, Schema, TimeUnit};
use datafusion::common::Result;
use manylane_common::scan::damaged;

use super::excerpt;

fn is_possible(ty: &DataType) -> bool {
    use DataType as T;
    let is_decimal = |digits: u8, scale: i8, most: u8| {
        (1..=most).contains(&digits) && (-(most as i8)..=digits as i8).contains(&scale)
    };
    match *ty {
        T::Decimal32(digits, scale) => is_decimal(digits, scale, 9),
        T::Decimal64(digits, scale) => is_decimal(digits, scale, 18),
        T::Decimal128(digits, scale) => is_decimal(digits, scale, 38),
        T::Decimal256(digits, scale) => is_decimal(digits, scale, 76),
        T::Time32(unit) => unit <= TimeUnit::Millisecond,
        T::Time64(unit) => unit > TimeUnit::Millisecond,
        T::FixedSizeBinary(len) | T::FixedSizeList(_, len) => len >= 0,
        T::Dictionary(_, ref values) => is_possible(values),
        T::Map(ref entry, _) => matches!(entry.data_type(), T::Struct(pair) if pair.len() == 2),
        _ => true,
    }
}

pub(super) fn check(schema: &Schema) -> Result<()> {
    let mut fields = schema.flattened_fields().into_iter();
    match fields.find(|field| !is_possible(field.data_type())) {
        Some(field) => Err(damaged(format!(
            "the column {} has a type that cannot be",
            excerpt(field.name())
        ))),
        None => Ok(()),
    }
}
