//! Joins a node's input with the node's subqueries, and gives expressions for their values.
//!
//! A *guard* is the condition under which a row evaluates an expression, such as an arm of `CASE`. The other rows may
//! get any value from a subquery there, but no error.
//!
//! | Module | Job |
//! |---|---|
//! | `scalar` | Scalar subqueries, and others that have one row |
//! | `quantified` | `EXISTS`, `IN`, `ANY` and `ALL` |
//! | `lateral` | `LATERAL`, and subqueries in `ON` |
//! | `domain` | The part of the input that a domain must read |

mod domain;
mod lateral;
mod quantified;
mod scalar;

use std::cell::Cell;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, Result};
use datafusion::logical_expr::{
    BinaryExpr, Case, Expr, JoinType, LogicalPlan, Operator, SubqueryAlias, lit, not,
};

use super::decorrelate::Rewriter;
use super::flatten::{Flat, Flattener};
use super::materialized::materialize;
use super::plans::{self, binary, choose, conjuncts, exprs_of, replace_columns, unknown};
use super::properties::{has_invalid_inputs, is_null_with, is_repeatable, plan_may_fail};
use super::references::{
    any_part, free_in, has_subquery, is_correlated, seen_from_outside, subquery_of,
};

pub(super) use lateral::rewrite_join;

/// How much of a condition's value matters.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    Value,
    /// Only whether it is true, so false may stand for NULL.
    Truth,
    /// Only whether it is false.
    Falsity,
}

impl Need {
    fn negated(self) -> Self {
        match self {
            Self::Value => Self::Value,
            Self::Truth => Self::Falsity,
            Self::Falsity => Self::Truth,
        }
    }
}

/// `guard`, narrowed to the rows for which `condition` is true.
fn narrow(guard: Option<&Expr>, condition: Expr) -> Option<Expr> {
    match guard {
        // A second evaluation would choose other rows.
        _ if condition.is_volatile() => guard.cloned(),
        Some(guard) => Some(choose(guard.clone(), condition, Some(lit(false)))),
        None => Some(condition),
    }
}

/// `value` on the rows that `guard` lets through, and NULL on the others.
fn guarded(guard: Option<&Expr>, value: Expr) -> Expr {
    match guard {
        Some(guard) => choose(guard.clone(), value, None),
        None => value,
    }
}

/// A flattened subquery, ready to be joined.
struct Side {
    plan: LogicalPlan,
    /// The name of its table.
    alias: String,
    /// The subquery's own columns.
    values: Vec<Expr>,
    /// They match its rows with outer rows.
    conditions: Vec<Expr>,
}

/// The rows on which a node evaluates its expressions.
pub(super) struct Outer<'a> {
    rewriter: &'a Rewriter<'a>,
    /// With the subqueries that have been joined so far.
    plan: LogicalPlan,
    /// Without them. A domain comes from this where it can, or each would repeat all those before it.
    base: LogicalPlan,
    /// Whether `plan` lacks rows that `base` has.
    has_dropped_rows: bool,
    /// The value of each subquery so far, by its guard. The keys of windows and of grouping sets must stay equal.
    known: Vec<(Request, Expr)>,
}

/// A subquery, its guard, and what is needed of it.
type Request = (Expr, Option<Expr>, Need);

impl<'a> Outer<'a> {
    pub fn new(rewriter: &'a Rewriter<'a>, plan: LogicalPlan) -> Self {
        Self {
            rewriter,
            base: plan.clone(),
            plan,
            has_dropped_rows: false,
            known: Vec::new(),
        }
    }

    pub fn into_plan(self) -> LogicalPlan {
        self.plan
    }

    fn update(&mut self, change: impl FnOnce(LogicalPlan) -> Result<LogicalPlan>) -> Result<()> {
        self.plan = change(std::mem::take(&mut self.plan))?;
        self.rewriter.limit.check(&self.plan)
    }

    /// The rows that pass `predicate`, perhaps with more columns.
    pub fn filter(mut self, predicate: Expr) -> Result<LogicalPlan> {
        let mut conditions = Vec::new();
        for conjunct in conjuncts(predicate) {
            split(conjunct, true, &mut conditions);
        }
        let (plain, rest): (Vec<_>, Vec<_>) =
            conditions.into_iter().partition(|own| !has_subquery(own));
        let (early, late): (Vec<_>, Vec<_>) =
            rest.into_iter().partition(|own| !self.needs_join(own));
        let early = early
            .into_iter()
            .map(|own| self.rewrite(own, None, Need::Truth));
        let first = [plain, early.collect::<Result<_>>()?].concat();
        self.update(|plan| plans::filter(plan, first))?;
        self.base = self.plan.clone();
        for condition in late {
            if !self.filter_by_join(&condition)? {
                let condition = self.rewrite(condition, None, Need::Truth)?;
                self.drop_unmatched(&condition)?;
                self.update(|plan| plans::filter(plan, vec![condition]))?;
            }
            self.has_dropped_rows = true;
        }
        Ok(self.plan)
    }

