//! Comparisons of rows such as `(a, b) < (c, d)`, which go field by field and are unknown where a NULL might decide.
//!
//! DataFusion compares them as structs, in which NULL is an ordinary value.

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, UnaryOperator};

use super::syntax::{binary, called, joined};

/// The fields of `expr`, if it is written as a row.
fn fields(expr: &Expr) -> Option<Vec<&Expr>> {
    match expr {
        Expr::Nested(inner) => fields(inner),
        Expr::Tuple(fields) => Some(fields.iter().collect()),
        _ => called(expr).and_then(|(name, fields)| (name == "row").then_some(fields)),
    }
    .filter(|fields| !fields.is_empty())
}

fn pairs(left: &Expr, right: &Expr) -> Result<Option<Vec<(Expr, Expr)>>> {
    let Some((a, b)) = fields(left).zip(fields(right)) else {
        return Ok(None);
    };
    if a.len() != b.len() {
        return plan_err!("the rows {left} and {right} have different numbers of fields");
    }
    Ok(Some(
        a.into_iter().cloned().zip(b.into_iter().cloned()).collect(),
    ))
}

fn compare(left: &Expr, op: BinaryOperator, right: &Expr) -> Result<Option<Expr>> {
    use BinaryOperator as B;
    let Some(mut pairs) = pairs(left, right)? else {
        return Ok(None);
    };
    let strict = match op {
        B::Eq | B::NotEq => {
            let each = pairs.into_iter().map(|(a, b)| binary(a, op.clone(), b));
            return Ok(joined(
                each.collect(),
                &if op == B::Eq { B::And } else { B::Or },
            ));
        }
        B::Lt | B::LtEq => B::Lt,
        B::Gt | B::GtEq => B::Gt,
        _ => return Ok(None),
    };
    let last = pairs.pop().map(|(a, b)| binary(a, op, b));
    Ok(last.map(|last| {
        pairs.into_iter().rfold(last, |rest, (a, b)| {
            let tie = binary(binary(a.clone(), B::Eq, b.clone()), B::And, rest);
            binary(binary(a, strict.clone(), b), B::Or, tie)
        })
    }))
}

/// `expr` in terms of its rows' fields, if it tests rows.
pub(super) fn expand(expr: &Expr) -> Result<Option<Expr>> {
    use BinaryOperator as B;
    let each = |row, test: fn(Box<Expr>) -> Expr| {
        let tests = fields(row)?
            .into_iter()
            .map(|field| test(Box::new(field.clone())));
        joined(tests.collect(), &B::And)
    };
    let pairwise = |left, right, test: fn(Box<Expr>, Box<Expr>) -> Expr, op| {
        let tests = pairs(left, right)?.into_iter().flatten();
        Ok(joined(
            tests.map(|(a, b)| test(a.into(), b.into())).collect(),
            &op,
        ))
    };
    let negate = |test: Option<Expr>, is_negated| match is_negated {
        true => test.map(|test| Expr::UnaryOp {
            op: UnaryOperator::Not,
            expr: test.into(),
        }),
        false => test,
    };
    match expr {
        Expr::BinaryOp { left, op, right } => compare(left, op.clone(), right),
        Expr::IsNull(row) => Ok(each(row, Expr::IsNull)),
        Expr::IsNotNull(row) => Ok(each(row, Expr::IsNotNull)),
        Expr::IsDistinctFrom(left, right) => pairwise(left, right, Expr::IsDistinctFrom, B::Or),
        Expr::IsNotDistinctFrom(left, right) => {
            pairwise(left, right, Expr::IsNotDistinctFrom, B::And)
        }
        Expr::InList {
            expr,
            list,
            negated,
        } => {
            let tests = list.iter().map(|row| compare(expr, B::Eq, row));
            let tests = tests.collect::<Result<Option<Vec<_>>>>()?;
            Ok(negate(
                tests.and_then(|tests| joined(tests, &B::Or)),
                *negated,
            ))
        }
        Expr::Between {
            expr,
            negated,
            low,
            high,
        } => {
            let bounds = compare(expr, B::GtEq, low)?.zip(compare(expr, B::LtEq, high)?);
            Ok(negate(
                bounds.map(|(low, high)| binary(low, B::And, high)),
                *negated,
            ))
        }
        _ => Ok(None),
    }
}
