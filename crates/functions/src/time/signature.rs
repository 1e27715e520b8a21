//! The types that each function takes and gives.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{Result, ScalarValue, plan_err};
use manylane_common::types::{refuse, sql_type};

use super::{
    Field, INTERVAL, TIMESTAMP, TimeFunction, UTC, decoded, is_date, is_dated, is_instant,
    is_interval, is_time_of_day, timestamptz,
};

fn is_textual(ty: &DataType) -> bool {
    ty.is_string() || ty.is_null()
}

/// `ty` if it is a timestamp, or `other` if it can become one.
fn timestamp_or(ty: &DataType, other: DataType) -> Option<DataType> {
    match ty {
        DataType::Timestamp(..) => Some(ty.clone()),
        _ => (is_date(ty) || is_textual(ty)).then_some(other),
    }
}

fn text(ty: &DataType) -> Option<DataType> {
    match ty {
        DataType::Null => Some(DataType::Utf8),
        _ => ty.is_string().then(|| ty.clone()),
    }
}

fn number(ty: &DataType, to: DataType) -> Option<DataType> {
    (ty.is_integer() || is_textual(ty) || ty.is_numeric() && to.is_floating()).then_some(to)
}

fn temporal(ty: &DataType) -> Option<DataType> {
    match ty.is_temporal() {
        true => Some(ty.clone()),
        false => timestamp_or(ty, TIMESTAMP),
    }
}

fn instant(ty: &DataType) -> Option<DataType> {
    match ty {
        DataType::Timestamp(unit, None) => Some(DataType::Timestamp(*unit, Some(UTC.into()))),
        _ => timestamp_or(ty, timestamptz()),
    }
}

impl TimeFunction {
    fn usage(self) -> &'static str {
        match self {
            Self::Part => "'day' or another part, a date, a time, a timestamp or an interval",
            Self::Trunc => "'day' or another part, a timestamp or an interval[, a time zone]",
            Self::Bin => "an interval, a timestamp[, an origin]",
            Self::AtTimeZone => "a time zone, a timestamp",
            Self::ToChar | Self::Strftime => {
                "a date, a time, a timestamp or an interval, a pattern"
            }
            Self::ToDate => "text[, a pattern]",
            Self::ToTimestamp => "seconds since 1970, or text[, a pattern]",
            Self::MakeDate => "a year, a month, a day",
            Self::MakeTime => "an hour, a minute, a second",
            _ => "no arguments",
        }
    }

    fn accepted(self, types: &[&DataType]) -> Option<Vec<DataType>> {
        use DataType::{Float64, Int64};
        let zone = |ty| {
            if is_interval(ty) {
                Some(INTERVAL)
            } else {
                text(ty)
            }
        };
        let clock_or_timestamp = |ty| match is_time_of_day(ty) {
            true => Some(ty.clone()),
            false => timestamp_or(ty, TIMESTAMP),
        };
        Some(match (self, types) {
            (Self::Now, []) => Vec::new(),
            (
                Self::Cast
                | Self::TryCast
                | Self::Key
                | Self::FrameKey
                | Self::Add
                | Self::Subtract,
                _,
            ) => types.iter().map(|&ty| ty.clone()).collect(),
            (Self::Multiply | Self::Divide, [_, factor]) => {
                vec![INTERVAL, number(factor, Float64)?]
            }
            (Self::Part, [part, time]) => vec![text(part)?, temporal(time)?],
            (Self::Trunc, [part, time]) if is_interval(time) => vec![text(part)?, INTERVAL],
            (Self::Trunc, [part, time]) => vec![text(part)?, clock_or_timestamp(time)?],
            (Self::Trunc, [part, time, name]) => vec![text(part)?, instant(time)?, zone(name)?],
            (Self::Bin, [stride, times @ ..]) if is_interval(stride) || is_textual(stride) => {
                match times {
                    [time] => vec![INTERVAL, clock_or_timestamp(time)?],
                    [time, origin] if is_time_of_day(time) && !is_dated(origin) => {
                        vec![INTERVAL, (*time).clone(), (*time).clone()]
                    }
                    [time, origin] if is_instant(time) || is_instant(origin) => {
                        vec![INTERVAL, instant(time)?, instant(origin)?]
                    }
                    [time, origin] => vec![
                        INTERVAL,
                        timestamp_or(time, TIMESTAMP)?,
                        timestamp_or(origin, TIMESTAMP)?,
                    ],
                    _ => return None,
                }
            }
            (Self::AtTimeZone, [name, time]) => {
                vec![zone(name)?, timestamp_or(time, timestamptz())?]
            }
            (Self::ToChar | Self::Strftime, [time, pattern]) if !time.is_string() => {
                vec![temporal(time)?, text(pattern)?]
            }
            (Self::ToDate, [days]) if days.is_numeric() => vec![Int64],
            (Self::ToTimestamp, [seconds]) if seconds.is_numeric() => vec![Float64],
            (Self::ToDate | Self::ToTimestamp, [time]) if is_dated(time) => vec![(*time).clone()],
            (Self::ToDate | Self::ToTimestamp, [_, ..]) => {
                types.iter().map(|ty| text(ty)).collect::<Option<_>>()?
            }
            (Self::MakeDate, [year, month, day]) => {
                vec![
                    number(year, Int64)?,
                    number(month, Int64)?,
                    number(day, Int64)?,
                ]
            }
            (Self::MakeTime, [hour, minute, second]) => {
                vec![
                    number(hour, Int64)?,
                    number(minute, Int64)?,
                    number(second, Float64)?,
                ]
            }
            _ => return None,
        })
    }

    /// The types that arguments of these `types` are cast to.
    pub(super) fn coerced(self, name: &str, types: &[DataType]) -> Result<Vec<DataType>> {
        let accepted = self.accepted(&types.iter().map(decoded).collect::<Vec<_>>());
        accepted.map_or_else(|| refuse(name, self.usage(), types), Ok)
    }

    /// The type of its result, for `types` that have been coerced. `first` is the first argument, if that is a literal.
    pub(super) fn result(
        self,
        types: &[DataType],
        first: Option<&ScalarValue>,
    ) -> Result<DataType> {
        Ok(match (self, types) {
            (Self::Cast | Self::TryCast | Self::Trunc | Self::Bin, [_, ty, ..]) => ty.clone(),
            (Self::Add | Self::Subtract | Self::Multiply | Self::Divide, [ty, _]) => ty.clone(),
            (Self::FrameKey, [ty, ..]) => ty.clone(),
            (Self::Key, _) => DataType::Decimal128(38, 0),
            (Self::Part, [_, ty]) => match first.map(|name| name.try_as_str().flatten()) {
                None => return plan_err!("the part of date_part must be text in quotes"),
                Some(None) => DataType::Float64,
                Some(Some(name)) => match Field::parse(name)? {
                    field if field.is_part_of(ty) => field.data_type(),
                    _ => return plan_err!("a value of the type {} has no {name}", sql_type(ty)),
                },
            },
            (Self::AtTimeZone, [_, DataType::Timestamp(unit, zone)]) => {
                DataType::Timestamp(*unit, zone.is_none().then(|| UTC.into()))
            }
            (Self::ToChar | Self::Strftime, _) => DataType::Utf8,
            (Self::ToDate | Self::MakeDate, _) => DataType::Date32,
            (Self::ToTimestamp | Self::Now, _) => timestamptz(),
            (Self::MakeTime, _) => DataType::Time64(TimeUnit::Nanosecond),
            _ => return refuse("the function", self.usage(), types),
        })
    }
}
