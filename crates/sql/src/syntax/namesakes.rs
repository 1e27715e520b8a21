//! Tells apart the columns to which DataFusion would give one name.
//!
//! It names a column by printing its expression without casts, parentheses or the bodies of subqueries, and refuses a name
//! that comes twice. So it refuses `SELECT a, a`, `max(a), max(a::TEXT)` and `GROUP BY a, a::TEXT`. Such a statement is
//! planned again, with `:1`, `:2` and so on after each repeated name of a result. An aggregate, a window or a key that
//! prints like another gets a `CASE` that is always taken, which the optimizer removes.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Expr, GroupByExpr, Ident, OrderBy, OrderByKind, Query, Select,
    SelectItem, SetExpr, Value, VisitMut, VisitorMut, visit_expressions, visit_expressions_mut,
};

use super::ast::{call, case_when};
use super::dialect::visit_statement;

/// Returns whether it has changed `statement`.
pub(super) fn rename_namesakes(statement: &mut Statement, state: &SessionState) -> bool {
    let mut renamer = Renamer {
        state,
        has_changed: false,
    };
    let ControlFlow::Continue(()) = visit_statement(statement, &mut renamer);
    renamer.has_changed
}

struct Renamer<'a> {
    state: &'a SessionState,
    has_changed: bool,
}

impl VisitorMut for Renamer<'_> {
    type Break = Infallible;

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Infallible> {
        self.body(&mut query.body, &mut query.order_by);
        ControlFlow::Continue(())
    }
}

