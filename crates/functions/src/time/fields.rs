//! `date_part`, `date_trunc` and `date_bin`.

use std::sync::Arc;

use chrono::Datelike;
use datafusion::arrow::array::{ArrayRef, Float64Array, IntervalMonthDayNanoArray, new_null_array};
use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNano};
use datafusion::common::{Result, exec_err, plan_err};
use manylane_common::types::sql_type;

use super::calendar::{
    DAY, HOUR, JULIAN_1970, MICROSECOND, MINUTE, SECOND, add_months, floor_divide, floor_to,
    month_number, month_start, ordinal_span, split, without_zero,
};
use super::cast::zones;
use super::values::{Call, arrow_cast, from_nanos, interval, intervals, nanos, parts, tick};
use super::{Zone, is_instant, is_interval, is_time_of_day};

/// A part of a time, or a unit of an interval. Each is named for its word in SQL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs)]
pub enum Field {
    Nanosecond,
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
    Decade,
    Century,
    Millennium,
    Dow,
    IsoDow,
    Doy,
    IsoYear,
    Epoch,
    Julian,
    Timezone,
    TimezoneHour,
    TimezoneMinute,
}

impl Field {
    /// By any of its names, in any letter case.
    pub fn parse(name: &str) -> Result<Self> {
        Ok(
            match &*name.trim_matches(['\'', '"']).to_ascii_lowercase() {
                "nanosecond" | "nanoseconds" => Self::Nanosecond,
                "microsecond" | "microseconds" | "us" | "usec" | "usecs" | "usecond"
                | "useconds" => Self::Microsecond,
                "millisecond" | "milliseconds" | "ms" | "msec" | "msecs" | "msecond"
                | "mseconds" => Self::Millisecond,
                "second" | "seconds" | "s" | "sec" | "secs" => Self::Second,
                "minute" | "minutes" | "m" | "min" | "mins" => Self::Minute,
                "hour" | "hours" | "h" | "hr" | "hrs" => Self::Hour,
                "day" | "days" | "d" => Self::Day,
                "week" | "weeks" | "w" => Self::Week,
                "month" | "months" | "mon" | "mons" => Self::Month,
                "quarter" | "quarters" | "qtr" => Self::Quarter,
                "year" | "years" | "y" | "yr" | "yrs" => Self::Year,
                "decade" | "decades" | "dec" | "decs" => Self::Decade,
                "century" | "centuries" | "c" | "cent" => Self::Century,
                "millennium" | "millenniums" | "millennia" | "mil" | "mils" => Self::Millennium,
                "dow" => Self::Dow,
                "isodow" => Self::IsoDow,
                "doy" => Self::Doy,
                "isoyear" => Self::IsoYear,
                "epoch" => Self::Epoch,
                "julian" => Self::Julian,
                "timezone" => Self::Timezone,
                "timezone_hour" => Self::TimezoneHour,
                "timezone_minute" => Self::TimezoneMinute,
                _ => {
                    return plan_err!(
                        "'{name}' is no part of a time; some are 'year', 'day' and 'hour'"
                    );
                }
            },
        )
    }

    /// Its length, if it is a day or less.
    pub fn nanos(self) -> Option<i128> {
        Some(match self {
            Self::Nanosecond => 1,
            Self::Microsecond => MICROSECOND,
            Self::Millisecond => 1000 * MICROSECOND,
            Self::Second => SECOND,
            Self::Minute => MINUTE,
            Self::Hour => HOUR,
            Self::Day => DAY,
            _ => return None,
        })
    }

    /// Its length, if it is a month or more.
    pub fn months(self) -> Option<i128> {
        Some(match self {
            Self::Month => 1,
            Self::Quarter => 3,
            Self::Year => 12,
            Self::Decade => 120,
            Self::Century => 1200,
            Self::Millennium => 12_000,
            _ => return None,
        })
    }

    /// The type that `date_part` gives.
    pub(super) fn data_type(self) -> DataType {
        match self {
            Self::Second | Self::Millisecond | Self::Epoch | Self::Julian => DataType::Float64,
            Self::Nanosecond => DataType::Int64,
            _ => DataType::Int32,
        }
    }

