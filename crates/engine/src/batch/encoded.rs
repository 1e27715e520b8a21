//! Passes batches between manylane's operators with their columns in [compact
//! forms](manylane_common::encoding).

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, DictionaryArray, RecordBatch, downcast_integer_array,
};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::{ArrowNativeType, DataType, Field, Schema, SchemaRef};
use datafusion::common::{Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt};
use manylane_common::batch::{Batches, record_batch};
use manylane_common::encoding::{decode, decoded};
use manylane_cpu::wide;

/// `batches` for any operator: in the types of `schema`, and no longer than it expects.
pub(crate) fn expand(
    batches: Batches,
    schema: SchemaRef,
    context: &TaskContext,
) -> SendableRecordBatchStream {
    let (declared, batch_rows) = (schema.clone(), context.session_config().batch_size());
    let batches =
        batches.map_ok(move |batch| futures::stream::iter(slices(batch, batch_rows)).map(Ok));
    let batches = (batches.try_flatten()).map(move |batch: Result<_>| decoded(&batch?, &declared));
    Box::pin(RecordBatchStreamAdapter::new(schema, batches))
}

/// A batch of columns in any form.
pub(crate) fn batch(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let field = |column: &ArrayRef| Field::new("", column.data_type().clone(), true);
    let schema = Schema::new(columns.iter().map(field).collect::<Vec<_>>());
    record_batch(&Arc::new(schema), columns, rows)
}

/// Whether `a` and `b` have one type and, if that is a dictionary's, one dictionary.
pub(crate) fn are_alike(a: &dyn Array, b: &dyn Array) -> bool {
    let dictionaries = a.as_any_dictionary_opt().zip(b.as_any_dictionary_opt());
    a.data_type() == b.data_type()
        && dictionaries.is_none_or(|(a, b)| {
            let (a, b) = (a.values(), b.values());
            Arc::ptr_eq(a, b) || a.to_data().ptr_eq(&b.to_data())
        })
}

/// A dictionary array of `keys` into `values`.
pub(crate) fn dictionary(keys: &dyn Array, values: &ArrayRef) -> Result<ArrayRef> {
    let len = values.len();
    downcast_integer_array!(
        keys => Ok(Arc::new(match wide::all(keys.values(), move |key| key.as_usize() < len) {
            // SAFETY: every key is a position in `values`, which is all that Arrow checks, more slowly.
            true => unsafe { DictionaryArray::new_unchecked(keys.clone(), values.clone()) },
            false => DictionaryArray::try_new(keys.clone(), values.clone())?,
        })),
        other => internal_err!("{other} is no type of keys")
    )
}

/// `arrays` as one, which is compact if they are alike. They stand for the type `ty`.
pub(crate) fn unite_arrays(arrays: &[&ArrayRef], ty: &DataType) -> Result<ArrayRef> {
    if !arrays.iter().all(|array| are_alike(array, arrays[0])) {
        let plain = arrays.iter().map(|array| decode(array, ty));
        let plain = plain.collect::<Result<Vec<_>>>()?;
        return Ok(concat(&plain.iter().map(|a| &**a).collect::<Vec<_>>())?);
    }
    let parts = arrays
        .iter()
        .map(|&array| match array.as_any_dictionary_opt() {
            Some(array) => array.keys(),
            None => &**array,
        });
    let whole = concat(&parts.collect::<Vec<_>>())?;
    match arrays[0].as_any_dictionary_opt() {
        Some(first) => dictionary(&whole, first.values()),
        None => Ok(whole),
    }
}

/// `batches`, whose columns stand for those of `schema`, as one. There is at least one.
pub(crate) fn concat_batches(
    mut batches: Vec<RecordBatch>,
    schema: &Schema,
) -> Result<RecordBatch> {
    if batches.len() == 1 {
        return Ok(batches.swap_remove(0));
    }
    let columns = schema.fields().iter().enumerate().map(|(index, field)| {
        let arrays: Vec<_> = batches.iter().map(|batch| batch.column(index)).collect();
        unite_arrays(&arrays, field.data_type())
    });
    let rows = batches.iter().map(RecordBatch::num_rows).sum();
    batch(columns.collect::<Result<_>>()?, rows)
}

/// `batch` in even slices of at most `most_rows`.
pub(crate) fn slices(batch: RecordBatch, most_rows: usize) -> impl Iterator<Item = RecordBatch> {
    let len = batch.num_rows();
    let step = len.div_ceil(len.div_ceil(most_rows).max(1)).max(1);
    (0..len)
        .step_by(step)
        .map(move |start| batch.slice(start, step.min(len - start)))
}
