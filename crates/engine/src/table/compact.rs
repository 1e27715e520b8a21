//! Chooses the compact form of a column.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, DictionaryArray, UInt16Array};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use manylane_common::encoding::strings::StringDictionary;
use manylane_common::encoding::{PerDictionary, decimals, decode};

/// A smaller table is read in less time than a query takes to plan.
pub(super) const MIN_ROWS: usize = 1 << 16;

/// A dictionary has at least this many rows for each value.
const ROWS_PER_VALUE: usize = 8;

/// Gives those of a column's `arrays` that still have its type `ty` a compact form, if they have one.
/// Returns whether they do.
pub(crate) fn compact(arrays: &mut [ArrayRef], ty: &DataType) -> Result<bool> {
    let is_plain = |array: &ArrayRef| array.data_type() == ty;
    let plain: Vec<ArrayRef> = arrays
        .iter()
        .filter(|array| is_plain(array))
        .cloned()
        .collect();
    let rows = plain.iter().map(|array| array.len()).sum();
    let compact = match ty {
        _ if rows < MIN_ROWS => None,
        DataType::Decimal128(..) => decimals::shorten(&plain),
        _ if ty.is_string() => dictionary(&plain, rows)?,
        _ => None,
    };
    let has_shrunk = compact.is_some();
    let places = arrays.iter_mut().filter(|array| is_plain(array));
    places
        .zip(compact.into_iter().flatten())
        .for_each(|(old, new)| *old = new);
    Ok(has_shrunk)
}

/// The arrays as keys into one dictionary, unless too many of their strings are distinct.
fn dictionary(arrays: &[ArrayRef], rows: usize) -> Result<Option<Vec<ArrayRef>>> {
    let most = (rows / ROWS_PER_VALUE).min(u16::MAX.into());
    let (mut strings, mut keys) = (StringDictionary::default(), Vec::new());
    for array in arrays {
        let codes = strings.insert(array, &mut PerDictionary::default())?;
        if strings.len() > most {
            return Ok(None);
        }
        let codes = codes.iter().map(|code| code.saturating_sub(1) as u16);
        keys.push(UInt16Array::new(codes.collect(), array.nulls().cloned()));
    }
    let values = decode(
        &strings.array(&Vec::from_iter(1..=strings.len() as u32)),
        arrays[0].data_type(),
    )?;
    let encode = |keys| Ok(Arc::new(DictionaryArray::try_new(keys, values.clone())?) as ArrayRef);
    keys.into_iter()
        .map(encode)
        .collect::<Result<_>>()
        .map(Some)
}
