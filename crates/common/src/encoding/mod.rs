//! The compact forms that a column may have in place of its declared type.
//!
//! A table in memory holds repetitive strings as a dictionary, and short decimals in 32 or 64 bits.
//! manylane's operators take such arrays as they are, and [`decode`] only what goes out to DataFusion's.
//!
//! | Module | Job |
//! |---|---|
//! | [`decimals`] | Decimals in 32 or 64 bits |
//! | [`strings`] | Codes for strings |

pub mod decimals;
pub mod strings;

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, downcast_dictionary_array};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{
    ArrowNativeType, ArrowPrimitiveType, DataType, Float16Type, Float32Type, Float64Type, SchemaRef,
};
use datafusion::common::Result;
use manylane_cpu::wide;
use manylane_kernel::f16;

use crate::batch::record_batch;

/// `array` in the type `ty` that it stands for.
pub fn decode(array: &ArrayRef, ty: &DataType) -> Result<ArrayRef> {
    Ok(match array.as_any_dictionary_opt() {
        _ if array.data_type() == ty => array.clone(),
        Some(dictionary) => decode(&take(dictionary.values(), dictionary.keys(), None)?, ty)?,
        None if ty.is_decimal() => decimals::widen(array, ty),
        None => cast(array, ty)?,
    })
}

/// `batch`, with each column [decoded](decode) to its type in `schema`.
pub fn decoded(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(schema.fields());
    let columns = columns.map(|(column, field)| decode(column, field.data_type()));
    record_batch(schema, columns.collect::<Result<_>>()?, batch.num_rows())
}

/// `array` with canonical NaNs: each becomes the positive quiet one. It is copied only if it has a NaN.
pub fn one_nan(array: &ArrayRef) -> ArrayRef {
    fn with<T: ArrowPrimitiveType>(array: &ArrayRef, nan: T::Native) -> Option<ArrayRef> {
        let floats = array.as_primitive_opt::<T>()?;
        let is_nan = |x: T::Native| x.partial_cmp(&x).is_none();
        let has_nan = !wide::all(floats.values(), |x| !is_nan(x));
        has_nan.then(|| Arc::new(floats.unary::<_, T>(|x| if is_nan(x) { nan } else { x })) as _)
    }
    (with::<Float64Type>(array, f64::NAN))
        .or_else(|| with::<Float32Type>(array, f32::NAN))
        .or_else(|| with::<Float16Type>(array, f16::NAN))
        .unwrap_or_else(|| array.clone())
}

/// For each row of a dictionary array, the entry for its key. NULL takes the last of `entries`,
/// which has one more than the dictionary has values.
pub fn by_key<T: Copy>(array: &dyn Array, entries: &[T]) -> Vec<T> {
    let last = entries.len() - 1;
    let mut rows: Vec<T> = downcast_dictionary_array!(
        array => wide::map(array.keys().values(), move |key| entries[key.as_usize().min(last)]),
        other => unreachable!("{other} is no dictionary")
    );
    if let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0) {
        (!nulls.inner())
            .set_indices()
            .for_each(|row| rows[row] = entries[last]);
    }
    rows
}

/// A cache of one entry: what was computed from the last dictionary seen, which the next batch may share.
pub struct PerDictionary<T>(Option<(ArrayRef, T)>);

impl<T> Default for PerDictionary<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> PerDictionary<T> {
    /// Whether computing once for each of a dictionary's `values` is likely to beat computing for each of `rows`.
    pub fn is_worthwhile(&self, values: &ArrayRef, rows: usize) -> bool {
        self.has(values) || values.len() <= 4 * rows
    }

    fn has(&self, values: &ArrayRef) -> bool {
        (self.0.as_ref()).is_some_and(|(known, _)| known.to_data().ptr_eq(&values.to_data()))
    }

    /// The cached result for `values`, or else what `make` gives, which replaces it.
    pub fn get(&mut self, values: &ArrayRef, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        let has = self.has(values);
        let entry = match self.0.take().filter(|_| has) {
            Some(entry) => entry,
            None => (values.clone(), make()?),
        };
        Ok(&self.0.insert(entry).1)
    }
}
