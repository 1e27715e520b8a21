//! `LIKE` with a pattern that starts with `%`, by one search for its longest literal part in all strings at once.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::filter_record_batch;
use datafusion::common::Result;
use datafusion::physical_expr::expressions::{Column, LikeExpr, Literal};
use manylane_common::ExprRef;
use manylane_functions::views::contain;

/// The values of `expr`, if it is such a test of a column and the search pays.
pub(super) fn evaluate(expr: &ExprRef, batch: &RecordBatch) -> Option<Result<ArrayRef>> {
    let like = expr
        .downcast_ref::<LikeExpr>()
        .filter(|like| !like.case_insensitive())?;
    let strings = batch
        .column(like.expr().downcast_ref::<Column>()?.index())
        .as_string_view_opt()?;
    let pattern = like
        .pattern()
        .downcast_ref::<Literal>()?
        .value()
        .try_as_str()??;
    let inner = pattern
        .strip_prefix('%')
        .filter(|rest| !rest.contains('\\'))?
        .strip_suffix('%')?;
    let longest = inner
        .split(['%', '_'])
        .max_by_key(|part| part.len())
        .filter(|part| !part.is_empty())?;
    let candidates = contain(strings, longest)?;
    let truths = match (longest == inner, like.negated()) {
        (true, false) => Ok(candidates),
        (true, true) => Ok(!&candidates),
        (false, others) => of_candidates(expr, batch, candidates, others),
    };
    Some(truths.map(|truths| Arc::new(BooleanArray::new(truths, strings.nulls().cloned())) as _))
}

/// `expr` for the `candidates` among the rows of `batch`, and `others` for the rest.
fn of_candidates(
    expr: &ExprRef,
    batch: &RecordBatch,
    candidates: BooleanBuffer,
    others: bool,
) -> Result<BooleanBuffer> {
    let few = filter_record_batch(batch, &BooleanArray::new(candidates.clone(), None))?;
    let truths = expr.evaluate(&few)?.into_array(few.num_rows())?;
    let mut truths = truths.as_boolean().values().iter();
    let of_row = |is_candidate| {
        if is_candidate {
            truths.next() == Some(true)
        } else {
            others
        }
    };
    Ok(candidates.iter().map(of_row).collect())
}
