//! The buckets of time that a downsample has.

use chrono::{DateTime, Datelike, Days, Months, NaiveDateTime, NaiveTime, TimeDelta, TimeZone};
use chrono_tz::Tz;

use crate::{DAY, Error, HOUR, Result};

/// The most uneven buckets, and the most rows of a table from times to those.
const MAX_UNEVEN: i64 = 250_000;
const MAX_SLOTS: i64 = 1 << 22;

/// Longer than all time that a point may have, and safe to add to any.
const MAX_WIDTH: i64 = 1 << 50;

/// A unit of time. Outside the calendar a month has 30 days, and a year 365.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Unit {
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Year,
}

impl Unit {
    /// The length of `count` of it, in milliseconds, or of more than any range has.
    pub fn times(self, count: u64) -> i64 {
        let one = [1, 1000, 60_000, HOUR, DAY, 7 * DAY, 30 * DAY, 365 * DAY][self as usize];
        count.saturating_mul(one as u64).min(MAX_WIDTH as u64) as i64
    }
}

/// The width of a bucket.
#[derive(Clone, Copy, Debug)]
pub enum Interval {
    /// There is one, from the query's start to its end.
    All,
    /// So many units, counted from 1970.
    Fixed(u64, Unit),
    /// So many on the calendar, counted from the start of the day, week or year in which the query starts.
    Calendar(u64, Unit),
}

#[derive(Debug)]
pub(super) enum TimeBuckets {
    /// From `first` to `end`, which is no bucket's.
    Even { first: i64, width: i64, end: i64 },
    /// The start of each, and the end of the last.
    Uneven(Vec<i64>),
}

impl TimeBuckets {
    /// Those that have the times from the first of `covered` to the last, for a query of `asked`.
    pub fn new(interval: Interval, asked: [i64; 2], covered: [i64; 2], zone: Tz) -> Result<Self> {
        let even = |origin: i64, width: i64| {
            let [first, last] = covered.map(|time| time - (time - origin).rem_euclid(width));
            Self::Even {
                first,
                width,
                end: last + width,
            }
        };
        let (count, unit) = match interval {
            Interval::All => {
                return Ok(Self::Even {
                    first: asked[0],
                    width: asked[1] - asked[0] + 1,
                    end: asked[1] + 1,
                });
            }
            Interval::Fixed(0, _) | Interval::Calendar(0, _) => {
                return Err(Error::Invalid("Zero or negative duration".to_owned()));
            }
            Interval::Fixed(count, unit) => return Ok(even(0, unit.times(count))),
            Interval::Calendar(count, unit) => (count, unit),
        };
        let day = DateTime::from_timestamp_millis(asked[0])
            .unwrap_or_default()
            .with_timezone(&zone)
            .date_naive();
        let anchor = match unit {
            Unit::Week => day - Days::new(day.weekday().num_days_from_sunday().into()),
            Unit::Day | Unit::Month | Unit::Year => day - Days::new(day.ordinal0().into()),
            _ => day,
        };
        let (anchor, width) = (anchor.and_time(NaiveTime::MIN), unit.times(count));
        let too_long = || Error::Invalid("The interval is too long for the calendar".to_owned());
        if width <= HOUR {
            return Ok(even(instant(anchor, zone).ok_or_else(too_long)?, width));
        }
        let edge = |number: i64| {
            let months = |each: u64| {
                u32::try_from(count.checked_mul(each * number.unsigned_abs())?)
                    .ok()
                    .map(Months::new)
            };
            let local = match unit {
                Unit::Month | Unit::Year => {
                    let months = months(if unit == Unit::Year { 12 } else { 1 })?;
                    if number < 0 {
                        anchor.checked_sub_months(months)
                    } else {
                        anchor.checked_add_months(months)
                    }
                }
                _ => anchor
                    .checked_add_signed(TimeDelta::try_milliseconds(width.checked_mul(number)?)?),
            };
            instant(local?, zone)
        };
        if (covered[1] - covered[0]) / width > MAX_UNEVEN {
            return Err(Error::Limit(format!(
                "There may be at most {MAX_UNEVEN} calendar buckets; ask for less"
            )));
        }
        let mut edges = Vec::new();
        for number in -1.. {
            let edge = edge(number).ok_or_else(too_long)?;
            if edge <= covered[0] {
                edges.clear();
            }
            if edges.last().is_none_or(|&last| last < edge) {
                edges.push(edge);
            }
            if edge > covered[1] {
                break;
            }
        }
        Ok(Self::Uneven(edges))
    }

    /// The first time that they have, and the last.
    pub fn times(&self) -> [i64; 2] {
        match self {
            Self::Even { first, end, .. } => [*first, end - 1],
            Self::Uneven(edges) => [edges[0], edges[edges.len() - 1] - 1],
        }
    }

    /// The starts of those that do not start before `time`, unless there are more than `most`.
    pub fn labels_from(&self, time: i64, most: usize) -> Option<Vec<i64>> {
        let labels: Vec<i64> = match self {
            Self::Even { first, width, end } if (end - first) / width > most as i64 + 1 => {
                return None;
            }
            Self::Even { first, width, end } => (*first..*end).step_by(*width as usize).collect(),
            Self::Uneven(edges) => edges[..edges.len() - 1].to_vec(),
        };
        Some(
            labels
                .into_iter()
                .filter(|&label| label >= time)
                .collect::<Vec<_>>(),
        )
        .filter(|labels| labels.len() <= most)
    }

    /// The width of slots that no edge cuts, and for uneven buckets the start of each slot's.
    pub fn slots(&self) -> Result<(i64, Option<Vec<i64>>)> {
        let edges = match self {
            Self::Even { width, .. } => return Ok((*width, None)),
            Self::Uneven(edges) => edges,
        };
        let width = edges
            .windows(2)
            .fold(0, |width, pair| common_divisor(width, pair[1] - pair[0]));
        if (edges[edges.len() - 1] - edges[0]) / width > MAX_SLOTS {
            return Err(Error::Limit(
                "The range is too long for calendar buckets in this time zone".to_owned(),
            ));
        }
        let slots = edges
            .windows(2)
            .flat_map(|pair| std::iter::repeat_n(pair[0], ((pair[1] - pair[0]) / width) as usize));
        Ok((width, Some(slots.collect())))
    }
}

fn common_divisor(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

/// When the clocks of `zone` first show `local` or, if they skip it, have passed it.
fn instant(local: NaiveDateTime, zone: Tz) -> Option<i64> {
    let shown = |quarters: i64| {
        zone.from_local_datetime(&local.checked_add_signed(TimeDelta::minutes(15 * quarters))?)
            .earliest()
    };
    (0..100).find_map(shown).map(|time| time.timestamp_millis())
}
