//! Spells out the subqueries and set operations that DataFusion's SQL planner would refuse.
//!
//! - A row before `IN` and the subquery's columns each become one struct, which `prepare` takes apart again.
//! - The planner finds expressions by their names, and names each `EXISTS` alike. So subqueries get tags, which
//!   `prepare` removes.
//! - The planner joins the sides of `EXCEPT` and `INTERSECT` by the bare names of their columns, so those must differ.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result, ScalarValue, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr as PlanExpr;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, Ident, OrderBy, Query, Select, SelectItem, SetExpr, SetOperator,
    TableFactor, VisitMut, VisitorMut,
};
use manylane_common::join;

use super::outer_aggregates::claim;
use crate::syntax::ast::fill;
use crate::syntax::dialect::visit_statement;

/// How the names of a row's fields start.
const ROW_FIELD: &str = "__field_";
/// How a tag starts.
const TAG: &str = "subquery #";

pub(crate) fn rewrite_syntax(statement: &mut Statement, state: &SessionState) -> Result<()> {
    visit_statement(statement, &mut Speller(state))
        .break_value()
        .map_or(Ok(()), Err)
}

/// The fields of `expr`, if it is a row before `IN` or of its subquery.
pub(super) fn row_fields(expr: &PlanExpr) -> Option<Vec<PlanExpr>> {
    match expr {
        PlanExpr::ScalarFunction(call)
            if call.name() == "named_struct" && starts_with(call.args.first()?, ROW_FIELD) =>
        {
            Some(call.args.iter().skip(1).step_by(2).cloned().collect())
        }
        _ => None,
    }
}

pub(super) fn without_tag(expr: PlanExpr) -> PlanExpr {
    match expr {
        PlanExpr::Case(mut case) if case.expr.as_ref().is_some_and(|tag| starts_with(tag, TAG)) => {
            *case.when_then_expr.swap_remove(0).1
        }
        expr => expr,
    }
}

fn starts_with(expr: &PlanExpr, prefix: &str) -> bool {
    let text = expr.as_literal().and_then(ScalarValue::try_as_str);
    text.flatten().is_some_and(|text| text.starts_with(prefix))
}

struct Speller<'a>(&'a SessionState);

impl VisitorMut for Speller<'_> {
    type Break = DataFusionError;

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        spell_row_test(expr).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<DataFusionError> {
        spell_body(&mut query.body, query.order_by.as_mut(), false, self.0)
            .map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}

fn spell_row_test(expr: &mut Expr) -> Result<()> {
    let (row, rows, negated) = match &*expr {
        Expr::InSubquery {
            expr,
            subquery,
            negated,
        } => (expr, subquery, *negated),
        Expr::AnyOp {
            left,
            compare_op: BinaryOperator::Eq,
            right,
            ..
        } if let Expr::Subquery(rows) = &**right => (left, rows, false),
        Expr::AllOp {
            left,
            compare_op: BinaryOperator::NotEq,
            right,
        } if let Expr::Subquery(rows) = &**right => (left, rows, true),
        _ => return Ok(()),
    };
    let Expr::Tuple(values) = &**row else {
        return Ok(());
    };
    if let Some(width) = width_of(&rows.body).filter(|width| *width != values.len()) {
        // One column may hold structs.
        return match width {
            1 => Ok(()),
            _ => plan_err!(
                "the row {row} has {} values, but its subquery has {width} columns",
                values.len()
            ),
        };
    }
    let fields = |prefix: &str| {
        let field = |place| format!("'{ROW_FIELD}{place}', {prefix}{place}");
        format!("named_struct({})", join((0..values.len()).map(field), ", "))
    };
    let columns = join(
        (0..values.len()).map(|place| format!("member{place}")),
        ", ",
    );
    let template = format!(
        "(SELECT {} FROM (SELECT 1) AS __rows({columns}))",
        fields("member")
    );
    let Expr::Subquery(mut subquery) = fill(&template, &[])? else {
        unreachable!("the template is a subquery");
    };
    if let SetExpr::Select(select) = &mut *subquery.body
        && let TableFactor::Derived { subquery, .. } = &mut select.from[0].relation
    {
        subquery.clone_from(rows);
    }
    *expr = Expr::InSubquery {
        expr: Box::new(fill(&fields("_"), values)?),
        subquery,
        negated,
    };
    Ok(())
}

/// The number of columns, if the text shows it.
fn width_of(body: &SetExpr) -> Option<usize> {
    match body {
        SetExpr::Select(select) => (select.projection.iter())
            .all(|item| {
                matches!(
                    item,
                    SelectItem::UnnamedExpr(_) | SelectItem::ExprWithAlias { .. }
                )
            })
            .then_some(select.projection.len()),
        SetExpr::Query(query) => width_of(&query.body),
        _ => None,
    }
}

/// `is_joined` says that `body` is within a side of `EXCEPT` or `INTERSECT`.
fn spell_body(
    body: &mut SetExpr,
    mut order: Option<&mut OrderBy>,
    is_joined: bool,
    state: &SessionState,
) -> Result<()> {
    match body {
        SetExpr::Select(select) => {
            if is_joined {
                rename_repeated_columns(select);
            }
            claim(select, order.as_deref_mut(), state)?;
            tag_subqueries(select, order)
        }
        SetExpr::SetOperation {
            op, left, right, ..
        } => {
            let is_joined = is_joined || *op != SetOperator::Union;
            spell_body(left, None, is_joined, state)?;
            spell_body(right, None, is_joined, state)
        }
        SetExpr::Query(query) if is_joined => {
            spell_body(&mut query.body, query.order_by.as_mut(), true, state)
        }
        _ => Ok(()),
    }
}

