//! `to_date` and `to_timestamp` with a pattern. As in PostgreSQL, spaces and separators need not match.

use chrono::{NaiveDate, Weekday};
use datafusion::arrow::array::ArrayRef;
use datafusion::common::{Result, exec_datafusion_err, not_impl_err};

use super::{DAYS, Item, Keyword, MONTHS, ROMAN_MONTHS, parse};
use crate::time::calendar::{DAY, HOUR, JULIAN_1970, MINUTE, SECOND, midnight};
use crate::time::text::Cursor;
use crate::time::values::{Call, from_nanos, texts};
use crate::time::{Zone, is_date};

const UNREADABLE: [&str; 6] = ["CC", "FX", "OF", "TZ", "W", "Y,YYY"];

/// What has been read so far.
#[derive(Default)]
struct Fields {
    year: Option<i128>,
    month: Option<i128>,
    day: Option<i128>,
    day_of_year: Option<i128>,
    week: Option<i128>,
    /// From 1 for Monday.
    weekday: Option<i128>,
    julian: Option<i128>,
    hour: Option<i128>,
    minute: Option<i128>,
    second: Option<i128>,
    /// The nanoseconds that fractions and `SSSS` add.
    rest: i128,
    zone_hour: Option<i128>,
    zone_minute: Option<i128>,
    is_west: bool,
    has_twelve_hours: bool,
    is_late: bool,
    is_before_christ: bool,
    is_iso: bool,
    is_gregorian: bool,
}

/// The usual digits of a keyword that stands for a number.
fn digits(name: &str) -> Option<usize> {
    Some(match name {
        "YYYY" | "YYY" | "YY" | "Y" | "IYYY" | "IYY" | "IY" | "I" => name.len(),
        "MM" | "DD" | "HH" | "HH12" | "HH24" | "MI" | "SS" | "WW" | "IW" | "TZH" | "TZM" => 2,
        "D" | "ID" | "Q" => 1,
        "DDD" | "IDDD" | "MS" => 3,
        "SSSS" | "SSSSS" => 5,
        "US" => 6,
        "J" => 7,
        _ => name.strip_prefix("FF")?.parse().ok()?,
    })
}

/// A field may be given twice, if both agree.
fn set(field: &mut Option<i128>, value: i128) -> Option<()> {
    (*field.get_or_insert(value) == value).then_some(())
}

/// The place, from 1, of the longest of `names` that comes next.
fn choose<'a>(cursor: &mut Cursor<'_>, names: impl IntoIterator<Item = &'a str>) -> Option<i128> {
    let matches = (1..)
        .zip(names)
        .filter(|(_, name)| Cursor(cursor.0).skip(name));
    let (place, name) = matches.max_by_key(|(_, name)| name.len())?;
    cursor.skip(name).then_some(place)
}

impl Fields {
    fn read_word(&mut self, name: &str, cursor: &mut Cursor<'_>) -> Option<()> {
        match name {
            "MONTH" => set(&mut self.month, choose(cursor, MONTHS)?)?,
            "MON" => set(
                &mut self.month,
                choose(cursor, MONTHS.map(|name| &name[..3]))?,
            )?,
            "RM" => set(&mut self.month, choose(cursor, ROMAN_MONTHS)?)?,
            "DAY" => set(&mut self.weekday, choose(cursor, DAYS)?)?,
            "DY" => set(
                &mut self.weekday,
                choose(cursor, DAYS.map(|name| &name[..3]))?,
            )?,
            "AD" | "BC" => self.is_before_christ = choose(cursor, ["AD", "BC"])? == 2,
            "A.D." | "B.C." => self.is_before_christ = choose(cursor, ["A.D.", "B.C."])? == 2,
            _ => {
                let halves = if name.contains('.') {
                    ["A.M.", "P.M."]
                } else {
                    ["AM", "PM"]
                };
                (self.is_late, self.has_twelve_hours) = (choose(cursor, halves)? == 2, true);
            }
        }
        Some(())
    }

    fn read_number(&mut self, name: &str, written: &str) -> Option<()> {
        let number = i128::from(written.parse::<i32>().ok()?);
        self.is_iso |= name.starts_with('I');
        self.is_gregorian |= name.starts_with(['Y', 'D', 'W']) || name == "MM";
        self.has_twelve_hours |= matches!(name, "HH" | "HH12");
        match name {
            "YYYY" | "IYYY" => set(&mut self.year, number),
            // A short year is the one nearest to 2020.
            "YYY" | "YY" | "Y" | "IYY" | "IY" | "I" => {
                let start = match number {
                    _ if written.len() >= 4 => 0,
                    0..70 | 100..520 => 2000,
                    70..100 => 1900,
                    _ => 1000,
                };
                set(&mut self.year, start + number)
            }
            "MM" => set(&mut self.month, number),
            "DD" => set(&mut self.day, number),
            "DDD" | "IDDD" => set(&mut self.day_of_year, number),
            "WW" | "IW" => set(&mut self.week, number),
            "ID" => set(&mut self.weekday, number),
            "J" => set(&mut self.julian, number),
            "HH" | "HH12" | "HH24" => set(&mut self.hour, number),
            "MI" => set(&mut self.minute, number),
            "SS" => set(&mut self.second, number),
            "TZH" => set(&mut self.zone_hour, number),
            "TZM" => set(&mut self.zone_minute, number),
            "D" | "Q" => Some(()),
            "SSSS" | "SSSSS" => {
                self.rest += number * SECOND;
                Some(())
            }
            _ => {
                let is_short = written.len() <= digits(name)?;
                self.rest += number * 10_i128.pow(is_short.then(|| 9 - written.len() as u32)?);
                Some(())
            }
        }
    }

