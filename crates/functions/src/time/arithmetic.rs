//! The sums, differences, products and quotients that Arrow lacks or computes in another zone.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Decimal128Array, IntervalMonthDayNanoArray};
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::datatypes::{DataType, Float64Type, IntervalMonthDayNano};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{Result, exec_err};

use super::calendar::{DAY, MICROSECOND, add_months, out_of_range, split};
use super::values::{Call, from_nanos, interval, intervals, nanos, parts};
use super::{Zone, is_time_of_day};

/// The one value that an interval has in comparisons: its nanoseconds, at 30 days a month and 24 hours a day.
pub fn interval_span(value: IntervalMonthDayNano) -> i128 {
    let [months, days, nanos] = parts(value);
    (months * 30 + days) * DAY + nanos
}

/// `time` plus months, then days, then nanoseconds. Months and days keep the time on the clocks of `zone`.
pub fn add_interval(mut time: i128, [months, days, nanos]: [i128; 3], zone: Zone) -> Result<i128> {
    if months != 0 {
        time = zone.instant(add_months(zone.local(time), months)?);
    }
    if days != 0 {
        time = zone.instant(zone.local(time) + days * DAY);
    }
    split(time + nanos).map(|_| time + nanos)
}

/// A date plus days, or a timestamp or a time of day plus an interval. With the `sign` -1, minus.
pub(super) fn add(call: &Call<'_>, sign: i128) -> Result<ArrayRef> {
    let (left, right) = (call.array(0)?, call.array(1)?);
    let times = nanos(&left)?;
    if right.data_type().is_integer() {
        let sum = |(date, days): (Option<i128>, Option<i128>)| {
            let date = date? + sign * days? * DAY;
            Some(split(date).map(|_| date).map_err(|_| out_of_range("date")))
        };
        return from_nanos(times.zip(nanos(&right)?).map(sum), call.returns, false);
    }
    let (zone, steps) = (call.zone.for_type(call.returns), intervals(&right)?);
    let sum = |(time, step): (Option<i128>, Option<_>)| {
        let (time, step) = (time?, parts(step?).map(|part| sign * part));
        Some(match is_time_of_day(call.returns) {
            true => Ok((time + step[2]).rem_euclid(DAY)),
            false => add_interval(time, step, zone),
        })
    };
    from_nanos(times.zip(&steps).map(sum), call.returns, false)
}

/// An interval with `scale` applied to each part. A fraction of a month becomes days, and one of a day a time.
pub(super) fn scaled(
    [months, days, nanos]: [i128; 3],
    scale: impl Fn(f64) -> f64,
) -> Result<IntervalMonthDayNano> {
    // Without this, a third of 3 months might be a hair less than 30 days.
    let to_millionths = |value: f64| (value * 1e6).round_ties_even() / 1e6;
    let (months, days) = (scale(months as f64), scale(days as f64));
    let more_days = to_millionths(months.fract() * 30.0);
    let seconds = to_millionths((days.fract() + more_days - more_days.trunc()) * 86_400.0);
    let days = days.trunc() + more_days.trunc() + (seconds / 86_400.0).trunc();
    let own_micros = (nanos / MICROSECOND) as f64 + (nanos % MICROSECOND) as f64 / 1e3;
    let micros = (scale(own_micros) + seconds % 86_400.0 * 1e6).round_ties_even();
    if !(months + days + micros).is_finite() {
        return Err(out_of_range("interval"));
    }
    interval(
        months as i128,
        days as i128,
        (micros as i128).saturating_mul(MICROSECOND),
    )
}

/// An interval times a number, or over one.
pub(super) fn multiply(call: &Call<'_>, divides: bool) -> Result<ArrayRef> {
    let (values, factors) = (intervals(&call.array(0)?)?, call.array(1)?);
    let product = |(value, factor): (IntervalMonthDayNano, f64)| match divides {
        true if factor == 0.0 => Err(ArrowError::DivideByZero.into()),
        true => scaled(parts(value), |part| part / factor),
        false => scaled(parts(value), |part| part * factor),
    };
    let rows = values.iter().zip(factors.as_primitive::<Float64Type>());
    let products = rows.map(|(value, factor)| value.zip(factor).map(product).transpose());
    Ok(Arc::new(
        products.collect::<Result<IntervalMonthDayNanoArray>>()?,
    ))
}

/// The nanoseconds by which values of different temporal types are compared.
pub(super) fn key(call: &Call<'_>) -> Result<ArrayRef> {
    let array = call.array(0)?;
    let keys: Decimal128Array = match array.data_type() {
        DataType::Interval(_) => intervals(&array)?.unary(interval_span),
        _ => nanos(&array)?.collect(),
    };
    Ok(Arc::new(keys.with_data_type(call.returns.clone())))
}

/// A window would take a bound that Arrow cannot compute for one beyond all rows.
pub(super) fn frame_key(call: &Call<'_>) -> Result<ArrayRef> {
    let key = call.array(0)?;
    for place in 1..call.arguments.len() {
        if numeric::add(&key, &call.array(place)?).is_err() {
            return exec_err!(
                "a bound of a RANGE frame is a time that daylight saving skips or repeats; give the offset in \
                 hours, or order by the TIMESTAMPTZ cast to TIMESTAMP"
            );
        }
    }
    Ok(key)
}
