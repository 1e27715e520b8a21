//! Passes the dynamic filters of DataFusion's joins and sorts through a [`FusedExec`].

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter_pushdown::{ChildFilterDescription, FilterDescription};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use manylane_common::{ExprRef, Plan};
use manylane_lower::{marks_build, passthrough};

use super::FusedExec;

/// Whether DataFusion finds the column at `index` by its name, which gives the first of that name.
fn is_named_once(plan: &Plan, index: usize) -> bool {
    let schema = plan.schema();
    schema.index_of(schema.field(index).name()).ok() == Some(index)
}

/// Passes each of `filters` to the child whose columns it reads, if they go round the kernel and
/// dropping their rows early drops no others.
pub(super) fn describe(fused: &FusedExec, filters: &[ExprRef]) -> Result<FilterDescription> {
    let is_open = fused.fetch.is_none() && !filters.is_empty();
    let origins = if is_open {
        passthrough(&fused.steps)
    } else {
        Vec::new()
    };
    let joins: Vec<&HashJoinExec> = fused.joins().collect();
    // Rows that are dropped before such a join leave others unmatched, which then come out.
    let last_marks = joins.last().is_some_and(|join| marks_build(join));
    // A file's statistics leave out NaN, so only the search for the least floats may prune by them.
    let sort = fused.top().downcast_ref::<SortExec>();
    let wants_least =
        sort.is_some_and(|sort| sort.expr().iter().all(|key| !key.options.descending));
    let mut description = FilterDescription::new();
    for (relation, child) in fused.children().into_iter().enumerate() {
        let kind = relation.checked_sub(1).map(|join| *joins[join].join_type());
        let is_safe = match kind {
            Some(JoinType::Right | JoinType::Full) => false,
            _ => !last_marks || relation == joins.len(),
        };
        let schema = child.schema();
        let is_fit = |index| {
            let is_float = schema.field(index).data_type().is_floating();
            is_named_once(child, index) && (wants_least || !is_float)
        };
        let column = |position: usize| match origins.get(position) {
            Some(&Some((of, index))) if of == relation && is_safe && is_fit(index) => Some(index),
            _ => None,
        };
        let rename = |expr: ExprRef| {
            let Some(outer) = expr.downcast_ref::<Column>() else {
                return Ok(Transformed::no(expr));
            };
            let inner = match column(outer.index()) {
                Some(index) => Column::new(schema.field(index).name(), index),
                None => Column::new(outer.name(), usize::MAX),
            };
            Ok(Transformed::yes(Arc::new(inner) as ExprRef))
        };
        let allowed: HashSet<usize> = (0..origins.len()).filter_map(column).collect();
        let passed = if allowed.is_empty() {
            ChildFilterDescription::all_unsupported(filters)
        } else {
            let renamed = filters
                .iter()
                .map(|filter| filter.clone().transform_up(rename).data());
            let renamed = renamed.collect::<Result<Vec<_>>>()?;
            ChildFilterDescription::from_child_with_allowed_indices(&renamed, allowed, child)?
        };
        description = description.with_child(passed);
    }
    Ok(description)
}
