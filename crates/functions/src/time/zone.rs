//! Time zones, and PostgreSQL's choice for a local time that daylight saving skips or repeats.

use chrono::{DateTime, Datelike, LocalResult, NaiveDate, NaiveDateTime, Offset, TimeZone};
use chrono_tz::{TZ_VARIANTS, Tz};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::config::ConfigOptions;

use super::calendar::{DAY, HOUR, MINUTE, SECOND, floor_divide};

/// Abbreviations with their minutes ahead of UTC. Each is the same offset all year, even where a zone has its name.
#[rustfmt::skip]
const ABBREVIATIONS: [(&str, i128); 32] = [
    ("Z", 0), ("UTC", 0), ("GMT", 0), ("WET", 0), ("BST", 60), ("CET", 60), ("MET", 60), ("CEST", 120),
    ("EET", 120), ("SAST", 120), ("EEST", 180), ("HKT", 480), ("AWST", 480), ("JST", 540), ("KST", 540),
    ("AEST", 600), ("AEDT", 660), ("NZST", 720), ("NZDT", 780), ("ADT", -180), ("AST", -240), ("EDT", -240),
    ("EST", -300), ("CDT", -300), ("CST", -360), ("MDT", -360), ("MST", -420), ("PDT", -420), ("PST", -480),
    ("AKDT", -480), ("AKST", -540), ("HST", -600),
];

/// The tables of `chrono_tz` have no daylight saving after this year.
const LAST_TABULATED_YEAR: i32 = 2099;

/// The rule by which a place's clocks differ from UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    /// Always so many nanoseconds ahead.
    Fixed(i128),
    /// One of the IANA database's.
    Named(Tz),
}

impl Zone {
    /// Coordinated Universal Time.
    pub const UTC: Self = Self::Fixed(0);

    /// The zone of a session with these settings.
    pub fn of_session(config: &ConfigOptions) -> Result<Self> {
        (config.execution.time_zone.as_deref()).map_or(Ok(Self::UTC), Self::parse)
    }

    /// The zone in which values of `ty` have their days and hours, in a session of this zone.
    pub fn for_type(self, ty: &DataType) -> Self {
        if super::is_instant(ty) {
            self
        } else {
            Self::UTC
        }
    }

    /// A name in any letter case, or an offset such as `+05:30`, which is ahead of UTC.
    pub fn parse(name: &str) -> Result<Self> {
        let zone = match name {
            "UTC" | super::UTC => Some(Self::UTC),
            _ if name.starts_with(['+', '-']) => parse_offset(name).map(Self::Fixed),
            _ => Self::lookup(name).map(|zone| match zone {
                Tz::UTC | Tz::GMT | Tz::Etc__UTC | Tz::Etc__GMT => Self::UTC,
                zone => Self::Named(zone),
            }),
        };
        zone.ok_or_else(|| {
            exec_datafusion_err!("there is no time zone '{name}'; one is 'Europe/Paris'")
        })
    }

    /// The same, or an abbreviation such as `PDT`.
    pub(super) fn parse_abbreviated(name: &str) -> Result<Self> {
        match (ABBREVIATIONS.iter()).find(|(known, _)| known.eq_ignore_ascii_case(name)) {
            Some((_, minutes)) => Ok(Self::Fixed(minutes * MINUTE)),
            None => Self::parse(name),
        }
    }

    /// The zone of the IANA database that has `name`, in any letter case.
    pub fn lookup(name: &str) -> Option<Tz> {
        let any_case = || (TZ_VARIANTS.iter()).find(|zone| zone.name().eq_ignore_ascii_case(name));
        name.parse().ok().or_else(|| any_case().copied())
    }

    /// The nanoseconds by which its clocks are ahead of UTC at `instant`.
    #[inline]
    pub fn offset_at(self, instant: i128) -> i128 {
        match self {
            Self::Fixed(offset) => offset,
            Self::Named(zone) => nanos(zone.offset_from_utc_datetime(&tabulated(instant))),
        }
    }

    /// What its clocks show at `instant`.
    #[inline]
    pub fn local(self, instant: i128) -> i128 {
        instant + self.offset_at(instant)
    }

    /// When its clocks show `local`: the later time of two, or for a time that they skip, when they would have.
    #[inline]
    pub fn instant(self, local: i128) -> i128 {
        local
            - match self {
                Self::Fixed(offset) => offset,
                Self::Named(zone) => match zone.offset_from_local_datetime(&tabulated(local)) {
                    LocalResult::Single(offset) | LocalResult::Ambiguous(_, offset) => {
                        nanos(offset)
                    }
                    LocalResult::None => self.offset_at(local - DAY),
                },
            }
    }

    /// What it is called at `instant`, such as `CEST`.
    pub(super) fn abbreviation(self, instant: i128) -> String {
        match self {
            Self::UTC => "UTC".to_owned(),
            Self::Fixed(offset) => format_offset(offset),
            Self::Named(zone) => (zone.offset_from_utc_datetime(&tabulated(instant))).to_string(),
        }
    }
}

fn nanos(offset: impl Offset) -> i128 {
    i128::from(offset.fix().local_minus_utc()) * SECOND
}

/// `time`, or if it is past the tables, the same day of a year within them that has the same weekdays.
fn tabulated(time: i128) -> NaiveDateTime {
    let seconds = i64::try_from(floor_divide(time, SECOND)).ok();
    let time = seconds.and_then(|seconds| DateTime::from_timestamp(seconds, 0));
    let time = time.unwrap_or_default().naive_utc();
    if time.year() <= LAST_TABULATED_YEAR {
        return time;
    }
    let is_alike = |date: &NaiveDate| {
        date.weekday() == time.weekday() && date.leap_year() == time.date().leap_year()
    };
    let years = LAST_TABULATED_YEAR - 27..=LAST_TABULATED_YEAR;
    let date = (years.filter_map(|year| time.date().with_year(year))).find(is_alike);
    date.map_or(time, |date| date.and_time(time.time()))
}

/// `+5`, `-08`, `+0530`, `+05:30` or `+05:30:15`.
fn parse_offset(text: &str) -> Option<i128> {
    let (sign, digits) = text.split_at_checked(1)?;
    let digits = digits.trim_start();
    if !digits.bytes().all(|b| b.is_ascii_digit() || b == b':') {
        return None;
    }
    let parts: Vec<_> = match digits.len() {
        3 | 4 if !digits.contains(':') => <[_; 2]>::from(digits.split_at(digits.len() - 2)).into(),
        _ => digits.split(':').collect(),
    };
    let mut offset = 0;
    for (place, part) in parts.iter().enumerate() {
        let (unit, limit) = *[(HOUR, 24), (MINUTE, 60), (SECOND, 60)].get(place)?;
        offset += unit * part.parse().ok().filter(|count: &i128| *count < limit)?;
    }
    Some(if sign == "-" { -offset } else { offset })
}

/// `+01`, `+05:30` or `-04:56:02`.
pub(super) fn format_offset(offset: i128) -> String {
    let (sign, size) = (if offset < 0 { '-' } else { '+' }, offset.abs());
    match (size / HOUR, size / MINUTE % 60, size / SECOND % 60) {
        (hours, 0, 0) => format!("{sign}{hours:02}"),
        (hours, minutes, 0) => format!("{sign}{hours:02}:{minutes:02}"),
        (hours, minutes, seconds) => format!("{sign}{hours:02}:{minutes:02}:{seconds:02}"),
    }
}