    /// Whether `expr` has any subquery but an uncorrelated scalar one that DataFusion can run.
    fn needs_join(&self, expr: &Expr) -> bool {
        any_part(expr, |part| match part {
            Expr::ScalarSubquery(inner) => !self.runs_scalars() || is_correlated(&inner.subquery),
            part => subquery_of(part).is_some(),
        })
    }

    fn runs_scalars(&self) -> bool {
        let options = &self.rewriter.config.optimizer;
        options.enable_physical_uncorrelated_scalar_subquery
    }

    /// Makes the last join an inner one, if `condition` drops the rows without a match. The optimizer may then
    /// evaluate it on groups that no outer row has, so it must be valid for any.
    fn drop_unmatched(&mut self, condition: &Expr) -> Result<()> {
        if let LogicalPlan::Join(join) = &mut self.plan
            && join.join_type == JoinType::Left
            && (join.right.schema().columns().iter()).any(|column| is_null_with(condition, column))
            && !has_invalid_inputs(condition, &join.schema)
        {
            join.join_type = JoinType::Inner;
            self.update(LogicalPlan::recompute_schema)?;
        }
        Ok(())
    }

    /// `expr` without subqueries, but for uncorrelated scalar ones.
    pub fn rewrite(&mut self, expr: Expr, guard: Option<&Expr>, need: Need) -> Result<Expr> {
        if !has_subquery(&expr) {
            return Ok(expr);
        }
        Ok(match expr {
            _ if subquery_of(&expr).is_some() => self.subquery(expr, guard, need)?,
            Expr::Not(operand) => not(self.rewrite(*operand, guard, need.negated())?),
            Expr::IsTrue(operand) => self.rewrite(*operand, guard, Need::Truth)?.is_true(),
            Expr::IsNotTrue(operand) => self.rewrite(*operand, guard, Need::Truth)?.is_not_true(),
            Expr::BinaryExpr(BinaryExpr {
                op: Operator::And,
                right,
                ..
            }) if need == Need::Truth && *right == unknown() => lit(false),
            Expr::BinaryExpr(BinaryExpr {
                left,
                op: op @ (Operator::And | Operator::Or),
                right,
            }) => {
                let left = self.rewrite(*left, guard, need)?;
                let is_open = match op {
                    Operator::And => left.clone().is_not_false(),
                    _ => left.clone().is_not_true(),
                };
                binary(
                    left,
                    op,
                    self.rewrite(*right, narrow(guard, is_open).as_ref(), need)?,
                )
            }
            Expr::Case(case) => self.case(case, guard)?,
            Expr::ScalarFunction(mut call) if matches!(call.name(), "coalesce" | "nvl") => {
                let mut guard = guard.cloned();
                for argument in &mut call.args {
                    *argument =
                        self.rewrite(std::mem::take(argument), guard.as_ref(), Need::Value)?;
                    guard = narrow(guard.as_ref(), argument.clone().is_null());
                }
                Expr::ScalarFunction(call)
            }
            Expr::AggregateFunction(mut call) if call.params.filter.is_some() => {
                let filter = call.params.filter.take().expect("it has a filter");
                let filter = self.rewrite(*filter, guard, Need::Truth)?;
                let guard = narrow(guard, filter.clone());
                let mut call = self.rewrite(Expr::AggregateFunction(call), guard.as_ref(), need)?;
                if let Expr::AggregateFunction(call) = &mut call {
                    call.params.filter = Some(Box::new(filter));
                }
                call
            }
            expr => {
                let rewrite = |part| self.rewrite(part, guard, Need::Value).map(Transformed::yes);
                expr.map_children(rewrite)?.data
            }
        })
    }

    fn case(&mut self, case: Case, guard: Option<&Expr>) -> Result<Expr> {
        let operand = case
            .expr
            .map(|operand| self.rewrite(*operand, guard, Need::Value));
        let operand = operand.transpose()?;
        let need = if operand.is_some() {
            Need::Value
        } else {
            Need::Truth
        };
        let (mut guard, mut arms) = (guard.cloned(), Vec::new());
        for (when, then) in case.when_then_expr {
            let when = self.rewrite(*when, guard.as_ref(), need)?;
            let is_taken = match &operand {
                Some(operand) => operand.clone().eq(when.clone()),
                None => when.clone(),
            };
            let taken = narrow(guard.as_ref(), is_taken.clone());
            let then = self.rewrite(*then, taken.as_ref(), Need::Value)?;
            arms.push((Box::new(when), Box::new(then)));
            guard = narrow(guard.as_ref(), is_taken.is_not_true());
        }
        let otherwise = case
            .else_expr
            .map(|value| self.rewrite(*value, guard.as_ref(), Need::Value));
        let otherwise = otherwise.transpose()?.map(Box::new);
        Ok(Expr::Case(Case::new(
            operand.map(Box::new),
            arms,
            otherwise,
        )))
    }

