//! Removes the outer references from a subquery's plan, so that one evaluation serves all outer rows.
//!
//! A correlated condition is pulled up towards the join with the outer query, as far as that is sound. An equality
//! also passes aggregates, windows and limits, as one more key of theirs. Where a condition cannot go on, or another
//! expression reads the outer row, the plan is joined with the *domain*: the distinct values of the outer columns that
//! the subquery reads. From there on the domain's columns stand for the references, and are those keys.
//!
//! | Module | Job |
//! |---|---|
//! | `groups` | Aggregates, windows, `DISTINCT` and limits |
//! | `joins` | Joins and unions |

mod groups;
mod joins;

use std::cell::Cell;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, Result, not_impl_err};
use datafusion::logical_expr::builder::unnest_with_options;
use datafusion::logical_expr::{
    BinaryExpr, Distinct, Expr, JoinType, LogicalPlan, Operator, SortExpr, SubqueryAlias, lit,
};

use super::plans::{
    self, Names, conjuncts, exprs_of, named, outputs, replace_columns, same, typed,
};
use super::properties::may_fail;
use super::references::{Redirection, free_in_expr, has_subquery, is_correlated, reference};

pub(super) use groups::with_empty_value;

/// Which rows of a [`Flat`] plan belong to an outer row.
#[derive(Clone)]
enum Link {
    /// Those that pass all of these, which have outer references and no subqueries.
    Conditions(Vec<Expr>),
    /// Those that have the outer row's values in these columns, one for each of the [`Flattener`]'s references.
    Domain(Vec<Column>),
}

/// A subquery's rows for all outer rows at once. It has the subquery's columns, and those that its link reads.
#[derive(Clone)]
pub(super) struct Flat {
    pub plan: LogicalPlan,
    link: Link,
    /// The order of each outer row's rows, which the plan does not produce.
    order: Vec<SortExpr>,
}

impl Flat {
    fn new(plan: LogicalPlan, link: Link) -> Self {
        let order = Vec::new();
        Self { plan, link, order }
    }

    fn map_plan(self, change: impl FnOnce(LogicalPlan) -> Result<LogicalPlan>) -> Result<Self> {
        let plan = change(self.plan)?;
        Ok(Self { plan, ..self })
    }

    /// Whether equal keys find an outer row's rows, so that they can be aggregated without more joins.
    pub fn has_only_keys(&self) -> bool {
        match &self.link {
            Link::Conditions(conditions) => (conditions.iter())
                .all(|condition| !condition.any_column_refs() || as_key(condition).is_some()),
            Link::Domain(_) => true,
        }
    }

    /// The columns that the link and the order read.
    fn carried(&self) -> Vec<Column> {
        let mut exprs = match &self.link {
            Link::Conditions(conditions) => conditions.clone(),
            Link::Domain(keys) => exprs_of(keys),
        };
        exprs.extend(self.order.iter().map(|key| key.expr.clone()));
        let mut columns: Vec<_> = exprs.iter().flat_map(Expr::column_refs).cloned().collect();
        columns.sort();
        columns.dedup();
        columns
    }

    /// Has the link and the order read `to` in place of `from`.
    fn rename(&mut self, from: &[Column], to: &[Column]) -> Result<()> {
        let rename = |expr: &mut Expr| {
            *expr = replace_columns(expr.clone(), from, &exprs_of(to))?;
            Result::<()>::Ok(())
        };
        match &mut self.link {
            Link::Conditions(conditions) => conditions.iter_mut().try_for_each(rename)?,
            Link::Domain(keys) => {
                for key in keys {
                    if let Some(place) = from.iter().position(|old| old == key) {
                        *key = to[place].clone();
                    }
                }
            }
        }
        (self.order.iter_mut()).try_for_each(|key| rename(&mut key.expr))
    }
}

/// The inner side, the operator and the outer side, if `condition` equates the two.
fn as_key(condition: &Expr) -> Option<(&Expr, Operator, &Expr)> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else {
        return None;
    };
    let is_key = |(inner, outer): &(&Expr, &Expr)| {
        inner.any_column_refs() && !inner.contains_outer() && !outer.any_column_refs()
    };
    let sides = [(&**left, &**right), (&**right, &**left)];
    let (inner, outer) = sides.into_iter().find(is_key)?;
    matches!(op, Operator::Eq | Operator::IsNotDistinctFrom).then_some((inner, *op, outer))
}

/// Whether `plan` has an order, which a correlated limit or aggregate above it may depend on.
fn is_sorted(plan: &LogicalPlan) -> bool {
    use LogicalPlan as P;
    match plan {
        P::Sort(node) => node.fetch.is_none(),
        P::Distinct(Distinct::On(node)) => node.sort_expr.is_some(),
        P::Projection(_) | P::SubqueryAlias(_) | P::Filter(_) | P::Limit(_) => {
            is_sorted(plan.inputs()[0])
        }
        _ => false,
    }
}

