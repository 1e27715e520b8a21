//! Settles the numbers of a call, and picks the exact form of a function that has one.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::functions::{core, math};
use datafusion::functions_aggregate::percentile_cont::percentile_cont_udaf;
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::{
    AggregateUDF, Expr, ScalarUDF, WindowFrameBound, WindowFunctionDefinition, cast, lit,
};
use manylane_functions::number::decimal::{Digits, MAX_DIGITS, is_long};
use manylane_functions::number::{Rounding, percentile};

use super::any_total::for_terms;
use super::exprs::{MAX_PRODUCT_SCALE, with_children};
use super::literal::decimal_of;
use super::operand::{Operand, Purpose, unify};
use crate::rewrite::data_type;

/// The call `shell`, with `operands` for its children.
pub(super) fn settle(
    mut shell: Expr,
    operands: Vec<Operand>,
    schema: &DFSchema,
) -> Result<Operand> {
    let (children, is_weak) = match &mut shell {
        Expr::ScalarFunction(call) => match rounded(&call.func, &operands, schema) {
            Some(rounded) => return Ok(rounded),
            None => scalar(&call.func, operands, schema),
        },
        Expr::AggregateFunction(call) => aggregate(&mut call.func, operands, schema),
        Expr::WindowFunction(call) => match &mut call.fun {
            WindowFunctionDefinition::AggregateUDF(function) => {
                aggregate(function, operands, schema)
            }
            WindowFunctionDefinition::WindowUDF(function) => {
                match (function.name(), call.params.args.len()) {
                    ("lag" | "lead", 3) => with_default(operands, schema),
                    (name, _) => first_kept(
                        ["lag", "lead"].contains(&name) || name.ends_with("_value"),
                        operands,
                    ),
                }
            }
        },
        _ => first_kept(false, operands),
    };
    let mut call = with_children(shell, children)?;
    if let Expr::WindowFunction(window) = &mut call {
        fit_range_key(&mut window.params, schema);
    }
    Ok(Operand::new(call, is_weak))
}

/// Gives the decimal key of a `RANGE` frame the decimals of its offsets, which type coercion would round to the key's.
fn fit_range_key(call: &mut WindowFunctionParams, schema: &DFSchema) {
    let frame = &call.window_frame;
    let scales = [&frame.start_bound, &frame.end_bound].map(|bound| match bound {
        WindowFrameBound::Preceding(offset) | WindowFrameBound::Following(offset) => {
            Digits::of(&decimal_of(offset.try_as_str()??)?.data_type()).map(|own| own.scale)
        }
        WindowFrameBound::CurrentRow => None,
    });
    if let Some(scale) = scales.into_iter().flatten().max()
        && let Some(key) = call.order_by.first_mut()
        && let Ok(ty) = data_type(&key.expr, schema)
        && let Some(own) = Digits::of(&ty).filter(|own| ty.is_decimal() && own.scale < scale)
    {
        let finer = Digits { scale, ..own }.data_type(is_long(&ty));
        key.expr = cast(std::mem::take(&mut key.expr), finer);
    }
}

/// `operands`, of which only the first may stay weak, and whether it does.
fn first_kept(keeps: bool, operands: Vec<Operand>) -> (Vec<Expr>, bool) {
    let is_weak = keeps && operands.first().is_some_and(|first| first.is_weak);
    let child = |(at, own): (usize, Operand)| match is_weak && at == 0 {
        true => own.expr,
        false => own.plain(),
    };
    (
        operands.into_iter().enumerate().map(child).collect(),
        is_weak,
    )
}

/// The children of a `lag` or a `lead` whose third argument stands in for its first.
fn with_default(operands: Vec<Operand>, schema: &DFSchema) -> (Vec<Expr>, bool) {
    let choices = vec![operands[0].clone(), operands[2].clone()];
    let (mut choices, is_weak) = unify(choices, Purpose::Choice, schema);
    let mut children = first_kept(false, operands).0;
    (children[2], children[0]) = (choices.remove(1), choices.remove(0));
    (children, is_weak)
}

