//! Resolves outer references.
//!
//! A reference does not say how far out its column is. It means the innermost node around it whose input has that
//! column. It is *free* in a plan if that node lies outside the plan.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, Result};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Subquery};

use super::plans::{subquery, typed};
use crate::rewrite::keeping_names;

/// The subquery of this very node of an expression.
pub(super) fn subquery_of(expr: &Expr) -> Option<&Subquery> {
    match expr {
        Expr::ScalarSubquery(subquery) => Some(subquery),
        Expr::Exists(exists) => Some(&exists.subquery),
        Expr::InSubquery(test) => Some(&test.subquery),
        Expr::SetComparison(test) => Some(&test.subquery),
        _ => None,
    }
}

fn subquery_of_mut(expr: &mut Expr) -> Option<&mut Subquery> {
    match expr {
        Expr::ScalarSubquery(subquery) => Some(subquery),
        Expr::Exists(exists) => Some(&mut exists.subquery),
        Expr::InSubquery(test) => Some(&mut test.subquery),
        Expr::SetComparison(test) => Some(&mut test.subquery),
        _ => None,
    }
}

/// Calls `visit` on each node of `expr`, but not within its subqueries.
pub(super) fn each_part<'a>(expr: &'a Expr, mut visit: impl FnMut(&'a Expr)) {
    let visited = expr.apply(|part| {
        visit(part);
        Ok(TreeNodeRecursion::Continue)
    });
    visited.expect("the visit cannot fail");
}

pub(super) fn any_part(expr: &Expr, mut test: impl FnMut(&Expr) -> bool) -> bool {
    let found = expr.exists(|part| Ok(test(part)));
    found.expect("the test cannot fail")
}

/// Whether an expression of this very node satisfies `test`.
pub(super) fn any_expr(node: &LogicalPlan, mut test: impl FnMut(&Expr) -> bool) -> bool {
    let found = node.apply_expressions(|expr| {
        Ok(match test(expr) {
            true => TreeNodeRecursion::Stop,
            false => TreeNodeRecursion::Continue,
        })
    });
    found.expect("the test cannot fail") == TreeNodeRecursion::Stop
}

pub(super) fn has_subquery(expr: &Expr) -> bool {
    any_part(expr, |part| subquery_of(part).is_some())
}

/// The references in `expr` and its subqueries that reach beyond `input`, whose rows it reads.
pub(super) fn free_in_expr(expr: &Expr, input: &DFSchema) -> Vec<Column> {
    let mut free = Vec::new();
    each_part(expr, |part| {
        if let Expr::OuterReferenceColumn(_, column) = part {
            free.push(column.clone());
        } else if let Some(subquery) = subquery_of(part) {
            let inner = free_in(&subquery.subquery).into_iter();
            free.extend(inner.filter(|column| !input.has_column(column)));
        }
    });
    free
}

/// The free references of `plan`, each once.
pub(super) fn free_in(plan: &LogicalPlan) -> Vec<Column> {
    let mut free = Vec::new();
    if any_expr(plan, |expr| expr.contains_outer() || has_subquery(expr)) {
        let input = merge_schema(&plan.inputs());
        for expr in plan.expressions() {
            free.extend(free_in_expr(&expr, &input));
        }
    }
    if let LogicalPlan::Join(join) = plan {
        let mut right = free_in(&join.right);
        if !right.is_empty() && may_be_lateral(&join.right) {
            right.retain(|column| !join.left.schema().has_column(column));
        }
        free.extend(free_in(&join.left).into_iter().chain(right));
    } else {
        free.extend(plan.inputs().into_iter().flat_map(free_in));
    }
    let mut seen = std::collections::HashSet::new();
    free.retain(|column| seen.insert(column.clone()));
    free
}

pub(super) fn is_correlated(plan: &LogicalPlan) -> bool {
    !free_in(plan).is_empty()
}

/// Whether the right side of a join can see the left. DataFusion's planner puts a `LATERAL` table under a `Subquery`
/// node, unless all of its references are within subqueries of its own.
fn may_be_lateral(right: &LogicalPlan) -> bool {
    let is_marked = right.exists(|node| Ok(matches!(node, LogicalPlan::Subquery(_))));
    is_marked.expect("the test cannot fail") || right.all_out_ref_exprs().is_empty()
}

