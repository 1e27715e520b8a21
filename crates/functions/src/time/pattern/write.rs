//! `to_char` of a date, a timestamp, a time or an interval.

use std::fmt::Write;

use chrono::{Datelike, NaiveDate};
use datafusion::arrow::array::ArrayRef;
use datafusion::common::{Result, exec_err};

use super::{DAYS, Item, Keyword, MONTHS, ROMAN_MONTHS, parse};
use crate::time::calendar::{HOUR, JULIAN_1970, MINUTE, SECOND, ordinal_span, split, without_zero};
use crate::time::values::{Call, arrow_cast, intervals, nanos, parts, write_all};
use crate::time::zone::format_offset;
use crate::time::{Zone, is_date, is_dated, is_instant};

/// The parts of what is written.
struct Parts {
    /// Absent for an interval.
    date: Option<NaiveDate>,
    year: i128,
    month: i128,
    day: i128,
    clock: i128,
    /// The zone and the instant, if it is one.
    instant: Option<(Zone, i128)>,
}

impl Parts {
    /// The number that a keyword stands for, and its least digits.
    fn number(&self, name: &str) -> Option<(i128, usize)> {
        let (clock, year) = (self.clock, self.year);
        let last_digits = |year: i128, digits| match digits {
            4 => (year, digits),
            _ => (year % 10_i128.pow(digits as u32), digits),
        };
        let fraction = |digits: u32| (clock % SECOND / 10_i128.pow(9 - digits), digits as usize);
        let of_date = |part: fn(NaiveDate) -> u32| self.date.map(|date| i128::from(part(date)));
        Some(match name {
            "HH24" => (clock / HOUR, 2),
            "HH" | "HH12" => (
                Some(clock / HOUR % 12)
                    .filter(|&hour| hour != 0)
                    .unwrap_or(12),
                2,
            ),
            "MI" => (clock / MINUTE % 60, 2),
            "SS" => (clock / SECOND % 60, 2),
            "SSSS" | "SSSSS" => (clock / SECOND, 1),
            "MS" => fraction(3),
            "US" => fraction(6),
            _ if let Some(digits) = name.strip_prefix("FF") => fraction(digits.parse().ok()?),
            "YYYY" | "YYY" | "YY" | "Y" => last_digits(year, name.len()),
            "MM" => (self.month, 2),
            "DD" => (self.day, 2),
            "IYYY" | "IYY" | "IY" | "I" => last_digits(
                without_zero(self.date?.iso_week().year()).abs().into(),
                name.len(),
            ),
            "DDD" => (of_date(|date| date.ordinal())?, 3),
            "IDDD" => {
                let day = |date: NaiveDate| {
                    date.iso_week().week0() * 7 + date.weekday().number_from_monday()
                };
                (of_date(day)?, 3)
            }
            "D" => (of_date(|date| date.weekday().number_from_sunday())?, 1),
            "ID" => (of_date(|date| date.weekday().number_from_monday())?, 1),
            "W" => (of_date(|date| date.day0() / 7 + 1)?, 1),
            "WW" => (of_date(|date| date.ordinal0() / 7 + 1)?, 2),
            "IW" => (of_date(|date| date.iso_week().week())?, 2),
            "Q" => (of_date(|date| date.month0() / 3 + 1)?, 1),
            "CC" => (ordinal_span(self.date?.year(), 100).into(), 2),
            "J" => (JULIAN_1970 + i128::from(self.date?.to_epoch_days()), 1),
            _ => return None,
        })
    }

