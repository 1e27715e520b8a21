//! What evaluating an expression can do apart from giving its value.

use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, Operator};

use super::casts::is_lossless;
use crate::rewrite::data_type;

/// Whether `expr` may raise an error for some row, and so must see only the rows that the statement gives it.
pub(crate) fn can_fail(expr: &Expr, schema: &DFSchema) -> bool {
    let fails = |node: &Expr| match node {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::Divide | Operator::Modulo => right.as_literal().is_none(),
            Operator::Plus | Operator::Minus | Operator::Multiply => {
                !data_type(left, schema).is_ok_and(|ty| ty.is_floating())
            }
            _ => false,
        },
        Expr::Cast(Cast { expr, field }) => !data_type(expr, schema).is_ok_and(|from| {
            is_lossless(&from, field.data_type())
                || from.is_numeric() && field.data_type().is_floating()
        }),
        _ => matches!(node, Expr::ScalarFunction(_) | Expr::HigherOrderFunction(_)),
    };
    expr.exists(|node| Ok(fails(node))).unwrap_or(true)
}

/// Whether `expr` matches text against a pattern, which takes far longer than a comparison.
pub(super) fn matches_pattern(expr: &Expr) -> bool {
    let matches = |node: &Expr| match node {
        Expr::BinaryExpr(binary) => is_regex(binary.op),
        _ => matches!(node, Expr::Like(_) | Expr::SimilarTo(_)),
    };
    expr.exists(|node| Ok(matches(node))).unwrap_or(true)
}

pub(super) fn is_regex(op: Operator) -> bool {
    use Operator::{RegexIMatch, RegexMatch, RegexNotIMatch, RegexNotMatch};
    matches!(
        op,
        RegexMatch | RegexIMatch | RegexNotMatch | RegexNotIMatch
    )
}
