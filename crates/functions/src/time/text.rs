//! Dates, times and timestamps as text: ISO 8601 and PostgreSQL's common variants in, and its ISO style out.

use std::fmt::Write;

use chrono::{Datelike, NaiveDate};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};

use super::Zone;
use super::calendar::{
    DAY, HOUR, MICROSECOND, MINUTE, SECOND, floor_to, midnight, split, without_zero,
};
use super::zone::format_offset;

/// Dates other than those that begin with their year in digits. The month comes before the day, as in PostgreSQL.
const DATE_FORMATS: [&str; 8] = [
    "%m/%d/%Y",
    "%m-%d-%Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%d %B %Y",
    "%d-%B-%Y",
    "%B-%d-%Y",
    "%Y-%B-%d",
];

/// What is left of a text.
pub(super) struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    pub(super) fn take_while(&mut self, most: usize, accepts: fn(&u8) -> bool) -> &'a str {
        let len = self.0.bytes().take(most).take_while(accepts).count();
        let (taken, rest) = self.0.split_at(len);
        self.0 = rest;
        taken
    }

    pub(super) fn digits(&mut self, most: usize) -> &'a str {
        self.take_while(most, u8::is_ascii_digit)
    }

    pub(super) fn number(&mut self, most: usize) -> Option<i128> {
        self.digits(most).parse::<i64>().ok().map(i128::from)
    }

    /// Passes `start`, in any letter case, if the text begins with it.
    pub(super) fn skip(&mut self, start: &str) -> bool {
        let is_next =
            (self.0.get(..start.len())).is_some_and(|own| own.eq_ignore_ascii_case(start));
        if is_next {
            self.0 = &self.0[start.len()..];
        }
        is_next
    }

    pub(super) fn skip_spaces(&mut self) {
        self.0 = self.0.trim_start();
    }

    /// A point and its digits in billionths, or zero.
    pub(super) fn fraction(&mut self) -> i128 {
        if !self.skip(".") {
            return 0;
        }
        let digits = self.digits(usize::MAX).bytes().chain([b'0'; 9]).take(9);
        digits.fold(0, |sum, digit| sum * 10 + i128::from(digit - b'0'))
    }

    fn date(&mut self) -> Option<(i32, u32, u32)> {
        let whole = self.0;
        let year = self.digits(8);
        if year.len() == 8 {
            let digits: u32 = year.parse().ok()?;
            return Some(((digits / 10_000) as i32, digits / 100 % 100, digits % 100));
        }
        if year.len() >= 3
            && let Some(mark) = ["-", "/", "."].into_iter().find(|mark| self.skip(mark))
            && let Some(month) = self.number(2)
        {
            let day = self.skip(mark).then(|| self.number(2))??;
            let has_ended = self.digits(1).is_empty();
            return has_ended.then_some((year.parse().ok()?, month as u32, day as u32));
        }
        let read = |format: &&str| NaiveDate::parse_and_remainder(whole, format).ok();
        // A year of two digits might be a day.
        let (date, rest) =
            (DATE_FORMATS.iter().filter_map(read)).find(|(date, _)| date.year() > 99)?;
        self.0 = rest;
        Some((date.year(), date.month(), date.day()))
    }

    /// The nanoseconds since midnight, up to a whole day.
    fn clock(&mut self) -> Option<i128> {
        let mut hour = self.number(2)?;
        let has_colons = self.skip(":");
        let minute = self.number(2)?;
        let (second, fraction) = match !has_colons || self.skip(":") {
            true => (self.number(2)?, self.fraction()),
            false => (0, 0),
        };
        self.skip_spaces();
        for (word, start) in [("AM", 0), ("PM", 12)] {
            if self.0.get(2..3).is_none_or(|next| " +-".contains(next)) && self.skip(word) {
                hour = (hour <= 12).then_some(hour % 12 + start)?;
            }
        }
        let clock = hour * HOUR + minute * MINUTE + second * SECOND + fraction;
        (minute < 60 && second <= 60 && clock <= DAY).then_some(clock)
    }

    /// The zone that all the rest names, if there is any rest.
    fn zone(&mut self) -> Result<Option<Zone>> {
        let name = Some(self.0.trim()).filter(|name| !name.is_empty());
        name.map(Zone::parse_abbreviated).transpose()
    }
}

