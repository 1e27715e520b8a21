//! Times and lengths of time, as clients write them.

use chrono::{NaiveDate, NaiveDateTime, NaiveTime, TimeZone};
use chrono_tz::Tz;
use manylane_tsdb::Unit;

use super::failure::{ApiFailure, Result};

fn digits(text: &str) -> Option<i64> {
    text.bytes()
        .all(|byte| byte.is_ascii_digit())
        .then(|| text.parse().ok())?
}

/// Seconds with decimals, in whole milliseconds.
fn with_fraction(text: &str) -> Option<i64> {
    let (seconds, fraction) = text
        .split_once('.')
        .filter(|(_, fraction)| fraction.bytes().all(|byte| byte.is_ascii_digit()))?;
    digits(seconds)?
        .checked_mul(1000)?
        .checked_add(digits(&format!("{fraction:0<3.3}"))?)
}

/// A point's, in seconds or in milliseconds.
pub(super) fn timestamp(text: &str) -> Option<i64> {
    digits(text).or_else(|| match with_fraction(text)? {
        time if time >= 1 << 32 => Some(time),
        time => (time % 1000 == 0).then_some(time / 1000),
    })
}

/// Such as `15m`.
pub(super) fn duration(text: &str) -> Option<(u64, Unit)> {
    let (count, unit) = text.split_at(text.find(|next: char| !next.is_ascii_digit())?);
    let unit = match &*unit.to_ascii_lowercase() {
        "ms" => Unit::Millisecond,
        "s" => Unit::Second,
        "m" => Unit::Minute,
        "h" => Unit::Hour,
        "d" => Unit::Day,
        "w" => Unit::Week,
        "n" => Unit::Month,
        "y" => Unit::Year,
        _ => return None,
    };
    Some((count.parse().ok()?, unit))
}

/// A query's start or end, in milliseconds.
pub(super) fn time(text: &str, now: i64, zone: Tz) -> Result<i64> {
    let date = || {
        let text = text.replacen(' ', "-", 1);
        let local = ["%Y/%m/%d-%H:%M:%S", "%Y/%m/%d-%H:%M"]
            .iter()
            .find_map(|form| NaiveDateTime::parse_from_str(&text, form).ok());
        let local = local.or_else(|| {
            Some(
                NaiveDate::parse_from_str(&text, "%Y/%m/%d")
                    .ok()?
                    .and_time(NaiveTime::MIN),
            )
        })?;
        Some(
            zone.from_local_datetime(&local)
                .earliest()?
                .timestamp_millis(),
        )
    };
    let time = match text.strip_suffix("-ago") {
        Some(length) => duration(length).map(|(count, unit)| now - unit.times(count)),
        None if text.eq_ignore_ascii_case("now") => Some(now),
        None if text.len() <= 10 && digits(text).is_some() => {
            digits(text).map(|seconds| 1000 * seconds)
        }
        None => digits(text).or_else(|| with_fraction(text)).or_else(date),
    };
    time.ok_or_else(|| {
        ApiFailure::bad(format!("Invalid time: {text}")).with_details(
            "Give seconds or milliseconds since 1970, now, 1h-ago, or 2013/01/31-23:59:59",
        )
    })
}