    /// The word that a keyword stands for, and its least width.
    fn word(&self, name: &str) -> Option<(String, usize)> {
        let offset = self.instant.map_or(0, |(zone, time)| zone.offset_at(time));
        let (is_late, date) = (self.clock / HOUR % 24 >= 12, self.date);
        let month = || Some(date?.month0() as usize);
        let weekday = || Some(DAYS[date?.weekday().num_days_from_monday() as usize]);
        let (word, width) = match name {
            "FX" => ("", 0),
            "AM" | "PM" => (if is_late { "PM" } else { "AM" }, 0),
            "A.M." | "P.M." => (if is_late { "P.M." } else { "A.M." }, 0),
            "AD" | "BC" => (if date?.year() > 0 { "AD" } else { "BC" }, 0),
            "A.D." | "B.C." => (if date?.year() > 0 { "A.D." } else { "B.C." }, 0),
            "MONTH" => (MONTHS[month()?], 9),
            "MON" => (&MONTHS[month()?][..3], 0),
            "RM" => (ROMAN_MONTHS[month()?], 4),
            "DAY" => (weekday()?, 9),
            "DY" => (&weekday()?[..3], 0),
            _ => {
                let text = match name {
                    "Y,YYY" => format!("{},{:03}", self.year / 1000, self.year % 1000),
                    "TZ" => (self.instant.map(|(zone, time)| zone.abbreviation(time)))
                        .unwrap_or_default(),
                    "TZH" => format_offset(offset)[..3].to_owned(),
                    "TZM" => format!("{:02}", offset.abs() / MINUTE % 60),
                    "OF" => format_offset(offset / MINUTE * MINUTE),
                    _ => return None,
                };
                return date.map(|_| (text, 0));
            }
        };
        Some((word.to_owned(), width))
    }

    fn write(&self, keyword: Keyword, out: &mut String) -> Result<()> {
        let Keyword {
            name,
            case,
            is_padded,
            ordinal,
        } = keyword;
        if let Some((number, digits)) = self.number(name) {
            // A fraction keeps its zeros, which give its scale. A minus is no digit, except in days and fractions.
            let is_fraction = matches!(name, "MS" | "US") || name.starts_with("FF");
            let sign = usize::from(number < 0 && !is_fraction && name != "DD");
            let width = if is_padded || is_fraction {
                digits + sign
            } else {
                0
            };
            let _ = write!(out, "{number:0width$}");
            let ending = match (number.abs() % 100, number.abs() % 10) {
                (11..=13, _) => "th",
                (_, 1) => "st",
                (_, 2) => "nd",
                (_, 3) => "rd",
                _ => "th",
            };
            out.extend(ordinal.map(|case| case.apply(ending)));
        } else if let Some((word, width)) = self.word(name) {
            let width = if is_padded { width } else { 0 };
            let _ = write!(out, "{:width$}", case.apply(&word));
        } else {
            return exec_err!("to_char cannot write {name} for an interval or a time of day");
        }
        Ok(())
    }
}

pub(in crate::time) fn to_char(call: &Call<'_>) -> Result<ArrayRef> {
    let array = call.array(0)?;
    let ty = array.data_type();
    let of_time = |time: i128| {
        // A date is its midnight in the session's zone.
        let time = if is_date(ty) {
            call.zone.instant(time)
        } else {
            time
        };
        let instant = (is_date(ty) || is_instant(ty)).then_some((call.zone, time));
        let (date, clock) = split(instant.map_or(time, |_| call.zone.local(time)))?;
        Ok(Parts {
            date: Some(date),
            year: without_zero(date.year()).abs().into(),
            month: date.month().into(),
            day: date.day().into(),
            clock,
            instant,
        })
    };
    let of_interval = |[months, day, clock]: [i128; 3]| {
        let (year, month) = (months / 12, months % 12);
        Ok(Parts {
            date: None,
            year,
            month,
            day,
            clock,
            instant: None,
        })
    };
    let values: Vec<Option<Result<Parts>>> = match is_dated(ty) {
        true => nanos(&array)?.map(|time| time.map(of_time)).collect(),
        false => (intervals(&array)?
            .iter()
            .map(|value| value.map(parts).map(of_interval)))
        .collect(),
    };
    // An empty pattern gives NULL.
    let rows = (values.into_iter().zip(call.parsed(1, parse)?))
        .map(|(value, items)| value.zip(items.filter(|items| !items.is_empty())));
    let texts = write_all(rows, |(value, items), out| {
        let value = value?;
        for item in items.iter() {
            match *item {
                Item::Keyword(keyword) => value.write(keyword, out)?,
                Item::Character(next) | Item::Quoted(next) => out.push(next),
            }
        }
        Ok(())
    })?;
    arrow_cast(&texts, call.returns)
}
