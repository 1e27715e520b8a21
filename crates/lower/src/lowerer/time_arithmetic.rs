//! Lowers sums and differences of times, and the casts and `AT TIME ZONE` of a zone whose offset never changes.

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use manylane_common::ExprRef;
use manylane_functions::time::{Zone, is_instant, rounds};
use manylane_kernel::BinaryOp::{Add, Sub, Xor};
use manylane_kernel::{BinaryOp, CompareOp, Type, Value};

use super::calendar::CALENDAR_DAYS;
use super::time::{Clock, NANOS_PER_DAY, interval};
use super::{Lowerer, SqlValue};
use crate::not_fused::{Lowered, NotFused};

impl Lowerer {
    /// A date plus or minus days, or an instant plus or minus a literal interval or a duration.
    pub(super) fn shift(
        &mut self,
        op: Operator,
        [time, step]: [&ExprRef; 2],
        zone: Zone,
        mask: Value,
    ) -> Lowered<Option<SqlValue>> {
        let a = self.operand(time, mask)?;
        let (clock, (sign, sum)) = (
            Clock::of(&a.ty, zone)?,
            if op == Operator::Minus {
                (-1, Sub)
            } else {
                (1, Add)
            },
        );
        if let Some(parts) = interval(step) {
            return Ok(Some(self.add_parts(
                &a,
                parts.map(|part| sign * part),
                clock,
                mask,
            )));
        }
        let b = self.operand(step, mask)?;
        if (&a.ty, &b.ty) != (&DataType::Date32, &DataType::Int64) {
            return Ok(self.duration_arithmetic(op, [&a, &b], a.ty.clone(), mask));
        }
        // A sum that wraps is far outside the calendar.
        let days = self.b.convert(a.value, Type::I64);
        let days = self.b.binary(sum, days, b.value);
        let (fits, valid) = (self.within(days, CALENDAR_DAYS), self.and(a.valid, b.valid));
        let date = SqlValue::new(self.b.convert(days, Type::I32), valid, a.ty);
        Ok(Some(self.fitted(date, fits, false, mask)))
    }

    /// A date or a timestamp as another, where instants have their local times in `zone`.
    pub(super) fn convert_time(
        &mut self,
        a: &SqlValue,
        to: &DataType,
        zone: Zone,
        is_safe: bool,
        mask: Value,
    ) -> Lowered<SqlValue> {
        if rounds(&a.ty, to) {
            return Err(NotFused::no_form(format_args!("rounding {} to {to}", a.ty)));
        }
        let zone = if is_instant(&a.ty) == is_instant(to) {
            Zone::UTC
        } else {
            zone
        };
        let (from, into) = (Clock::of(&a.ty, zone)?, Clock::of(to, zone)?);
        let (mut ticks, mut fits) = (self.b.convert(a.value, Type::I64), self.always);
        let finest = from.per_day.max(into.per_day);
        if finest > from.per_day {
            (ticks, fits) = self.scale(ticks, finest / from.per_day);
        }
        let offset = from.offset * (finest / from.per_day) - into.offset * (finest / into.per_day);
        if offset != 0 {
            let offset = self.b.constant_like(ticks, offset);
            let (sum, sum_fits) = self.checked(Add, ticks, offset);
            (ticks, fits) = (sum, self.and(fits, sum_fits));
        }
        if finest > into.per_day {
            ticks = self.floor_divide(ticks, finest / into.per_day).0;
        }
        if *to == DataType::Date32 {
            let is_known = self.within(ticks, CALENDAR_DAYS);
            (ticks, fits) = (self.b.convert(ticks, Type::I32), self.and(fits, is_known));
        }
        Ok(self.fitted(
            SqlValue::new(ticks, a.valid, to.clone()),
            fits,
            is_safe,
            mask,
        ))
    }

    /// The sum or difference of two `I64`s, and whether it fits.
    pub(super) fn checked(&mut self, op: BinaryOp, a: Value, b: Value) -> (Value, Value) {
        let result = self.b.binary(op, a, b);
        let flipped = self.b.binary(Xor, a, result);
        let other = self.b.binary(Xor, b, if op == Add { result } else { a });
        let both = self.b.and(flipped, other);
        let overflows = self.b.compare_with(CompareOp::Lt, both, 0);
        (result, self.not(overflows))
    }

    /// A date or a local time plus an interval.
    pub(super) fn add_interval(
        &mut self,
        a: &SqlValue,
        parts: [i128; 3],
        mask: Value,
    ) -> Lowered<SqlValue> {
        if is_instant(&a.ty) {
            return Err(NotFused::no_form(
                "adding an interval in the zone of a type",
            ));
        }
        Ok(self.add_parts(a, parts, Clock::of(&a.ty, Zone::UTC)?, mask))
    }

    /// First the months, then the days, then the rest.
    fn add_parts(
        &mut self,
        a: &SqlValue,
        [months, days, nanos]: [i128; 3],
        clock: Clock,
        mask: Value,
    ) -> SqlValue {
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
        for ticks in [days * at.per_day, ticks - clock.offset] {
            at = self.later(at, ticks);
            let is_known = self.within(at.days, CALENDAR_DAYS);
            fits = self.and(fits, is_known);
        }
        let (value, also_fits) = self.ticks(at);
        let fits = self.and(fits, also_fits);
        let overflows = self.not(fits);
        self.fail(mask, a.valid, overflows);
        let ty = self.b.ty(a.value);
        a.with_value(self.b.convert(value, ty))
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
