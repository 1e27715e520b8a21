//! Aggregates in a subquery that read only columns of an outer query, and so belong to that one, as in
//! `HAVING EXISTS (SELECT FROM u WHERE u.k = max(t.id))`.
//!
//! DataFusion's planner would have the subquery compute them. So the call is named in the outer `HAVING`, and in the
//! subquery it becomes `(SELECT call)`. That plans with the right type in any clause, and then gives way to a
//! reference.

use std::collections::HashSet;
use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::common::{Column, DFSchema, Result, not_impl_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr_rewriter::strip_outer_reference;
use datafusion::logical_expr::{Expr as PlanExpr, ExprSchemable, LogicalPlan};
use datafusion::sql::sqlparser::ast::{
    Expr, OrderBy, Query, Select, TableFactor, Visit, VisitMut, Visitor, VisitorMut,
    visit_expressions, visit_expressions_mut,
};

use super::references::has_subquery;
use crate::syntax::ast::fill;

/// Has `select` compute the aggregates of its columns that its subqueries call.
pub(super) fn claim(
    select: &mut Select,
    order: Option<&mut OrderBy>,
    state: &SessionState,
) -> Result<()> {
    let mut claimer = Claimer {
        state,
        own: table_names(&select.from),
        stand_in: fill("(SELECT call)", &[])?,
        calls: Vec::new(),
        depth: 0,
    };
    let _ = VisitMut::visit(&mut select.projection, &mut claimer);
    let _ = VisitMut::visit(&mut select.having, &mut claimer);
    let _ = VisitMut::visit(&mut select.qualify, &mut claimer);
    if let Some(order) = order {
        let _ = VisitMut::visit(order, &mut claimer);
    }
    for call in claimer.calls {
        select.having = Some(match select.having.take() {
            Some(having) => fill("(_0 IS NULL OR true) AND (_1)", &[call, having])?,
            None => fill("_0 IS NULL OR true", &[call])?,
        });
    }
    Ok(())
}

/// The names of the tables within `node`, in lower case.
fn table_names(node: &impl Visit) -> HashSet<String> {
    struct Collector(HashSet<String>);
    impl Visitor for Collector {
        type Break = Infallible;

        fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Infallible> {
            let name = match factor {
                TableFactor::Table {
                    alias: Some(alias), ..
                }
                | TableFactor::Derived {
                    alias: Some(alias), ..
                }
                | TableFactor::Function {
                    alias: Some(alias), ..
                }
                | TableFactor::UNNEST {
                    alias: Some(alias), ..
                }
                | TableFactor::NestedJoin {
                    alias: Some(alias), ..
                } => Some(&alias.name),
                TableFactor::Table { name, .. } => name.0.last().and_then(|part| part.as_ident()),
                _ => None,
            };
            self.0.extend(name.map(|name| name.value.to_lowercase()));
            ControlFlow::Continue(())
        }
    }
    let mut collector = Collector(HashSet::new());
    let _ = node.visit(&mut collector);
    collector.0
}

struct Claimer<'a> {
    state: &'a SessionState,
    /// The tables of the outer query.
    own: HashSet<String>,
    /// `(SELECT call)`.
    stand_in: Expr,
    calls: Vec<Expr>,
    depth: usize,
}

impl Claimer<'_> {
    /// Whether `expr` is an aggregate whose columns all name tables of the outer query, and none of `inner`.
    fn is_own(&self, expr: &Expr, inner: &HashSet<String>) -> bool {
        let Expr::Function(call) = expr else {
            return false;
        };
        let name = call.name.to_string().to_lowercase();
        if call.over.is_some() || !self.state.aggregate_functions().contains_key(&name) {
            return false;
        }
        let mut has_column = false;
        let other = visit_expressions(expr, |part| match part {
            Expr::CompoundIdentifier(names) => {
                let table = names[0].value.to_lowercase();
                has_column = true;
                match self.own.contains(&table) && !inner.contains(&table) {
                    true => ControlFlow::Continue(()),
                    false => ControlFlow::Break(()),
                }
            }
            Expr::Identifier(_) => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        });
        has_column && other.is_continue()
    }
}

impl VisitorMut for Claimer<'_> {
    type Break = Infallible;

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Infallible> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Infallible> {
        self.depth -= 1;
        if self.depth > 0 {
            return ControlFlow::Continue(());
        }
        let inner = table_names(query);
        visit_expressions_mut(query, |expr| {
            if self.is_own(expr, &inner) {
                let call = std::mem::replace(expr, self.stand_in.clone());
                visit_expressions_mut(expr, |part| {
                    if matches!(part, Expr::Identifier(_)) {
                        part.clone_from(&call);
                    }
                    ControlFlow::<Infallible>::Continue(())
                })?;
                self.calls.push(call);
            }
            ControlFlow::Continue(())
        })
    }
}

fn is_outer(call: &PlanExpr) -> bool {
    call.contains_outer() && !call.any_column_refs() && !has_subquery(call)
}

/// A reference to the outer query's aggregate if `expr` is `(SELECT call)`, or else `expr`.
pub(super) fn as_reference(expr: PlanExpr) -> Result<PlanExpr> {
    if let PlanExpr::ScalarSubquery(inner) = &expr
        && let LogicalPlan::Projection(select) = inner.subquery.as_ref()
        && let [PlanExpr::Column(_)] = &select.expr[..]
        && let LogicalPlan::Aggregate(node) = select.input.as_ref()
        && let (LogicalPlan::EmptyRelation(_), [], [call]) = (
            node.input.as_ref(),
            &node.group_expr[..],
            &node.aggr_expr[..],
        )
        && is_outer(call)
    {
        let name = strip_outer_reference(call.clone())
            .schema_name()
            .to_string();
        let (_, field) = call.to_field(&DFSchema::empty())?;
        return Ok(PlanExpr::OuterReferenceColumn(
            field,
            Column::new_unqualified(name),
        ));
    }
    Ok(expr)
}

/// Refuses the aggregates that no outer query has claimed.
pub(super) fn refuse_unclaimed(node: &LogicalPlan) -> Result<()> {
    match node {
        LogicalPlan::Aggregate(node)
            if let Some(call) = node.aggr_expr.iter().find(|call| is_outer(call)) =>
        {
            not_impl_err!(
                "{} in a subquery aggregates only columns of an outer query; name their table, or compute it in that query's FROM",
                strip_outer_reference(call.clone()).schema_name()
            )
        }
        _ => Ok(()),
    }
}
