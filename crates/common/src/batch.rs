//! Helpers for batches of rows.

use datafusion::arrow::array::{
    Array, ArrayData, ArrayRef, RecordBatch, RecordBatchOptions, downcast_primitive_array,
};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::Result;
use futures::stream::BoxStream;

/// A stream of batches without a schema. Their columns may be [encoded](crate::encoding) forms of their operator's.
pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// A batch of `rows` rows, even if it has no columns.
pub fn record_batch(
    schema: &SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        columns,
        &options,
    )?)
}

/// The values of `column`, if they have a fixed width.
pub fn bytes(column: &dyn Array) -> Option<&Buffer> {
    downcast_primitive_array!(
        column => Some(column.values().inner()),
        _ => None
    )
}

/// Roughly the memory that `batch` takes. Even one without columns takes some.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    let columns = batch.columns().iter();
    let len_bytes =
        |data: ArrayData| data.get_slice_memory_size().unwrap_or(0) + viewed_bytes(&data);
    256 + columns
        .map(|column| len_bytes(column.to_data()))
        .sum::<usize>()
}

/// The buffers that views keep alive, which Arrow leaves out of a slice's size.
fn viewed_bytes(data: &ArrayData) -> usize {
    match data.data_type() {
        DataType::Utf8View | DataType::BinaryView => {
            data.buffers()[1..].iter().map(|buffer| buffer.len()).sum()
        }
        _ => data.child_data().iter().map(viewed_bytes).sum(),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, StringViewArray};

    use super::*;

    #[test]
    fn the_text_behind_views_counts() {
        let text = StringViewArray::from_iter_values(vec!["x".repeat(1000); 100]);
        let batch = RecordBatch::try_from_iter([("text", Arc::new(text) as ArrayRef)]).unwrap();
        assert!((101_600..110_000).contains(&batch_bytes(&batch)));
    }
}