    fn subquery(&mut self, expr: Expr, guard: Option<&Expr>, need: Need) -> Result<Expr> {
        let key = (expr.clone(), guard.cloned(), need);
        if let Some((_, value)) = self.known.iter().find(|(known, _)| *known == key) {
            return Ok(value.clone());
        }
        let value = match &expr {
            Expr::ScalarSubquery(inner) => self.scalar(&inner.subquery, guard)?,
            _ => self.test(&expr, guard, need)?,
        };
        self.known.push((key, value.clone()));
        Ok(value)
    }

    fn flattener(
        &self,
        subquery: &LogicalPlan,
        outer: LogicalPlan,
        is_guarded: bool,
    ) -> Flattener<'a> {
        Flattener {
            names: &self.rewriter.names,
            references: free_in(subquery),
            outer,
            is_guarded,
            has_read_outer: Cell::new(false),
        }
    }

    /// Makes all evaluations of the outer rows agree.
    fn make_repeatable(&mut self) -> Result<()> {
        if !is_repeatable(&self.plan) {
            self.update(materialize)?;
        }
        self.base = self.plan.clone();
        Ok(())
    }

    /// Flattens `subquery`, by `flatten`.
    fn side(
        &mut self,
        subquery: &LogicalPlan,
        guard: Option<&Expr>,
        flatten: impl Fn(&Flattener) -> Result<Flat>,
    ) -> Result<Side> {
        let can_fail = plan_may_fail(subquery);
        let guard = guard.filter(|_| can_fail);
        let (flattener, flat) = loop {
            let is_in_base = |column: &Column| self.base.schema().has_column(column);
            let uses_base = guard
                .is_none_or(|guard| guard.column_refs().into_iter().all(is_in_base))
                && !(can_fail && self.has_dropped_rows);
            let rows = if uses_base { &self.base } else { &self.plan };
            let outer = plans::filter(rows.clone(), Vec::from_iter(guard.cloned()))?;
            let outer = domain::source_of(&outer, &free_in(subquery))?;
            let flattener = self.flattener(subquery, outer, guard.is_some());
            let flat = flatten(&flattener)?;
            if !flattener.has_read_outer.get()
                || is_repeatable(rows)
                || is_repeatable(&flattener.outer)
            {
                break (flattener, flat);
            }
            self.make_repeatable()?;
        };
        let conditions = flattener.conditions(&flat)?;
        let plan = self.rewriter.rewrite(flat.plan)?.data;

        // Its tables and columns may have the names of outer ones.
        let (names, columns) = (&self.rewriter.names, plan.schema().columns());
        let (renamed, new) = names.assign("inner", exprs_of(&columns));
        let alias = names.next("subquery").name;
        let new: Vec<_> = new
            .iter()
            .map(|column| column.with_relation(alias.as_str().into()))
            .collect();
        let plan =
            SubqueryAlias::try_new(Arc::new(plans::project(plan, renamed)?), alias.as_str())?;
        let rename = |expr| replace_columns(expr, &columns, &exprs_of(&new));
        let place = |condition| seen_from_outside(rename(condition)?, self.plan.schema());
        Ok(Side {
            plan: LogicalPlan::SubqueryAlias(plan),
            values: plans::outputs(subquery)
                .into_iter()
                .map(rename)
                .collect::<Result<_>>()?,
            conditions: conditions.into_iter().map(place).collect::<Result<_>>()?,
            alias,
        })
    }

    fn join(&mut self, side: Side, kind: JoinType) -> Result<()> {
        self.update(|plan| plans::join(plan, side.plan, kind, side.conditions))
    }
}

/// Adds conditions that are all true just where `expr` is `wanted`. Those on subqueries then stand alone, as joins can
/// take them.
fn split(expr: Expr, wanted: bool, conditions: &mut Vec<Expr>) {
    use Operator::{And, Or};
    let is_never_true = |expr: &Expr| matches!(expr, Expr::BinaryExpr(BinaryExpr { op: And, right, .. }) if **right == unknown());
    match expr {
        _ if !has_subquery(&expr) => conditions.push(if wanted { expr } else { not(expr) }),
        Expr::Not(operand) => split(*operand, !wanted, conditions),
        Expr::IsTrue(operand) if wanted => split(*operand, true, conditions),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if op == if wanted { And } else { Or } => {
            split(*left, wanted, conditions);
            split(*right, wanted, conditions);
        }
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: Or,
            right,
        }) if is_never_true(&right) => split(*left, true, conditions),
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: And,
            right,
        }) if *right == unknown() => split(*left, false, conditions),
        expr => conditions.push(if wanted { expr } else { not(expr) }),
    }
}
