//! The Gregorian calendar as kernel code, for days before 1970 too.

use manylane_kernel::BinaryOp::{Add, Div, Min, Mul, Rem, Sub};
use manylane_kernel::{BinaryOp, CompareOp, Type, Value};

use super::Lowerer;

pub(super) const SECONDS_PER_DAY: i128 = 86_400;

/// The days since 1970 that Arrow's calendar covers: the years -262143 to 262142.
pub(super) const CALENDAR_DAYS: (i128, i128) = (-96_465_292, 95_026_236);

/// Months and days are counted from March of this year. It lies a whole number of 400-year cycles
/// back and before the calendar, so the counts are positive `U32`s, and leap days end the years.
pub(super) const FIRST_YEAR: i128 = -280_000;
const DAYS_TO_1970: i128 = 719_468 - FIRST_YEAR / 400 * 146_097;
const CALENDAR_MONTHS: (i128, i128) = (
    12 * (-262_143 - FIRST_YEAR) - 2,
    12 * (262_142 - FIRST_YEAR) + 9,
);

/// A time as two `I64`s, which no step within the calendar overflows.
#[derive(Clone, Copy, Debug)]
pub(super) struct DayAndTime {
    /// Since 1970.
    pub days: Value,
    /// Since midnight, of which a day has `per_day`.
    pub ticks: Value,
    pub per_day: i128,
}

impl Lowerer {
    /// `a` through each operation in turn, with its constant.
    pub(super) fn chain(&mut self, a: Value, steps: &[(BinaryOp, i128)]) -> Value {
        (steps.iter()).fold(a, |a, &(op, constant)| self.b.binary_with(op, a, constant))
    }

    /// The quotient, rounded down, and the remainder of a signed `a` by a positive divisor.
    pub(super) fn floor_divide(&mut self, a: Value, divisor: i128) -> (Value, Value) {
        // Inverting a negative number's bits before and after makes the division an unsigned one.
        let ty = self.b.ty(a);
        let sign = self.b.binary_with(BinaryOp::Shr, a, (ty.bits() - 1).into());
        let size = self.b.binary(BinaryOp::Xor, a, sign);
        let size = self.b.bitcast(size, ty.unsigned());
        let quotient = self.b.binary_with(Div, size, divisor);
        let quotient = self.b.bitcast(quotient, ty);
        let quotient = self.b.binary(BinaryOp::Xor, quotient, sign);
        let product = self.b.binary_with(Mul, quotient, divisor);
        (quotient, self.b.binary(Sub, a, product))
    }

    /// The time that is `ticks` after the start of 1970.
    pub(super) fn day_and_time(&mut self, ticks: Value, per_day: i128) -> DayAndTime {
        let ticks = self.b.convert(ticks, Type::I64);
        let (days, ticks) = self.floor_divide(ticks, per_day);
        DayAndTime {
            days,
            ticks,
            per_day,
        }
    }

    /// The ticks from the start of 1970 to `at`, and whether they fit an `I64`.
    pub(super) fn ticks(&mut self, at: DayAndTime) -> (Value, Value) {
        let whole = self.b.binary_with(Mul, at.days, at.per_day);
        let ticks = self.b.binary(Add, whole, at.ticks);
        // Within a day of either end, a sum that has wrapped has the wrong sign.
        let (least, greatest) = Type::I64.range();
        let days = (least.div_euclid(at.per_day), greatest / at.per_day);
        let is_near = self.within(at.days, days);
        let signs = self.b.binary(BinaryOp::Xor, ticks, at.days);
        let has_wrapped = self.b.compare_with(CompareOp::Lt, signs, 0);
        (ticks, self.and_not(is_near, has_wrapped))
    }

