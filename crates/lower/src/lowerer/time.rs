//! Lowers `date_trunc`, `date_part`, `date_bin` and intervals, with DataFusion's limits.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::Literal;
use manylane_common::ExprRef;
use manylane_common::types::per_second;
use manylane_kernel::BinaryOp::{Add, Div, Mul, Rem, Sub, Xor};
use manylane_kernel::{BinaryOp, CompareOp, Type, Value};

use super::calendar::{CALENDAR_DAYS, DayAndTime, FIRST_YEAR, SECONDS_PER_DAY};
use super::function::Builtin;
use super::{Lowerer, SqlValue};
use crate::not_fused::{Lowered, NotFused};

const NANOS_PER_SECOND: i128 = 1_000_000_000;
const NANOS_PER_DAY: i128 = NANOS_PER_SECOND * SECONDS_PER_DAY;

/// More months than the calendar has.
const MAX_MONTHS: i128 = 1 << 23;

/// How a date or timestamp type counts.
#[derive(Clone, Copy)]
struct Clock {
    per_day: i128,
    /// The ticks by which its zone is ahead of UTC, if it has a zone.
    offset: Option<i128>,
}

impl Clock {
    fn of(ty: &DataType) -> Lowered<Self> {
        match ty {
            DataType::Date32 => Ok(Self {
                per_day: 1,
                offset: None,
            }),
            DataType::Timestamp(unit, zone) => {
                let seconds = zone.as_deref().map(|zone| {
                    offset_seconds(zone)
                        .ok_or_else(|| NotFused::no_form(format_args!("the time zone {zone}")))
                });
                Ok(Self {
                    per_day: SECONDS_PER_DAY * per_second(*unit),
                    offset: seconds.transpose()?.map(|s| s * per_second(*unit)),
                })
            }
            _ => Err(NotFused::no_form(format_args!("the calendar of {ty}"))),
        }
    }

    fn nanos_per_tick(self) -> i128 {
        NANOS_PER_DAY / self.per_day
    }
}

/// For `UTC`, or a zone such as `+05:30`.
fn offset_seconds(zone: &str) -> Option<i128> {
    let number = |tens: u8, ones: u8| {
        let [tens, ones] = [tens, ones].map(|digit| char::from(digit).to_digit(10));
        Some(i128::from(10 * tens? + ones?))
    };
    match *zone.as_bytes() {
        [b'U', b'T', b'C'] => Some(0),
        [sign @ (b'+' | b'-'), a, b, b':', c, d] => {
            let seconds = 3600 * number(a, b)? + 60 * number(c, d)?;
            (seconds < SECONDS_PER_DAY).then_some(if sign == b'-' { -seconds } else { seconds })
        }
        _ => None,
    }
}

fn constant(expr: &ExprRef) -> Option<&ScalarValue> {
    Some(expr.downcast_ref::<Literal>()?.value())
}

/// The months, days and nanoseconds of a literal interval.
pub(super) fn interval(expr: &ExprRef) -> Option<[i128; 3]> {
    match constant(expr)? {
        ScalarValue::IntervalMonthDayNano(Some(i)) if i128::from(i.months).abs() < MAX_MONTHS => {
            Some([i.months.into(), i.days.into(), i.nanoseconds.into()])
        }
        _ => None,
    }
}

impl Lowerer {
    pub(super) fn time_function(
        &mut self,
        builtin: Builtin,
        arguments: &[ExprRef],
        mask: Value,
    ) -> Lowered<Option<SqlValue>> {
        let [first, time, rest @ ..] = arguments else {
            return Ok(None);
        };
        let a = self.operand(time, mask)?;
        let field = constant(first).and_then(|field| Some(field.try_as_str()??.to_lowercase()));
        Ok(match (builtin, field.as_deref(), rest) {
            (Builtin::DateTrunc, Some(field), []) if a.ty != DataType::Date32 => {
                self.date_trunc(field, &a, Clock::of(&a.ty)?, mask)
            }
            (Builtin::DatePart, Some(field), []) => self.date_part(field, &a, Clock::of(&a.ty)?),
            (Builtin::DateBin, _, []) => interval(first).and_then(|s| self.date_bin(s, &a, 0)),
            (Builtin::DateBin, _, [origin]) => match (interval(first), constant(origin)) {
                (Some(stride), Some(&ScalarValue::TimestampNanosecond(Some(origin), _))) => {
                    self.date_bin(stride, &a, origin.into())
                }
                _ => None,
            },
            _ => None,
        })
    }

    /// The time on the clocks of `a`'s zone, and whether `a` is in the calendar.
    fn local(&mut self, a: &SqlValue, clock: Clock) -> (DayAndTime, Value) {
        let utc = self.day_and_time(a.value, clock.per_day);
        let is_known = self.within(utc.days, CALENDAR_DAYS);
        (self.later(utc, clock.offset.unwrap_or(0)), is_known)
    }

