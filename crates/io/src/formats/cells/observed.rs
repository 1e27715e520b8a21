//! What cells show about their column's type. It is a set of flags that only grows, so the order of rows does not
//! matter.

use std::ops::{BitOr, BitOrAssign};

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use manylane_common::datetime::DateTime;
use serde::{Deserialize, Serialize};

use super::datetime::{read_datetime, time_of_day};
use super::digits::DoubleFit;
use super::lookalike::{Amount, is_like_date};
use super::number::DecimalMark;
use super::plain::{Digits, EXACT_DIGITS, INTEGER_DIGITS, with_digits, with_exponent};
use super::{boolean, is_null_word, number, plain};
use crate::formats::options::ReadOptions;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct ObservedTypes(u128);

macro_rules! flags {
    ($($(#[$doc:meta])* $name:ident = $bit:literal,)*) => {
        impl ObservedTypes { $($(#[$doc])* pub(crate) const $name: Self = Self(1 << $bit);)* }
    };
}

flags! {
    TEXT = 0,
    /// Digits that are no quantity, such as `007`.
    CODE = 1,
    BOOLEAN = 2,
    NUMBER = 3,
    DATE = 4,
    TIME = 5,
    NULL_WORD = 6,
    /// NaN or an infinity.
    SPECIAL = 7,
    NOT_POINT = 8,
    NOT_COMMA = 9,
    POINT_FRACTION = 10,
    COMMA_FRACTION = 11,
    HAS_POINT = 12,
    HAS_COMMA = 13,
    /// Beyond 64 bits.
    WIDE = 14,
    /// It has so many digits, or such an exponent, that [`DoubleFit`](super::digits::DoubleFit) must look at it.
    LONG = 15,
    NOT_DAY_FIRST = 16,
    NOT_MONTH_FIRST = 17,
    /// It has two readings.
    EITHER = 18,
    CLOCK = 19,
    ZONED = 20,
    UNZONED = 21,
    NANOS = 22,
    /// A date that a timestamp in nanoseconds cannot hold.
    FAR = 23,
    /// A double would change a value.
    NOT_DOUBLE = 24,
    /// Text that looks like an amount or a date.
    LOOKALIKE = 25,
    LIKE_DATE = 26,
    /// A boolean other than `f`, which alone may as well be a word.
    NOT_F = 27,
    /// A code such as `100e3`.
    LIKE_EXPONENT = 28,
}

/// From these bits on, there is one for each count of digits before the point, and one for each count after it.
const WHOLE_BITS: u32 = 32;
const SCALE_BITS: u32 = 80;

/// The days that nanoseconds since 1970 reach in either direction.
const NANOS_DAYS: i32 = 106_750;

const MAX_DIGITS: u8 = 38;

/// With so many digits, a plus starts a telephone number.
const TELEPHONE_DIGITS: usize = 8;

impl BitOr for ObservedTypes {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for ObservedTypes {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl ObservedTypes {
    pub(crate) const NONE: Self = Self(0);

    pub(crate) fn has(self, any: Self) -> bool {
        self.0 & any.0 != 0
    }

    fn only_if(self, holds: bool) -> Self {
        Self(if holds { self.0 } else { 0 })
    }

    /// A number with so many digits before its point and after it.
    #[inline(always)]
    fn digits(whole: usize, scale: usize) -> Self {
        let bit = |count: usize| u128::from(1_u64 << count.min(usize::from(MAX_DIGITS) + 1));
        Self(bit(whole) << WHOLE_BITS | bit(scale) << SCALE_BITS)
    }

    /// The set of such counts from the bit `start` on.
    fn counts(self, start: u32) -> u64 {
        (self.0 >> start) as u64 & ((1 << (SCALE_BITS - WHOLE_BITS)) - 1)
    }

    pub(crate) fn has_many_scales(self) -> bool {
        self.counts(SCALE_BITS).count_ones() > 1
    }

    pub(crate) fn with_fit(self, fit: DoubleFit) -> Self {
        self | Self::NOT_DOUBLE.only_if(!fit.holds())
    }

    /// The same as if every fraction came after a point and every date had one reading, so that files can be united.
    pub(crate) fn respelled(self, mark: DecimalMark) -> Self {
        let spelling = Self::NOT_POINT | Self::POINT_FRACTION | Self::NOT_DAY_FIRST;
        let fraction = match mark {
            DecimalMark::Point => Self::POINT_FRACTION,
            DecimalMark::Comma => Self::COMMA_FRACTION,
        };
        Self(self.0 & !spelling.0)
            | Self::POINT_FRACTION.only_if(self.has(fraction))
            | Self::TEXT.only_if(self.data_type(mark) == DataType::Utf8View)
    }

    /// Whether the cells are all booleans, all numbers, all dates or all times.
    pub(crate) fn is_typed(self) -> bool {
        let class = self.class();
        class.0.is_power_of_two() && !class.has(Self::TEXT | Self::CODE)
    }

    pub(crate) fn class(self) -> Self {
        let classes =
            Self::TEXT | Self::CODE | Self::BOOLEAN | Self::NUMBER | Self::DATE | Self::TIME;
        Self(self.0 & classes.0) | Self::NUMBER.only_if(self.has(Self::SPECIAL))
    }

    /// Of a cell that is not empty. `rest` is the text from its start on.
    #[inline(always)]
    pub(crate) fn of(cell: &str, rest: &[u8], options: &ReadOptions) -> Self {
        match options.date_formats.is_empty() {
            true if let Some(observed) = with_digits(cell, rest, Self::of_digits) => observed,
            true if let Some(datetime) = plain::datetime(cell) => Self::of_datetime(datetime),
            true if let Some(observed) = with_exponent(cell, rest, Self::of_scientific) => observed,
            _ => Self::of_any(cell, options),
        }
    }

    fn of_any(cell: &str, options: &ReadOptions) -> Self {
        let formatted = |format: &String| DateTime::with_format(cell, format);
        if let Some(datetime) = options.date_formats.iter().find_map(formatted) {
            return Self::of_datetime(datetime);
        }
        match cell.trim_ascii() {
            "" => Self::NULL_WORD,
            cell if is_null_word(cell) => Self::NULL_WORD,
            cell if boolean(cell).is_some() => Self::BOOLEAN | Self::NOT_F.only_if(cell != "f"),
            cell if let Some(datetime) = read_datetime(cell) => Self::of_datetime(datetime),
            cell if number::special(cell).is_some() => Self::SPECIAL,
            cell if time_of_day(cell).is_some() => Self::TIME,
            cell => Self::of_number(cell).or_lookalike(cell),
        }
    }

    fn or_lookalike(self, cell: &str) -> Self {
        match self == Self::TEXT
            && cell.len() <= 64
            && cell.contains(|it: char| it.is_ascii_digit())
        {
            true if is_like_date(cell) => self | Self::LOOKALIKE | Self::LIKE_DATE,
            true if Amount::of(cell).is_some() => self | Self::LOOKALIKE,
            _ => self,
        }
    }

    #[inline(always)]
    fn of_digits(digits: Digits<'_>) -> Option<Self> {
        let (whole, has_zero) = (digits.whole, digits.starts_with_zero());
        let number = Self::NUMBER
            | Self::digits(whole, digits.fraction)
            | Self::LONG.only_if(whole + digits.fraction > EXACT_DIGITS);
        let of_fraction = number | Self::HAS_POINT | Self::POINT_FRACTION;
        match digits.fraction {
            _ if has_zero & (whole > 1) => None,
            0 => (whole <= INTEGER_DIGITS).then_some(number),
            // The point may separate thousands.
            3 if (1..=3).contains(&whole) && !has_zero => {
                Some(of_fraction | Self::EITHER | Self::digits(whole + 3, 0))
            }
            _ => Some(of_fraction | Self::NOT_COMMA),
        }
    }

    #[inline]
    fn of_scientific(digits: Digits<'_>, power: i32) -> Option<Self> {
        let number = Self::NUMBER | Self::HAS_POINT | Self::POINT_FRACTION | Self::NOT_COMMA;
        // With these counts of decimals, a decimal comma gives a reading too.
        (![0, 3].contains(&digits.fraction))
            .then(|| number | Self::moved_digits(1, digits.fraction, power))
    }

    /// A number with so many digits before its point and after it, times ten to the `power`.
    #[inline]
    fn moved_digits(whole: usize, decimals: usize, power: i32) -> Self {
        let moved = |count: usize, by: i32| count.saturating_add_signed(by as isize);
        Self::digits(moved(whole, power), moved(decimals, -power))
            | Self::LONG.only_if(whole + decimals > EXACT_DIGITS || power.abs() > 280)
    }

    pub(crate) fn of_number(cell: &str) -> Self {
        let (mut observed, mut plain) = (Self::NONE, String::new());
        let marks = [
            (DecimalMark::Point, Self::NOT_POINT, Self::POINT_FRACTION),
            (DecimalMark::Comma, Self::NOT_COMMA, Self::COMMA_FRACTION),
        ];
        for (mark, refuted, fraction) in marks {
            let read = number::read(cell, mark, &mut plain);
            if let Some(read) = &read {
                observed |=
                    Self::moved_digits(read.digits, read.decimals, read.exponent.unwrap_or(0));
            }
            observed |= match read {
                None => refuted,
                Some(read) if read.is_code => {
                    return Self::CODE | Self::LIKE_EXPONENT.only_if(read.exponent.is_some());
                }
                Some(read) if !read.is_whole => fraction,
                Some(read) if cell.starts_with('+') && read.digits >= TELEPHONE_DIGITS => {
                    return Self::CODE;
                }
                Some(_) => Self::WIDE.only_if(plain.parse::<i64>().is_err()),
            };
        }
        if observed.has(Self::NOT_POINT) && observed.has(Self::NOT_COMMA) {
            return Self::TEXT;
        }
        observed
            | Self::NUMBER
            | Self::HAS_POINT.only_if(cell.contains('.'))
            | Self::HAS_COMMA.only_if(cell.contains(','))
            | Self::EITHER
                .only_if(observed.has(Self::POINT_FRACTION) != observed.has(Self::COMMA_FRACTION))
                .only_if(!observed.has(Self::NOT_POINT | Self::NOT_COMMA))
    }

    /// Of a JSON number, which has one spelling and is never a code.
    #[inline]
    pub(crate) fn of_json_number(text: &str) -> Self {
        let of_digits = |digits: Digits<'_>| {
            let is_long = digits.whole + digits.fraction > EXACT_DIGITS;
            let observed =
                Self::digits(digits.whole, digits.fraction) | Self::LONG.only_if(is_long);
            (digits.fraction > 0 || digits.whole <= INTEGER_DIGITS).then_some(
                observed | Self::NUMBER | Self::POINT_FRACTION.only_if(digits.fraction > 0),
            )
        };
        with_digits(text, text.as_bytes(), of_digits)
            .or_else(|| with_exponent(text, text.as_bytes(), Self::of_scientific))
            .unwrap_or_else(|| {
                let signed = text
                    .replace('E', "e")
                    .replace('e', "e+")
                    .replace("++", "+")
                    .replace("+-", "-");
                match number::special(text) {
                    Some(_) => Self::NUMBER | Self::SPECIAL,
                    None => Self::of_number(&signed),
                }
            })
    }

    /// Of a JSON string, which is a date only if its year comes first.
    pub(crate) fn of_string(text: &str) -> Self {
        let datetime = (text.as_bytes().get(4) == Some(&b'-')).then(|| read_datetime(text));
        datetime.flatten().map_or(Self::TEXT, Self::of_datetime)
    }

    fn of_datetime(datetime: DateTime) -> Self {
        let (days, nanos) = (datetime.days, datetime.nanos);
        Self::DATE
            | Self::NOT_DAY_FIRST.only_if(days[0].is_none())
            | Self::NOT_MONTH_FIRST.only_if(days[1].is_none())
            | Self::EITHER
                .only_if(matches!(days, [Some(a), Some(b)] if a != b && !datetime.is_dotted))
            | Self::FAR.only_if(
                days[0]
                    .or(days[1])
                    .is_some_and(|day| day.abs() > NANOS_DAYS),
            )
            | Self::CLOCK.only_if(nanos.is_some())
            | Self::ZONED.only_if(datetime.offset.is_some())
            | Self::UNZONED.only_if(datetime.offset.is_none())
            | Self::NANOS.only_if(nanos.is_some_and(|nanos| nanos % 1000 != 0))
    }

    /// The type that holds all the cells, if their fractions come after `mark`. Without values it is `Null`.
    pub(crate) fn data_type(self, mark: DecimalMark) -> DataType {
        let (refuted, fraction) = match mark {
            DecimalMark::Point => (Self::NOT_POINT, Self::POINT_FRACTION),
            DecimalMark::Comma => (Self::NOT_COMMA, Self::COMMA_FRACTION),
        };
        let both = |a, b| self.has(a) && self.has(b);
        let [whole, scale] =
            [WHOLE_BITS, SCALE_BITS].map(|start| self.counts(start).max(1).ilog2());
        let decimal = match whole + scale <= MAX_DIGITS.into() && !self.has(Self::SPECIAL) {
            true => {
                DataType::Decimal128(MAX_DIGITS, if self.has(fraction) { scale as i8 } else { 0 })
            }
            false => DataType::Utf8View,
        };
        match self.class() {
            Self::NONE => DataType::Null,
            Self::BOOLEAN => DataType::Boolean,
            Self::TIME => DataType::Time64(TimeUnit::Nanosecond),
            Self::NUMBER if self.has(refuted) => DataType::Utf8View,
            Self::NUMBER if both(fraction | Self::SPECIAL, Self::NOT_DOUBLE) => decimal,
            Self::NUMBER if self.has(fraction | Self::SPECIAL) => DataType::Float64,
            Self::NUMBER if self.has(Self::WIDE) => decimal,
            Self::NUMBER => DataType::Int64,
            Self::DATE if both(Self::NOT_DAY_FIRST, Self::NOT_MONTH_FIRST) => DataType::Utf8View,
            Self::DATE if both(Self::ZONED, Self::UNZONED) => DataType::Utf8View,
            Self::DATE if both(Self::NANOS, Self::FAR) => DataType::Utf8View,
            Self::DATE if self.has(Self::CLOCK) => DataType::Timestamp(
                match self.has(Self::NANOS) {
                    true => TimeUnit::Nanosecond,
                    false => TimeUnit::Microsecond,
                },
                self.has(Self::ZONED).then(|| "+00:00".into()),
            ),
            Self::DATE => DataType::Date32,
            _ => DataType::Utf8View,
        }
    }
}
