//! Intervals as text: PostgreSQL's and ISO 8601's forms in, and the style `postgres` out.

use std::fmt::Write;

use datafusion::arrow::datatypes::IntervalMonthDayNano;
use datafusion::common::{Result, exec_datafusion_err};

use super::Field;
use super::calendar::{DAY, HOUR, MINUTE, SECOND};
use super::text::{Cursor, round_to_micros, write_clock};
use super::values::{interval, parts};

/// An amount is read in billionths of its unit, so one of seconds is its nanoseconds.
const ONE: i128 = SECOND;

#[derive(Default)]
struct Sum {
    months: i128,
    days: i128,
    nanos: i128,
}

impl Sum {
    /// A fraction of a year is rounded to months. That of a month becomes days, and that of a day a time.
    fn add(&mut self, amount: i128, unit: Field) -> Option<()> {
        match (unit, unit.months(), unit.nanos()) {
            (Field::Month, ..) => {
                self.months += amount / ONE;
                self.add(amount % ONE * 30, Field::Day)?;
            }
            (_, Some(months), _) => {
                self.months += (amount * months + amount.signum() * ONE / 2) / ONE
            }
            (Field::Week, ..) => self.add(amount * 7, Field::Day)?,
            (Field::Day, ..) => {
                self.days += amount / ONE;
                self.nanos += round_to_micros(amount % ONE * (DAY / ONE));
            }
            (Field::Nanosecond, ..) => self.nanos += amount / ONE,
            (_, _, nanos) => self.nanos += round_to_micros(amount.checked_mul(nanos?)? / ONE),
        }
        Some(())
    }
}

fn sign(cursor: &mut Cursor<'_>) -> i128 {
    let is_negative = !cursor.skip("+") && cursor.skip("-");
    cursor.skip_spaces();
    if is_negative { -1 } else { 1 }
}

fn amount(cursor: &mut Cursor<'_>) -> Option<i128> {
    let whole = match cursor.0.starts_with('.') {
        true => 0,
        false => cursor.number(usize::MAX)?,
    };
    Some(whole * ONE + cursor.fraction())
}

/// What follows the `P` of `P1Y2M3DT4H5M6S`.
fn iso(mut cursor: Cursor<'_>) -> Option<Sum> {
    use Field as F;
    let mut sum = Sum::default();
    let mut units: &[_] = &[
        ("Y", F::Year),
        ("M", F::Month),
        ("W", F::Week),
        ("D", F::Day),
    ];
    loop {
        if cursor.skip("T") {
            units = &[("H", F::Hour), ("M", F::Minute), ("S", F::Second)];
        }
        let amount = sign(&mut cursor) * amount(&mut cursor)?;
        sum.add(
            amount,
            units.iter().find(|(letter, _)| cursor.skip(letter))?.1,
        )?;
        if cursor.0.is_empty() {
            return Some(sum);
        }
    }
}

/// Amounts with their units, `1-2` for years and months, and `4:05:06`, perhaps followed by `ago`.
fn verbose(mut cursor: Cursor<'_>, last_unit: Field) -> Option<Sum> {
    let mut sum = Sum::default();
    cursor.skip("@");
    loop {
        cursor.skip_spaces();
        let (sign, size) = (sign(&mut cursor), amount(&mut cursor)?);
        if cursor.skip(":") {
            let second = amount(&mut cursor).filter(|&count| count < 60 * ONE)?;
            let clock = match cursor.skip(":") {
                true => {
                    let seconds = amount(&mut cursor).filter(|&count| count < 61 * ONE)?;
                    size / ONE * HOUR + second / ONE * MINUTE + seconds
                }
                // With a fraction, two numbers are minutes and seconds.
                false if second % ONE != 0 => size / ONE * MINUTE + second,
                false => size / ONE * HOUR + second / ONE * MINUTE,
            };
            sum.nanos += sign * round_to_micros((size % ONE == 0).then_some(clock)?);
        } else if size % ONE == 0 && cursor.skip("-") {
            sum.months +=
                sign * (size / ONE * 12 + cursor.number(2).filter(|&count| count < 12)?);
        } else {
            cursor.skip_spaces();
            let next = cursor.0.split(' ').next().unwrap_or_default();
            let unit = match cursor.take_while(usize::MAX, u8::is_ascii_alphabetic) {
                "" if next.is_empty() => last_unit,
                "" if next.contains(':') => Field::Day,
                name => Field::parse(name).ok()?,
            };
            sum.add(sign * size, unit)?;
        }
        cursor.0 = cursor.0.trim_start_matches([' ', ',']);
        if cursor.0.eq_ignore_ascii_case("ago") {
            return Some(Sum {
                months: -sum.months,
                days: -sum.days,
                nanos: -sum.nanos,
            });
        }
        if cursor.0.is_empty() {
            return Some(sum);
        }
    }
}

/// The interval that `text` names. A `last_field`, as in `INTERVAL '90' MINUTE`, is the unit of a bare number, and
/// anything finer is dropped.
pub fn parse_interval(text: &str, last_field: Option<Field>) -> Result<IntervalMonthDayNano> {
    let (mut cursor, last) = (Cursor(text.trim()), last_field.unwrap_or(Field::Second));
    let sum = match cursor.skip("P") {
        true => iso(cursor),
        false => verbose(cursor, last),
    };
    let Sum {
        months,
        days,
        nanos,
    } = sum.ok_or_else(|| {
        exec_datafusion_err!("'{text}' is no valid interval; one is '2 days 03:30:00'")
    })?;
    match last {
        Field::Year => interval(months / 12 * 12, 0, 0),
        Field::Month => interval(months, 0, 0),
        Field::Day => interval(months, days, 0),
        Field::Hour => interval(months, days, nanos / HOUR * HOUR),
        Field::Minute => interval(months, days, nanos / MINUTE * MINUTE),
        _ => interval(months, days, nanos),
    }
}

/// Appends `value` as text. A part that follows a negative one has its sign, even if that is a plus.
pub fn write_interval(value: IntervalMonthDayNano, out: &mut String) {
    let ([months, days, nanos], mut before) = (parts(value), None);
    let lead = |before: Option<i128>, count: i128| match before {
        None => "",
        Some(..0) if count > 0 => " +",
        Some(_) => " ",
    };
    for (count, unit) in [(months / 12, "year"), (months % 12, "mon"), (days, "day")] {
        if count != 0 {
            let plural = if count == 1 { "" } else { "s" };
            let _ = write!(out, "{}{count} {unit}{plural}", lead(before, count));
            before = Some(count);
        }
    }
    if nanos != 0 || before.is_none() {
        out.push_str(lead(before, nanos));
        out.extend((nanos < 0).then_some('-'));
        write_clock(nanos.abs(), out);
    }
}
