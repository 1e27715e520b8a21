//! Lowers the functions of times, for a zone whose offset never changes.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::Literal;
use manylane_common::ExprRef;
use manylane_functions::time::{Field, TimeFunction, Zone, scalar_nanos, tick};
use manylane_kernel::BinaryOp::{Add, Div, Mul, Rem, Sub};
use manylane_kernel::{BinaryOp, CompareOp, Type, Value};

use super::calendar::{CALENDAR_DAYS, DayAndTime, FIRST_YEAR, SECONDS_PER_DAY};
use super::{Lowerer, SqlValue};
use crate::not_fused::{Lowered, NotFused};

const NANOS_PER_SECOND: i128 = 1_000_000_000;
pub(super) const NANOS_PER_DAY: i128 = NANOS_PER_SECOND * SECONDS_PER_DAY;

/// More months than the calendar has.
const MAX_MONTHS: i128 = 1 << 23;

/// How a date or timestamp type counts.
#[derive(Clone, Copy)]
pub(super) struct Clock {
    pub per_day: i128,
    /// The ticks by which its local times are ahead of its values.
    pub offset: i128,
}

impl Clock {
    /// That of `ty` in a session of this `zone`.
    pub(super) fn of(ty: &DataType, zone: Zone) -> Lowered<Self> {
        if !matches!(ty, DataType::Date32 | DataType::Timestamp(..)) {
            return Err(NotFused::no_form(format_args!("the calendar of {ty}")));
        }
        match zone.for_type(ty) {
            Zone::Fixed(nanos) => Ok(Self {
                per_day: NANOS_PER_DAY / tick(ty),
                offset: nanos / tick(ty),
            }),
            Zone::Named(zone) => Err(NotFused::no_form(format_args!("the time zone {zone}"))),
        }
    }

    pub(super) fn nanos_per_tick(self) -> i128 {
        NANOS_PER_DAY / self.per_day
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
        function: TimeFunction,
        call: &ScalarFunctionExpr,
        mask: Value,
    ) -> Lowered<SqlValue> {
        use TimeFunction as F;
        let (zone, ty) = (Zone::of_session(call.config_options())?, call.return_type());
        let text = |expr| constant(expr)?.try_as_str()?;
        let field = call
            .args()
            .first()
            .and_then(|name| Field::parse(text(name)?).ok());
        let result = match (function, field, call.args()) {
            (F::Cast | F::TryCast, _, [time, _]) => {
                let a = self.operand(time, mask)?;
                Some(self.convert_time(&a, ty, zone, function == F::TryCast, mask)?)
            }
            (F::AtTimeZone, _, [name, time]) if let Some(name) = text(name) => {
                let a = self.operand(time, mask)?;
                Some(self.convert_time(&a, ty, Zone::of_argument(name)?, false, mask)?)
            }
            (F::Add, _, [time, step]) => self.shift(Operator::Plus, [time, step], zone, mask)?,
            (F::Subtract, _, [time, step]) => {
                self.shift(Operator::Minus, [time, step], zone, mask)?
            }
            (F::Part, Some(Field::Epoch), [_, time]) => {
                let a = self.operand(time, mask)?;
                self.epoch(&a)
            }
            (F::Part | F::Trunc, Some(field), [_, time]) => {
                let a = self.operand(time, mask)?;
                match (function, Clock::of(&a.ty, zone)?) {
                    (F::Part, clock) => self.date_part(field, &a, clock),
                    (_, clock) => self.date_trunc(field, &a, clock, mask),
                }
            }
            (F::Bin, _, [stride, time, origin @ ..]) => {
                let a = self.operand(time, mask)?;
                let origin = origin
                    .first()
                    .map_or(Some(0), |origin| scalar_nanos(constant(origin)?));
                (interval(stride).zip(origin))
                    .and_then(|(stride, origin)| self.date_bin(stride, &a, origin, mask))
            }
            _ => {
                return Err(NotFused::no_form(format_args!(
                    "the function {}",
                    call.name()
                )));
            }
        };
        (result.filter(|result| result.ty == *ty))
            .ok_or_else(|| NotFused::no_form(format_args!("{} of {}", call.name(), call.args()[0])))
    }

