//! The casts among dates, times, timestamps, intervals and text whose results are not Arrow's, and `AT TIME ZONE`.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, IntervalMonthDayNanoArray, ListArray};
use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNano, TimeUnit};
use datafusion::common::{Result, ScalarValue, exec_err};

use super::arithmetic::interval_span;
use super::calendar::{DAY, MICROSECOND, floor_to, split};
use super::interval_text::{parse_interval, write_interval};
use super::text::{
    parse_date, parse_time, parse_timestamp, round_to_micros, write_clock, write_dated,
};
use super::values::{Call, arrow_cast, from_nanos, intervals, nanos, texts, tick, write_all};
use super::{Zone, decoded, is_date, is_dated, is_instant, is_interval, is_time_of_day};

/// The start of the year 2000, which PostgreSQL rounds a half away from.
const ROUNDING_ORIGIN: i128 = 10_957 * DAY;

/// Whether a cast needs [`cast_time`]. The others are right in Arrow, whatever the session's zone.
pub fn is_time_cast(from: &DataType, to: &DataType) -> bool {
    use DataType as T;
    match (decoded(from), to) {
        (T::List(from) | T::LargeList(from) | T::FixedSizeList(from, _), T::List(to)) => {
            is_time_cast(from.data_type(), to.data_type())
        }
        (from, to) if from.is_string() => to.is_temporal(),
        (from, to) if to.is_string() => from.is_temporal(),
        (from @ T::Timestamp(..), T::Timestamp(..)) => {
            is_instant(from) != is_instant(to) || tick(from) < tick(to)
        }
        (from @ T::Timestamp(..), to) => is_time_of_day(to) || is_date(to) && is_instant(from),
        (from, to) if is_date(from) => is_instant(to),
        (T::Interval(_), to) => is_time_of_day(to) || matches!(to, T::Duration(_)),
        (T::Duration(_), to) if is_time_of_day(to) => true,
        (T::Duration(_) | T::Time32(_) | T::Time64(_), to) => *to == super::INTERVAL,
        _ => false,
    }
}

/// Whether a cast between timestamps goes to the nearest tick. From nanoseconds to microseconds, it cuts.
pub fn rounds(from: &DataType, to: &DataType) -> bool {
    matches!(
        (from, to),
        (DataType::Timestamp(..), DataType::Timestamp(..))
    ) && tick(to) > tick(from).max(MICROSECOND)
}

fn round(time: i128, step: i128) -> i128 {
    let since = time - ROUNDING_ORIGIN;
    ROUNDING_ORIGIN + since.signum() * floor_to(since.abs() + step / 2, step)
}

/// [`cast_time`] of one value.
pub fn cast_scalar(
    value: &ScalarValue,
    to: &DataType,
    zone: Zone,
    is_safe: bool,
) -> Result<ScalarValue> {
    ScalarValue::try_from_array(&cast_time(&value.to_array()?, to, zone, is_safe)?, 0)
}

/// `array` as the type `to`, in a session of this `zone`. A value that cannot be cast is NULL if `is_safe`.
pub fn cast_time(array: &dyn Array, to: &DataType, zone: Zone, is_safe: bool) -> Result<ArrayRef> {
    match (array.data_type(), to) {
        (from, _) if !is_time_cast(from, to) => arrow_cast(array, to),
        (DataType::Dictionary(_, values), _) => {
            cast_time(&arrow_cast(array, values)?, to, zone, is_safe)
        }
        (DataType::LargeList(item) | DataType::FixedSizeList(item, _), _) => {
            let lists = arrow_cast(array, &DataType::List(item.clone()))?;
            cast_time(&lists, to, zone, is_safe)
        }
        (_, DataType::List(item)) => {
            let (_, offsets, items, nulls) = array.as_list::<i32>().clone().into_parts();
            let items = cast_time(&items, item.data_type(), zone, is_safe)?;
            Ok(Arc::new(ListArray::try_new(
                item.clone(),
                offsets,
                items,
                nulls,
            )?))
        }
        (from, _) if from.is_string() => from_text(array, to, zone, is_safe),
        _ if to.is_string() => arrow_cast(&to_text(array, zone)?, to),
        (_, DataType::Interval(_)) => Ok(Arc::new(intervals(array)?)),
        (from, _) if is_interval(from) => {
            let span = |value| match to {
                DataType::Duration(_) => interval_span(value),
                _ => interval_span(value).rem_euclid(DAY),
            };
            let values = intervals(array)?;
            from_nanos(
                values.iter().map(|value| Some(Ok(span(value?)))),
                to,
                is_safe,
            )
        }
        (from, _) => {
            let (rounds, step) = (rounds(from, to), tick(to));
            let convert = |time: i128| {
                let time = match (is_instant(from), is_instant(to)) {
                    (true, false) => zone.local(time),
                    (false, true) => zone.instant(time),
                    _ => time,
                };
                Ok(match to {
                    _ if rounds => round(time, step),
                    _ if is_time_of_day(to) => time - floor_to(time, DAY),
                    _ if is_date(to) => time - split(time)?.1,
                    _ => time,
                })
            };
            from_nanos(nanos(array)?.map(|time| time.map(convert)), to, is_safe)
        }
    }
}

