//! Dates and times in their usual spellings.

use chrono::{Month, NaiveDate, NaiveTime};
use manylane_common::datetime::{DateTime, since_midnight};

use super::number::take_digits;
use super::plain;

/// The nanoseconds since midnight of a time of day. Without seconds it might be a score or a duration.
pub(super) fn time_of_day(mut cell: &str) -> Option<i64> {
    let is_sure = cell.matches(':').count() == 2 || cell.ends_with(['m', 'M']);
    clock(&mut cell).filter(|_| is_sure && cell.is_empty())
}

#[inline]
fn value(digits: &str) -> u32 {
    (digits.bytes()).fold(0, |value, digit| 10 * value + u32::from(digit - b'0'))
}

#[inline]
fn number(text: &mut &str, lengths: [usize; 2]) -> Option<u32> {
    let digits = take_digits(text);
    lengths.contains(&digits.len()).then(|| value(digits))
}

/// Two digits are a year from 1969 to 2068, as in POSIX.
fn year(text: &mut &str, may_be_short: bool) -> Option<u32> {
    let digits = take_digits(text);
    match digits.len() {
        4 => Some(value(digits)),
        2 if may_be_short => Some(1969 + (value(digits) + 31) % 100),
        _ => None,
    }
}

fn month_name(text: &mut &str) -> Option<u32> {
    let name;
    (name, *text) = text.split_at(text.bytes().take_while(u8::is_ascii_alphabetic).count());
    Some(name.parse::<Month>().ok()?.number_from_month())
}

#[inline]
fn date(text: &mut &str) -> Option<[Option<i32>; 2]> {
    let days = |year: u32, month, day| {
        NaiveDate::from_ymd_opt(year as i32, month, day).map(|date| date.to_epoch_days())
    };
    let first = take_digits(text);
    if first.is_empty() {
        let month = month_name(text)?;
        *text = text.strip_prefix(' ')?;
        let day = number(text, [1, 2])?;
        *text = text.strip_prefix(',').unwrap_or(text).strip_prefix(' ')?;
        return Some([days(year(text, false)?, month, day); 2]);
    }
    let separator = char::from(*text.as_bytes().first()?);
    *text = text.strip_prefix(['-', '/', '.', ' '])?;
    let is_named = text.starts_with(|next: char| next.is_ascii_alphabetic());
    let second = match is_named {
        true => month_name(text)?,
        false => number(text, [1, 2]).filter(|_| separator != ' ')?,
    };
    *text = text.strip_prefix(separator)?;
    match first.len() {
        4 => Some([days(value(first), second, number(text, [1, 2])?); 2]),
        // With points and two digits for the year, it would be a version.
        1 | 2 => {
            let (first, year) = (value(first), year(text, is_named || separator == '/')?);
            Some(match is_named {
                true => [days(year, second, first); 2],
                false => [days(year, second, first), days(year, first, second)],
            })
        }
        _ => None,
    }
}

#[inline]
fn clock(text: &mut &str) -> Option<i64> {
    let mut hour = number(text, [1, 2])?;
    *text = text.strip_prefix(':')?;
    let (minute, mut second, mut nanos) = (number(text, [2, 2])?, 0, 0);
    if let Some(rest) = text.strip_prefix(':') {
        *text = rest;
        second = number(text, [2, 2])?;
        if let Some(rest) = text.strip_prefix(['.', ',']) {
            *text = rest;
            let digits =
                Some(take_digits(text)).filter(|digits| (1..=9).contains(&digits.len()))?;
            nanos = value(digits) * 10_u32.pow(9 - digits.len() as u32);
        }
    }
    let spaced = text.strip_prefix([' ', '\u{202f}']).unwrap_or(text);
    if let [half @ (b'a' | b'A' | b'p' | b'P'), b'm' | b'M', ..] = spaced.as_bytes() {
        let past = Some(hour).filter(|hour| (1..=12).contains(hour))? % 12;
        (hour, *text) = (past + 12 * u32::from(half | 32 == b'p'), &spaced[2..]);
    }
    NaiveTime::from_hms_nano_opt(hour, minute, second, nanos).map(since_midnight)
}

fn zone(text: &str) -> Option<i32> {
    if matches!(text, "Z" | "z" | "UTC" | "GMT") {
        return Some(0);
    }
    let (hours, minutes) = text.strip_prefix(['+', '-'])?.split_at_checked(2)?;
    let minutes = match minutes {
        "" => "00",
        _ => minutes.strip_prefix(':').unwrap_or(minutes),
    };
    let whole = |mut digits: &str| number(&mut digits, [2, 2]).filter(|_| digits.is_empty());
    let (hours, minutes) = (whole(hours)?, whole(minutes)?);
    let seconds = (hours < 24 && minutes < 60).then_some(3600 * hours + 60 * minutes)? as i32;
    Some(if text.starts_with('-') {
        -seconds
    } else {
        seconds
    })
}

#[inline]
pub(super) fn read_datetime(cell: &str) -> Option<DateTime> {
    plain::datetime(cell).or_else(|| spelled(cell))
}

pub(super) fn spelled(cell: &str) -> Option<DateTime> {
    let mut rest = cell;
    let days = date(&mut rest).filter(|days| *days != [None; 2])?;
    let is_dotted = cell[..cell.len() - rest.len()].contains('.');
    let (mut nanos, mut offset) = (None, None);
    if !rest.is_empty() {
        rest = (rest.strip_prefix(['T', ' '])).or_else(|| rest.strip_prefix(", "))?;
        nanos = Some(clock(&mut rest)?);
        if !rest.is_empty() {
            offset = Some(zone(rest.trim_ascii_start())?);
        }
    }
    Some(DateTime {
        days,
        is_dotted,
        nanos,
        offset,
    })
}
