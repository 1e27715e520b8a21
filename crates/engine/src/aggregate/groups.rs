//! Turns a kernel's groups into batches of DataFusion's partial state.

use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, AsArray, Decimal256Array, ListArray, RecordBatch, StringViewArray,
};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{filter, is_not_null, nullif};
use datafusion::arrow::datatypes::{DataType, SchemaRef, i256};
use datafusion::common::{Result, internal_err};
use manylane_common::batch::record_batch;
use manylane_common::encoding::decode;
use manylane_kernel::Groups;
use manylane_kernel::group::{Moments, PairMoments, merge_state, wide};
use manylane_lower::{Coding, GroupLayout, GroupWord, Source, StateColumn, unrank};

use super::collect::GroupedValues;
use crate::batch::arrays::{decimal_array, stored_type, word_array};

/// The strings of a source that have the given codes.
pub(super) type StringDecoder<'a> = &'a dyn Fn(&Source, Vec<u32>) -> Result<ArrayRef>;

/// The groups are taken this many at a time, so that they stay in cache while each column is made.
const BATCH_GROUPS: usize = 8192;

pub(crate) fn batches(
    schema: &SchemaRef,
    layout: &GroupLayout,
    (groups, collected): (&Groups, &[GroupedValues]),
    strings: StringDecoder<'_>,
) -> Result<Vec<RecordBatch>> {
    let reader = GroupReader { layout, strings };
    let united = (layout.distinct_keys > 0).then(|| unite(layout, groups));
    let (groups, mut members) = match &united {
        Some((united, members)) => (united, members.chunks(BATCH_GROUPS)),
        None => (groups, [].chunks(1)),
    };
    let chunks = groups.words.chunks(BATCH_GROUPS * groups.stride);
    let batches = (0..)
        .step_by(BATCH_GROUPS)
        .zip(chunks)
        .map(|(first, words)| {
            let rows: Vec<&[u64]> = words.chunks_exact(groups.stride).collect();
            let members = members.next().unwrap_or_default();
            let columns = layout.columns.iter().zip(schema.fields());
            let columns = columns.map(|(cell, field)| match &cell.coding {
                Coding::Collected(index) => {
                    collected[*index].lists(field.data_type(), first..first + rows.len())
                }
                Coding::List(item) => reader.list(item, field.data_type(), members),
                Coding::TextExtreme(item, is_min) => {
                    reader.extremes(item, *is_min, field.data_type(), members)
                }
                _ => reader.column(cell, field.data_type(), &rows),
            });
            record_batch(schema, columns.collect::<Result<_>>()?, rows.len())
        });
    batches.collect()
}

/// Merges the groups that only `DISTINCT` values tell apart. Also gives those that each came from.
fn unite<'a>(layout: &GroupLayout, groups: &'a Groups) -> (Groups, Vec<Vec<&'a [u64]>>) {
    let (stride, state) = (groups.stride, layout.position(GroupWord::State(0)));
    let (mut words, mut members) = (Vec::new(), Vec::<Vec<_>>::new());
    let mut positions = foldhash::HashMap::default();
    for group in groups.iter() {
        let position = *positions
            .entry(&group[..layout.keys])
            .or_insert(members.len());
        if position == members.len() {
            words.extend_from_slice(group);
            members.push(Vec::new());
        } else {
            merge_state(
                &layout.folds,
                &mut words[position * stride + state..],
                &group[state..],
            );
        }
        members[position].push(group);
    }
    (Groups { stride, words }, members)
}

struct GroupReader<'a> {
    layout: &'a GroupLayout,
    strings: StringDecoder<'a>,
}

