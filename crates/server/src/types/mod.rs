//! PostgreSQL's types, and the Arrow types that they stand for.

mod decode;
mod encode;
mod numeric;

use datafusion::arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use pgwire::api::Type;

pub(crate) use decode::decode;
pub(crate) use encode::RowEncoder;

/// PostgreSQL counts from the year 2000.
const EPOCH_DAYS: i32 = 10_957;
const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * 86_400_000_000;

/// What a value, or an item of an array, is on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ValueKind {
    Bool,
    Int2,
    Int4,
    Int8,
    Float4,
    Float8,
    Numeric,
    Text,
    Bytes,
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Interval,
    /// A struct, a map, or a list of what is nested.
    Json,
}

/// Each kind with its type, that of its arrays, and its name in SQL.
const KINDS: [(ValueKind, Type, Type, &str); 15] = [
    (ValueKind::Bool, Type::BOOL, Type::BOOL_ARRAY, "boolean"),
    (ValueKind::Int2, Type::INT2, Type::INT2_ARRAY, "smallint"),
    (ValueKind::Int4, Type::INT4, Type::INT4_ARRAY, "integer"),
    (ValueKind::Int8, Type::INT8, Type::INT8_ARRAY, "bigint"),
    (ValueKind::Float4, Type::FLOAT4, Type::FLOAT4_ARRAY, "real"),
    (
        ValueKind::Float8,
        Type::FLOAT8,
        Type::FLOAT8_ARRAY,
        "double precision",
    ),
    (
        ValueKind::Numeric,
        Type::NUMERIC,
        Type::NUMERIC_ARRAY,
        "numeric",
    ),
    (ValueKind::Text, Type::TEXT, Type::TEXT_ARRAY, "text"),
    (ValueKind::Bytes, Type::BYTEA, Type::BYTEA_ARRAY, "bytea"),
    (ValueKind::Date, Type::DATE, Type::DATE_ARRAY, "date"),
    (
        ValueKind::Time,
        Type::TIME,
        Type::TIME_ARRAY,
        "time without time zone",
    ),
    (
        ValueKind::Timestamp,
        Type::TIMESTAMP,
        Type::TIMESTAMP_ARRAY,
        "timestamp without time zone",
    ),
    (
        ValueKind::TimestampTz,
        Type::TIMESTAMPTZ,
        Type::TIMESTAMPTZ_ARRAY,
        "timestamp with time zone",
    ),
    (
        ValueKind::Interval,
        Type::INTERVAL,
        Type::INTERVAL_ARRAY,
        "interval",
    ),
    (ValueKind::Json, Type::JSON, Type::JSON_ARRAY, "json"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PgType {
    pub kind: ValueKind,
    pub is_array: bool,
}

impl ValueKind {
    fn of(ty: &DataType) -> Self {
        use DataType as T;
        match ty {
            T::Boolean => Self::Bool,
            T::Int8 | T::UInt8 | T::Int16 => Self::Int2,
            T::UInt16 | T::Int32 => Self::Int4,
            T::UInt32 | T::Int64 => Self::Int8,
            T::Float16 | T::Float32 => Self::Float4,
            T::Float64 => Self::Float8,
            T::Date32 | T::Date64 => Self::Date,
            T::Time32(_) | T::Time64(_) => Self::Time,
            T::Timestamp(_, None) => Self::Timestamp,
            T::Timestamp(..) => Self::TimestampTz,
            T::Interval(_) | T::Duration(_) => Self::Interval,
            T::Dictionary(_, values) => Self::of(values),
            _ if ty.is_numeric() => Self::Numeric,
            _ if ty.is_binary() => Self::Bytes,
            _ if ty.is_nested() => Self::Json,
            _ => Self::Text,
        }
    }

    /// The type of a parameter. An integer is a `BIGINT`, as it would be if it were written out.
    fn arrow(self) -> DataType {
        match self {
            Self::Bool => DataType::Boolean,
            Self::Int2 | Self::Int4 | Self::Int8 => DataType::Int64,
            Self::Float4 => DataType::Float32,
            Self::Float8 => DataType::Float64,
            Self::Numeric => DataType::Decimal128(38, 10),
            Self::Text | Self::Json => DataType::Utf8,
            Self::Bytes => DataType::Binary,
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::TimestampTz => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            Self::Interval => DataType::Interval(IntervalUnit::MonthDayNano),
        }
    }
}

impl PgType {
    pub(crate) const TEXT: Self = Self {
        kind: ValueKind::Text,
        is_array: false,
    };

    pub(crate) fn of(ty: &DataType) -> Self {
        match ty {
            DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _)
                if !item.data_type().is_nested() =>
            {
                Self {
                    kind: ValueKind::of(item.data_type()),
                    is_array: true,
                }
            }
            ty => Self {
                kind: ValueKind::of(ty),
                is_array: false,
            },
        }
    }

    /// A type that is not here counts as text. There is none for `unknown`.
    pub(crate) fn of_oid(oid: u32) -> Option<Self> {
        let known = KINDS
            .into_iter()
            .find(|(_, one, many, _)| [one.oid(), many.oid()].contains(&oid));
        Some(match (known, Type::from_oid(oid)) {
            (Some((kind, one, ..)), _) => Self {
                kind,
                is_array: one.oid() != oid,
            },
            (_, Some(Type::OID)) => Self {
                kind: ValueKind::Int4,
                is_array: false,
            },
            (_, Some(Type::UNKNOWN)) => return None,
            (_, None) if oid == 0 => return None,
            (_, ty) => Self {
                kind: ValueKind::Text,
                is_array: ty.is_some_and(|ty| ty.name().starts_with('_')),
            },
        })
    }

    pub(crate) fn oid(self) -> u32 {
        let (_, one, many, _) = &KINDS[self.kind as usize];
        if self.is_array { many.oid() } else { one.oid() }
    }

    pub(crate) fn name(self) -> String {
        format!(
            "{}{}",
            KINDS[self.kind as usize].3,
            if self.is_array { "[]" } else { "" }
        )
    }

    pub(crate) fn arrow(self) -> DataType {
        match self.is_array {
            true => DataType::new_list(self.kind.arrow(), true),
            false => self.kind.arrow(),
        }
    }

    /// The size of a value, or -1 if that varies.
    pub(crate) fn size(self) -> i16 {
        match self.kind {
            _ if self.is_array => -1,
            ValueKind::Bool => 1,
            ValueKind::Int2 => 2,
            ValueKind::Int4 | ValueKind::Float4 | ValueKind::Date => 4,
            ValueKind::Int8
            | ValueKind::Float8
            | ValueKind::Time
            | ValueKind::Timestamp
            | ValueKind::TimestampTz => 8,
            ValueKind::Interval => 16,
            _ => -1,
        }
    }
}

/// PostgreSQL's code for a decimal's digits and scale, or -1.
pub(crate) fn modifier(ty: &DataType) -> i32 {
    match *ty {
        DataType::Decimal128(digits, scale @ 0..) => {
            (i32::from(digits) << 16 | i32::from(scale)) + 4
        }
        _ => -1,
    }
}
