//! The identities of `AND`, `OR`, `NOT` and `IN` that hold in three-valued logic.
//!
//! DataFusion 55 also intersects and subtracts `IN` lists as if they were sets, which loses NULL
//! (<https://github.com/apache/datafusion/issues/24246>). Operands stay in their order, since one may guard the next.

#![allow(
    clippy::mutable_key_type,
    reason = "the hash of an expression never changes"
)]

use std::collections::HashSet;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::utils::{split_binary_owned, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Like, Operator, binary_expr, lit};

/// The longest `IN` list on a column that becomes comparisons, as in DataFusion.
const SHORT_LIST: usize = 3;

/// The value of `expr`, if it is a boolean constant.
pub(super) fn truth(expr: &Expr) -> Option<Option<bool>> {
    match expr.as_literal()? {
        ScalarValue::Boolean(value) => Some(*value),
        ScalarValue::Null => Some(None),
        _ => None,
    }
}

/// `operands`, without the repetitions of those that give the same value each time.
pub(super) fn distinct(operands: Vec<Expr>) -> Vec<Expr> {
    let mut seen = HashSet::new();
    let is_new: Vec<bool> = (operands.iter())
        .map(|operand| seen.insert(operand) || operand.is_volatile())
        .collect();
    let kept = operands.into_iter().zip(is_new).filter(|(_, new)| *new);
    kept.map(|(operand, _)| operand).collect()
}

/// Simplified `operands`, joined by `op`, which is `AND` or `OR`.
pub(super) fn connect(op: Operator, operands: Vec<Expr>) -> Expr {
    let decisive = op == Operator::Or;
    let mut kept = Vec::new();
    for operand in (operands.into_iter()).flat_map(|operand| split_binary_owned(operand, op)) {
        match truth(&operand) {
            Some(Some(value)) if value == decisive => return lit(decisive),
            Some(Some(_)) => {}
            Some(None) => kept.push(lit(ScalarValue::Boolean(None))),
            None => kept.push(operand),
        }
    }
    let mut kept = distinct(kept);
    if op == Operator::Or && kept.len() > 1 {
        if let Some(factored) = factor(&kept) {
            return factored;
        }
        kept = gather_equalities(kept);
    }
    let all = kept
        .into_iter()
        .reduce(|all, next| binary_expr(all, op, next));
    all.unwrap_or(lit(!decisive))
}

/// `(a AND b) OR (a AND c)` as `a AND (b OR c)`, which shows the key of TPC-H 19's join.
fn factor(alternatives: &[Expr]) -> Option<Expr> {
    let mut common = split_conjunction(&alternatives[0]);
    common.retain(|part| !part.is_volatile());
    for alternative in &alternatives[1..] {
        let parts: HashSet<_> = split_conjunction(alternative).into_iter().collect();
        common.retain(|part| parts.contains(part));
        if common.is_empty() {
            return None;
        }
    }
    let rest = alternatives.iter().map(|alternative| {
        let parts = split_conjunction(alternative).into_iter();
        let own = parts.filter(|part| !common.contains(part));
        connect(Operator::And, own.cloned().collect())
    });
    let rest = connect(Operator::Or, rest.collect());
    let parts = common.into_iter().cloned().chain([rest]);
    Some(connect(Operator::And, parts.collect()))
}

/// The column that `expr` compares with constants, and those constants. A list of floats would be matched by its bits.
fn as_list(expr: &Expr) -> Option<(&Expr, &[Expr])> {
    let (column, list) = match expr {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: Operator::Eq,
            right,
        }) => (left, std::slice::from_ref(&**right)),
        Expr::InList(list) if !list.negated => (&list.expr, &list.list[..]),
        _ => return None,
    };
    let is_plain = |item: &Expr| {
        let ty = item.as_literal().map(ScalarValue::data_type);
        ty.is_some_and(|ty| !ty.is_floating() && !ty.is_nested())
    };
    (column.try_as_col().is_some() && list.iter().all(is_plain)).then_some((&**column, list))
}

/// Makes each long run of `x = 1 OR x = 2 OR ...` one list.
fn gather_equalities(alternatives: Vec<Expr>) -> Vec<Expr> {
    let is_alike = |a: &Expr, b: &Expr| as_list(a).zip(as_list(b)).is_some_and(|(a, b)| a.0 == b.0);
    let mut gathered = Vec::new();
    for run in alternatives.chunk_by(is_alike) {
        let items = run.iter().filter_map(as_list).flat_map(|(_, list)| list);
        match as_list(&run[0]) {
            Some((column, _)) if run.len() > 1 && items.clone().count() > SHORT_LIST => {
                let items = distinct(items.cloned().collect());
                gathered.push(column.clone().in_list(items, false));
            }
            _ => gathered.extend_from_slice(run),
        }
    }
    gathered
}

/// `NOT expr`, with the negation moved inwards.
pub(super) fn negate(expr: Expr) -> Expr {
    match expr {
        Expr::Not(inner) => *inner,
        Expr::IsNull(inner) => Expr::IsNotNull(inner),
        Expr::IsNotNull(inner) => Expr::IsNull(inner),
        Expr::Literal(ScalarValue::Boolean(value), _) => {
            lit(ScalarValue::Boolean(value.map(|value| !value)))
        }
        Expr::InList(list) => Expr::InList(InList {
            negated: !list.negated,
            ..list
        }),
        Expr::Like(like) => Expr::Like(Like {
            negated: !like.negated,
            ..like
        }),
        Expr::BinaryExpr(BinaryExpr {
            op: op @ (Operator::And | Operator::Or),
            ..
        }) => {
            let dual = match op {
                Operator::And => Operator::Or,
                _ => Operator::And,
            };
            let operands = split_binary_owned(expr, op).into_iter();
            connect(dual, operands.map(negate).collect())
        }
        Expr::BinaryExpr(binary) => match binary.op.negate() {
            Some(op) => Expr::BinaryExpr(BinaryExpr { op, ..binary }),
            None => !Expr::BinaryExpr(binary),
        },
        other => !other,
    }
}

/// Whether `list` is quicker as comparisons.
pub(super) fn is_short(list: &InList) -> bool {
    list.list.len() <= 1 || list.list.len() <= SHORT_LIST && list.expr.try_as_col().is_some()
}

/// The predicate of a filter or a join, for which NULL is the same as false.
pub(super) fn as_condition(predicate: Expr) -> Expr {
    match &predicate {
        Expr::BinaryExpr(BinaryExpr {
            op: op @ (Operator::And | Operator::Or),
            ..
        }) => {
            let op = *op;
            let operands = split_binary_owned(predicate, op).into_iter();
            connect(op, operands.map(as_condition).collect())
        }
        _ if truth(&predicate) == Some(None) => lit(false),
        _ => predicate,
    }
}