    fn date_trunc(
        &mut self,
        field: &str,
        a: &SqlValue,
        clock: Clock,
        mask: Value,
    ) -> Option<SqlValue> {
        let nanos = match field {
            "microsecond" => Some(1_000),
            "millisecond" => Some(1_000_000),
            "second" => Some(NANOS_PER_SECOND),
            "minute" => Some(60 * NANOS_PER_SECOND),
            "hour" if clock.offset.is_none() => Some(3600 * NANOS_PER_SECOND),
            "day" if clock.offset.is_none() => Some(NANOS_PER_DAY),
            _ => None,
        };
        if let Some(nanos) = nanos {
            let ticks = (nanos / clock.nanos_per_tick()).max(1);
            let bucket = self.floor_divide(a.value, ticks).0;
            let start = self.b.binary_with(Mul, bucket, ticks);
            self.buckets.insert(start, (bucket, ticks as u64));
            return Some(a.with_value(start));
        }
        let (mut at, mut ticks) = (self.local(a, clock).0, self.b.constant(0_i64));
        match field {
            "hour" => {
                ticks = self.chain(at.ticks, &[(Div, at.per_day / 24), (Mul, at.per_day / 24)])
            }
            "day" => {}
            "week" => {
                let weekday = self.weekday(at.days, 0);
                at.days = self.b.binary(Sub, at.days, weekday);
            }
            "month" => at.days = self.span_start(at.days, 1),
            "quarter" => at.days = self.span_start(at.days, 3),
            "year" => at.days = self.span_start(at.days, 12),
            _ => return None,
        }
        let utc = self.later(DayAndTime { ticks, ..at }, -clock.offset.unwrap_or(0));
        // DataFusion works in nanoseconds here, so both times must fit as those.
        let (value, mut fits) = self.ticks(utc);
        for time in [a.value, value] {
            let fits_as_nanos = self.scale(time, clock.nanos_per_tick()).1;
            fits = self.and(fits, fits_as_nanos);
        }
        Some(self.fitted(a.with_value(value), fits, false, mask))
    }

    /// A time outside the calendar has no parts.
    fn date_part(&mut self, field: &str, a: &SqlValue, clock: Clock) -> Option<SqlValue> {
        if field == "epoch" {
            let (op, factor) = match clock.per_day {
                1 => (Mul, SECONDS_PER_DAY),
                per_day => (Div, per_day / SECONDS_PER_DAY),
            };
            let ticks = self.b.convert(a.value, Type::F64);
            let seconds = self.b.binary_with(op, ticks, factor);
            return Some(SqlValue::new(seconds, a.valid, DataType::Float64));
        }
        let (DayAndTime { days, ticks, .. }, mut is_known) = self.local(a, clock);
        let nanos = self.b.binary_with(Mul, ticks, clock.nanos_per_tick());
        let minute = 60 * NANOS_PER_SECOND;
        let of_the_clock: Option<&[(BinaryOp, i128)]> = match field {
            "hour" => Some(&[(Div, 60 * minute)]),
            "minute" => Some(&[(Div, minute), (Rem, 60)]),
            "second" => Some(&[(Div, NANOS_PER_SECOND), (Rem, 60)]),
            "millisecond" => Some(&[(Rem, minute), (Div, 1_000_000)]),
            "microsecond" => Some(&[(Rem, minute), (Div, 1_000)]),
            _ => None,
        };
        // A week belongs to the year of its Thursday.
        let weekday = self.weekday(days, 0);
        let monday = self.b.binary(Sub, days, weekday);
        let thursday = self.b.binary_with(Add, monday, 3);
        let days = if matches!(field, "week" | "isoyear") {
            thursday
        } else {
            days
        };
        let (month, day) = self.month_and_day(days);
        let value = match (field, of_the_clock) {
            (_, Some(steps)) => {
                is_known = if clock.per_day == 1 {
                    self.always
                } else {
                    is_known
                };
                self.chain(nanos, steps)
            }
            ("year" | "isoyear", _) => self.chain(month, &[(Add, 2), (Div, 12), (Add, FIRST_YEAR)]),
            ("quarter", _) => self.chain(month, &[(Add, 2), (Rem, 12), (Div, 3), (Add, 1)]),
            ("month", _) => self.chain(month, &[(Add, 2), (Rem, 12), (Add, 1)]),
            ("day", _) => self.b.binary_with(Add, day, 1),
            ("dow", _) => self.weekday(days, 6),
            ("isodow", _) => self.b.binary_with(Add, weekday, 1),
            ("doy" | "week", _) => {
                let new_year = self.span_start(days, 12);
                let passed = self.b.binary(Sub, days, new_year);
                self.chain(
                    passed,
                    &[(Div, if field == "week" { 7 } else { 1 }), (Add, 1)],
                )
            }
            _ => return None,
        };
        let (value, valid) = (
            self.b.convert(value, Type::I32),
            self.and(a.valid, is_known),
        );
        Some(SqlValue::new(value, valid, DataType::Int32))
    }

