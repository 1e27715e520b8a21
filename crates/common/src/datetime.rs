//! A date and time that has been read from text, by the file readers or by `strptime`.

use chrono::format::{Parsed, StrftimeItems, parse};
use chrono::{NaiveTime, Timelike};

/// The finest resolution of a time.
pub const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// A date, perhaps with a time of day.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DateTime {
    /// The days since 1970 if the day comes before the month, and if it comes after. At least one is there.
    pub days: [Option<i32>; 2],
    /// Whether it has points, with which the day comes first unless something says otherwise.
    pub is_dotted: bool,
    /// The time of day, since midnight.
    pub nanos: Option<i64>,
    /// The seconds by which the clock is ahead of UTC.
    pub offset: Option<i32>,
}

impl DateTime {
    /// `cell` in a `strftime` format. A missing year is 1900, a month or day the first, and a minute zero.
    pub fn with_format(cell: &str, format: &str) -> Option<Self> {
        let read = |format: &str| {
            let mut parsed = Parsed::new();
            parse(&mut parsed, cell, StrftimeItems::new(format)).ok()?;
            Some(parsed)
        };
        // chrono takes any number of digits only after a point.
        let mut parsed = read(format).or_else(|| read(&format.replace("%6f", "%3f")))?;
        if let Some(seconds) = parsed.timestamp() {
            let time = chrono::DateTime::from_timestamp(seconds, parsed.nanosecond().unwrap_or(0))?;
            return Some(Self {
                days: [Some(time.date_naive().to_epoch_days()); 2],
                is_dotted: false,
                nanos: Some(since_midnight(time.time())),
                offset: None,
            });
        }
        // chrono starts a century of two digits a year later than POSIX.
        if parsed.year_mod_100() == Some(69) && parsed.year().is_none() {
            let _ = parsed.set_year_div_100(19);
        }
        let years = [
            parsed.year(),
            parsed.year_mod_100(),
            parsed.isoyear(),
            parsed.isoyear_mod_100(),
        ];
        if years == [None; 4] {
            parsed.set_year(1900).ok()?;
        }
        // Setting a field that has a value changes nothing.
        let date = parsed.to_naive_date().or_else(|_| {
            let _ = (parsed.set_month(1), parsed.set_day(1));
            parsed.to_naive_date()
        });
        let _ = (parsed.set_minute(0), parsed.set_ampm(false));
        let time = parsed.hour_mod_12().map(|_| parsed.to_naive_time());
        Some(Self {
            days: [Some(date.ok()?.to_epoch_days()); 2],
            is_dotted: false,
            nanos: time.transpose().ok()?.map(since_midnight),
            offset: parsed.offset(),
        })
    }

    /// The days since 1970, unless the order of day and month is needed and unknown.
    #[inline]
    pub fn day(self, day_first: Option<bool>) -> Option<i32> {
        match (day_first, self.days) {
            (Some(day_first), days) => days[usize::from(!day_first)],
            (None, [Some(a), Some(b)]) if a != b && !self.is_dotted => None,
            (None, [a, b]) => a.or(b),
        }
    }

    /// The ticks since 1970 in UTC, of which a second has `per_second`, if they fit.
    #[inline]
    pub fn ticks(self, day_first: Option<bool>, per_second: i64) -> Option<i64> {
        let days = self.day(day_first)?;
        let seconds = i64::from(days) * 86_400 - i64::from(self.offset.unwrap_or(0));
        let within = self.nanos.unwrap_or(0) / (NANOS_PER_SECOND / per_second);
        seconds.checked_mul(per_second)?.checked_add(within)
    }
}

/// The nanoseconds from midnight to `time`.
#[inline]
pub fn since_midnight(time: NaiveTime) -> i64 {
    i64::from(time.num_seconds_from_midnight()) * NANOS_PER_SECOND + i64::from(time.nanosecond())
}
