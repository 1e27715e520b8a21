//! A set that holds all keys of a join's build side and few others: a range, a bitmap or a Bloom filter.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{ArrowNativeType, DataType, Schema};
use datafusion::common::Result;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use foldhash::fast::FixedState;
use manylane_common::ExprRef;
use manylane_common::batch::bytes;
use manylane_common::encoding::decode;
use manylane_common::types::is_text;
use manylane_cpu::wide;
use manylane_kernel::table::mix;

use crate::batch::kernel_columns::pack;

/// A bitmap of so many bits stays in the L2 cache. A larger one must be no larger than a Bloom filter would be.
const CACHED_BITS: u64 = 1 << 23;

/// With three bits set in one word, about one other key in a hundred passes.
const BLOOM_BITS_PER_KEY: usize = 16;

pub(crate) enum KeySet {
    /// Nearly all integers from `least` to `least + reach` are keys.
    Range { least: i64, reach: u64 },
    /// A bit for each integer from `least` on. The last is clear, and stands for all others.
    Bitmap { least: i64, words: Vec<u32> },
    /// The count of its words is a power of two.
    Bloom(Vec<u64>),
}

/// Whether a set takes the values of `ty` as integers.
pub(crate) fn is_integral(ty: &DataType) -> bool {
    ty.is_signed_integer() || matches!(ty, DataType::Date32 | DataType::Timestamp(..))
}

/// `f` of each integer in `array`, whatever stands under a NULL too.
#[inline(always)]
fn map_integers<T>(array: &dyn Array, f: impl Fn(i64) -> T) -> Vec<T> {
    fn of<A: ArrowNativeType + Into<i64>, T>(array: &dyn Array, f: impl Fn(i64) -> T) -> Vec<T> {
        bytes(array).map_or(Vec::new(), |all| {
            wide::map(all.typed_data(), move |it: A| f(it.into()))
        })
    }
    match array.data_type().primitive_width() {
        Some(1) => of::<i8, T>(array, f),
        Some(2) => of::<i16, T>(array, f),
        Some(4) => of::<i32, T>(array, f),
        _ => of::<i64, T>(array, f),
    }
}

fn hashes(array: &ArrayRef) -> Result<Vec<u64>> {
    if !is_text(array.data_type()) {
        return Ok(map_integers(array, |key| mix(key as u64)));
    }
    let strings = decode(array, &DataType::Utf8View)?;
    let hash = |text: Option<&str>| mix(FixedState::default().hash_one(text.unwrap_or("")));
    Ok(strings.as_string_view().iter().map(hash).collect())
}

/// The word of a Bloom filter with `len` of them, and the bits in it.
#[inline(always)]
fn bloom_bits(hash: u64, len: usize) -> (usize, u64) {
    (
        (hash >> 36) as usize & (len - 1),
        1 << (hash >> 18 & 63) | 1 << (hash >> 24 & 63) | 1 << (hash >> 30 & 63),
    )
}

impl KeySet {
    /// The set of `keys`, which are [integral](is_integral) or text.
    pub(crate) fn new(keys: &ArrayRef) -> Result<Self> {
        let bloom_bits_len = (BLOOM_BITS_PER_KEY * keys.len())
            .next_power_of_two()
            .max(1 << 10);
        if is_integral(keys.data_type()) {
            let mut values = map_integers(keys, |key| key);
            if let Some(nulls) = keys.nulls() {
                values = nulls.valid_indices().map(|row| values[row]).collect();
            }
            let bounds = values
                .iter()
                .copied()
                .min()
                .zip(values.iter().copied().max());
            let (least, reach) = bounds.map_or((0, 0), |(least, greatest)| {
                (least, greatest.abs_diff(least))
            });
            if reach < CACHED_BITS.max(bloom_bits_len as u64).min(1 << 31) {
                let mut words = vec![0_u32; (reach as usize + 2).div_ceil(32)];
                for offset in values.iter().map(|key| key.abs_diff(least) as usize) {
                    words[offset / 32] |= 1 << (offset % 32);
                }
                let count: u64 = words.iter().map(|word| u64::from(word.count_ones())).sum();
                return Ok(match count > reach - reach / 16 {
                    true => Self::Range { least, reach },
                    false => Self::Bitmap { least, words },
                });
            }
        }
        let mut words = vec![0; bloom_bits_len / 64];
        for hash in hashes(keys)? {
            let (word, bits) = bloom_bits(hash, words.len());
            words[word] |= bits;
        }
        Ok(Self::Bloom(words))
    }