    fn read(text: &str, items: &[Item]) -> Option<Self> {
        let (mut fields, mut cursor) = (Self::default(), Cursor(text));
        for (place, item) in items.iter().enumerate() {
            let follows_keyword = place == 0 || matches!(items[place - 1], Item::Keyword(_));
            if follows_keyword || matches!(item, Item::Keyword(_)) {
                let had_space = cursor.0.starts_with(' ');
                cursor.skip_spaces();
                // Spaces after a field have matched the pattern's.
                if had_space && matches!(item, Item::Quoted(' ')) {
                    continue;
                }
            }
            let Some(next) = cursor.0.chars().next() else {
                break;
            };
            let Keyword {
                name,
                is_padded,
                ordinal,
                ..
            } = match *item {
                Item::Keyword(keyword) => keyword,
                Item::Character(own) if !own.is_alphanumeric() && next.is_alphanumeric() => {
                    continue;
                }
                _ => {
                    cursor.0 = &cursor.0[next.len_utf8()..];
                    continue;
                }
            };
            let Some(usual) = digits(name) else {
                fields.read_word(name, &mut cursor)?;
                continue;
            };
            if name == "TZH" {
                // A separator may have taken the sign.
                let _ = cursor.skip("+") || cursor.skip("-");
                fields.is_west = text[..text.len() - cursor.0.len()].ends_with('-');
            }
            let precedes_digits = match items.get(place + 1) {
                Some(Item::Keyword(next)) => digits(next.name).is_some() && next.name != "TZH",
                Some(Item::Character(next) | Item::Quoted(next)) => next.is_ascii_digit(),
                None => false,
            };
            let is_fixed = precedes_digits && is_padded && ordinal.is_none();
            let written = cursor.digits(if is_fixed { usual } else { usize::MAX });
            fields.read_number(
                name,
                Some(written).filter(|_| !is_fixed || written.len() == usual)?,
            )?;
            if ordinal.is_some() {
                cursor.take_while(2, u8::is_ascii_alphabetic);
            }
        }
        Some(fields)
    }

    fn midnight(&self) -> Option<i128> {
        if let Some(day) = self.julian {
            return Some((day - JULIAN_1970) * DAY);
        }
        // To PostgreSQL, a field that is zero is absent.
        let given =
            |field: Option<i128>| field.filter(|&value| value != 0).map(|value| value as u32);
        let year = given(self.year).map_or(0, |year| match self.is_before_christ {
            true => 1 - year as i32,
            false => year as i32,
        });
        let (day_of_year, week) = (given(self.day_of_year), given(self.week));
        let date = if self.is_iso {
            let first =
                NaiveDate::from_isoywd_opt(year, 1, Weekday::Mon).filter(|_| !self.is_gregorian)?;
            let weekday = given(self.weekday).unwrap_or(1);
            let day = day_of_year.or(week
                .filter(|&week| week <= 53)
                .map(|week| week * 7 - 7 + weekday));
            first.checked_add_days(chrono::Days::new(u64::from(
                day.filter(|&day| day <= 371)? - 1,
            )))
        } else {
            match (
                day_of_year.or(week.map(|week| week.saturating_mul(7) - 6)),
                given(self.month),
                given(self.day),
            ) {
                (Some(day), None, None) => NaiveDate::from_yo_opt(year, day),
                (_, month, day) => {
                    NaiveDate::from_ymd_opt(year, month.unwrap_or(1), day.unwrap_or(1))
                }
            }
        };
        date.map(midnight)
    }

    fn clock(&self) -> Option<i128> {
        let [hour, minute, second] =
            [self.hour, self.minute, self.second].map(Option::unwrap_or_default);
        let hour = match self.has_twelve_hours {
            true => (1..=12)
                .contains(&hour)
                .then_some(hour % 12 + if self.is_late { 12 } else { 0 })?,
            false => hour,
        };
        let clock = hour * HOUR + minute * MINUTE + second * SECOND + self.rest;
        (minute < 60 && second < 60 && clock < DAY).then_some(clock)
    }

    fn zone(&self, session: Zone) -> Option<Zone> {
        let (hours, minutes) = match (self.zone_hour, self.zone_minute) {
            (None, None) => return Some(session),
            (hours, minutes) => (hours.unwrap_or(0), minutes.unwrap_or(0)),
        };
        let sign = if self.is_west { -1 } else { 1 };
        (hours < 16 && minutes < 60).then(|| Zone::Fixed(sign * (hours * HOUR + minutes * MINUTE)))
    }
}

pub(in crate::time) fn from_pattern(call: &Call<'_>) -> Result<ArrayRef> {
    let patterns = call.parsed(1, |pattern| {
        let items = parse(pattern)?;
        for item in &items {
            if let Item::Keyword(Keyword { name, .. }) = item
                && UNREADABLE.contains(name)
            {
                return not_impl_err!("reading {name} in the pattern '{pattern}'");
            }
        }
        Ok((pattern.to_owned(), items))
    })?;
    let time = |text: &str, items: &[Item]| {
        let fields = Fields::read(text, items)?;
        let (day, clock, zone) = (fields.midnight()?, fields.clock()?, fields.zone(call.zone)?);
        Some(if is_date(call.returns) {
            day
        } else {
            zone.instant(day + clock)
        })
    };
    let texts = texts(&call.array(0)?)?;
    let times = texts.iter().zip(&patterns).map(|(text, pattern)| {
        let (text, (pattern, items)) = (text?, pattern.as_deref()?);
        let invalid =
            || exec_datafusion_err!("'{text}' is no valid time of the pattern '{pattern}'");
        Some(time(text, items).ok_or_else(invalid))
    });
    from_nanos(times, call.returns, false)
}
