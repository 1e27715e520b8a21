//! Moves the filters of a chain of CTEs to its foot in one step.
//!
//! Filter pushdown takes each condition through one node at a time, which for a chain with a filter in each link takes
//! quadratic time.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, Result};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, Filter, LogicalPlan};

/// A chain with fewer filters is left to the usual way.
const MIN_FILTERS: usize = 4;

fn copied_column(expr: &Expr) -> Option<&Column> {
    match expr {
        Expr::Alias(alias) => copied_column(&alias.expr),
        _ => expr.try_as_col(),
    }
}

/// The input of `node`, if it only renames columns or drops rows.
fn next_link(node: &LogicalPlan) -> Option<&Arc<LogicalPlan>> {
    let is_subquery = |expr: &Expr| {
        Ok(matches!(
            expr,
            Expr::Exists(_)
                | Expr::InSubquery(_)
                | Expr::SetComparison(_)
                | Expr::ScalarSubquery(_)
        ))
    };
    match node {
        LogicalPlan::SubqueryAlias(alias) => Some(&alias.input),
        LogicalPlan::Projection(items)
            if items.expr.iter().all(|it| copied_column(it).is_some()) =>
        {
            Some(&items.input)
        }
        LogicalPlan::Filter(filter) if !filter.predicate.exists(is_subquery).ok()? => {
            Some(&filter.input)
        }
        _ => None,
    }
}

/// The chain that starts at `top`, with all its conditions at its foot in their order, if it is a long one.
pub(super) fn sink(top: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    let (mut links, mut foot) = (Vec::new(), None);
    let mut node = top;
    while let Some(input) = next_link(node) {
        links.push(node);
        (node, foot) = (input, Some(input));
    }
    let is_filter = |link: &LogicalPlan| matches!(link, LogicalPlan::Filter(_));
    let apart = links
        .windows(2)
        .filter(|pair| is_filter(pair[0]) && !is_filter(pair[1]));
    let Some(foot) = foot.filter(|_| apart.count() >= MIN_FILTERS) else {
        return Ok(None);
    };
    // For each column of a link, the foot's.
    let (mut origins, mut conditions) = (foot.schema().columns(), Vec::new());
    for link in links.iter().rev() {
        let origin =
            |column| Ok(origins[link.inputs()[0].schema().index_of_column(column)?].clone());
        match link {
            LogicalPlan::Projection(items) => {
                origins = (items.expr.iter().filter_map(copied_column).map(origin))
                    .collect::<Result<_>>()?;
            }
            LogicalPlan::Filter(filter) => {
                let renamed = filter.predicate.clone().transform_up(|expr| match &expr {
                    Expr::Column(column) => {
                        let index = filter.input.schema().index_of_column(column)?;
                        Ok(Transformed::yes(Expr::Column(origins[index].clone())))
                    }
                    _ => Ok(Transformed::no(expr)),
                });
                conditions.push(renamed?.data);
            }
            _ => {}
        }
    }
    let Some(condition) = conjunction(conditions) else {
        return Ok(None);
    };
    let mut plan = LogicalPlan::Filter(Filter::new(condition, foot.clone()));
    for link in links.into_iter().rev().filter(|link| !is_filter(link)) {
        let mut link = link.clone();
        match &mut link {
            LogicalPlan::Projection(items) => items.input = Arc::new(plan),
            LogicalPlan::SubqueryAlias(alias) => alias.input = Arc::new(plan),
            _ => return Ok(None),
        }
        plan = link;
    }
    Ok(Some(plan))
}