    /// The local time of `a`, and whether that is in the calendar.
    pub(super) fn local(&mut self, a: &SqlValue, clock: Clock) -> (DayAndTime, Value) {
        let utc = self.day_and_time(a.value, clock.per_day);
        let local = self.later(utc, clock.offset);
        (local, self.within(local.days, CALENDAR_DAYS))
    }

    fn date_trunc(
        &mut self,
        field: Field,
        a: &SqlValue,
        clock: Clock,
        mask: Value,
    ) -> Option<SqlValue> {
        let step = field
            .nanos()
            .map(|nanos| (nanos / clock.nanos_per_tick()).max(1));
        if let Some(step) = step.filter(|step| clock.offset % step == 0) {
            let bucket = self.floor_divide(a.value, step).0;
            let start = self.b.binary_with(Mul, bucket, step);
            self.buckets.insert(start, (bucket, step as u64));
            // Only nanoseconds have their least value within the calendar.
            let fits = match clock.nanos_per_tick() {
                1 => self.within(bucket, (Type::I64.range().0 / step, i128::MAX)),
                _ => self.always,
            };
            return Some(self.fitted(a.with_value(start), fits, false, mask));
        }
        let ((mut at, is_known), mut ticks) = (self.local(a, clock), self.b.constant(0_i64));
        let mut fits = self.always;
        match (field, step) {
            (_, Some(step)) => ticks = self.chain(at.ticks, &[(Div, step), (Mul, step)]),
            (Field::Week, _) => {
                let weekday = self.weekday(at.days, 0);
                at.days = self.b.binary(Sub, at.days, weekday);
            }
            (Field::Month | Field::Quarter | Field::Year, _) => {
                (at.days, fits) = (self.span_start(at.days, field.months()?), is_known);
            }
            _ => return None,
        }
        let utc = self.later(DayAndTime { ticks, ..at }, -clock.offset);
        let (value, also_fits) = self.ticks(utc);
        let fits = self.and(fits, also_fits);
        Some(self.fitted(a.with_value(value), fits, false, mask))
    }

    fn epoch(&mut self, a: &SqlValue) -> Option<SqlValue> {
        let (op, factor) = match a.ty {
            DataType::Date32 => (Mul, SECONDS_PER_DAY),
            DataType::Timestamp(..) | DataType::Duration(TimeUnit::Microsecond) => {
                (Div, NANOS_PER_SECOND / tick(&a.ty))
            }
            _ => return None,
        };
        let ticks = self.b.convert(a.value, Type::F64);
        let seconds = self.b.binary_with(op, ticks, factor);
        Some(SqlValue::new(seconds, a.valid, DataType::Float64))
    }