    /// `at`, so many `ticks` later.
    pub(super) fn later(&mut self, at: DayAndTime, ticks: i128) -> DayAndTime {
        let days = self
            .b
            .binary_with(Add, at.days, ticks.div_euclid(at.per_day));
        if ticks % at.per_day == 0 {
            return DayAndTime { days, ..at };
        }
        let ticks = self
            .b
            .binary_with(Add, at.ticks, ticks.rem_euclid(at.per_day));
        let is_same_day = self.b.compare_with(CompareOp::Lt, ticks, at.per_day);
        let next_day = self.b.binary_with(Add, days, 1);
        let next_ticks = self.b.binary_with(Sub, ticks, at.per_day);
        DayAndTime {
            days: self.b.select(is_same_day, days, next_day),
            ticks: self.b.select(is_same_day, ticks, next_ticks),
            ..at
        }
    }

    /// The month of a day in the calendar, and the days before it in that month, as `U32`s.
    pub(super) fn month_and_day(&mut self, days: Value) -> (Value, Value) {
        let days = self.b.convert(days, Type::U32);
        // In quarter days, a century and a year have whole lengths.
        let quarters = self.chain(days, &[(Add, DAYS_TO_1970), (Mul, 4), (Add, 3)]);
        let centuries = self.chain(quarters, &[(Div, 146_097), (Mul, 1200)]);
        let in_century = self.chain(quarters, &[(Rem, 146_097), (BinaryOp::Or, 3)]);
        let years = self.chain(in_century, &[(Div, 1461), (Mul, 12)]);
        // Five months from March on have 153 days.
        let fifths = self.chain(in_century, &[(Rem, 1461), (Div, 4), (Mul, 5), (Add, 2)]);
        let months = self.b.binary_with(Div, fifths, 153);
        let months = self.b.binary(Add, months, years);
        let months = self.b.binary(Add, months, centuries);
        (months, self.chain(fifths, &[(Rem, 153), (Div, 5)]))
    }

    /// The first day of `month`, as an `I64`.
    pub(super) fn first_day(&mut self, month: Value) -> Value {
        let year = self.b.binary_with(Div, month, 12);
        let mut days = self.chain(month, &[(Rem, 12), (Mul, 153), (Add, 2), (Div, 5)]);
        let plain = self.b.binary_with(Mul, year, 365);
        days = self.b.binary(Add, days, plain);
        for (op, years) in [(Add, 4), (Sub, 100), (Add, 400)] {
            let leaps = self.b.binary_with(Div, year, years);
            days = self.b.binary(op, days, leaps);
        }
        let days = self.b.convert(days, Type::I64);
        self.b.binary_with(Sub, days, DAYS_TO_1970)
    }

    /// The first day of the span of so many `months`, counted from January, that holds a day.
    pub(super) fn span_start(&mut self, days: Value, months: i128) -> Value {
        let month = self.month_and_day(days).0;
        let first = self.chain(month, &[(Add, 2), (Div, months), (Mul, months), (Sub, 2)]);
        self.first_day(first)
    }

    /// The day a `U32` of `months` later, which wraps, or the last of that month if it is shorter.
    /// Also whether that is in the calendar.
    pub(super) fn add_months(&mut self, days: Value, months: Value) -> (Value, Value) {
        let (month, day) = self.month_and_day(days);
        let month = self.b.binary(Add, month, months);
        let next = self.b.binary_with(Add, month, 1);
        let [first, end] = [month, next].map(|month| self.first_day(month));
        let (day, last) = (
            self.b.convert(day, Type::I64),
            self.b.binary_with(Sub, end, 1),
        );
        let day = self.b.binary(Add, first, day);
        (
            self.b.binary(Min, day, last),
            self.within(month, CALENDAR_MONTHS),
        )
    }

    /// The days since the last `first`, which is 0 for Monday and 6 for Sunday.
    pub(super) fn weekday(&mut self, days: Value, first: i128) -> Value {
        // 1970 began on a Thursday.
        let days = self.b.binary_with(Add, days, 3 - first);
        self.floor_divide(days, 7).1
    }
}
