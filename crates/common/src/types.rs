//! Helpers for Arrow's types, and their names in SQL.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{Result, plan_err};

use crate::join;

/// What SQL calls `ty`, or Arrow if SQL has no name for it.
pub fn sql_type(ty: &DataType) -> String {
    use DataType as T;
    let name = match ty {
        T::Null => "NULL",
        T::Boolean => "BOOLEAN",
        T::Int8 => "TINYINT",
        T::Int16 => "SMALLINT",
        T::Int32 => "INTEGER",
        T::Int64 => "BIGINT",
        T::UInt8 => "TINYINT UNSIGNED",
        T::UInt16 => "SMALLINT UNSIGNED",
        T::UInt32 => "INTEGER UNSIGNED",
        T::UInt64 => "BIGINT UNSIGNED",
        T::Float32 => "REAL",
        T::Float64 => "DOUBLE",
        T::Date32 | T::Date64 => "DATE",
        T::Time32(_) | T::Time64(_) => "TIME",
        T::Timestamp(_, None) => "TIMESTAMP",
        T::Timestamp(_, Some(_)) => "TIMESTAMPTZ",
        T::Interval(_) | T::Duration(_) => "INTERVAL",
        T::Dictionary(_, values) => return sql_type(values),
        T::List(item) | T::LargeList(item) => return format!("{}[]", sql_type(item.data_type())),
        T::FixedSizeList(item, len) => return format!("{}[{len}]", sql_type(item.data_type())),
        T::Struct(fields) => {
            let fields = fields
                .iter()
                .map(|field| format!("{} {}", field.name(), sql_type(field.data_type())));
            return format!("STRUCT({})", join(fields, ", "));
        }
        T::Decimal32(digits, scale)
        | T::Decimal64(digits, scale)
        | T::Decimal128(digits, scale)
        | T::Decimal256(digits, scale) => return format!("DECIMAL({digits}, {scale})"),
        _ if ty.is_string() => "VARCHAR",
        _ if ty.is_binary() => "BYTEA",
        _ => return ty.to_string(),
    };
    name.to_owned()
}

/// Whether `ty` is a string type, or a dictionary of one.
#[inline]
pub fn is_text(ty: &DataType) -> bool {
    match ty {
        DataType::Dictionary(_, values) => values.is_string(),
        ty => ty.is_string(),
    }
}

/// The ticks of `unit` in one second.
#[inline]
pub fn per_second(unit: TimeUnit) -> i128 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    }
}

/// The error for a call of the function `name` with arguments of the wrong `types`. `usage` lists the right ones.
pub fn refuse<T>(name: &str, usage: &str, types: &[DataType]) -> Result<T> {
    plan_err!(
        "{name} takes ({usage}), not ({})",
        join(types.iter().map(sql_type), ", ")
    )
}
