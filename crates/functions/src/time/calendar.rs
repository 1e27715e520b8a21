//! The Gregorian calendar, for times that are counted in nanoseconds since 1970.

use chrono::{Datelike, Months, NaiveDate};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};

pub(super) const MICROSECOND: i128 = 1000;
pub(super) const SECOND: i128 = 1_000_000_000;
pub(super) const MINUTE: i128 = 60 * SECOND;
pub(super) const HOUR: i128 = 60 * MINUTE;
pub(super) const DAY: i128 = 24 * HOUR;

/// The Julian day that 1970 began on.
pub(super) const JULIAN_1970: i128 = 2_440_588;

pub(super) fn out_of_range(what: &str) -> DataFusionError {
    exec_datafusion_err!("{what} out of range")
}

/// `a` over a positive `b`, rounded down. Where both fit 64 bits, that is several times as fast.
#[inline]
pub(super) fn floor_divide(a: i128, b: i128) -> i128 {
    match (i64::try_from(a), i64::try_from(b)) {
        (Ok(a), Ok(b)) => a.div_euclid(b).into(),
        _ => a.div_euclid(b),
    }
}

/// The last multiple of `step` that is not after `time`.
#[inline]
pub(super) fn floor_to(time: i128, step: i128) -> i128 {
    floor_divide(time, step) * step
}

/// The day of `time`, and the nanoseconds since its midnight.
#[inline]
pub(super) fn split(time: i128) -> Result<(NaiveDate, i128)> {
    let days = floor_divide(time, DAY);
    let date = i32::try_from(days)
        .ok()
        .and_then(NaiveDate::from_epoch_days);
    Ok((
        date.ok_or_else(|| out_of_range("timestamp"))?,
        time - days * DAY,
    ))
}

#[inline]
pub(super) fn midnight(date: NaiveDate) -> i128 {
    i128::from(date.to_epoch_days()) * DAY
}

/// The start of the first day of a month.
pub(super) fn month_start(year: i32, month: u32) -> Result<i128> {
    let date = NaiveDate::from_ymd_opt(year, month, 1);
    date.map(midnight).ok_or_else(|| out_of_range("timestamp"))
}

/// The same day of another month, or the last of that month if it is shorter.
pub(super) fn add_months(time: i128, months: i128) -> Result<i128> {
    let (date, clock) = split(time)?;
    let count = u32::try_from(months.unsigned_abs()).ok().map(Months::new);
    let date = count.and_then(|count| match months < 0 {
        true => date.checked_sub_months(count),
        false => date.checked_add_months(count),
    });
    Ok(midnight(date.ok_or_else(|| out_of_range("timestamp"))?) + clock)
}

/// The months from the year 0 to that of `date`.
pub(super) fn month_number(date: NaiveDate) -> i128 {
    i128::from(date.year()) * 12 + i128::from(date.month0())
}

/// SQL has no year 0: the year before 1 is -1, or 1 BC.
pub(super) fn without_zero(year: i32) -> i32 {
    if year > 0 { year } else { year - 1 }
}

/// The century or millennium of `year`, for a span of 100 or 1,000. The first begins with the year 1.
pub(super) fn ordinal_span(year: i32, span: i32) -> i32 {
    without_zero((year - 1).div_euclid(span) + 1)
}