fn unreadable(text: &str, what: &str, example: &str) -> DataFusionError {
    exec_datafusion_err!("'{text}' is no valid {what}; one is '{example}'")
}

/// `time` to the nearest microsecond, with a half going to the even one.
pub(super) fn round_to_micros(time: i128) -> i128 {
    let below = floor_to(time, MICROSECOND);
    match time - below {
        0..500 => below,
        500 if below % (2 * MICROSECOND) == 0 => below,
        _ => below + MICROSECOND,
    }
}

/// The midnight, the time since then and the zone that `text` names.
fn parse_parts(text: &str) -> Option<(i128, i128, Option<Zone>)> {
    let text = text.trim();
    if text.eq_ignore_ascii_case("epoch") {
        return Some((0, 0, Some(Zone::UTC)));
    }
    let era = |name: &str| {
        let (rest, end) = text.split_at_checked(text.len().checked_sub(name.len())?)?;
        end.eq_ignore_ascii_case(name).then_some(rest)
    };
    let mut cursor = Cursor(era(" BC").or_else(|| era(" AD")).unwrap_or(text));
    let (year, month, day) = cursor.date().filter(|&(year, ..)| year > 0)?;
    let year = if era(" BC").is_some() { 1 - year } else { year };
    let date = NaiveDate::from_ymd_opt(year, month, day)?;
    cursor.skip_spaces();
    let has_clock = cursor.skip("T") || cursor.0.starts_with(|next: char| next.is_ascii_digit());
    let clock = if has_clock { cursor.clock()? } else { 0 };
    Some((midnight(date), clock, cursor.zone().ok()?))
}

/// The local time that `text` names, in nanoseconds since 1970, and its zone if it has one.
pub fn parse_timestamp(text: &str) -> Result<(i128, Option<Zone>)> {
    let parts = parse_parts(text).map(|(day, clock, zone)| (day + clock, zone));
    parts.ok_or_else(|| unreadable(text, "timestamp", "2024-03-01 09:30:00"))
}

/// The midnight of a date. Any time after it is ignored.
pub(super) fn parse_date(text: &str) -> Result<i128> {
    let day = parse_parts(text).map(|(day, ..)| day);
    day.ok_or_else(|| unreadable(text, "date", "2024-03-01"))
}

/// The nanoseconds since midnight. Any date before it and any zone after it are ignored.
pub(super) fn parse_time(text: &str) -> Result<i128> {
    let mut cursor = Cursor(text.trim());
    let clock = cursor.clock().filter(|_| cursor.zone().is_ok());
    let dated = || parse_parts(text).filter(|_| text.contains(':'));
    (clock.or_else(|| Some(dated()?.1)))
        .filter(|&clock| clock < DAY)
        .ok_or_else(|| unreadable(text, "time", "09:30:00"))
}

/// Hours, minutes and seconds, and any fraction without its last zeros.
pub(super) fn write_clock(clock: i128, out: &mut String) {
    let (seconds, fraction) = ((clock / SECOND) as i64, (clock % SECOND) as i64);
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    let _ = write!(out, "{hours:02}:{minutes:02}:{:02}", seconds % 60);
    if fraction != 0 {
        let _ = write!(out, ".{fraction:09}");
        out.truncate(out.trim_end_matches('0').len());
    }
}

/// A date, or with `has_clock` a timestamp. With a `zone`, `time` is an instant and gets its offset.
pub(super) fn write_dated(
    time: i128,
    has_clock: bool,
    zone: Option<Zone>,
    out: &mut String,
) -> Result<()> {
    let offset = zone.map(|zone| zone.offset_at(time));
    let (date, clock) = split(time + offset.unwrap_or(0))?;
    let year = without_zero(date.year());
    let _ = write!(
        out,
        "{:04}-{:02}-{:02}",
        year.abs(),
        date.month(),
        date.day()
    );
    if has_clock {
        out.push(' ');
        write_clock(clock, out);
    }
    out.extend(offset.map(format_offset));
    out.extend((year < 0).then_some(" BC"));
    Ok(())
}

/// A local time as text, or with a `zone` an instant.
pub fn format_timestamp(time: i128, zone: Option<Zone>) -> Result<String> {
    let mut text = String::new();
    write_dated(time, true, zone, &mut text).map(|()| text)
}