    /// Which rows of `array` may be keys. What it says of a NULL is arbitrary.
    pub(crate) fn contains(&self, array: &ArrayRef) -> Result<BooleanBuffer> {
        Ok(pack(&match *self {
            Self::Range { least, reach } => {
                map_integers(array, move |key| key.wrapping_sub(least) as u64 <= reach)
            }
            Self::Bitmap { least, ref words } => {
                let (words, last) = (&words[..], 32 * words.len() as u64 - 1);
                map_integers(array, move |key| {
                    let offset = (key.wrapping_sub(least) as u64).min(last) as u32;
                    // SAFETY: `offset` is at most `last`, which is in the last word.
                    (unsafe { *words.get_unchecked(offset as usize / 32) }) >> (offset % 32) & 1
                        == 1
                })
            }
            Self::Bloom(ref words) => wide::map(&hashes(array)?, |hash| {
                let (word, bits) = bloom_bits(hash, words.len());
                words[word] & bits == bits
            }),
        }))
    }
}

impl fmt::Debug for KeySet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Range { .. } => "key range",
            Self::Bitmap { .. } => "key bitmap",
            Self::Bloom(_) => "Bloom filter",
        })
    }
}

/// Whether a value is in a [`KeySet`], as a part of a scan's predicate.
#[derive(Debug)]
pub(crate) struct InKeySetExpr {
    pub value: ExprRef,
    pub set: Arc<KeySet>,
}

impl PartialEq for InKeySetExpr {
    fn eq(&self, other: &Self) -> bool {
        *self.value == *other.value && Arc::ptr_eq(&self.set, &other.set)
    }
}

impl Eq for InKeySetExpr {}

impl Hash for InKeySetExpr {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.value, Arc::as_ptr(&self.set)).hash(state);
    }
}

impl fmt::Display for InKeySetExpr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} IN {:?}", self.value, self.set)
    }
}

impl PhysicalExpr for InKeySetExpr {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn nullable(&self, _: &Schema) -> Result<bool> {
        Ok(true)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let values = self.value.evaluate(batch)?.into_array(batch.num_rows())?;
        let truths = BooleanArray::new(self.set.contains(&values)?, values.logical_nulls());
        Ok(ColumnarValue::Array(Arc::new(truths)))
    }

    fn children(&self) -> Vec<&ExprRef> {
        vec![&self.value]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<ExprRef>) -> Result<ExprRef> {
        Ok(Arc::new(Self {
            value: children.swap_remove(0),
            set: self.set.clone(),
        }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{Int16Array, Int64Array, StringArray};

    use super::*;

    #[test]
    fn each_form_has_every_key_and_few_others() {
        let integers = |keys: Vec<i64>| Arc::new(Int64Array::from(keys)) as ArrayRef;
        let others = integers(
            (0..1000)
                .map(|n| 3 * n + 5000)
                .chain([i64::MIN + 1, i64::MAX - 1])
                .collect(),
        );
        let cases = [
            ((-500..500).collect(), "key range"),
            ((-500..5000).map(|n| 3 * n).collect(), "key bitmap"),
            (
                (0..1000)
                    .map(|n| n << 40)
                    .chain([i64::MIN, i64::MAX])
                    .collect(),
                "Bloom filter",
            ),
            (Vec::new(), "key bitmap"),
        ];
        for (keys, form) in cases {
            let (keys, set) = (
                integers(Vec::clone(&keys)),
                KeySet::new(&integers(keys)).unwrap(),
            );
            assert_eq!(format!("{set:?}"), form);
            assert_eq!(set.contains(&keys).unwrap().count_set_bits(), keys.len());
            assert!(
                set.contains(&others).unwrap().count_set_bits() < 30,
                "{form}"
            );
        }
    }

    #[test]
    fn a_set_takes_other_widths_and_kinds_of_text() {
        let set = KeySet::new(
            &(Arc::new(Int64Array::from(vec![Some(-7), None, Some(1 << 40)])) as ArrayRef),
        )
        .unwrap();
        let narrow: ArrayRef = Arc::new(Int16Array::from(vec![-7, 7]));
        assert_eq!(
            Vec::from_iter(&set.contains(&narrow).unwrap()),
            [true, false]
        );
        let text: ArrayRef = Arc::new(StringArray::from(vec!["a", "more than twelve bytes", "c"]));
        let set = KeySet::new(&decode(&text.slice(0, 2), &DataType::Utf8View).unwrap()).unwrap();
        assert_eq!(
            Vec::from_iter(&set.contains(&text).unwrap()),
            [true, true, false]
        );
    }
}