/// The name that `item` has without its table, near enough to tell which would clash.
fn bare_name(item: &SelectItem) -> String {
    match item {
        SelectItem::ExprWithAlias { alias: name, .. }
        | SelectItem::UnnamedExpr(Expr::Identifier(name)) => name.value.to_lowercase(),
        SelectItem::UnnamedExpr(Expr::CompoundIdentifier(names))
            if let Some(name) = names.last() =>
        {
            name.value.to_lowercase()
        }
        SelectItem::UnnamedExpr(Expr::Subquery(query)) => first_name(&query.body),
        SelectItem::UnnamedExpr(Expr::Function(call)) => call.name.to_string().to_lowercase(),
        _ => String::new(),
    }
}

fn first_name(body: &SetExpr) -> String {
    match body {
        SetExpr::Select(select) => select.projection.first().map(bare_name).unwrap_or_default(),
        SetExpr::Query(query) => first_name(&query.body),
        SetExpr::SetOperation { left, .. } => first_name(left),
        _ => String::new(),
    }
}

fn rename_repeated_columns(select: &mut Select) {
    let mut seen = HashSet::new();
    for (place, item) in select.projection.iter_mut().enumerate() {
        let name = bare_name(item);
        if !seen.insert(name.clone())
            && let SelectItem::UnnamedExpr(expr @ Expr::CompoundIdentifier(_)) = item
        {
            let (expr, alias) = (
                expr.clone(),
                Ident::with_quote('"', format!("{name}:{place}")),
            );
            *item = SelectItem::ExprWithAlias { expr, alias };
        }
    }
}

/// Tags each subquery that could get the name of another, in the clauses whose expressions become columns.
fn tag_subqueries(select: &mut Select, order: Option<&mut OrderBy>) -> Result<()> {
    let mut tagger = Tagger::default();
    for item in &select.projection {
        if let SelectItem::UnnamedExpr(Expr::Identifier(_) | Expr::CompoundIdentifier(_)) = item {
            tagger.texts.insert(bare_name(item), vec![String::new()]);
        }
        // A sort key would be taken for the result that has its name.
        if let SelectItem::ExprWithAlias { expr, .. } = item
            && order.is_some()
            && !matches!(expr, Expr::Subquery(_))
        {
            tagger.texts.insert(bare_name(item), vec![String::new()]);
        }
    }
    for item in &mut select.projection {
        let before = item.clone();
        tagger.tag(item)?;
        if let (SelectItem::UnnamedExpr(old), SelectItem::UnnamedExpr(new)) = (&before, &*item)
            && old != new
        {
            let (expr, alias) = (new.clone(), Ident::with_quote('"', old.to_string()));
            *item = SelectItem::ExprWithAlias { expr, alias };
        }
    }
    tagger.tag(&mut select.distinct)?;
    tagger.tag(&mut select.group_by)?;
    tagger.tag(&mut select.having)?;
    tagger.tag(&mut select.named_window)?;
    tagger.tag(&mut select.qualify)?;
    order.map_or(Ok(()), |order| tagger.tag(order))
}

#[derive(Default)]
struct Tagger {
    /// For each name, the subqueries that would have it. All but the first get a tag.
    texts: HashMap<String, Vec<String>>,
    /// The queries, tags and quantified comparisons that the visit is in.
    depth: usize,
}

impl Tagger {
    fn tag(&mut self, node: &mut impl VisitMut) -> Result<()> {
        node.visit(self).break_value().map_or(Ok(()), Err)
    }
}

fn is_tagged(expr: &Expr) -> bool {
    matches!(expr, Expr::Case { operand: Some(tag), .. }
        if matches!(&**tag, Expr::Value(value) if value.to_string()[1..].starts_with(TAG)))
}

/// Whether `expr` is `ANY` or `ALL` of a subquery, which is no scalar one although the tree has it so.
fn is_quantified(expr: &Expr) -> bool {
    matches!(expr, Expr::AnyOp { right, .. } | Expr::AllOp { right, .. } if matches!(**right, Expr::Subquery(_)))
}

impl VisitorMut for Tagger {
    type Break = DataFusionError;

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<DataFusionError> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<DataFusionError> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        self.depth += usize::from(is_tagged(expr) || is_quantified(expr));
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        self.depth -= usize::from(is_tagged(expr) || is_quantified(expr));
        let name = match &*expr {
            _ if self.depth > 0 => return ControlFlow::Continue(()),
            Expr::Subquery(query) => first_name(&query.body),
            Expr::Exists { negated, .. } => format!("EXISTS {negated}"),
            Expr::InSubquery { negated, .. } => format!("IN {negated}"),
            _ if is_quantified(expr) => "ANY".to_owned(),
            _ => return ControlFlow::Continue(()),
        };
        let (texts, text) = (self.texts.entry(name).or_default(), expr.to_string());
        let place = (texts.iter().position(|known| *known == text)).unwrap_or_else(|| {
            texts.push(text);
            texts.len() - 1
        });
        if place > 0 {
            let template = format!("CASE '{TAG}{place}' WHEN '{TAG}{place}' THEN _0 END");
            match fill(&template, std::slice::from_ref(expr)) {
                Ok(tagged) => *expr = tagged,
                Err(error) => return ControlFlow::Break(error),
            }
        }
        ControlFlow::Continue(())
    }
}
