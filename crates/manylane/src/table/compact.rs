//! Chooses the compact form of each column.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, DictionaryArray, RecordBatch, UInt16Array};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;

use crate::encoding::{PerDictionary, Strings, decimals, decode};
use crate::memory::spawn;

/// A smaller table is read in less time than a query takes to plan.
const MIN_ROWS: usize = 1 << 16;

/// A dictionary has at least this many rows for each value.
const ROWS_PER_VALUE: usize = 8;

/// `batches`, whose columns have their declared types, with those that have a compact form in it.
pub(super) async fn compact(batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    let may_shrink =
        |array: &ArrayRef| array.data_type().is_string() || array.data_type().is_decimal();
    if rows < MIN_ROWS || !batches[0].columns().iter().any(may_shrink) {
        return Ok(batches);
    }
    let schema = batches[0].schema();
    let tasks = (0..schema.fields().len()).map(|index| {
        let arrays: Vec<ArrayRef> = batches.iter().map(|b| b.column(index).clone()).collect();
        spawn(async move {
            let compact = match arrays[0].data_type() {
                DataType::Decimal128(..) => decimals::shorten(&arrays),
                ty if ty.is_string() => dictionary(&arrays, rows)?,
                _ => None,
            };
            Ok(compact.unwrap_or(arrays))
        })
    });
    let columns = futures::future::try_join_all(tasks).await?;
    let batch = |index: usize| {
        let named = schema.fields().iter().zip(&columns);
        let named = named.map(|(field, arrays)| (field.name(), arrays[index].clone()));
        Ok(RecordBatch::try_from_iter(named)?)
    };
    (0..batches.len()).map(batch).collect()
}

/// The arrays as keys into one dictionary, unless too many of their strings are distinct.
fn dictionary(arrays: &[ArrayRef], rows: usize) -> Result<Option<Vec<ArrayRef>>> {
    let most = (rows / ROWS_PER_VALUE).min(u16::MAX.into());
    let (mut strings, mut keys) = (Strings::default(), Vec::new());
    for array in arrays {
        let codes = strings.insert(array, &mut PerDictionary::default())?;
        if strings.len() > most {
            return Ok(None);
        }
        let codes = codes.iter().map(|code| code.saturating_sub(1) as u16);
        keys.push(UInt16Array::new(codes.collect(), array.nulls().cloned()));
    }
    let values = decode(
        &strings.array(1..=strings.len() as u32),
        arrays[0].data_type(),
    )?;
    let encode = |keys| Ok(Arc::new(DictionaryArray::try_new(keys, values.clone())?) as ArrayRef);
    keys.into_iter()
        .map(encode)
        .collect::<Result<_>>()
        .map(Some)
}
