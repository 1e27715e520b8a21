//! `date_diff`, `epoch`, `epoch_ms` and `strftime`.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{Expr, ScalarUDF, cast, lit};
use manylane_functions::time::TimeFunction;

use super::{FunctionMacro, is_textual, literal_text};
use crate::time_format::chrono_format;

const MICROS: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);

pub(super) fn all() -> Vec<ScalarUDF> {
    let date_diff = |name| FunctionMacro {
        name,
        usage: "'day' or another part, a start, an end",
        returns: |types| {
            matches!(types, [part, a, b] if is_textual(part) && is_time(a) && is_time(b))
                .then_some(DataType::Int64)
        },
        expand: date_diff,
    };
    let epoch = FunctionMacro {
        name: "epoch",
        usage: "a date, a timestamp or an interval",
        returns: |types| {
            matches!(types, [ty] if ty.is_temporal() || is_textual(ty)).then_some(DataType::Float64)
        },
        expand: |mut time, types| Ok(date_part(lit("epoch"), typed(time.remove(0), &types[0]))),
    };
    let epoch_ms = FunctionMacro {
        name: "epoch_ms",
        usage: "a timestamp, or milliseconds since 1970",
        returns: |types| match types {
            [ty] if ty.is_integer() => Some(MICROS),
            [ty] => is_time(ty).then_some(DataType::Int64),
            _ => None,
        },
        expand: |mut time, types| {
            Ok(match types[0].is_integer() {
                true => cast(
                    cast(time.remove(0), DataType::Int64),
                    DataType::Timestamp(TimeUnit::Millisecond, None),
                ),
                false => micros(("millisecond", 1000), time.remove(0), &types[0]) / lit(1000_i64),
            })
        },
    };
    let strftime =
        FunctionMacro {
            name: "strftime",
            usage: "a date or a timestamp, a format",
            returns: |types| {
                matches!(types, [time, format] if is_time(time) && is_textual(format))
                    .then_some(DataType::Utf8)
            },
            expand: |mut arguments, types| {
                let Some(format) = literal_text(&arguments[1]) else {
                    return plan_err!("the format of strftime must be text in quotes");
                };
                let format = lit(chrono_format(format, false)?);
                Ok(TimeFunction::Strftime
                    .call(vec![timestamp(arguments.remove(0), &types[0]), format]))
            },
        };
    [
        date_diff("date_diff"),
        date_diff("datediff"),
        epoch,
        epoch_ms,
        strftime,
    ]
    .map(ScalarUDF::from)
    .into()
}

fn date_part(part: Expr, time: Expr) -> Expr {
    TimeFunction::Part.call(vec![part, time])
}

fn is_time(ty: &DataType) -> bool {
    matches!(
        ty,
        DataType::Date32 | DataType::Date64 | DataType::Timestamp(..)
    ) || is_textual(ty)
}

fn typed(time: Expr, ty: &DataType) -> Expr {
    if is_textual(ty) {
        cast(time, MICROS)
    } else {
        time
    }
}

fn timestamp(time: Expr, ty: &DataType) -> Expr {
    if matches!(ty, DataType::Timestamp(..)) {
        time
    } else {
        cast(time, MICROS)
    }
}

/// The microseconds from 1970 to the start of the `part`, of so many, that `time` is in.
fn micros((part, unit): (&str, i64), time: Expr, ty: &DataType) -> Expr {
    let zone = match ty {
        DataType::Timestamp(_, zone) => zone.clone(),
        _ => None,
    };
    let count = |time| {
        let ty = DataType::Timestamp(TimeUnit::Microsecond, zone.clone());
        cast(cast(time, ty), DataType::Int64)
    };
    // `date_trunc` heeds a zone's hours.
    if zone.is_some() && part == "hour" {
        return count(TimeFunction::Trunc.call(vec![lit(part), time]));
    }
    let (count, unit) = (count(time), lit(unit));
    count.clone() - (count % unit.clone() + unit.clone()) % unit
}

/// The boundaries of a part that lie between two times.
fn date_diff(arguments: Vec<Expr>, types: &[DataType]) -> Result<Expr> {
    let part = literal_text(&arguments[0])
        .unwrap_or_default()
        .to_lowercase();
    let part = part.strip_suffix('s').unwrap_or(&part);
    let count = |place: usize| {
        let (time, ty) = (arguments[place].clone(), &types[place]);
        let field = |name: &str| {
            cast(
                date_part(lit(name), typed(time.clone(), ty)),
                DataType::Int64,
            )
        };
        let days = || {
            cast(
                cast(
                    cast(typed(time.clone(), ty), DataType::Date32),
                    DataType::Int32,
                ),
                DataType::Int64,
            )
        };
        let fine = |unit| (micros((part, unit), time.clone(), ty), unit);
        Ok(match part {
            "year" => (field("year"), 1),
            "quarter" => (field("year") * lit(4_i64) + field("quarter"), 1),
            "month" => (field("year") * lit(12_i64) + field("month"), 1),
            "week" => (days(), 7),
            "day" => (days(), 1),
            "hour" => fine(3_600_000_000),
            "minute" => fine(60_000_000),
            "second" => fine(1_000_000),
            "millisecond" => fine(1_000),
            "microsecond" => fine(1),
            _ => {
                return plan_err!(
                    "the part of date_diff must be 'year', 'quarter', 'month', 'week', 'day', 'hour', 'minute', \
                     'second', 'millisecond' or 'microsecond', not {}",
                    arguments[0].human_display()
                );
            }
        })
    };
    let ((start, unit), (end, _)) = (count(1)?, count(2)?);
    Ok((end - start) / lit(unit))
}
