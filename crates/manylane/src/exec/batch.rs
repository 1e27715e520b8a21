//! Between Arrow's arrays and a kernel's columns. Neither direction copies values.

use datafusion::arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions,
    downcast_primitive_array, make_array, new_null_array,
};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use datafusion::arrow::compute::FilterBuilder;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{Result, internal_err};
use manylane_kernel::{Chunk, Column, ColumnBuf, Emitted, Scalar};

use crate::lower::{Input, Output, kernel_type};

pub(super) fn record_batch(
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

/// For each of `inputs` that is a validity, the NULLs of its column in `batch`. They are held apart
/// from the batch because a dictionary has to compute them.
pub(super) fn validities(batch: &RecordBatch, inputs: &[Input]) -> Vec<Option<NullBuffer>> {
    let nulls = |input: &Input| match *input {
        Input::Validity(index) => batch.column(index).logical_nulls(),
        Input::Values(_) => None,
    };
    inputs.iter().map(nulls).collect()
}

/// `batch` as a kernel reads it.
pub(super) fn chunk<'a>(
    batch: &'a RecordBatch,
    inputs: &[Input],
    validities: &'a [Option<NullBuffer>],
) -> Result<Chunk<'a>> {
    let bits = |bits: &'a BooleanBuffer| Column::Bits {
        bytes: bits.values(),
        offset: bits.offset(),
    };
    let columns = inputs.iter().zip(validities).map(|(input, nulls)| {
        let Input::Values(index) = *input else {
            return Ok(nulls
                .as_ref()
                .map_or(Column::AllTrue, |nulls| bits(nulls.inner())));
        };
        let array = batch.column(index).as_ref();
        downcast_primitive_array!(
            array => Ok(Column::Values(array.values().inner())),
            DataType::Boolean => Ok(bits(array.as_boolean().values())),
            other => internal_err!("a kernel cannot read {other}")
        )
    });
    Ok(Chunk {
        rows: batch.num_rows(),
        columns: columns.collect::<Result<_>>()?,
    })
}

/// One batch for each of `inputs`, from what the kernel emitted for them all.
pub(super) fn emitted_batches(
    schema: &SchemaRef,
    outputs: &[Output],
    inputs: &[RecordBatch],
    emitted: Emitted,
) -> Result<Vec<RecordBatch>> {
    let buffer = |column: ColumnBuf| Buffer::from_vec(column.words);
    let kept = emitted.kept.map(buffer);
    let columns: Vec<Buffer> = emitted.columns.into_iter().map(buffer).collect();
    let passing = outputs
        .iter()
        .filter(|output| matches!(output, Output::Input(_)))
        .count();
    let (mut rows_read, mut rows_written) = (0, 0);
    let mut batches = Vec::with_capacity(inputs.len());
    for input in inputs {
        let filter = kept.clone().map(|kept| {
            let kept = BooleanBuffer::new(kept, rows_read, input.num_rows());
            let filter = FilterBuilder::new(&BooleanArray::new(kept, None));
            if passing > 1 {
                filter.optimize().build()
            } else {
                filter.build()
            }
        });
        let rows = filter
            .as_ref()
            .map_or(input.num_rows(), |filter| filter.count());
        let arrays = outputs
            .iter()
            .zip(schema.fields())
            .map(|(output, field)| match output {
                Output::Input(index) => Ok(match &filter {
                    Some(filter) => filter.filter(input.column(*index))?,
                    None => input.column(*index).clone(),
                }),
                Output::Literal(value) => value.to_array_of_size(rows),
                Output::Emitted { values, validity } => {
                    let validity = validity.map(|validity| &columns[validity]);
                    array(
                        field.data_type(),
                        &columns[*values],
                        validity,
                        rows_written,
                        rows,
                    )
                }
                Output::Reduced { .. } => {
                    internal_err!("a kernel that emits rows has no reduction")
                }
            });
        if rows > 0 {
            batches.push(record_batch(schema, arrays.collect::<Result<_>>()?, rows)?);
        }
        rows_read += input.num_rows();
        rows_written += rows;
    }
    Ok(batches)
}

fn array(
    ty: &DataType,
    values: &Buffer,
    validity: Option<&Buffer>,
    offset: usize,
    len: usize,
) -> Result<ArrayRef> {
    let nulls = validity.map(|bits| NullBuffer::new(BooleanBuffer::new(bits.clone(), offset, len)));
    let data = ArrayData::builder(ty.clone())
        .add_buffer(values.clone())
        .offset(offset)
        .len(len);
    Ok(make_array(data.nulls(nulls).build()?))
}

/// An array of the one value `total`, or of one NULL.
pub(super) fn reduced_array(ty: &DataType, total: Option<Scalar>) -> Result<ArrayRef> {
    let (Some(total), Ok(stored)) = (total, kernel_type(ty)) else {
        return Ok(new_null_array(ty, 1));
    };
    let column = ColumnBuf::from_scalars(stored, &[Scalar::from_bits(stored, total.bits())]);
    array(ty, &Buffer::from_vec(column.words), None, 0, 1)
}