fn scalar(function: &ScalarUDF, operands: Vec<Operand>, schema: &DFSchema) -> (Vec<Expr>, bool) {
    let choices = [
        core::coalesce,
        core::nvl,
        core::nullif,
        core::least,
        core::greatest,
    ];
    let is = |builtin: &fn() -> Arc<ScalarUDF>| builtin().name() == function.name();
    let is_decimal = |own: &Operand| own.number_type(schema).is_some_and(|ty| ty.is_decimal());
    match function.name() {
        _ if choices.iter().any(is) => unify(operands, Purpose::Choice, schema),
        // The value of a `lag` or a `lead`, and its default.
        "widened" => unify(operands, Purpose::Choice, schema),
        "make_array" => {
            let items = operands
                .into_iter()
                .map(|own| Operand::new(own.plain(), false));
            match items.collect::<Vec<_>>() {
                items if items.iter().any(is_decimal) => unify(items, Purpose::Choice, schema),
                items => first_kept(false, items),
            }
        }
        // The result has the type of the arguments, and may need more digits than they have.
        "lcm" if (operands.iter()).any(|own| !own.is_weak && is_decimal(own)) => {
            let (factors, _) = unify(operands, Purpose::Choice, schema);
            let widen = |factor: Expr| match data_type(&factor, schema) {
                Ok(DataType::Decimal128(..MAX_DIGITS, scale)) => {
                    cast(factor, DataType::Decimal128(MAX_DIGITS, scale))
                }
                _ => factor,
            };
            (factors.into_iter().map(widen).collect(), false)
        }
        "concat" | "concat_ws" => (operands.into_iter().map(|own| own.expr).collect(), false),
        name => first_kept(name == "abs" && *function == *math::abs(), operands),
    }
}

/// A call of `round` or its kin on a decimal, to a fixed number of digits.
fn rounded(function: &ScalarUDF, operands: &[Operand], schema: &DFSchema) -> Option<Operand> {
    let (rounding, builtin) = match function.name() {
        "round" => (Rounding::Nearest, math::round()),
        "trunc" => (Rounding::TowardZero, math::trunc()),
        "floor" => (Rounding::Down, math::floor()),
        "ceil" => (Rounding::Up, math::ceil()),
        _ => return None,
    };
    let (number, kept) = match operands {
        _ if *function != *builtin => return None,
        [number] => (number, 0),
        [number, kept] if let Some(&ScalarValue::Int64(Some(kept))) = kept.expr.as_literal() => {
            (number, kept)
        }
        _ => return None,
    };
    let ty = number.number_type(schema)?;
    let own = Digits::of(&ty).filter(|_| ty.is_decimal() || kept < 0)?;
    let expr = match u8::try_from(kept.min(MAX_DIGITS.into())) {
        Ok(scale) if scale >= own.scale => {
            let scale = scale
                .min(MAX_DIGITS.saturating_sub(own.whole))
                .max(own.scale);
            let padded = Digits { scale, ..own }.data_type(is_long(&ty));
            number.clone().convert(&padded, schema)
        }
        _ => {
            let decimal = number.clone().convert(&own.data_type(is_long(&ty)), schema);
            let kept = lit(kept.max(-1 - i64::from(own.whole)));
            rounding.udf().call(vec![decimal, kept])
        }
    };
    Some(match ty.is_integer() {
        true if ty != DataType::UInt64 => Operand::new(cast(expr, DataType::Int64), false),
        // A product has 256 bits only for the sake of the decimals that have now gone.
        _ if is_long(&ty) && own.scale > MAX_PRODUCT_SCALE && kept < 19 => {
            let digits = Digits {
                scale: kept.max(0) as u8,
                ..own
            };
            Operand::new(cast(expr, digits.data_type(false)), false)
        }
        _ => Operand::new(expr, number.is_weak),
    })
}

fn aggregate(
    function: &mut Arc<AggregateUDF>,
    operands: Vec<Operand>,
    schema: &DFSchema,
) -> (Vec<Expr>, bool) {
    let keeps = ["sum", "min", "max", "first_value", "last_value"].contains(&function.name());
    let (children, is_weak) = first_kept(keeps, operands);
    let ty = children
        .first()
        .and_then(|term| data_type(term, schema).ok());
    if let Some(total) = ty.and_then(|ty| for_terms(function, &ty)) {
        *function = total;
    }
    if *function == percentile_cont_udaf() {
        *function = percentile();
    }
    (children, is_weak)
}
