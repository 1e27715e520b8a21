//! Settles the operands and the result of arithmetic on times, and plans `extract`.

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, Operator, binary_expr, cast};
use datafusion::sql::sqlparser::ast::BinaryOperator;
use manylane_common::types::sql_type;
use manylane_functions::time::{
    INTERVAL, TIMESTAMP, TimeFunction, is_date, is_dated, is_instant, is_interval, is_time_of_day,
    parse_timestamp, tick,
};

use super::types::{common_timestamp, converted, type_of};

/// The name of the field in a cast that an operator needs. It is chosen again once the operands' types are settled, since a
/// `CASE` or a `UNION` of dates and timestamps is planned with the type of its first.
const OPERAND: &str = "operand";

#[derive(Debug)]
pub(super) struct TimePlanner;

impl ExprPlanner for TimePlanner {
    fn plan_binary_op(
        &self,
        mut raw: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator as B;
        let op = match &raw.op {
            B::Plus => Operator::Plus,
            B::Minus => Operator::Minus,
            B::Multiply => Operator::Multiply,
            B::Divide => Operator::Divide,
            B::Eq | B::NotEq | B::Lt | B::LtEq | B::Gt | B::GtEq => {
                // DataFusion compares no text with an interval.
                let is_text = |expr: &Expr| {
                    expr.as_literal()
                        .is_some_and(|text| text.data_type().is_string())
                };
                if is_text(&raw.right) && is_interval(&type_of(&raw.left, schema)) {
                    raw.right = cast(raw.right, INTERVAL);
                } else if is_text(&raw.left) && is_interval(&type_of(&raw.right, schema)) {
                    raw.left = cast(raw.left, INTERVAL);
                }
                return Ok(PlannerResult::Original(raw));
            }
            _ => return Ok(PlannerResult::Original(raw)),
        };
        let types = [&raw.left, &raw.right].map(|side| type_of(side, schema));
        // A part of a time is no integer in PostgreSQL, so its quotient keeps its fraction.
        if op == Operator::Divide
            && types.iter().all(DataType::is_integer)
            && (has_part(&raw.left) || has_part(&raw.right))
        {
            raw.left = cast(raw.left, DataType::Float64);
        }
        Ok(match types.iter().any(DataType::is_temporal) {
            true => PlannerResult::Planned(arithmetic(raw.left, op, raw.right, types)?),
            false => PlannerResult::Original(raw),
        })
    }

    fn plan_extract(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        Ok(PlannerResult::Planned(TimeFunction::Part.call(arguments)))
    }
}

/// Whether `expr` is a part of a time, or arithmetic on one.
fn has_part(expr: &Expr) -> bool {
    match expr {
        Expr::ScalarFunction(call) => TimeFunction::of(&call.func) == Some(TimeFunction::Part),
        Expr::BinaryExpr(binary) => has_part(&binary.right) || has_part(&binary.left),
        Expr::Negative(operand) => has_part(operand),
        _ => false,
    }
}

/// The same for an operator that no SQL has planned, or whose parameters have got their types since.
pub(super) fn rewrite(mut binary: BinaryExpr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    for side in [&mut binary.left, &mut binary.right] {
        if let Expr::Cast(cast) = &mut **side
            && cast.field.name() == OPERAND
        {
            **side = std::mem::take(&mut *cast.expr);
        }
    }
    let types = [&binary.left, &binary.right].map(|side| type_of(side, schema));
    match types.iter().any(DataType::is_temporal) {
        true => arithmetic(*binary.left, binary.op, *binary.right, types).map(Transformed::yes),
        false => Ok(Transformed::no(Expr::BinaryExpr(binary))),
    }
}

/// `expr`, which has the type `from`, as an operand of the type `to`.
fn operand(expr: Expr, from: &DataType, to: &DataType) -> Expr {
    match from == to {
        true => expr,
        false => Expr::Cast(Cast {
            expr: Box::new(expr),
            field: Field::new(OPERAND, to.clone(), true).into(),
        }),
    }
}

