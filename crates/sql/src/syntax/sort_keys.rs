//! Makes the keys of an `ORDER BY` columns of its `SELECT`, and drops those after the sort.
//!
//! Within an expression, a name means a column of the tables before it means an alias. DataFusion 55 has that the other way
//! round, and sorts `SELECT -k AS k ... ORDER BY k + 1` backwards. It also refuses `ORDER BY t.k` there, a key of a
//! grouping set that is not selected, and the place of `max(k) + 1`. In the `SELECT` list it reads them all rightly.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    Distinct, ExcludeSelectItem, Expr, GroupByExpr, Ident, OrderByKind, PipeOperator, Query,
    Select, SelectItem, SetExpr, Value, VisitorMut, WildcardAdditionalOptions, visit_expressions,
};

use super::dialect::visit_statement;
use super::namesakes::{is_column, item_expr, spelling};

/// Which keys to select, of those that are not a name or a position alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SortKeys {
    /// Those with a name that is an alias too.
    WithAliases,
    All,
}

/// Returns whether it has changed `statement`.
pub(super) fn select_sort_keys(statement: &mut Statement, keys: SortKeys) -> bool {
    let mut selector = Selector {
        keys,
        has_changed: false,
    };
    let ControlFlow::Continue(()) = visit_statement(statement, &mut selector);
    selector.has_changed
}

struct Selector {
    keys: SortKeys,
    has_changed: bool,
}

impl VisitorMut for Selector {
    type Break = Infallible;

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Infallible> {
        let kind = query.order_by.as_mut().map(|order| &mut order.kind);
        let (SetExpr::Select(select), Some(OrderByKind::Expressions(keys))) =
            (&mut *query.body, kind)
        else {
            return ControlFlow::Continue(());
        };
        let is_on = matches!(select.distinct, Some(Distinct::On(_)));
        // Another column would change the rows of these, or be stored.
        let is_closed = matches!(select.distinct, Some(Distinct::Distinct))
            || matches!(select.group_by, GroupByExpr::All(_))
            || select.into.is_some();
        if self.keys == SortKeys::All && !is_on {
            for place in keys.iter().filter_map(|key| position(&key.expr)) {
                self.has_changed |= name_result(select, place);
            }
        }
        let mut hidden = Vec::new();
        for key in keys.iter_mut().map(|key| &mut key.expr) {
            let is_wanted = self.keys == SortKeys::All || has_alias(key, select);
            if !is_wanted || is_name_or_position(key) {
                continue;
            }
            if is_closed {
                let mut items = select.projection.iter().map_while(item_expr);
                if let Some(place) = items.position(|item| item == key) {
                    *key = Expr::value(Value::Number((place + 1).to_string(), false));
                    name_result(select, place);
                    self.has_changed = true;
                }
                continue;
            }
            let alias = Ident::new(format!("__sort_key_{}", hidden.len()));
            let expr = std::mem::replace(key, Expr::Identifier(alias.clone()));
            if is_on && let Some(Distinct::On(on)) = &mut select.distinct {
                on.iter_mut()
                    .filter(|on| **on == expr)
                    .for_each(|on| *on = key.clone());
            }
            hidden.push((expr, alias));
        }
        if !hidden.is_empty() {
            let names = hidden
                .iter()
                .map(|(_, alias)| alias.clone().into())
                .collect();
            let rest = SelectItem::Wildcard(WildcardAdditionalOptions {
                opt_exclude: Some(ExcludeSelectItem::Multiple(names)),
                ..Default::default()
            });
            query
                .pipe_operators
                .insert(0, PipeOperator::Select { exprs: vec![rest] });
            let items = hidden
                .into_iter()
                .map(|(expr, alias)| SelectItem::ExprWithAlias { expr, alias });
            select.projection.extend(items);
            self.has_changed = true;
        }
        ControlFlow::Continue(())
    }
}

/// The place, from 0, of the result that a key such as `2` stands for.
pub(crate) fn position(key: &Expr) -> Option<usize> {
    let Expr::Value(value) = key else { return None };
    value.to_string().parse::<usize>().ok()?.checked_sub(1)
}

/// Names the result at `place` as it is written, unless it has a name. Above groups, DataFusion finds no other by its
/// place. After a `*` it may be any. Returns whether `select` has changed.
fn name_result(select: &mut Select, place: usize) -> bool {
    let known = select.projection.iter().map_while(item_expr).count();
    let places = if place < known {
        place..place + 1
    } else {
        known..select.projection.len()
    };
    let mut has_changed = false;
    for item in &mut select.projection[places] {
        if let SelectItem::UnnamedExpr(expr) = item
            && !is_column(expr)
        {
            let (alias, expr) = (Ident::with_quote('"', expr.to_string()), expr.clone());
            (*item, has_changed) = (SelectItem::ExprWithAlias { expr, alias }, true);
        }
    }
    has_changed
}

fn is_name_or_position(key: &Expr) -> bool {
    match key {
        Expr::Nested(inner) => is_name_or_position(inner),
        _ => matches!(key, Expr::Identifier(_) | Expr::Value(_)),
    }
}

fn has_alias(key: &Expr, select: &Select) -> bool {
    let is_alias = |name: &Ident| {
        (select.projection.iter()).any(|item| matches!(item, SelectItem::ExprWithAlias { alias, .. } if spelling(alias) == spelling(name)))
    };
    let has_subquery = visit_expressions(key, |part| match part {
        Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. } => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    })
    .is_break();
    let search = visit_expressions(key, |part| match part {
        Expr::Identifier(name) if is_alias(name) => ControlFlow::Break(()),
        // A subquery in the sort would find both `t.k` and the alias `k` in its outer query.
        Expr::CompoundIdentifier(parts) if has_subquery && parts.last().is_some_and(is_alias) => {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    });
    search.is_break()
}
