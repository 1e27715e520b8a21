//! The part of the outer query that a domain must read.

use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, SubqueryAlias};

use crate::subqueries::plans::{self, named};

/// Above so many scans, a domain does without the conditions on earlier subqueries. It then has values that no outer row
/// has, which cost time and might raise an error, but change no answer.
const MAX_COPIED_SCANS: usize = 8;

fn scans(plan: &LogicalPlan) -> Result<usize> {
    let mut count = 0;
    plan.apply(|node| {
        count += usize::from(node.inputs().is_empty());
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(count)
}

/// Whether decorrelation has made `column`.
fn is_generated(column: &Column) -> bool {
    let table = column.relation.as_ref().map_or("", |table| table.table());
    table.starts_with("__") || column.name.starts_with("__")
}

/// A plan whose `columns` take all the sets of values that they do in `plan`, without what only computes other columns.
///
/// Above all that drops the joins of earlier subqueries, with the domains within them. A chain of queries would
/// otherwise double in size with each link.
pub(super) fn source_of(plan: &LogicalPlan, columns: &[Column]) -> Result<LogicalPlan> {
    let read_by = |exprs: &[Expr]| {
        exprs
            .iter()
            .flat_map(Expr::column_refs)
            .cloned()
            .collect::<Vec<_>>()
    };
    let schema = plan.schema();
    let mut places = (columns.iter())
        .map(|column| schema.index_of_column(column))
        .collect::<Result<Vec<_>>>()?;
    places.sort_unstable();
    places.dedup();
    let names = schema.columns();
    let is_within = |input: &LogicalPlan| {
        columns
            .iter()
            .all(|column| input.schema().has_column(column))
    };
    match plan {
        _ if columns.is_empty() => Ok(plan.clone()),
        LogicalPlan::Projection(node) => {
            let exprs = places
                .iter()
                .map(|&place| named(node.expr[place].clone(), &names[place]));
            let exprs: Vec<_> = exprs.collect();
            plans::project(source_of(&node.input, &read_by(&exprs))?, exprs)
        }
        LogicalPlan::SubqueryAlias(node) => {
            let inner = node.input.schema().columns();
            let inner: Vec<_> = places.iter().map(|&place| inner[place].clone()).collect();
            let input = plans::with_columns(source_of(&node.input, &inner)?, &inner)?;
            SubqueryAlias::try_new(Arc::new(input), node.alias.clone())
                .map(LogicalPlan::SubqueryAlias)
        }
        LogicalPlan::Filter(node) => {
            let mut predicate = split_conjunction_owned(node.predicate.clone());
            if scans(&node.input)? > MAX_COPIED_SCANS {
                predicate.retain(|test| !test.column_refs().into_iter().any(is_generated));
            }
            let input = source_of(&node.input, &[columns, &read_by(&predicate)].concat())?;
            plans::filter(input, predicate)
        }
        LogicalPlan::Join(node)
            if matches!(node.join_type, JoinType::Left | JoinType::LeftMark)
                && is_within(&node.left) =>
        {
            source_of(&node.left, columns)
        }
        LogicalPlan::Window(node) if is_within(&node.input) => source_of(&node.input, columns),
        _ => Ok(plan.clone()),
    }
}