/// Whether a timestamp of the type `ty` needs no finer unit once `step` is added.
fn holds_sum(ty: &DataType, step: &Expr) -> bool {
    tick(ty) <= tick(&TIMESTAMP)
        || matches!(step.as_literal(), Some(ScalarValue::IntervalMonthDayNano(Some(step)))
            if i128::from(step.nanoseconds) % tick(ty) == 0)
}

fn arithmetic(left: Expr, op: Operator, right: Expr, [a, b]: [DataType; 2]) -> Result<Expr> {
    use Operator::{Divide, Minus, Multiply, Plus};
    let shift = if op == Minus {
        TimeFunction::Subtract
    } else {
        TimeFunction::Add
    };
    let is_step = |ty: &DataType| is_interval(ty) || is_time_of_day(ty);
    let is_factor = |ty: &DataType| ty.is_numeric() || ty.is_string() || ty.is_null();
    // What is moved, or scaled, comes first.
    let rank = |ty: &DataType| [is_dated(ty), is_time_of_day(ty), is_interval(ty)];
    if matches!(op, Plus | Multiply) && rank(&a) < rank(&b) {
        return arithmetic(right, op, left, [b, a]);
    }
    Ok(match op {
        Multiply | Divide if is_step(&a) && is_factor(&b) => {
            let function = if op == Divide {
                TimeFunction::Divide
            } else {
                TimeFunction::Multiply
            };
            function.call(vec![converted(left, &a, &INTERVAL), right])
        }
        Plus | Minus if a.is_null() || b.is_null() => binary_expr(left, op, right),
        Plus | Minus if b.is_string() => {
            let text = right.as_literal().and_then(|text| text.try_as_str()?);
            let ty = match op == Minus
                && is_dated(&a)
                && text.is_none_or(|text| parse_timestamp(text).is_ok())
            {
                true => common_timestamp(&[a.clone(), b]).unwrap_or(a.clone()),
                false => INTERVAL,
            };
            return arithmetic(left, op, cast(right, ty.clone()), [a, ty]);
        }
        Minus if a.is_string() => {
            return arithmetic(cast(left, b.clone()), op, right, [b.clone(), b]);
        }
        Plus | Minus
            if is_date(&a) && (b.is_integer() || matches!(b, DataType::Decimal128(_, 0))) =>
        {
            shift.call(vec![left, converted(right, &b, &DataType::Int64)])
        }
        Plus | Minus if is_dated(&a) && is_step(&b) => {
            let ty = match &a {
                DataType::Timestamp(..) if holds_sum(&a, &right) => a.clone(),
                _ => common_timestamp(&[a.clone(), TIMESTAMP]).unwrap_or(TIMESTAMP),
            };
            let left = operand(left, &a, &ty);
            match is_instant(&ty) || is_time_of_day(&b) {
                true => shift.call(vec![left, right]),
                false => binary_expr(left, op, right),
            }
        }
        // DataFusion's analysis of a filter's range fails on the difference of two dates.
        Minus if is_date(&a) && is_date(&b) => {
            let days =
                |date, ty| operand(converted(date, ty, &DataType::Date32), ty, &DataType::Int64);
            days(left, &a) - days(right, &b)
        }
        Minus if is_dated(&a) && is_dated(&b) => {
            let common = common_timestamp(&[a.clone(), b.clone()]);
            let (a_to, b_to) = common.as_ref().map_or((&a, &b), |ty| (ty, ty));
            operand(left, &a, a_to) - operand(right, &b, b_to)
        }
        Plus | Minus if is_time_of_day(&a) && is_interval(&b) => shift.call(vec![left, right]),
        Plus | Minus if is_step(&a) && is_step(&b) && (op == Minus || is_interval(&a)) => {
            binary_expr(
                converted(left, &a, &INTERVAL),
                op,
                converted(right, &b, &INTERVAL),
            )
        }
        _ => {
            return plan_err!(
                "there is no operator {} {op} {}",
                sql_type(&a),
                sql_type(&b)
            );
        }
    })
}
