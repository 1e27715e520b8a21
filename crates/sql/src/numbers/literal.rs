//! Literals as decimals.
//!
//! The shortest text of a `DOUBLE` is nearly always what was written. Where it is not, since that ended in a zero or had
//! too many digits, the syntax tree gets a call of `exact_number` with the text.

use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, ExactNumberInfo, FunctionArg, FunctionArgExpr, FunctionArguments, SelectItem, SetExpr,
    UnaryOperator, Value, VisitorMut,
};
use manylane_functions::number::decimal::MAX_DIGITS;

use super::operand::Operand;
use crate::syntax;
use crate::syntax::dialect::visit_statement;

const EXACT_NUMBER: &str = "exact_number";

/// The decimal that `text` spells without an exponent, if it has at most 38 digits.
pub(super) fn decimal_of(text: &str) -> Option<ScalarValue> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits: i128 = format!("{whole}{fraction}").parse().ok()?;
    let length = digits
        .unsigned_abs()
        .checked_ilog10()
        .map_or(1, |log| log + 1);
    let scale = u8::try_from(fraction.len()).ok()?;
    let precision = scale.max(length as u8);
    (precision <= MAX_DIGITS).then_some(ScalarValue::Decimal128(
        Some(digits),
        precision,
        scale as i8,
    ))
}

/// The shortest decimal with a fraction that reads back as `x`.
fn shortest(x: f64) -> Option<ScalarValue> {
    let is_negative_zero = x == 0.0 && x.is_sign_negative();
    match x.fract() == 0.0 {
        _ if is_negative_zero => None,
        true => decimal_of(&format!("{x}.0")),
        false => decimal_of(&x.to_string()),
    }
}

/// The nearest `DOUBLE` to a decimal.
pub(super) fn nearest_double(digits: i128, scale: i8) -> f64 {
    format!("{digits}e{}", -scale).parse().unwrap_or(f64::NAN)
}

/// Whether a `DOUBLE` has all of the value of `decimal`.
fn fits_double(decimal: &ScalarValue) -> bool {
    let ScalarValue::Decimal128(Some(digits), _, scale) = *decimal else {
        return false;
    };
    let significant = |text: String| text.replace('.', "").trim_matches('0').to_owned();
    let double = nearest_double(digits, scale).abs();
    significant(double.to_string()) == significant(digits.unsigned_abs().to_string())
}

/// `expr` as a decimal, if it is a literal with a point.
pub(super) fn exact(expr: &Expr) -> Option<Operand> {
    let value = match expr {
        Expr::Literal(ScalarValue::Float64(Some(x)), None) => shortest(*x)?,
        Expr::ScalarFunction(call) if call.func.inner().is::<ExactNumber>() => {
            match call.args[0].as_literal()? {
                ScalarValue::Null => return Some(Operand::new(lit(ScalarValue::Null), false)),
                text => decimal_of(text.try_as_str()??)?,
            }
        }
        _ => return None,
    };
    let is_weak = expr.as_literal().is_some() || fits_double(&value);
    Some(Operand {
        expr: lit(value),
        is_weak,
        is_long: !is_weak,
    })
}

/// `expr` as a decimal, if it is a number in quotes.
pub(super) fn quoted(expr: &Expr) -> Option<Operand> {
    let text = expr.as_literal()?.try_as_str()??.trim();
    let double: f64 = text.parse().ok()?;
    let value = decimal_of(text).or_else(|| shortest(double))?;
    let is_weak = fits_double(&value);
    Some(Operand {
        expr: lit(value),
        is_weak,
        is_long: !is_weak,
    })
}

pub(super) fn exact_number() -> Arc<ScalarUDF> {
    Arc::new(ExactNumber.into())
}

/// A number as text. Until its type is settled, it has the name and the type of the literal that it stands for.
#[derive(Debug, PartialEq, Eq, Hash)]
struct ExactNumber;

impl ScalarUDFImpl for ExactNumber {
    fn name(&self) -> &str {
        EXACT_NUMBER
    }

    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        let text = arguments
            .first()
            .and_then(|text| text.as_literal()?.try_as_str()?);
        let value = ScalarValue::Float64(text.and_then(|text| text.parse().ok()));
        Ok(lit(value).schema_name().to_string())
    }

    fn signature(&self) -> &Signature {
        static ONE: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &ONE
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let text = call.args[0].to_array(call.number_rows)?;
        Ok(cast(&text, &DataType::Float64)?.into())
    }
}

/// The text of `expr`, if it is a number, with any sign.
fn number(expr: &ast::Expr) -> Option<String> {
    match expr {
        ast::Expr::Value(value) if let Value::Number(digits, _) = &value.value => {
            Some(digits.replace('_', ""))
        }
        ast::Expr::UnaryOp { op, expr } if *op == UnaryOperator::Minus => {
            Some(format!("-{}", number(expr)?))
        }
        _ => None,
    }
}