    /// Bins are counted in UTC. A time that does not fit as nanoseconds at some step has none.
    fn date_bin(&mut self, stride: [i128; 3], a: &SqlValue, origin: i128) -> Option<SqlValue> {
        let DataType::Timestamp(unit, _) = a.ty else {
            return None;
        };
        let nanos_per_tick = NANOS_PER_SECOND / per_second(unit);
        let (time, mut fits) = self.scale(a.value, nanos_per_tick);
        let origin = self.b.constant_like(time, origin);
        let mut checked = |this: &mut Self, (value, also_fits)| {
            fits = this.and(fits, also_fits);
            value
        };
        let bin = match [stride[0], stride[1] * NANOS_PER_DAY + stride[2]] {
            [0, nanos @ 1..=0x7fff_ffff_ffff_ffff] => {
                let distance = self.checked(Sub, time, origin);
                let distance = checked(self, distance);
                let rest = self.floor_divide(distance, nanos).1;
                let whole = self.checked(Sub, distance, rest);
                let whole = checked(self, whole);
                self.checked(Add, origin, whole)
            }
            [months @ 1..MAX_MONTHS, 0] if stride[1] == 0 => {
                self.bin_of_months(months, time, origin)
            }
            _ => return None,
        };
        let bin = checked(self, bin);
        let value = self.b.binary_with(Div, bin, nanos_per_tick);
        Some(SqlValue::new(value, self.and(a.valid, fits), a.ty.clone()))
    }

    fn bin_of_months(&mut self, stride: i128, time: Value, origin: Value) -> (Value, Value) {
        let [time, origin] = [time, origin].map(|nanos| self.day_and_time(nanos, NANOS_PER_DAY));
        let [month, first] = [time, origin].map(|at| self.month_and_day(at.days).0);
        let distance = self.b.binary(Sub, month, first);
        let distance = self.b.bitcast(distance, Type::I32);
        let bins = self.floor_divide(distance, stride).0;
        let [this, previous] = [0, 1].map(|back| {
            let months = self.chain(bins, &[(Sub, back), (Mul, stride)]);
            let months = self.b.bitcast(months, Type::U32);
            self.add_months(origin.days, months)
        });
        // The origin's day and hour may come later in the month than the time's.
        let is_late = self.b.compare(CompareOp::Lt, time.ticks, origin.ticks);
        let is_late = self.b.convert(is_late, Type::I64);
        let day = self.b.binary(Sub, time.days, is_late);
        let has_begun = self.b.compare(CompareOp::Le, this.0, day);
        let days = self.select(has_begun, this.0, previous.0);
        let is_known = self.select(has_begun, this.1, previous.1);
        let (bin, fits) = self.ticks(DayAndTime { days, ..origin });
        (bin, self.and(is_known, fits))
    }

    /// The sum or difference of two `I64`s, and whether it fits.
    fn checked(&mut self, op: BinaryOp, a: Value, b: Value) -> (Value, Value) {
        let result = self.b.binary(op, a, b);
        let flipped = self.b.binary(Xor, a, result);
        let other = self.b.binary(Xor, b, if op == Add { result } else { a });
        let both = self.b.and(flipped, other);
        let overflows = self.b.compare_with(CompareOp::Lt, both, 0);
        (result, self.not(overflows))
    }

    /// A date or timestamp plus an interval: first the months, then the days, then the rest.
    pub(super) fn add_interval(
        &mut self,
        a: &SqlValue,
        [months, days, nanos]: [i128; 3],
        mask: Value,
    ) -> Lowered<SqlValue> {
        let clock = Clock::of(&a.ty)?;
        let (mut at, mut fits) = self.local(a, clock);
        if months != 0 {
            let months = self.b.constant(months as u32);
            let (days, is_known) = self.add_months(at.days, months);
            (at.days, fits) = (days, self.and(fits, is_known));
        }
        // A date ignores part of a day, and a timestamp rounds down to its unit.
        let ticks = match clock.per_day {
            1 => nanos / NANOS_PER_DAY,
            _ => nanos.div_euclid(clock.nanos_per_tick()),
        };
        for ticks in [days * at.per_day, ticks - clock.offset.unwrap_or(0)] {
            at = self.later(at, ticks);
            let is_known = self.within(at.days, CALENDAR_DAYS);
            fits = self.and(fits, is_known);
        }
        let (value, also_fits) = self.ticks(at);
        let fits = self.and(fits, also_fits);
        let overflows = self.not(fits);
        self.fail(mask, a.valid, overflows);
        let ty = self.b.ty(a.value);
        Ok(a.with_value(self.b.convert(value, ty)))
    }

    /// Sums and differences of timestamps and durations in one unit.
    pub(super) fn duration_arithmetic(
        &mut self,
        op: Operator,
        [a, b]: [&SqlValue; 2],
        ty: DataType,
        mask: Value,
    ) -> Option<SqlValue> {
        use DataType::{Duration, Timestamp};
        let (op, units) = match (op, &a.ty, &b.ty) {
            (Operator::Minus, Timestamp(x, _), Timestamp(y, _) | Duration(y)) => (Sub, [x, y]),
            (Operator::Plus, Timestamp(x, _), Duration(y)) => (Add, [x, y]),
            _ => return None,
        };
        if units[0] != units[1] {
            return None;
        }
        let ((value, fits), valid) = (
            self.checked(op, a.value, b.value),
            self.and(a.valid, b.valid),
        );
        Some(self.fitted(SqlValue::new(value, valid, ty), fits, false, mask))
    }
}
