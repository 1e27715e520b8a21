//! A `LIMIT` without `ORDER BY` may take any rows, so an answer is right if it is enough of them.

use std::collections::HashMap;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::Result;
use datafusion::logical_expr::LogicalPlan;

/// `query` without its `LIMIT`, if that is free to take any rows.
pub(super) fn without_limit(query: &LogicalPlan) -> Option<&LogicalPlan> {
    let LogicalPlan::Limit(limit) = query else {
        return None;
    };
    let mut below = &*limit.input;
    while matches!(
        below,
        LogicalPlan::Projection(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::Limit(_)
    ) {
        below = below.inputs()[0];
    }
    (!matches!(below, LogicalPlan::Sort(_))).then_some(&limit.input)
}

/// Whether `all` has each row of `some`, at least as often.
pub(super) fn are_among(some: &[RecordBatch], all: &[RecordBatch]) -> Result<bool> {
    let Some(first) = some.first() else {
        return Ok(true);
    };
    let types = first
        .columns()
        .iter()
        .map(|column| SortField::new(column.data_type().clone()));
    let (converter, mut unmatched) = (RowConverter::new(types.collect())?, HashMap::new());
    for batch in some {
        for row in &converter.convert_columns(batch.columns())? {
            *unmatched.entry(row.data().to_vec()).or_insert(0_i64) += 1;
        }
    }
    for batch in all {
        for row in &converter.convert_columns(batch.columns())? {
            unmatched
                .get_mut(row.data())
                .into_iter()
                .for_each(|count| *count -= 1);
        }
    }
    Ok(unmatched.values().all(|&count| count <= 0))
}
