//! Flattens joins and unions.

use datafusion::common::{Column, Result, not_impl_err};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan, Union};

use super::{Flat, Flattener, Link};
use crate::subqueries::plans::{self, choose, exprs_of, join_conditions, outputs, same, subquery};
use crate::subqueries::properties::may_fail;
use crate::subqueries::references::{free_in_expr, is_correlated, is_lateral};

impl Flattener<'_> {
    pub(super) fn join(&self, node: &Join) -> Result<Flat> {
        use JoinType as J;
        let (left, right, on) = (&*node.left, &*node.right, join_conditions(node));
        match node.join_type {
            kind if is_lateral(node) => self.lateral_join(left, right, kind, on),
            J::Inner => self.inner_join(left, right, on),
            J::Left | J::LeftSemi | J::LeftAnti => self.left_join(left, right, node.join_type, on),
            J::Right | J::RightSemi | J::RightAnti => {
                self.left_join(right, left, node.join_type.swap(), on)
            }
            J::Full => self.full_join(left, right, on),
            J::LeftMark | J::RightMark => {
                not_impl_err!("a column of an outer query within a mark join")
            }
        }
    }

    /// The right side reads the outer row through the left, and is flattened later, as a subquery of that.
    fn lateral_join(
        &self,
        left: &LogicalPlan,
        right: &LogicalPlan,
        kind: JoinType,
        on: Vec<Expr>,
    ) -> Result<Flat> {
        let (flat, keys) = self.bind(self.flatten(left)?)?;
        let redirection = self.redirection(&keys, flat.plan.schema())?;
        let right = redirection.beyond(left.schema()).in_plan(right.clone())?;
        let on = self.substitute_all(&on, &keys, &merge_schema(&[&flat.plan, &right]))?;
        let right = LogicalPlan::Subquery(subquery(right));
        Ok(Flat::new(
            plans::join(flat.plan, right, kind, on)?,
            flat.link,
        ))
    }

    fn inner_join(&self, left: &LogicalPlan, right: &LogicalPlan, on: Vec<Expr>) -> Result<Flat> {
        let (left, right) = (self.flatten(left)?, self.flatten(right)?);
        let (link, pending) = match (&left.link, &right.link) {
            (Link::Conditions(first), Link::Conditions(second)) => {
                (Link::Conditions([&first[..], second].concat()), Vec::new())
            }
            (link @ Link::Domain(_), _) => (link.clone(), self.conditions(&right)?),
            (_, link) => (link.clone(), self.conditions(&left)?),
        };
        let plan = plans::join(left.plan, right.plan, JoinType::Inner, Vec::new())?;
        let plan = match (&link, plan) {
            (Link::Domain(keys), LogicalPlan::Join(join)) => {
                let pending = self.substitute_all(&pending, keys, &join.schema)?;
                plans::join(
                    (*join.left).clone(),
                    (*join.right).clone(),
                    JoinType::Inner,
                    pending,
                )?
            }
            (_, plan) => plan,
        };
        self.filter(Flat::new(plan, link), on)
    }

    /// A join that keeps or drops each left row by its matches, which must be those of the same outer row.
    fn left_join(
        &self,
        left: &LogicalPlan,
        right: &LogicalPlan,
        kind: JoinType,
        on: Vec<Expr>,
    ) -> Result<Flat> {
        let schema = merge_schema(&[left, right]);
        let is_local = |condition: &Expr| {
            free_in_expr(condition, &schema).is_empty() && !may_fail(condition, &schema)
        };
        let left = self.flatten(left)?;
        if !is_correlated(right) && on.iter().all(is_local) {
            return Ok(Flat::new(
                plans::join(left.plan, right.clone(), kind, on)?,
                left.link,
            ));
        }
        let ((left, keys), right) = (self.bind(left)?, self.flatten(right)?);
        let on = [on, self.conditions(&right)?].concat();
        let on = self.substitute_all(&on, &keys, &merge_schema(&[&left.plan, &right.plan]))?;
        Ok(Flat::new(
            plans::join(left.plan, right.plan, kind, on)?,
            left.link,
        ))
    }

    fn full_join(&self, left: &LogicalPlan, right: &LogicalPlan, on: Vec<Expr>) -> Result<Flat> {
        let (left, left_keys) = self.bind(self.flatten(left)?)?;
        let (right, right_keys) = self.bind(self.flatten(right)?)?;
        let schema = merge_schema(&[&left.plan, &right.plan]);
        let mut on = self.substitute_all(&on, &left_keys, &schema)?;
        let pairs = || exprs_of(&left_keys).into_iter().zip(exprs_of(&right_keys));
        on.extend(pairs().map(|(left, right)| same(left, right)));
        let either = pairs().map(|(left, right)| choose(left.clone().is_null(), right, Some(left)));
        let (either, keys) = self.names.assign("outer", either);
        let plan = plans::join(left.plan, right.plan, JoinType::Full, on)?;
        Ok(Flat::new(plans::extend(plan, either)?, Link::Domain(keys)))
    }

    pub(super) fn union(&self, node: &Union) -> Result<Flat> {
        let mut inputs = Vec::new();
        for input in &node.inputs {
            let (flat, keys) = self.bind(self.flatten(input)?)?;
            inputs.push(plans::project(
                flat.plan,
                [outputs(input), exprs_of(&keys)].concat(),
            )?);
        }
        let keys: Vec<Column> = (self.references.iter())
            .map(|_| self.names.next("outer"))
            .collect();
        let columns = [node.schema.columns(), keys.clone()].concat();
        Ok(Flat::new(
            plans::union(inputs, &columns)?,
            Link::Domain(keys),
        ))
    }
}
