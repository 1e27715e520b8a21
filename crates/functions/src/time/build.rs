//! Makes dates and times from numbers and from text: `make_date`, `make_time`, `to_date` and `to_timestamp`.

use chrono::NaiveDate;
use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{Result, exec_datafusion_err, exec_err};

use super::calendar::{HOUR, MICROSECOND, MINUTE, SECOND, midnight, out_of_range};
use super::cast::cast_time;
use super::values::{Call, arrow_cast, from_nanos, nanos};

/// A year below zero is one before Christ.
pub(super) fn make_date(call: &Call<'_>) -> Result<ArrayRef> {
    let column = |place| nanos(&call.array(place)?);
    let date = |year: i128, month: i128, day: i128| {
        let own_year = i32::try_from(year + i128::from(year < 0))
            .ok()
            .filter(|_| year != 0)?;
        NaiveDate::from_ymd_opt(own_year, month.try_into().ok()?, day.try_into().ok()?)
    };
    let dates = (column(0)?.zip(column(1)?).zip(column(2)?)).map(|((year, month), day)| {
        let (year, month, day) = (year?, month?, day?);
        let missing = || exec_datafusion_err!("there is no date {year}-{month:02}-{day:02}");
        Some(date(year, month, day).map(midnight).ok_or_else(missing))
    });
    from_nanos(dates, call.returns, false)
}

pub(super) fn make_time(call: &Call<'_>) -> Result<ArrayRef> {
    let (column, seconds) = (|place| nanos(&call.array(place)?), call.array(2)?);
    let rows = (column(0)?.zip(column(1)?)).zip(seconds.as_primitive::<Float64Type>());
    let times = rows.map(|((hour, minute), second)| {
        let (hour, minute, second) = (hour?, minute?, second?);
        let micros = (second.clamp(0.0, 60.0) * 1e6).round_ties_even() as i128;
        let time = hour * HOUR + minute * MINUTE + micros * MICROSECOND;
        let is_valid = hour >= 0 && (0..60).contains(&minute) && (0.0..=60.0).contains(&second);
        Some(match is_valid && time < 24 * HOUR {
            true => Ok(time),
            false => exec_err!("there is no time {hour}:{minute:02}:{second:02}"),
        })
    });
    from_nanos(times, call.returns, false)
}

/// `to_date` or `to_timestamp` without a pattern. A number counts days or seconds since 1970.
pub(super) fn convert(call: &Call<'_>) -> Result<ArrayRef> {
    let array = call.array(0)?;
    match array.data_type() {
        DataType::Float64 => {
            let instant = |seconds: f64| match seconds.abs() < 1e15 {
                true => {
                    let micros = (seconds.fract() * 1e6).round_ties_even() as i128;
                    Ok(seconds as i128 * SECOND + micros * MICROSECOND)
                }
                false => Err(out_of_range("timestamp")),
            };
            let seconds = array.as_primitive::<Float64Type>().iter();
            from_nanos(
                seconds.map(|seconds| seconds.map(instant)),
                call.returns,
                false,
            )
        }
        DataType::Int64 => arrow_cast(&array, call.returns),
        _ => cast_time(&array, call.returns, call.zone, false),
    }
}
