//! The bounds of a `RANGE` frame that lie some distance from the row's key.
//!
//! Those of an integer are exact. As in DataFusion, one that would overflow a time or a decimal lies at that end of the
//! partition.

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, SchemaRef, TimeUnit};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Literal;
use manylane_lower::{Lowered, NotFused};

use super::chunk::Runs;
use crate::batch::ranks::{has_fixed_ranks, key_ranks};

const NANOS_PER_DAY: i128 = 86_400_000_000_000;

/// Arrow's calendar ends at about 96 million days. Times and distances within this many never get there.
const SAFE_DAYS: i128 = 40_000_000;

/// The distances in `frame`, if it is one of `RANGE`.
pub(super) fn offsets(frame: &WindowFrame) -> impl Iterator<Item = &ScalarValue> {
    let bounds = [&frame.start_bound, &frame.end_bound].into_iter();
    let distances = bounds.filter_map(|bound| match bound {
        WindowFrameBound::Preceding(distance) | WindowFrameBound::Following(distance) => {
            Some(distance)
        }
        WindowFrameBound::CurrentRow => None,
    });
    distances.filter(|distance| frame.units == WindowFrameUnits::Range && !distance.is_null())
}

/// Whether the [`offsets`] of `frame` can be added to its key.
pub(super) fn check(
    frame: &WindowFrame,
    order: &[PhysicalSortExpr],
    schema: &SchemaRef,
) -> Lowered<()> {
    let ([key], false) = (order, order.iter().any(|key| key.expr.is::<Literal>())) else {
        return Err(NotFused::no_form(
            "a RANGE of a distance from no single key",
        ));
    };
    let ty = key.expr.data_type(schema)?;
    let fits = |distance: &ScalarValue| match ty {
        DataType::Date32 | DataType::Date64 | DataType::Timestamp(..) => {
            matches!(distance, ScalarValue::IntervalMonthDayNano(_))
        }
        DataType::Decimal128(..) => distance.data_type() == ty,
        _ => distance.data_type() == ty && ty.is_numeric() && has_fixed_ranks(&ty),
    };
    match offsets(frame).all(fits) {
        true => Ok(()),
        false => Err(NotFused::no_form(format_args!(
            "a RANGE of a distance in {ty}"
        ))),
    }
}

/// Whether a later key always has a later bound. The ends of months and changes of the clock break that.
pub(super) fn is_steady(frame: &WindowFrame, key: &DataType) -> bool {
    offsets(frame).all(|distance| match distance {
        ScalarValue::IntervalMonthDayNano(Some(interval)) => {
            interval.months == 0 && (interval.days == 0 || has_even_days(key))
        }
        _ => true,
    })
}

fn has_even_days(ty: &DataType) -> bool {
    match ty {
        DataType::Timestamp(_, Some(zone)) => zone.starts_with(['+', '-']) || &**zone == "UTC",
        _ => true,
    }
}

/// Numbers that compare as the values of `column` do, and for all but floats differ as they do.
fn numbers(column: &dyn Array) -> Vec<i128> {
    let zero = if column.data_type().is_unsigned_integer() {
        0
    } else {
        1 << 63
    };
    match key_ranks(column, |rank| rank) {
        Some(ranks) => ranks
            .into_iter()
            .map(|rank| i128::from(rank) - zero)
            .collect(),
        None => column.as_primitive::<Decimal128Type>().values().to_vec(),
    }
}

/// One bound of a frame.
pub(super) struct FrameBound<'a> {
    pub distance: &'a ScalarValue,
    pub is_ahead: bool,
    pub is_end: bool,
    pub options: SortOptions,
}

impl FrameBound<'_> {
    /// For each row, the first of its partition whose `key` is not before the bound, or for an end is past it.
    pub(super) fn search(&self, key: &ArrayRef, partitions: &Runs) -> Result<Vec<u32>> {
        let values = numbers(key);
        let targets = self.targets(key, &values)?;
        let flip = -i128::from(self.options.descending);
        let of_null = if self.options.nulls_first { -1 } else { 1 };
        let nulls = key.nulls();
        let place = |row: usize, value: Option<i128>| match value {
            _ if nulls.is_some_and(|nulls| nulls.is_null(row)) => (of_null, 0),
            Some(value) => (0_i8, value ^ flip),
            None => (if self.is_ahead { 2 } else { -2 }, 0),
        };
        let mut bounds = Vec::with_capacity(values.len());
        for rows in partitions.iter() {
            let mut at = rows.start;
            bounds.extend(rows.clone().map(|row| {
                let target = place(row, targets[row]);
                let is_passed = |own| own < target || self.is_end && own == target;
                while at < rows.end && is_passed(place(at, Some(values[at]))) {
                    at += 1;
                }
                at as u32
            }));
        }
        Ok(bounds)
    }

    /// Each of the `values` of `key` moved by the distance, unless that overflows.
    fn targets(&self, key: &ArrayRef, values: &[i128]) -> Result<Vec<Option<i128>>> {
        let (ty, adds) = (key.data_type(), self.is_ahead != self.options.descending);
        let distance = self.distance.to_scalar()?;
        if let Some(ticks) = self.ticks(ty, values) {
            let bits = 8 * ty.primitive_width().unwrap_or(8);
            let (ticks, is_exact) = (if adds { ticks } else { -ticks }, ty.is_integer());
            let fits = |target: &i128| is_exact || matches!(target >> (bits - 1), 0 | -1);
            let moved = values.iter().map(|value| Some(value + ticks).filter(fits));
            return Ok(moved.collect());
        }
        let shift = if adds { numeric::add } else { numeric::sub };
        let moved = |key: &ArrayRef| shift(key, &distance).ok().map(|moved| numbers(&moved));
        Ok(match moved(key) {
            Some(targets) => targets.into_iter().map(Some).collect(),
            None => (0..key.len())
                .map(|row| moved(&key.slice(row, 1))?.pop())
                .collect(),
        })
    }

    /// The distance as a number to add to `values` of the type `ty`, if no calendar is needed.
    fn ticks(&self, ty: &DataType, values: &[i128]) -> Option<i128> {
        let ScalarValue::IntervalMonthDayNano(Some(interval)) = self.distance else {
            return numbers(&self.distance.to_array().ok().filter(|_| ty.is_integer())?).pop();
        };
        let tick = match ty {
            DataType::Date32 => NANOS_PER_DAY,
            DataType::Timestamp(TimeUnit::Second, _) => 1_000_000_000,
            DataType::Timestamp(TimeUnit::Millisecond, _) => 1_000_000,
            DataType::Timestamp(TimeUnit::Microsecond, _) => 1_000,
            DataType::Timestamp(TimeUnit::Nanosecond, _) => 1,
            _ => return None,
        };
        let nanos = i128::from(interval.days) * NANOS_PER_DAY + i128::from(interval.nanoseconds);
        let is_even = interval.months == 0 && (interval.days == 0 || has_even_days(ty));
        let (ticks, most) = (nanos / tick, SAFE_DAYS * NANOS_PER_DAY / tick);
        let is_safe = values
            .iter()
            .chain([&ticks])
            .all(|value| value.abs() < most);
        (is_even && nanos % tick == 0 && is_safe).then_some(ticks)
    }
}