impl GroupReader<'_> {
    fn column(&self, cell: &StateColumn, ty: &DataType, rows: &[&[u64]]) -> Result<ArrayRef> {
        let from = |word: GroupWord| {
            let at = self.layout.position(word);
            rows.iter().map(move |row| &row[at..])
        };
        let words = |word| from(word).map(|words| words[0]);
        let present = cell
            .present
            .map(|word| words(word).map(|word| word != 0).collect::<BooleanBuffer>());
        let nulls = present
            .map(NullBuffer::new)
            .filter(|nulls| nulls.null_count() > 0);
        let of_words = |low: &mut dyn ExactSizeIterator<Item = u64>,
                        high: Option<GroupWord>,
                        nulls| match high {
            Some(high) => {
                let both = low.zip(words(high)).map(|(low, high)| wide(&[low, high]));
                Ok(decimal_array(ty, both, nulls))
            }
            None if ty.is_decimal() => {
                Ok(decimal_array(ty, low.map(|low| (low as i64).into()), nulls))
            }
            None => word_array(ty, low, nulls),
        };
        let centred = |word| from(word).map(|words| Moments::read(words).centred());
        let pairs = |word| from(word).map(PairMoments::read);
        match cell.coding {
            Coding::Plain(low, None) if !ty.is_decimal() => word_array(ty, words(low), nulls),
            Coding::Bucket(word, ticks) => of_words(
                &mut words(word).map(|bucket| bucket.wrapping_mul(ticks)),
                None,
                nulls,
            ),
            Coding::Plain(low, high) => of_words(&mut words(low), high, nulls),
            Coding::Extreme {
                rank,
                high,
                is_inverted,
            } => {
                let stored = stored_type(ty)?;
                let ranks = words(rank).map(|rank| if is_inverted { !rank } else { rank });
                let mut low = ranks.map(|rank| {
                    if high.is_some() {
                        rank
                    } else {
                        unrank(stored, rank)
                    }
                });
                of_words(&mut low, high, nulls)
            }
            Coding::DecimalSum(low, None) if matches!(ty, DataType::Decimal128(..)) => {
                Ok(decimal_array(ty, from(low).map(wide), nulls))
            }
            Coding::DecimalSum(low, high) => {
                let mut highs = high.map(from);
                let sums = from(low).map(|low| {
                    let high = highs.as_mut().and_then(Iterator::next).map_or(0, wide);
                    i256::from_i128(wide(low)).wrapping_add(i256::from_i128(high) << 64)
                });
                Ok(match ty {
                    DataType::Decimal128(..) => decimal_array(ty, sums.map(i256::as_i128), nulls),
                    _ => Arc::new(
                        Decimal256Array::new(sums.collect(), nulls).with_data_type(ty.clone()),
                    ),
                })
            }
            Coding::Mean(word) => {
                word_array(ty, centred(word).map(|(mean, _)| mean.to_bits()), nulls)
            }
            Coding::SquaredDistances(word) => {
                word_array(ty, centred(word).map(|(_, sum)| sum.to_bits()), nulls)
            }
            Coding::SecondMean(word) => {
                word_array(ty, pairs(word).map(|it| it.y.centred().0.to_bits()), nulls)
            }
            Coding::SecondSquaredDistances(word) => {
                word_array(ty, pairs(word).map(|it| it.y.centred().1.to_bits()), nulls)
            }
            Coding::Products(word) => word_array(
                ty,
                pairs(word).map(|it| it.centred_products().to_bits()),
                nulls,
            ),
            Coding::Text(word, ref source) => {
                let strings =
                    (self.strings)(source, words(word).map(|code| code as u32).collect())?;
                let strings = decode(&strings, ty)?;
                Ok(match nulls {
                    Some(nulls) => nullif(&strings, &(!nulls.inner()).into())?,
                    None => strings,
                })
            }
            Coding::List(_) | Coding::TextExtreme(..) | Coding::Collected(_) => {
                internal_err!("a member of a group has no members")
            }
        }
    }

    /// For each group, the least or else the greatest string of `item` in its `members`.
    fn extremes(
        &self,
        item: &StateColumn,
        is_min: bool,
        ty: &DataType,
        members: &[Vec<&[u64]>],
    ) -> Result<ArrayRef> {
        let strings = self.column(item, &DataType::Utf8View, &members.concat())?;
        let mut strings = strings.as_string_view().iter();
        let extremes = members.iter().map(|members| {
            let own = strings.by_ref().take(members.len()).flatten();
            if is_min { own.min() } else { own.max() }
        });
        decode(
            &(Arc::new(StringViewArray::from_iter(extremes)) as ArrayRef),
            ty,
        )
    }

    /// For each group, the values of `item` in its `members` that are not NULL.
    fn list(&self, item: &StateColumn, ty: &DataType, members: &[Vec<&[u64]>]) -> Result<ArrayRef> {
        let DataType::List(field) = ty else {
            return internal_err!("the state of a DISTINCT aggregate is {ty}");
        };
        let values = self.column(item, field.data_type(), &members.concat())?;
        let (is_value, mut passed) = (is_not_null(&values)?, 0);
        let lengths = members.iter().map(|members| {
            passed += members.len();
            is_value
                .values()
                .slice(passed - members.len(), members.len())
                .count_set_bits()
        });
        let offsets = OffsetBuffer::from_lengths(lengths);
        Ok(Arc::new(ListArray::try_new(
            field.clone(),
            offsets,
            filter(&values, &is_value)?,
            None,
        )?))
    }
}
