//! Lets the dynamic filters of joins and top-k sorts through a [`FusedExec`] to the scan.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::filter_pushdown::{ChildFilterDescription, FilterDescription};

use super::FusedExec;
use crate::lower::{Expr, passthrough};

/// Passes on each filter that reads only columns which go round the kernel.
pub(super) fn filters_for_input(fused: &FusedExec, filters: &[Expr]) -> Result<FilterDescription> {
    let input = fused.input();
    if fused.reduces() || fused.fetch.is_some() || filters.is_empty() {
        return Ok(FilterDescription::all_unsupported(filters, &[input]));
    }
    let (schema, sources) = (input.schema(), passthrough(&fused.steps));
    let rename = |expr: Expr| {
        let Some(column) = expr.downcast_ref::<Column>() else {
            return Ok(Transformed::no(expr));
        };
        let column = match sources.get(column.index()) {
            Some(&Some(index)) => Column::new(schema.field(index).name(), index),
            _ => Column::new(column.name(), usize::MAX),
        };
        Ok(Transformed::yes(Arc::new(column) as Expr))
    };
    let renamed = filters
        .iter()
        .map(|filter| filter.clone().transform_up(rename).data());
    // DataFusion then finds the columns by name, which gives the first of that name.
    let found_by_name =
        |&index: &usize| schema.index_of(schema.field(index).name()).ok() == Some(index);
    let allowed: HashSet<usize> = sources
        .iter()
        .flatten()
        .copied()
        .filter(found_by_name)
        .collect();
    let renamed = renamed.collect::<Result<Vec<_>>>()?;
    let child = ChildFilterDescription::from_child_with_allowed_indices(&renamed, allowed, input)?;
    Ok(FilterDescription::new().with_child(child))
}