impl Renamer<'_> {
    fn body(&mut self, body: &mut SetExpr, order: &mut Option<OrderBy>) {
        match body {
            SetExpr::Select(select) => self.select(select, order),
            SetExpr::SetOperation { left, right, .. } => {
                self.body(left, &mut None);
                self.body(right, &mut None);
            }
            _ => {}
        }
    }

    fn select(&mut self, select: &mut Select, order: &mut Option<OrderBy>) {
        let is_one_table = matches!(&select.from[..], [table] if table.joins.is_empty());
        let keys = self.keys(select);
        self.name_results(select, order, &keys);
        // Its queries have been seen to, and have scopes of their own.
        let outside = (std::mem::take(&mut select.from), select.selection.take());
        let mut calls = Vec::new();
        let mut collect = |expr: &Expr| {
            calls.extend(self.is_computed_apart(expr).then(|| expr.clone()));
            ControlFlow::<Infallible>::Continue(())
        };
        let ControlFlow::Continue(()) = visit_expressions(&*select, &mut collect);
        let ControlFlow::Continue(()) = visit_expressions(&*order, &mut collect);
        for (alike, are_calls) in [(calls, true), (keys, false)] {
            let numbers = number_namesakes(&alike, is_one_table);
            if numbers.is_empty() {
                continue;
            }
            self.has_changed = true;
            let mut mark = |expr: &mut Expr| {
                if !matches!(expr, Expr::Nested(_))
                    && let Some(&number) = numbers.get(&meaning(expr, is_one_table))
                {
                    match are_calls {
                        true => drop(expr.visit(&mut MarkOperand { number, depth: 0 })),
                        false => mark(expr, number),
                    }
                }
                ControlFlow::<Infallible>::Continue(())
            };
            let ControlFlow::Continue(()) = visit_expressions_mut(select, &mut mark);
            let ControlFlow::Continue(()) = visit_expressions_mut(order, &mut mark);
        }
        (select.from, select.selection) = outside;
    }

    /// Whether `expr` is an aggregate or a window, and so a column of a node below the result.
    fn is_computed_apart(&self, expr: &Expr) -> bool {
        matches!(expr, Expr::Function(call) if call.over.is_some()
            || self.state.aggregate_functions().contains_key(&call.name.to_string().to_lowercase()))
    }

    /// The expressions that `select` groups by.
    fn keys(&self, select: &Select) -> Vec<Expr> {
        let named = |key: &Expr| {
            let mut items = select.projection.iter().zip(1..);
            let is_meant = |&(item, place): &(&SelectItem, usize)| match (item, key) {
                (SelectItem::ExprWithAlias { alias, .. }, Expr::Identifier(name)) => alias == name,
                _ => matches!(key, Expr::Value(value) if value.to_string() == place.to_string()),
            };
            let item = items.find(is_meant).and_then(|(item, _)| item_expr(item));
            item.unwrap_or(key).clone()
        };
        let members = |key: &Expr| match key {
            Expr::GroupingSets(sets) | Expr::Rollup(sets) | Expr::Cube(sets) => sets.concat(),
            _ => vec![named(key)],
        };
        match &select.group_by {
            GroupByExpr::Expressions(keys, _) => keys.iter().flat_map(members).collect(),
            GroupByExpr::All(_) => {
                let find_call = |expr: &Expr| match self.is_computed_apart(expr) {
                    true => ControlFlow::Break(()),
                    false => ControlFlow::Continue(()),
                };
                let items = select.projection.iter().filter_map(item_expr);
                let keys = items.filter(|expr| visit_expressions(*expr, find_call).is_continue());
                keys.cloned().collect()
            }
        }
    }

    /// Gives an alias to each result that would have the name of another, or of a column that is sorted or grouped by.
    fn name_results(&mut self, select: &mut Select, order: &Option<OrderBy>, keys: &[Expr]) {
        let has_all = (select.projection.iter()).any(|item| {
            matches!(item, SelectItem::Wildcard(own) if own.opt_exclude.is_none() && own.opt_except.is_none())
        });
        let has_table = |table: &Ident| {
            (select.projection.iter()).any(|item| {
                matches!(item, SelectItem::QualifiedWildcard(..))
                    && item.to_string() == format!("{table}.*")
            })
        };
        let sorted = match order.as_ref().map(|order| &order.kind) {
            Some(OrderByKind::Expressions(keys)) => &keys[..],
            _ => &[],
        };
        let used = keys.iter().chain(sorted.iter().map(|key| &key.expr));
        let used: HashSet<String> = used.flat_map(columns_of).collect();
        let mut items: Vec<_> = (select.projection.iter().enumerate())
            .filter_map(|(place, item)| Some((place, item, item_expr(item)?)))
            .collect();
        // The names that others may refer to are given out first.
        items.sort_by_key(|(_, item, expr)| {
            matches!(item, SelectItem::UnnamedExpr(_)) && !is_column(expr)
        });
        let (mut owners, mut aliases) = (HashMap::<String, Vec<_>>::new(), Vec::new());
        for (place, item, expr) in items {
            let (name, table, is_taken) = match item {
                SelectItem::ExprWithAlias { alias, .. } => (spelling(alias), None, false),
                _ => {
                    let (bare, name) = (erased(expr), printed(expr));
                    let table = match &bare {
                        Expr::CompoundIdentifier(parts) => parts.iter().rev().nth(1).cloned(),
                        _ => None,
                    };
                    let is_shown =
                        is_column(&bare) && (has_all || table.as_ref().is_some_and(has_table));
                    let is_used = is_column(&bare) && !is_column(expr) && used.contains(&name);
                    (name, table, is_shown || is_used)
                }
            };
            let owners = owners.entry(name.clone()).or_default();
            let is_repeated = (owners.iter())
                .any(|other: &Option<Ident>| other.is_none() || table.is_none() || *other == table);
            owners.push(table);
            if is_repeated || is_taken {
                let number = owners.len() - usize::from(!is_taken);
                aliases.push((place, expr.clone(), format!("{name}:{number}")));
            }
        }
        for (place, expr, name) in aliases {
            let alias = Ident::with_quote('"', name);
            select.projection[place] = SelectItem::ExprWithAlias { expr, alias };
            self.has_changed = true;
        }
    }
}

pub(super) fn item_expr(item: &SelectItem) -> Option<&Expr> {
    match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
        _ => None,
    }
}

pub(super) fn is_column(expr: &Expr) -> bool {
    matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_))
}

/// Whether `expr` is `count(*)`, which DataFusion plans as `count(1)`.
fn counts_rows(expr: &Expr) -> bool {
    matches!(expr, Expr::Function(call) if call.args.to_string() == "(*)")
}

pub(super) fn spelling(name: &Ident) -> String {
    match name.quote_style {
        Some(_) => name.value.clone(),
        None => name.value.to_lowercase(),
    }
}

fn columns_of(expr: &Expr) -> Vec<String> {
    let mut names = Vec::new();
    let ControlFlow::Continue(()) = visit_expressions(expr, |part| {
        names.extend(is_column(part).then(|| printed(part)));
        ControlFlow::<Infallible>::Continue(())
    });
    names
}

/// `expr`, with `change` made to each of its nodes from the leaves up.
fn changed(expr: &Expr, change: impl Fn(&Expr) -> Option<Expr>) -> Expr {
    let mut expr = expr.clone();
    let ControlFlow::Continue(()) = visit_expressions_mut(&mut expr, |node| {
        if let Some(new) = change(node) {
            *node = new;
        }
        ControlFlow::<Infallible>::Continue(())
    });
    expr
}