    /// Its value in so many nanoseconds, if it is less than a day. Seconds and their parts include each other.
    fn of_clock(self, clock: i64) -> Option<f64> {
        let within_minute = clock % MINUTE as i64;
        Some(match self {
            Self::Hour => (clock / HOUR as i64) as f64,
            Self::Minute => (clock / MINUTE as i64 % 60) as f64,
            Self::Second => within_minute as f64 / 1e9,
            Self::Millisecond => within_minute as f64 / 1e6,
            Self::Microsecond => (within_minute / 1000) as f64,
            Self::Nanosecond => within_minute as f64,
            _ => return None,
        })
    }

    fn of_interval(self, value: IntervalMonthDayNano) -> Option<f64> {
        let [months, days, nanos] = parts(value);
        let count = match self {
            Self::Day => days,
            Self::Month => months % 12,
            Self::Quarter => months % 12 / 3 + 1,
            Self::Epoch => {
                // A year counts as 365.25 days.
                let days = months / 12 * (1461 * DAY / 4) + (months % 12 * 30 + days) * DAY;
                return Some(
                    ((days + nanos) / MICROSECOND) as f64 / 1e6
                        + (nanos % MICROSECOND) as f64 / 1e9,
                );
            }
            _ if let Some(unit) = self.months() => months / unit,
            _ => return self.of_clock(value.nanoseconds),
        };
        Some(count as f64)
    }

    /// A time outside the calendar has no parts.
    fn of_dated(self, time: i128, zone: Zone) -> Option<f64> {
        let offset = zone.offset_at(time);
        let (date, clock) = split(time + offset).ok()?;
        let (year, offset) = (date.year(), (offset / SECOND) as i32);
        Some(f64::from(match self {
            Self::Day => date.day() as i32,
            Self::Week => date.iso_week().week() as i32,
            Self::Month => date.month() as i32,
            Self::Quarter => date.month0() as i32 / 3 + 1,
            Self::Year => without_zero(year),
            Self::Decade => year.div_euclid(10),
            Self::Century => ordinal_span(year, 100),
            Self::Millennium => ordinal_span(year, 1000),
            Self::Dow => date.weekday().num_days_from_sunday() as i32,
            Self::IsoDow => date.weekday().number_from_monday() as i32,
            Self::Doy => date.ordinal() as i32,
            Self::IsoYear => without_zero(date.iso_week().year()),
            Self::Timezone => offset,
            Self::TimezoneHour => offset / 3600,
            Self::TimezoneMinute => offset / 60 % 60,
            Self::Julian => {
                let day = JULIAN_1970 + i128::from(date.to_epoch_days());
                return Some(day as f64 + clock as f64 / DAY as f64);
            }
            _ => return self.of_clock(clock as i64),
        }))
    }

    /// Whether values of `ty` have it.
    pub(super) fn is_part_of(self, ty: &DataType) -> bool {
        match self {
            Self::Epoch => true,
            _ if is_interval(ty) => self.of_interval(IntervalMonthDayNano::ZERO).is_some(),
            _ if is_time_of_day(ty) => self.of_clock(0).is_some(),
            Self::Timezone | Self::TimezoneHour | Self::TimezoneMinute => is_instant(ty),
            _ => true,
        }
    }

    /// Less than a day keeps the offset that `time` has, so the two passes of a repeated hour stay apart.
    fn truncate(self, time: i128, zone: Zone) -> Result<i128> {
        let local = zone.local(time);
        let start = match (self, self.nanos(), self.months()) {
            (Self::Day, ..) => floor_to(local, DAY),
            (_, Some(step), _) => return Ok(time - (local - floor_to(local, step))),
            // 1970 began on a Thursday.
            (Self::Week, ..) => floor_to(local + 3 * DAY, 7 * DAY) - 3 * DAY,
            (_, _, Some(step)) => {
                let origin = if step > 120 { 12 } else { 0 };
                let month = floor_to(month_number(split(local)?.0) - origin, step) + origin;
                month_start(
                    floor_divide(month, 12) as i32,
                    month.rem_euclid(12) as u32 + 1,
                )?
            }
            _ => return exec_err!("date_trunc cannot cut a time to its {self:?}"),
        };
        Ok(zone.instant(start))
    }