/// Whether the right side of `join` reads the left.
pub(super) fn is_lateral(join: &Join) -> bool {
    let mut free = free_in(&join.right).into_iter();
    free.any(|column| join.left.schema().has_column(&column)) && may_be_lateral(&join.right)
}

/// A reference to `column` of `schema`, for use in a subquery.
pub(super) fn reference(column: &Column, schema: &DFSchema) -> Result<Expr> {
    let (relation, field) = schema.qualified_field_from_column(column)?;
    let column = Column::from((relation, field));
    Ok(Expr::OuterReferenceColumn(Arc::clone(field), column))
}

/// `expr`, with each column that `outer` has as a reference to it.
pub(super) fn seen_from_inside(expr: Expr, outer: &DFSchema) -> Result<Expr> {
    let moved = expr.transform_up(|part| match &part {
        Expr::Column(column) if outer.has_column(column) => {
            reference(column, outer).map(Transformed::yes)
        }
        _ => Ok(Transformed::no(part)),
    });
    Ok(moved?.data)
}

/// `expr`, with its references as the columns of `outer` that they mean.
pub(super) fn seen_from_outside(expr: Expr, outer: &DFSchema) -> Result<Expr> {
    let moved = expr.transform_up(|part| match &part {
        Expr::OuterReferenceColumn(field, column) => {
            let column = Column::from(outer.qualified_field_from_column(column)?);
            typed(Expr::Column(column), field.data_type(), outer).map(Transformed::yes)
        }
        _ => Ok(Transformed::no(part)),
    });
    Ok(moved?.data)
}

/// New references, by the columns of the free references that they replace.
#[derive(Clone, Default)]
pub(super) struct Redirection(pub HashMap<Column, Expr>);

impl Redirection {
    /// Those that a subquery over the rows of `input` can mean.
    pub fn beyond(&self, input: &DFSchema) -> Self {
        let mut visible = self.clone();
        visible.0.retain(|column, _| !input.has_column(column));
        visible
    }

    /// Redirects the free references of `plan`.
    pub fn in_plan(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        if !(free_in(&plan).iter()).any(|column| self.0.contains_key(column)) {
            return Ok(plan);
        }
        let nested = self.beyond(&merge_schema(&plan.inputs()));
        let right = match &plan {
            LogicalPlan::Join(join) if is_lateral(join) => self.beyond(join.left.schema()),
            _ => self.clone(),
        };
        let mut sides = [self].into_iter().chain(std::iter::repeat(&right));
        let plan = plan.map_children(|input| {
            let side = sides.next().expect("the sides never end");
            side.in_plan(input).map(Transformed::yes)
        })?;
        let redirect = |expr: Expr| {
            let expr = expr.transform_up(|part| match &part {
                Expr::OuterReferenceColumn(_, column) if let Some(new) = self.0.get(column) => {
                    Ok(Transformed::yes(new.clone()))
                }
                _ => Ok(Transformed::no(part)),
            })?;
            nested.in_subqueries(expr.data).map(Transformed::yes)
        };
        Ok(keeping_names(plan.data, redirect)?.data)
    }

    /// Redirects the free references of the subqueries in `expr`.
    pub fn in_subqueries(&self, expr: Expr) -> Result<Expr> {
        let redirected = expr.transform_up(|mut part| {
            let Some(inner) = subquery_of_mut(&mut part) else {
                return Ok(Transformed::no(part));
            };
            *inner = subquery(self.in_plan(inner.subquery.as_ref().clone())?);
            Ok(Transformed::yes(part))
        });
        Ok(redirected?.data)
    }

    /// From each column of `schema` to itself, with the type that it has there.
    pub fn retyping(schema: &DFSchema) -> Result<Self> {
        let retype = |column: Column| Ok((column.clone(), reference(&column, schema)?));
        let columns = schema.columns().into_iter();
        columns.map(retype).collect::<Result<_>>().map(Self)
    }
}