/// `expr` without all that DataFusion leaves out of a name.
fn erased(expr: &Expr) -> Expr {
    let word = |word: &str| Expr::Identifier(Ident::new(word));
    changed(expr, |node| match node {
        Expr::Nested(inner) | Expr::Cast { expr: inner, .. } => Some((**inner).clone()),
        Expr::TypedString(text) => Some(Expr::Value(text.value.clone())),
        Expr::BinaryOp {
            left,
            op: BinaryOperator::PGExp,
            right,
        } => Some(call("power", [(**left).clone(), (**right).clone()])),
        Expr::Function(count) if counts_rows(node) => Some(Expr::Function(ast::Function {
            args: ast::FunctionArguments::List(ast::FunctionArgumentList {
                duplicate_treatment: None,
                args: vec![ast::FunctionArg::Unnamed(word("1").into())],
                clauses: Vec::new(),
            }),
            ..count.clone()
        })),
        Expr::Exists { .. } => Some(word("exists")),
        Expr::InSubquery { .. } => Some(word("in")),
        Expr::AnyOp { .. } => Some(word("any")),
        Expr::AllOp { .. } => Some(word("all")),
        Expr::Subquery(query) => match &*query.body {
            SetExpr::Select(select) => match select.projection.first() {
                Some(SelectItem::UnnamedExpr(first)) => Some(first.clone()),
                Some(SelectItem::ExprWithAlias { alias, .. }) => {
                    Some(Expr::Identifier(alias.clone()))
                }
                _ => Some(word("subquery")),
            },
            _ => Some(word("subquery")),
        },
        _ => None,
    })
}

/// `node` in one spelling, if it is a column or a call.
fn respelled(node: &Expr, drops_table: bool) -> Option<Expr> {
    let plain = |name: &Ident| Ident::new(spelling(name));
    match node {
        Expr::Identifier(name) => Some(Expr::Identifier(plain(name))),
        Expr::CompoundIdentifier(parts) if drops_table => {
            parts.last().map(plain).map(Expr::Identifier)
        }
        Expr::CompoundIdentifier(parts) => {
            Some(Expr::CompoundIdentifier(parts.iter().map(plain).collect()))
        }
        Expr::Function(call) => Some(Expr::Function(ast::Function {
            name: Ident::new(call.name.to_string().to_lowercase()).into(),
            ..call.clone()
        })),
        _ => None,
    }
}

/// Text that is the same for two expressions that DataFusion may name alike.
fn printed(expr: &Expr) -> String {
    changed(&erased(expr), |node| respelled(node, true)).to_string()
}

/// Text that is the same only for two spellings of one expression.
pub(super) fn meaning(expr: &Expr, is_one_table: bool) -> String {
    let plain = changed(expr, |node| match node {
        Expr::Nested(inner) => Some((**inner).clone()),
        Expr::BinaryOp { .. } => Some(Expr::Nested(Box::new(node.clone()))),
        _ => respelled(node, is_one_table),
    });
    plain.to_string()
}

/// A number for the meaning of each of `exprs` that prints like an earlier one. A plain column needs none, and
/// `count(*)` can take none.
fn number_namesakes(exprs: &[Expr], is_one_table: bool) -> HashMap<String, usize> {
    let (mut first, mut numbers) = (HashMap::new(), HashMap::new());
    let (plain, others): (Vec<_>, Vec<_>) =
        (exprs.iter()).partition(|expr| is_column(expr) || counts_rows(expr));
    for expr in plain.into_iter().chain(others) {
        let own = meaning(expr, is_one_table);
        if *first.entry(printed(expr)).or_insert(own.clone()) != own && !is_column(expr) {
            let next = numbers.len() + 1;
            numbers.entry(own).or_insert(next);
        }
    }
    numbers
}

/// Makes `expr` into `CASE WHEN number = number THEN expr END`.
fn mark(expr: &mut Expr, number: usize) {
    let number = || Box::new(Expr::value(Value::Number(number.to_string(), false)));
    let condition = Expr::BinaryOp {
        left: number(),
        op: BinaryOperator::Eq,
        right: number(),
    };
    *expr = case_when(condition, expr.clone());
}

/// Marks the first operand of a call that is no literal, and so not one of its options.
struct MarkOperand {
    number: usize,
    depth: usize,
}

impl VisitorMut for MarkOperand {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        self.depth += 1;
        if self.depth == 1 || matches!(expr, Expr::Value(_)) {
            return ControlFlow::Continue(());
        }
        mark(expr, self.number);
        ControlFlow::Break(())
    }
}
