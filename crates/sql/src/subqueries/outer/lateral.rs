//! `LATERAL`, and subqueries in the condition of a join.
//!
//! An inner join's condition is a filter above it. Any other join is a lateral one whose right side is filtered by
//! the condition.

use std::sync::Arc;

use datafusion::common::{Result, not_impl_err};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, Join, JoinType, LogicalPlan};

use super::scalar::{Row, is_row};
use super::{Need, Outer, guarded};
use crate::subqueries::decorrelate::Rewriter;
use crate::subqueries::plans::{self, join_conditions, named, null_of, outputs, with_columns};
use crate::subqueries::references::{has_subquery, is_lateral, seen_from_inside};

/// Rewrites a join that is lateral or has a subquery.
pub(in crate::subqueries) fn rewrite_join(rewriter: &Rewriter, join: Join) -> Result<LogicalPlan> {
    use JoinType as J;
    let (columns, kind, on) = (
        join.schema.columns(),
        join.join_type,
        join_conditions(&join),
    );
    let is_lateral = is_lateral(&join);
    let rewritten = |side: Arc<LogicalPlan>| {
        Result::<_>::Ok(rewriter.rewrite(Arc::unwrap_or_clone(side))?.data)
    };
    let mut left = Outer::new(rewriter, rewritten(join.left)?);
    if is_lateral {
        return with_columns(left.lateral(&join.right, kind, on)?, &columns);
    }
    let mut right = Outer::new(rewriter, rewritten(join.right)?);
    let plan = match kind {
        _ if !on.iter().any(|condition| left.needs_join(condition)) => {
            let on = on
                .into_iter()
                .map(|condition| left.rewrite(condition, None, Need::Truth));
            let on = on.collect::<Result<_>>()?;
            plans::join(left.plan, right.plan, kind, on)?
        }
        J::Inner => {
            let (late, plain): (Vec<_>, Vec<_>) = on.into_iter().partition(has_subquery);
            let pairs = Outer::new(rewriter, plans::join(left.plan, right.plan, kind, plain)?);
            pairs.filter(conjunction(late).expect("a condition has a subquery"))?
        }
        J::Right | J::RightSemi | J::RightAnti => right.lateral(&left.plan, kind.swap(), on)?,
        J::Full => {
            left.make_repeatable()?;
            right.make_repeatable()?;
            let (left_rows, right_rows) = (left.plan.clone(), right.plan.clone());
            let matched = with_columns(left.lateral(&right_rows, J::Left, on.clone())?, &columns)?;
            let padding = left_rows.schema().fields().iter().zip(&columns);
            let padding = padding.map(|(field, name)| Ok(named(null_of(field.data_type())?, name)));
            let exprs = [padding.collect::<Result<_>>()?, outputs(&right_rows)].concat();
            let unmatched = plans::project(right.lateral(&left_rows, J::LeftAnti, on)?, exprs)?;
            plans::union(vec![matched, unmatched], &columns)?
        }
        _ => left.lateral(&right.plan, kind, on)?,
    };
    with_columns(plan, &columns)
}

impl Outer<'_> {
    /// Joins each outer row with its own evaluation of `right`.
    fn lateral(
        mut self,
        right: &LogicalPlan,
        kind: JoinType,
        on: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        use JoinType as J;
        if !matches!(kind, J::Inner | J::Left | J::LeftSemi | J::LeftAnti) {
            return not_impl_err!(
                "a {kind} join with a LATERAL table or a subquery in its condition"
            );
        }
        let (mut exprs, columns) = (outputs(&self.plan), right.schema().columns());
        let on = on
            .into_iter()
            .map(|condition| seen_from_inside(condition, self.plan.schema()));
        let right = plans::filter(right.clone(), on.collect::<Result<_>>()?)?;
        let values = if matches!(kind, J::Inner | J::Left) && is_row(&right) {
            let Row { values, exists } = self.row(&right, None)?;
            let values = values.into_iter();
            let values = values.map(|value| self.shielded(guarded(exists.as_ref(), value), None));
            let values = values.collect();
            if let Some(exists) = exists.filter(|_| kind == J::Inner) {
                let exists = self.shielded(exists, None);
                self.update(|plan| plans::filter(plan, vec![exists]))?;
            }
            values
        } else {
            let side = self.side(&right, None, |flattener| flattener.flatten(&right))?;
            let values = side.values.clone();
            self.join(side, kind)?;
            values
        };
        if matches!(kind, J::Inner | J::Left) {
            exprs.extend(
                values
                    .into_iter()
                    .zip(&columns)
                    .map(|(value, name)| named(value, name)),
            );
        }
        plans::project(self.plan, exprs)
    }
}
