//! Points on their way in, and the rules for their names and values.
//!
//! A series is known by its *key*: its metric and its tags in the order of their names, as in `cpu dc=dal host=a`.

use std::fmt;
use std::ops::Range;

/// The latest time that a point may have.
pub const MAX_TIME: i64 = 9_999_999_999_999;

/// The size of the longest key.
const MAX_KEY_BYTES: usize = 4000;

/// The greatest float that is an `i64`.
pub(crate) const MAX_BASE: f64 = 9_223_372_036_854_774_784.0;

/// A kind of name. It is shown as OpenTSDB's word for it.
#[derive(Clone, Copy, Debug)]
pub enum Names {
    /// `metrics`
    Metrics,
    /// `tagk`
    Tags,
    /// `tagv`
    Values,
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["metrics", "tagk", "tagv"][*self as usize])
    }
}

/// What a point holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    /// It stays exact.
    Integer(i64),
    /// A stored one is finite.
    Float(f64),
}

impl Value {
    /// A number as OpenTSDB's clients write it. One with only digits is an integer, and must fit 64 bits.
    pub fn parse(text: &str) -> Option<Self> {
        if text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'-' | b'+'))
        {
            return text.parse().ok().map(Self::Integer);
        }
        text.parse()
            .ok()
            .filter(|float: &f64| float.is_finite())
            .map(Self::Float)
    }

    /// The nearest float, and for an integer what that lacks. Most of those are zero, and take no memory.
    pub(crate) fn split(self) -> (f64, Option<i16>) {
        match self {
            Self::Float(float) => (float, None),
            Self::Integer(integer) => (
                integer as f64,
                Some((integer - base(integer as f64)) as i16),
            ),
        }
    }

    pub(crate) fn join(float: f64, rest: Option<i16>) -> Self {
        rest.map_or(Self::Float(float), |rest| {
            Self::Integer(base(float) + i64::from(rest))
        })
    }
}

fn base(float: f64) -> i64 {
    float.min(MAX_BASE) as i64
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(integer) => write!(f, "{integer}"),
            Self::Float(float) => write!(f, "{float:?}"),
        }
    }
}

/// A point whose series is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PointRow {
    pub series: i32,
    pub time: i64,
    pub value: Value,
}

pub(crate) fn metric_of(key: &str) -> &str {
    key.split_once(' ').map_or(key, |(metric, _)| metric)
}

/// The names and values of the tags in the key of a [`Series`](crate::Series).
pub fn tags_of(key: &str) -> impl Iterator<Item = (&str, &str)> {
    key.split(' ').skip(1).filter_map(|tag| tag.split_once('='))
}

/// The tags of a key as a JSON object. No character that they may have needs an escape.
pub(crate) fn tags_json(key: &str) -> String {
    let tags: Vec<_> = tags_of(key)
        .map(|(name, value)| format!("\"{name}\":\"{value}\""))
        .collect();
    format!("{{{}}}", tags.join(","))
}

/// Points that are written together.
#[derive(Debug)]
pub struct Batch {
    keys: String,
    points: Vec<(Range<usize>, i64, Value)>,
    max_tags: usize,
}

impl Batch {
    pub(crate) fn new(max_tags: usize) -> Self {
        Self {
            keys: String::new(),
            points: Vec::new(),
            max_tags,
        }
    }

    /// Adds a point, and sorts its `tags`. A `timestamp` below 2³² is in seconds, and any other in milliseconds.
    ///
    /// # Errors
    /// With the rule that the point breaks.
    pub fn push(
        &mut self,
        metric: &str,
        tags: &mut [(&str, &str)],
        timestamp: i64,
        value: Value,
    ) -> Result<(), String> {
        if metric.is_empty() {
            return Err("Metric name was empty".to_owned());
        }
        if !(1..=MAX_TIME).contains(&timestamp) {
            return Err("Invalid timestamp".to_owned());
        }
        if tags.is_empty() {
            return Err("Missing tags".to_owned());
        }
        if tags.len() > self.max_tags {
            return Err(format!(
                "Too many tags: {}, and --max-tags is {}",
                tags.len(),
                self.max_tags
            ));
        }
        let len = tags
            .iter()
            .map(|(name, value)| name.len() + value.len() + 2)
            .sum::<usize>()
            + metric.len();
        if len > MAX_KEY_BYTES {
            return Err(format!(
                "The metric and its tags have {len} bytes, and may have {MAX_KEY_BYTES}"
            ));
        }
        check_name("metric name", metric)?;
        tags.sort_unstable();
        for (name, value) in &*tags {
            check_name("tag name", name)?;
            check_name("tag value", value)?;
        }
        let (start, mut last) = (self.keys.len(), ("", ""));
        self.keys.push_str(metric);
        for &tag in &*tags {
            if tag.0 != last.0 {
                self.keys.push(' ');
                self.keys.push_str(tag.0);
                self.keys.push('=');
                self.keys.push_str(tag.1);
            } else if tag.1 != last.1 {
                self.keys.truncate(start);
                return Err(format!(
                    "Duplicate tag: {} is both {} and {}",
                    tag.0, last.1, tag.1
                ));
            }
            last = tag;
        }
        let time = if timestamp < 1 << 32 {
            1000 * timestamp
        } else {
            timestamp
        };
        self.points.push((start..self.keys.len(), time, value));
        Ok(())
    }

    /// The number of points.
    pub fn len(&self) -> usize {
        self.points.len()
    }

    /// Whether it has no points.
    pub fn is_empty(&self) -> bool {
        self.points.is_empty()
    }

    /// Each point's key, time and value.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, i64, Value)> {
        self.points
            .iter()
            .map(|(key, time, value)| (&self.keys[key.clone()], *time, *value))
    }
}

fn check_name(what: &str, name: &str) -> Result<(), String> {
    const IS_PLAIN: [bool; 256] = {
        let (mut table, mut byte) = ([false; 256], 0_u8);
        while byte < 128 {
            table[byte as usize] =
                byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.' | b'/');
            byte += 1;
        }
        table
    };
    if name.is_empty() {
        return Err(format!("Invalid {what}: it is empty"));
    }
    if name.bytes().all(|byte| IS_PLAIN[usize::from(byte)]) {
        return Ok(());
    }
    match name
        .chars()
        .find(|&next| !(next.is_alphanumeric() || "-_./".contains(next)))
    {
        Some(next) => Err(format!(
            "Invalid {what} ({name:?}): illegal character: {}",
            next.escape_debug()
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_integer_survives_its_split() {
        let edges = [0, 1 << 53, 1 << 62, i64::MAX, i64::MIN];
        for integer in edges
            .into_iter()
            .flat_map(|edge| (-1100..1100).map(move |step| edge.saturating_add(step)))
        {
            let (float, rest) = Value::Integer(integer).split();
            assert_eq!(
                (float, Value::join(float, rest)),
                (integer as f64, Value::Integer(integer))
            );
        }
    }
}