fn from_text(array: &dyn Array, to: &DataType, zone: Zone, is_safe: bool) -> Result<ArrayRef> {
    let texts = texts(array)?;
    if is_interval(to) {
        let read = |text: Option<&str>| match text.map(|text| parse_interval(text, None)) {
            Some(Err(_)) if is_safe => Ok(None),
            value => value.transpose(),
        };
        let values: IntervalMonthDayNanoArray = texts.iter().map(read).collect::<Result<_>>()?;
        return cast_time(&values, to, zone, is_safe);
    }
    let read = |text: &str| {
        let DataType::Timestamp(unit, own_zone) = to else {
            return if is_date(to) {
                parse_date(text)
            } else {
                parse_time(text)
            };
        };
        // A type without a zone takes the clock as it is written.
        let (local, written) = parse_timestamp(text)?;
        let time = (own_zone.as_ref()).map_or(local, |_| written.unwrap_or(zone).instant(local));
        Ok(match unit {
            TimeUnit::Nanosecond => time,
            TimeUnit::Microsecond => round_to_micros(time),
            _ => round(time, tick(to)),
        })
    };
    from_nanos(texts.iter().map(|text| text.map(read)), to, is_safe)
}

fn to_text(array: &dyn Array, zone: Zone) -> Result<ArrayRef> {
    let ty = array.data_type();
    if is_interval(ty) {
        return write_all(intervals(array)?.iter(), |value, out| {
            write_interval(value, out);
            Ok(())
        });
    }
    write_all(nanos(array)?, |time, out| {
        if is_dated(ty) {
            return write_dated(time, !is_date(ty), is_instant(ty).then_some(zone), out);
        }
        write_clock(time, out);
        Ok(())
    })
}

impl Zone {
    /// The zone that `AT TIME ZONE` names.
    pub fn of_argument(name: &str) -> Result<Self> {
        match Self::parse_abbreviated(name)? {
            zone if zone != Self::UTC && name.starts_with(['+', '-']) => exec_err!(
                "the sign of the time zone '{name}' is ambiguous; name the zone, or write INTERVAL '{name}'"
            ),
            zone => Ok(zone),
        }
    }
}

/// Each row's zone, from a name or from an interval ahead of UTC.
pub(super) fn zones(call: &Call<'_>, place: usize) -> Result<Vec<Option<Zone>>> {
    if !is_interval(&call.argument(place)?.data_type()) {
        let zones = call.parsed(place, Zone::of_argument)?;
        return Ok(zones.iter().map(|zone| zone.as_deref().copied()).collect());
    }
    let offsets = intervals(&call.array(place)?)?;
    let zone = |offset: IntervalMonthDayNano| match (offset.months, offset.days) {
        (0, 0) => Ok(Zone::Fixed(offset.nanoseconds.into())),
        _ => exec_err!("an interval that is a time zone can have no months or days"),
    };
    offsets
        .iter()
        .map(|offset| offset.map(zone).transpose())
        .collect()
}

/// The local time of an instant, or the instant of a local time.
pub(super) fn at_time_zone(call: &Call<'_>) -> Result<ArrayRef> {
    let convert = if is_instant(call.returns) {
        Zone::instant
    } else {
        Zone::local
    };
    let rows = zones(call, 0)?.into_iter().zip(nanos(&call.array(1)?)?);
    let times = rows.map(|(zone, time)| Some(Ok(convert(zone?, time?))));
    from_nanos(times, call.returns, false)
}