/// Flattens the parts of one subquery.
pub(super) struct Flattener<'a> {
    pub names: &'a Names,
    /// The subquery's free references.
    pub references: Vec<Column>,
    /// The outer rows that evaluate the subquery, or more.
    pub outer: LogicalPlan,
    /// Whether the join will also see rows that do not evaluate it, on which a condition must not fail.
    pub is_guarded: bool,
    /// Whether a plan has read `outer`.
    pub has_read_outer: Cell<bool>,
}

impl Flattener<'_> {
    pub fn flatten(&self, plan: &LogicalPlan) -> Result<Flat> {
        let is_correlated = is_correlated(plan);
        if !is_correlated && !is_sorted(plan) {
            return Ok(Flat::new(plan.clone(), Link::Conditions(Vec::new())));
        }
        match plan {
            LogicalPlan::Subquery(node) => self.flatten(&node.subquery),
            LogicalPlan::Filter(node) => self.filter(
                self.flatten(&node.input)?,
                conjuncts(node.predicate.clone()),
            ),
            LogicalPlan::Projection(node) => {
                let (flat, exprs) = self.evaluating(self.flatten(&node.input)?, &node.expr)?;
                let exprs = exprs.into_iter().zip(node.schema.columns());
                self.project(flat, exprs.map(|(expr, name)| named(expr, &name)).collect())
            }
            LogicalPlan::SubqueryAlias(node) => {
                let mut flat = self.project(self.flatten(&node.input)?, outputs(&node.input))?;
                let carried = flat.carried();
                let qualify = |column: &Column| column.with_relation(node.alias.clone());
                flat.rename(&carried, &carried.iter().map(qualify).collect::<Vec<_>>())?;
                flat.map_plan(|plan| {
                    SubqueryAlias::try_new(Arc::new(plan), node.alias.clone())
                        .map(LogicalPlan::SubqueryAlias)
                })
            }
            LogicalPlan::Sort(node) => {
                let keys: Vec<_> = node.expr.iter().map(|key| key.expr.clone()).collect();
                let (flat, keys) = self.evaluating(self.flatten(&node.input)?, &keys)?;
                let (keys, columns) = self.names.assign("order", keys);
                let mut flat = flat.map_plan(|plan| plans::extend(plan, keys))?;
                let keys = node.expr.iter().zip(exprs_of(&columns));
                flat.order = keys.map(|(key, column)| key.with_expr(column)).collect();
                match node.fetch {
                    Some(rows) => self.limit(flat, None, Some(lit(rows as i64))),
                    None => Ok(flat),
                }
            }
            LogicalPlan::Limit(node) if !is_correlated => {
                let flat = self.flatten(&node.input)?;
                let (order, mut node) = (flat.order.clone(), node.clone());
                flat.map_plan(|plan| {
                    node.input = Arc::new(plans::sort(plan, order));
                    Ok(LogicalPlan::Limit(node))
                })
            }
            LogicalPlan::Limit(node) => {
                node.get_skip_type().and(node.get_fetch_type())?;
                let [skip, fetch] =
                    [&node.skip, &node.fetch].map(|count| count.as_deref().cloned());
                self.limit(self.flatten(&node.input)?, skip, fetch)
            }
            LogicalPlan::Aggregate(node) => self.aggregate(node),
            LogicalPlan::Window(node) => self.window(node),
            LogicalPlan::Distinct(Distinct::All(input)) => self.distinct(input),
            LogicalPlan::Distinct(Distinct::On(node)) => {
                self.flatten(&plans::first_rows(node.clone(), self.names)?)
            }
            LogicalPlan::Join(node) => self.join(node),
            LogicalPlan::Union(node) => self.union(node),
            LogicalPlan::Unnest(node) => {
                let flat = self.project(self.flatten(&node.input)?, outputs(&node.input))?;
                flat.map_plan(|plan| {
                    unnest_with_options(plan, node.exec_columns.clone(), node.options.clone())
                })
            }
            LogicalPlan::RecursiveQuery(node) => {
                not_impl_err!(
                    "the recursive query {} reads a column of an outer query",
                    node.name
                )
            }
            other => not_impl_err!("a column of an outer query within {}", other.display()),
        }
    }

    /// The conditions under which a row of `flat` belongs to an outer row.
    pub fn conditions(&self, flat: &Flat) -> Result<Vec<Expr>> {
        match &flat.link {
            Link::Conditions(conditions) => Ok(conditions.clone()),
            Link::Domain(keys) => (self.references.iter().zip(exprs_of(keys)))
                .map(|(column, key)| Ok(same(reference(column, self.outer.schema())?, key)))
                .collect(),
        }
    }

    /// The domain and its columns.
    fn domain(&self) -> Result<(LogicalPlan, Vec<Column>)> {
        self.has_read_outer.set(true);
        let (exprs, keys) = self.names.assign("outer", exprs_of(&self.references));
        Ok((
            plans::distinct(plans::project(self.outer.clone(), exprs)?),
            keys,
        ))
    }

    /// `flat` linked by the domain, and the domain's columns.
    fn bind(&self, flat: Flat) -> Result<(Flat, Vec<Column>)> {
        let conditions = match &flat.link {
            Link::Domain(keys) => return Ok((flat.clone(), keys.clone())),
            Link::Conditions(conditions) => conditions,
        };
        let (domain, keys) = self.domain()?;
        let conditions = self.substitute_all(conditions, &keys, domain.schema())?;
        let flat = Flat {
            plan: plans::join(flat.plan, domain, JoinType::Inner, conditions)?,
            link: Link::Domain(keys.clone()),
            order: flat.order,
        };
        Ok((flat, keys))
    }

    /// Points references at `keys`, which are the domain's columns in `schema`.
    fn redirection(&self, keys: &[Column], schema: &DFSchema) -> Result<Redirection> {
        let pairs = self.references.iter().zip(keys);
        let pairs = pairs.map(|(column, key)| Ok((column.clone(), reference(key, schema)?)));
        pairs.collect::<Result<_>>().map(Redirection)
    }

    /// `exprs`, which read the rows of `schema`, with `keys` in place of the references.
    fn substitute_all(
        &self,
        exprs: &[Expr],
        keys: &[Column],
        schema: &DFSchema,
    ) -> Result<Vec<Expr>> {
        let nested = self.redirection(keys, schema)?.beyond(schema);
        let substitute = |part: Expr| match &part {
            Expr::OuterReferenceColumn(field, column)
                if let Some(place) = self.references.iter().position(|own| own == column) =>
            {
                let key = Expr::Column(keys[place].clone());
                typed(key, field.data_type(), schema).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(part)),
        };
        let exprs = exprs.iter().cloned();
        exprs
            .map(|expr| nested.in_subqueries(expr.transform_up(substitute)?.data))
            .collect()
    }

    /// `flat` in a state where `exprs` can be evaluated on its rows, and those without their references.
    ///
    /// Until its conditions are applied, it has rows that belong to no outer row. They must raise no error.
    fn evaluating(&self, flat: Flat, exprs: &[Expr]) -> Result<(Flat, Vec<Expr>)> {
        let schema = flat.plan.schema();
        let has_strangers = matches!(&flat.link, Link::Conditions(pending) if !pending.is_empty());
        let needs_domain = |expr: &Expr| {
            !free_in_expr(expr, schema).is_empty() || has_strangers && may_fail(expr, schema)
        };
        if !exprs.iter().any(needs_domain) {
            return Ok((flat, exprs.to_vec()));
        }
        let (flat, keys) = self.bind(flat)?;
        let exprs = self.substitute_all(exprs, &keys, flat.plan.schema())?;
        Ok((flat, exprs))
    }

    /// Projects `exprs`, and under new names what the link and the order read.
    fn project(&self, mut flat: Flat, mut exprs: Vec<Expr>) -> Result<Flat> {
        let carried = flat.carried();
        let (renamed, columns) = self.names.assign("key", exprs_of(&carried));
        exprs.extend(renamed);
        flat.rename(&carried, &columns)?;
        flat.map_plan(|plan| plans::project(plan, exprs))
    }

    fn filter(&self, flat: Flat, conjuncts: Vec<Expr>) -> Result<Flat> {
        let schema = Arc::clone(flat.plan.schema());
        let (mut local, mut correlated, mut late) = (Vec::new(), Vec::new(), Vec::new());
        for conjunct in conjuncts {
            let is_free = !free_in_expr(&conjunct, &schema).is_empty();
            let can_fail = may_fail(&conjunct, &schema);
            match (is_free, has_subquery(&conjunct)) {
                (false, false) => local.push(conjunct),
                (false, true) if !can_fail => local.push(conjunct),
                (true, false) if !(conjunct.is_volatile() || self.is_guarded && can_fail) => {
                    correlated.push(conjunct)
                }
                _ => late.push(conjunct),
            }
        }
        let (flat, local) = self.evaluating(flat, &local)?;
        let mut flat = flat.map_plan(|plan| plans::filter(plan, local))?;
        match &mut flat.link {
            Link::Conditions(conditions) => conditions.extend(correlated),
            Link::Domain(_) => late = [correlated, late].concat(),
        }
        let (flat, late) = self.evaluating(flat, &late)?;
        flat.map_plan(|plan| plans::filter(plan, late))
    }

    /// Joins `flat` with the domain if it has no key, and a condition on the outer row alone. That then narrows the
    /// domain, whereas the final join would try it on every pair of rows.
    pub fn narrowed(&self, flat: Flat) -> Result<Flat> {
        match &flat.link {
            Link::Conditions(conditions)
                if conditions
                    .iter()
                    .all(|condition| as_key(condition).is_none())
                    && conditions
                        .iter()
                        .any(|condition| !condition.any_column_refs())
                    && conditions.iter().any(Expr::any_column_refs) =>
            {
                Ok(self.bind(flat)?.0)
            }
            _ => Ok(flat),
        }
    }
}
