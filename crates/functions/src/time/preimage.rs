//! The range of a column's values for which a function gives one result.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::interval_arithmetic::Interval;
use datafusion::logical_expr::preimage::PreimageResult;
use datafusion::logical_expr::simplify::SimplifyContext;

use super::calendar::{floor_to, month_start};
use super::cast::rounds;
use super::values::{exact_scalar, scalar_nanos, tick};
use super::{Field, TimeFunction, Zone, is_dated, is_instant};

/// The range of the argument of `function` for which it gives `result`, if there is one and its type can hold it.
pub(super) fn preimage(
    function: TimeFunction,
    arguments: &[Expr],
    result: &ScalarValue,
    context: &SimplifyContext,
) -> Option<PreimageResult> {
    use TimeFunction as F;
    let operand = arguments.get(usize::from(function == F::Part))?;
    let ty = context.get_data_type(operand).ok()?;
    let zone = Zone::of_session(context.config_options()).ok()?;
    let [start, end] = match (function, result) {
        (F::Key, &ScalarValue::Decimal128(Some(key), _, 0))
            if !matches!(ty, DataType::Interval(_)) =>
        {
            [key, key + 1]
        }
        (F::Part, &ScalarValue::Int32(Some(year @ 1..100_000))) if is_dated(&ty) => {
            let field = Field::parse(arguments[0].as_literal()?.try_as_str()??).ok()?;
            (field == Field::Year).then_some(())?;
            let starts = [month_start(year, 1).ok()?, month_start(year + 1, 1).ok()?];
            starts.map(|start| zone.for_type(&ty).instant(start))
        }
        (F::Cast, _) if let Zone::Fixed(offset) = zone => {
            let (to, start) = (result.data_type(), scalar_nanos(result)?);
            (is_dated(&ty) && is_dated(&to) && to != DataType::Date64 && !rounds(&ty, &to))
                .then_some(())?;
            let shift = offset * (i128::from(is_instant(&to)) - i128::from(is_instant(&ty)));
            [start + shift, start + tick(&to) + shift]
        }
        _ => return None,
    };
    let first_from = |time: i128| exact_scalar(-floor_to(-time, tick(&ty)), &ty);
    Some(PreimageResult::Range {
        expr: operand.clone(),
        interval: Box::new(Interval::try_new(first_from(start)?, first_from(end)?).ok()?),
    })
}
