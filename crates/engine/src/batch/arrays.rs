//! Makes Arrow's arrays and batches from a kernel's columns.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayData, ArrayRef, Decimal128Array, make_array};
use datafusion::arrow::buffer::{Buffer, NullBuffer};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, internal_datafusion_err};
use manylane_kernel::Type;
use manylane_lower::kernel_type;

/// The kernel type of a column that has been lowered.
pub(crate) fn stored_type(ty: &DataType) -> Result<Type> {
    kernel_type(ty).map_err(|why| internal_datafusion_err!("{}", why.0))
}

/// An array over `values`, which are not copied.
pub(crate) fn array(
    ty: &DataType,
    values: Buffer,
    nulls: Option<NullBuffer>,
    len: usize,
) -> Result<ArrayRef> {
    let data = ArrayData::builder(ty.clone()).add_buffer(values).len(len);
    Ok(make_array(data.nulls(nulls).build()?))
}

pub(crate) fn decimal_array(
    ty: &DataType,
    values: impl Iterator<Item = i128>,
    nulls: Option<NullBuffer>,
) -> ArrayRef {
    Arc::new(Decimal128Array::new(values.collect(), nulls).with_data_type(ty.clone()))
}

/// An array of the values in the low bits of `words`, which is not one of decimals.
pub(crate) fn word_array(
    ty: &DataType,
    words: impl ExactSizeIterator<Item = u64>,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let len = words.len();
    let values = match stored_type(ty)?.bits() {
        1 => words.map(|word| word & 1 == 1).collect(),
        8 => Buffer::from_vec(words.map(|word| word as u8).collect()),
        16 => Buffer::from_vec(words.map(|word| word as u16).collect()),
        32 => Buffer::from_vec(words.map(|word| word as u32).collect()),
        _ => Buffer::from_vec(words.collect()),
    };
    array(ty, values, nulls, len)
}
