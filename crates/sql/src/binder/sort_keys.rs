//! The keys of `ORDER BY` and `DISTINCT ON` that stand for a result, by its name or its place.

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{Distinct, Expr, Select, SelectItem};

use crate::syntax::sort_keys::position;

/// Takes the parentheses off a key that is only a name or a place.
pub(super) fn strip_parentheses(key: &mut Expr) {
    let mut inner = &*key;
    while let Expr::Nested(next) = inner {
        inner = next;
    }
    if matches!(inner, Expr::Identifier(_)) || position(inner).is_some() {
        *key = inner.clone();
    }
}

/// Replaces a key that is a place by the name or the expression of that result, if no `*` comes before it. Returns
/// whether the result was found.
pub(super) fn spell_place(key: &mut Expr, items: &[SelectItem]) -> bool {
    let mut results = items.iter().map_while(|item| match item {
        SelectItem::ExprWithAlias { alias, .. } => Some(Expr::Identifier(alias.clone())),
        // Alone, a number would be another place.
        SelectItem::UnnamedExpr(expr @ Expr::Value(_)) => Some(Expr::Nested(expr.clone().into())),
        SelectItem::UnnamedExpr(expr) => Some(expr.clone()),
        _ => None,
    });
    let result = position(key).and_then(|place| results.nth(place));
    result.map(|result| *key = result).is_some()
}

/// DataFusion takes a place in `DISTINCT ON` for a constant, and so keeps one row.
pub(super) fn spell_distinct_places(select: &mut Select) -> Result<()> {
    let Some(Distinct::On(keys)) = &mut select.distinct else {
        return Ok(());
    };
    for key in keys.iter_mut().filter(|key| position(key).is_some()) {
        if !spell_place(key, &select.projection) {
            return plan_err!(
                "DISTINCT ON ({key}) is no place in the SELECT list before any *; write the column's name"
            );
        }
    }
    Ok(())
}