    fn truncate_interval(self, value: IntervalMonthDayNano) -> Result<IntervalMonthDayNano> {
        let [months, days, nanos] = parts(value);
        match (self, self.nanos(), self.months()) {
            (Self::Day, ..) => interval(months, days, 0),
            (_, Some(step), _) => interval(months, days, nanos / step * step),
            (_, _, Some(step)) => interval(months / step * step, 0, 0),
            _ => exec_err!("date_trunc cannot cut an interval to its {self:?}"),
        }
    }
}

/// The field that the first argument names, unless that is NULL.
fn field(call: &Call<'_>) -> Result<Option<Field>> {
    (call.constant(0, "the part of a time")?.map(Field::parse)).transpose()
}

pub(super) fn date_part(call: &Call<'_>) -> Result<ArrayRef> {
    let Some(field) = field(call)? else {
        return Ok(new_null_array(call.returns, call.rows));
    };
    let array = call.array(1)?;
    let (ty, zone) = (array.data_type(), call.zone.for_type(array.data_type()));
    let values: Float64Array = if is_interval(ty) {
        (intervals(&array)?
            .iter()
            .map(|value| field.of_interval(value?)))
        .collect()
    } else if field == Field::Epoch {
        // From the type's own ticks, as in a kernel.
        let step = tick(ty).min(SECOND);
        let seconds = |time| floor_divide(time, step) as f64 / (SECOND / step) as f64;
        nanos(&array)?.map(|time| time.map(seconds)).collect()
    } else {
        (nanos(&array)?.map(|time| field.of_dated(time?, zone))).collect()
    };
    arrow_cast(&values, call.returns)
}

pub(super) fn date_trunc(call: &Call<'_>) -> Result<ArrayRef> {
    let Some(field) = field(call)? else {
        return Ok(new_null_array(call.returns, call.rows));
    };
    let (array, ty) = (call.array(1)?, call.returns);
    if is_interval(ty) {
        let cut = intervals(&array)?.try_unary(|value| field.truncate_interval(value));
        return cut.map(|cut: IntervalMonthDayNanoArray| Arc::new(cut) as ArrayRef);
    }
    if is_time_of_day(ty) && field.of_clock(0).is_none() {
        return exec_err!("date_trunc cannot cut a {} to its {field:?}", sql_type(ty));
    }
    let zones = match call.arguments.len() {
        3 => zones(call, 2)?,
        _ => vec![Some(call.zone.for_type(ty)); call.rows],
    };
    let rows = nanos(&array)?.zip(zones);
    from_nanos(
        rows.map(|(time, zone)| Some(field.truncate(time?, zone?))),
        ty,
        false,
    )
}

/// Bins are counted in UTC. PostgreSQL has no bins of months.
fn bin(stride: IntervalMonthDayNano, time: i128, origin: i128) -> Result<i128> {
    match parts(stride) {
        [0, days, nanos] if days * DAY + nanos > 0 => {
            Ok(origin + floor_to(time - origin, days * DAY + nanos))
        }
        [months, 0, 0] if months > 0 => {
            let distance = month_number(split(time)?.0) - month_number(split(origin)?.0);
            let distance = floor_to(distance, months);
            match add_months(origin, distance)? {
                start if start <= time => Ok(start),
                _ => add_months(origin, distance - months),
            }
        }
        _ => exec_err!("the stride of date_bin must be above zero, and whole months or none"),
    }
}

pub(super) fn date_bin(call: &Call<'_>) -> Result<ArrayRef> {
    let (strides, times) = (intervals(&call.array(0)?)?, nanos(&call.array(1)?)?);
    let origins = match call.arguments.len() {
        3 => nanos(&call.array(2)?)?.collect(),
        _ => vec![Some(0); call.rows],
    };
    let start = |((stride, time), origin): ((Option<_>, Option<_>), Option<_>)| {
        let start = bin(stride?, time?, origin?);
        Some(match is_time_of_day(call.returns) {
            true => start.map(|start| start.rem_euclid(DAY)),
            false => start,
        })
    };
    from_nanos(
        strides.iter().zip(times).zip(origins).map(start),
        call.returns,
        false,
    )
}