    /// A time outside the calendar has no parts.
    fn date_part(&mut self, field: Field, a: &SqlValue, clock: Clock) -> Option<SqlValue> {
        use Field as F;
        let (DayAndTime { days, ticks, .. }, is_known) = self.local(a, clock);
        let valid = self.and(a.valid, is_known);
        let nanos = self.b.binary_with(Mul, ticks, clock.nanos_per_tick());
        let minute = 60 * NANOS_PER_SECOND;
        if matches!(field, F::Second | F::Millisecond) {
            let nanos = self.b.binary_with(Rem, nanos, minute);
            let nanos = self.b.convert(nanos, Type::F64);
            let value = self.b.binary_with(Div, nanos, field.nanos()?);
            return Some(SqlValue::new(value, valid, DataType::Float64));
        }
        let of_the_clock: Option<&[(BinaryOp, i128)]> = match field {
            F::Hour => Some(&[(Div, 60 * minute)]),
            F::Minute => Some(&[(Div, minute), (Rem, 60)]),
            F::Microsecond => Some(&[(Rem, minute), (Div, 1_000)]),
            _ => None,
        };
        // A week belongs to the year of its Thursday.
        let weekday = self.weekday(days, 0);
        let monday = self.b.binary(Sub, days, weekday);
        let thursday = self.b.binary_with(Add, monday, 3);
        let days = if matches!(field, F::Week | F::IsoYear) {
            thursday
        } else {
            days
        };
        let (month, day) = self.month_and_day(days);
        let value = match (field, of_the_clock) {
            (_, Some(steps)) => self.chain(nanos, steps),
            (F::Year | F::IsoYear, _) => {
                // There is no year 0.
                let year = self.chain(month, &[(Add, 2), (Div, 12)]);
                let is_early = self.b.compare_with(CompareOp::Le, year, -FIRST_YEAR);
                let is_early = self.b.convert(is_early, Type::U32);
                let year = self.b.binary(Sub, year, is_early);
                self.b.binary_with(Add, year, FIRST_YEAR)
            }
            (F::Quarter, _) => self.chain(month, &[(Add, 2), (Rem, 12), (Div, 3), (Add, 1)]),
            (F::Month, _) => self.chain(month, &[(Add, 2), (Rem, 12), (Add, 1)]),
            (F::Day, _) => self.b.binary_with(Add, day, 1),
            (F::Dow, _) => self.weekday(days, 6),
            (F::IsoDow, _) => self.b.binary_with(Add, weekday, 1),
            (F::Doy | F::Week, _) => {
                let new_year = self.span_start(days, 12);
                let passed = self.b.binary(Sub, days, new_year);
                self.chain(
                    passed,
                    &[(Div, if field == F::Week { 7 } else { 1 }), (Add, 1)],
                )
            }
            _ => return None,
        };
        Some(SqlValue::new(
            self.b.convert(value, Type::I32),
            valid,
            DataType::Int32,
        ))
    }

    /// Bins are counted in UTC, here in the ticks of `a`.
    fn date_bin(
        &mut self,
        [months, days, nanos]: [i128; 3],
        a: &SqlValue,
        origin: i128,
        mask: Value,
    ) -> Option<SqlValue> {
        let (clock, stride) = (
            Clock::of(&a.ty, Zone::UTC).ok()?,
            days * NANOS_PER_DAY + nanos,
        );
        let tick = clock.nanos_per_tick();
        if stride % tick != 0 || origin % tick != 0 {
            return None;
        }
        let [stride, origin] = [stride, origin].map(|nanos| i64::try_from(nanos / tick).ok());
        let (stride, origin) = (i128::from(stride?), i128::from(origin?));
        let (bin, fits) = match (months, stride) {
            (0, 1..) => {
                // The remainders of both are less than the stride, so their difference cannot overflow.
                let rest = self.floor_divide(a.value, stride).1;
                let rest = self.b.binary_with(Sub, rest, origin.rem_euclid(stride));
                let is_before = self.b.compare_with(CompareOp::Lt, rest, 0);
                let longer = self.b.binary_with(Add, rest, stride);
                let rest = self.b.select(is_before, longer, rest);
                self.checked(Sub, a.value, rest)
            }
            (1.., 0) if days == 0 => {
                let (origin, is_known) = (
                    self.b.constant_like(a.value, origin),
                    self.local(a, clock).1,
                );
                let (bin, fits) = self.bin_of_months(months, [a.value, origin], clock.per_day);
                (bin, self.and(fits, is_known))
            }
            _ => return None,
        };
        Some(self.fitted(a.with_value(bin), fits, false, mask))
    }

    fn bin_of_months(
        &mut self,
        stride: i128,
        [time, origin]: [Value; 2],
        per_day: i128,
    ) -> (Value, Value) {
        let [time, origin] = [time, origin].map(|ticks| self.day_and_time(ticks, per_day));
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
}
