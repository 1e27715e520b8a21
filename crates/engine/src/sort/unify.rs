//! Gives a column one form in all batches, with a fixed width if it can have one.
//!
//! A dictionary that all batches share is set aside, so that only its keys are moved. A string that is sorted by
//! gets a new dictionary, whose values are distinct and in order.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, UInt32Array, make_array};
use datafusion::arrow::compute::{concat, take};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use futures::TryStreamExt;
use manylane_common::encoding::strings::StringDictionary;
use manylane_common::encoding::{PerDictionary, by_key, decimals, decode};
use manylane_common::types::is_text;

use super::SortContext;
use crate::batch::encoded::{are_alike, dictionary};
use crate::batch::ranks::dense_ranks;

/// A new dictionary may have so many values, or else one for so many rows. One thread sorts it, so with more
/// it is faster to sort the strings of each bucket.
const FREE_VALUES: usize = 1 << 14;
const ROWS_PER_VALUE: usize = 16;

/// A column of one batch, and what is yet to be done to it. That waits until it is in the cache anyway.
#[derive(Clone)]
pub(super) struct RawColumn {
    pub array: ArrayRef,
    change: Conversion,
}

#[derive(Clone)]
enum Conversion {
    None,
    Decode(DataType),
    Keys,
    /// To the entry for each key.
    Recode(Arc<[u32]>),
}

impl RawColumn {
    pub(super) fn finish(&self) -> Result<ArrayRef> {
        let array = &self.array;
        Ok(match &self.change {
            Conversion::None => array.clone(),
            Conversion::Decode(ty) => decode(array, ty)?,
            Conversion::Keys => make_array(array.as_any_dictionary().keys().to_data()),
            Conversion::Recode(entries) => Arc::new(UInt32Array::new(
                by_key(array, entries).into(),
                array.logical_nulls(),
            )),
        })
    }

    pub(super) fn sample(&self, rows: &UInt32Array) -> Result<ArrayRef> {
        let (array, change) = (take(&self.array, rows, None)?, self.change.clone());
        Self { array, change }.finish()
    }
}

/// A column of all batches, with the dictionary that its finished parts are keys into.
pub(super) type UnifiedColumn = (Vec<RawColumn>, Option<ArrayRef>);

/// `arrays` are the parts of the input's `column`, and there is at least one.
pub(super) async fn unify(
    mut arrays: Vec<ArrayRef>,
    column: usize,
    sort_context: &SortContext,
) -> Result<UnifiedColumn> {
    let ty = sort_context.schema.field(column).data_type();
    let is_key = sort_context.keys.all().any(|key| key.column == column);
    let are_all_alike = arrays.iter().all(|array| are_alike(array, &arrays[0]));
    let shared = arrays[0]
        .as_any_dictionary_opt()
        .filter(|_| are_all_alike && !is_key);
    let values = shared.map(|shared| shared.values().clone());
    let change = match ty {
        _ if shared.is_some() => Conversion::Keys,
        _ if is_key && is_text(ty) => match code(&arrays, ty, sort_context).await? {
            Some(unified) => return Ok(unified),
            None => Conversion::Decode(DataType::Utf8View),
        },
        DataType::Decimal128(..) if is_key => match decimals::shorten(&arrays) {
            Some(short) => {
                arrays = short;
                Conversion::None
            }
            None => Conversion::Decode(ty.clone()),
        },
        _ if are_all_alike => Conversion::None,
        _ => Conversion::Decode(ty.clone()),
    };
    let raw = |array| RawColumn {
        array,
        change: change.clone(),
    };
    Ok((arrays.into_iter().map(raw).collect(), values))
}

/// Strings as keys into one sorted dictionary, unless too many are distinct.
async fn code(
    arrays: &[ArrayRef],
    ty: &DataType,
    sort_context: &SortContext,
) -> Result<Option<UnifiedColumn>> {
    let rows: usize = arrays.iter().map(|array| array.len()).sum();
    let most = FREE_VALUES.max(rows / ROWS_PER_VALUE);
    let shares = arrays
        .chunks(arrays.len().div_ceil(sort_context.threads))
        .map(<[_]>::to_vec);
    let most_each = FREE_VALUES.max(most / sort_context.threads);
    let encode = move |_: &mut _, share| as_dictionaries(share, most_each);
    let shares: Vec<_> = (sort_context
        .pool
        .map(shares.collect(), sort_context.threads, encode)
        .try_collect())
    .await?;
    let Some(arrays) = shares
        .into_iter()
        .collect::<Option<Vec<_>>>()
        .map(|all| all.concat())
    else {
        return Ok(None);
    };
    let runs: Vec<&[ArrayRef]> = arrays.chunk_by(|a, b| are_alike(a, b)).collect();
    let dictionaries = || runs.iter().map(|run| run[0].as_any_dictionary().values());
    if dictionaries().map(|values| values.len()).sum::<usize>()
        > most + FREE_VALUES * sort_context.threads
    {
        return Ok(None);
    }
    let all = dictionaries().map(|values| decode(values, &DataType::Utf8View));
    let all = all.collect::<Result<Vec<_>>>()?;
    let all = concat(&all.iter().map(|values| &**values).collect::<Vec<_>>())?;
    let (ranks, firsts) = dense_ranks(&all)?;
    let (mut raws, mut ranks) = (Vec::new(), &ranks[..]);
    for (run, values) in runs.iter().zip(dictionaries()) {
        let own = ranks
            .split_off(..values.len())
            .expect("each value has a rank");
        let change = Conversion::Recode(own.iter().copied().chain([0]).collect());
        raws.extend(run.iter().map(|array| RawColumn {
            array: array.clone(),
            change: change.clone(),
        }));
    }
    let values = take(&all, &UInt32Array::from(firsts), None)?;
    Ok(Some((
        raws,
        Some(if ty.is_string() {
            decode(&values, ty)?
        } else {
            values
        }),
    )))
}

/// `arrays`, with the plain ones as keys into one dictionary, unless that needs more than `most` values.
fn as_dictionaries(mut arrays: Vec<ArrayRef>, most: usize) -> Result<Option<Vec<ArrayRef>>> {
    let (mut strings, mut coded) = (StringDictionary::default(), Vec::new());
    for array in arrays
        .iter_mut()
        .filter(|array| array.as_any_dictionary_opt().is_none())
    {
        let codes = strings.insert(array, &mut PerDictionary::default())?;
        if strings.len() > most {
            return Ok(None);
        }
        coded.push((
            UInt32Array::new(
                codes
                    .into_iter()
                    .map(|code| code.saturating_sub(1))
                    .collect(),
                array.nulls().cloned(),
            ),
            array,
        ));
    }
    let values = strings.array(&Vec::from_iter(1..=strings.len() as u32));
    for (keys, array) in coded {
        *array = dictionary(&keys, &values)?;
    }
    Ok(Some(arrays))
}
