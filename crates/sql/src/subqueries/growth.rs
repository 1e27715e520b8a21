//! Limits how far decorrelation may grow a plan.
//!
//! A plan is a tree, so a part that is read twice is there twice. `NOT IN` reads its subquery for matches and for NULLs,
//! and a domain reads the outer query again. With such subqueries within each other, the size doubles at each level.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::LogicalPlan;

/// The operators that any statement may have.
const FREE_OPERATORS: usize = 2000;
/// And how many more it may have for each that was written.
const GROWTH: usize = 20;

/// The most operators that a part of one statement may get.
#[derive(Clone, Copy)]
pub(super) struct GrowthLimit(usize);

impl GrowthLimit {
    pub fn of(statement: &LogicalPlan) -> Result<Self> {
        let written = operators(statement, usize::MAX)?;
        Ok(Self(FREE_OPERATORS + GROWTH * written))
    }

    pub fn check(self, plan: &LogicalPlan) -> Result<()> {
        if operators(plan, self.0)? > self.0 {
            return plan_err!(
                "the subqueries are nested too deeply: as joins they need more than {} operators; store an inner one's rows in a table first",
                self.0
            );
        }
        Ok(())
    }
}

/// The operators of `plan` and its subqueries, counted no further than just past `most`.
fn operators(plan: &LogicalPlan, most: usize) -> Result<usize> {
    let mut count = 0;
    plan.apply_with_subqueries(|_| {
        count += 1;
        Ok(match count > most {
            true => TreeNodeRecursion::Stop,
            false => TreeNodeRecursion::Continue,
        })
    })?;
    Ok(count)
}