fn is_integer(text: &str) -> bool {
    text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok()
}

fn call(argument: Value) -> ast::Expr {
    syntax::ast::call(EXACT_NUMBER, [ast::Expr::value(argument)])
}

fn keep_digits(expr: &mut ast::Expr) {
    if let Some(text) = number(expr).filter(|text| !is_integer(text))
        && let Some(written) = decimal_of(&text)
        && text.parse().ok().and_then(shortest) != Some(written)
    {
        *expr = call(Value::SingleQuotedString(text));
    }
}

/// DataFusion would cast the integers and NULLs in a column with a fraction, as if the query asked for floats.
fn keep_values_exact(body: &mut SetExpr) {
    let values = match body {
        SetExpr::Values(values) => values,
        SetExpr::SetOperation { left, right, .. } => {
            keep_values_exact(left);
            return keep_values_exact(right);
        }
        _ => return,
    };
    let width = values.rows.first().map_or(0, |row| row.content.len());
    for column in 0..width {
        let cells = values.rows.iter_mut();
        let mut cells: Vec<_> = cells
            .filter_map(|row| row.content.get_mut(column))
            .collect();
        if !(cells.iter()).any(|cell| number(cell).is_some_and(|text| !is_integer(&text))) {
            continue;
        }
        for cell in &mut cells {
            match number(cell) {
                Some(text) if is_integer(&text) => **cell = call(Value::SingleQuotedString(text)),
                _ if matches!(cell, ast::Expr::Value(own) if own.value == Value::Null) => {
                    **cell = call(Value::Null);
                }
                _ => keep_digits(cell),
            }
        }
    }
}

/// It visits only the places where any expression may stand for a literal.
struct WrittenDigits;

impl VisitorMut for WrittenDigits {
    type Break = ();

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<()> {
        if let ast::Statement::Update(update) = statement {
            (update.assignments.iter_mut()).for_each(|set| keep_digits(&mut set.value));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<()> {
        keep_values_exact(&mut query.body);
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<()> {
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = item {
                keep_digits(expr);
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<()> {
        use ast::Expr as E;
        // DataFusion's ranks are unsigned, and it refuses to negate those.
        if let E::UnaryOp {
            op: UnaryOperator::Minus,
            expr: rank,
        } = expr
            && let E::Function(call) = &**rank
            && ["row_number", "rank", "dense_rank", "ntile"]
                .contains(&&*call.name.to_string().to_lowercase())
        {
            let zero = Box::new(E::value(Value::Number("0".to_owned(), false)));
            *expr = E::BinaryOp {
                left: zero,
                op: ast::BinaryOperator::Minus,
                right: rank.clone(),
            };
        }
        if let E::Cast {
            expr, data_type, ..
        } = expr
            && let ast::DataType::Numeric(size @ ExactNumberInfo::None)
            | ast::DataType::Decimal(size @ ExactNumberInfo::None) = data_type
            && let Some(ScalarValue::Decimal128(_, _, scale @ 11..)) =
                number(expr).and_then(|text| decimal_of(&text))
        {
            // A bare `NUMERIC` has only ten decimals.
            *size = ExactNumberInfo::PrecisionAndScale(MAX_DIGITS.into(), scale.into());
        }
        let operands: Vec<&mut E> = match expr {
            E::Cast { expr, .. } | E::Nested(expr) | E::InSubquery { expr, .. } => vec![expr],
            E::BinaryOp { left, right, .. }
            | E::IsDistinctFrom(left, right)
            | E::IsNotDistinctFrom(left, right) => vec![left, right],
            E::Between {
                expr, low, high, ..
            } => vec![expr, low, high],
            E::InList { expr, list, .. } => list.iter_mut().chain([&mut **expr]).collect(),
            E::Case {
                conditions,
                else_result,
                ..
            } => (conditions.iter_mut())
                .flat_map(|arm| [&mut arm.condition, &mut arm.result])
                .chain(else_result.as_deref_mut())
                .collect(),
            E::Function(ast::Function {
                args: FunctionArguments::List(list),
                ..
            }) => (list.args.iter_mut())
                .filter_map(|argument| match argument {
                    FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
                    _ => None,
                })
                .collect(),
            _ => Vec::new(),
        };
        operands.into_iter().for_each(keep_digits);
        ControlFlow::Continue(())
    }
}

pub(crate) fn rewrite_syntax(statement: &mut Statement, _: &SessionState) -> Result<()> {
    let _ = visit_statement(statement, &mut WrittenDigits);
    Ok(())
}
