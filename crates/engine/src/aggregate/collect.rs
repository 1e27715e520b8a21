//! Groups the rows that a kernel emits for a median or a percentile, and keeps each group's values as a list.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, ListArray};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, internal_err};
use manylane_cpu::NumberedGroups;
use manylane_kernel::group::wide;
use manylane_kernel::{Emitted, Groups, HeldGroups};
use manylane_lower::{CollectedValue, GroupLayout};

use crate::batch::arrays::{decimal_array, word_array};

/// With a morsel more, a list's offsets still fit 32 bits.
const MAX_ROWS: usize = 1 << 26;

pub(crate) struct Collector {
    groups: NumberedGroups,
    /// The sink's columns that `groups` reads.
    operands: usize,
    values: Vec<CollectedValue<(usize, Vec<u64>)>>,
}

/// The values of one argument, group by group.
pub(crate) struct GroupedValues {
    /// Where those of each group start, and the last end.
    starts: Vec<usize>,
    low: Vec<u64>,
    high: Option<Vec<u64>>,
}

impl Collector {
    pub(crate) fn new(layout: &GroupLayout) -> Self {
        let words = |place| (place, Vec::new());
        let value = |it: &CollectedValue| CollectedValue {
            low: words(it.low),
            high: it.high.map(words),
            present: it.present.map(words),
        };
        Self {
            groups: NumberedGroups::new(layout.keys, &layout.folds),
            operands: layout.keys
                + layout
                    .folds
                    .iter()
                    .map(|fold| fold.operands().len())
                    .sum::<usize>(),
            values: layout.collected.iter().map(value).collect(),
        }
    }

    pub(crate) fn add(&mut self, emitted: &Emitted) {
        let columns = Vec::from_iter(emitted.columns.iter().map(|it| &it.words[..emitted.rows]));
        self.groups.add(&columns[..self.operands], emitted.rows);
        for CollectedValue { low, high, present } in &mut self.values {
            for (place, words) in [low].into_iter().chain(high).chain(present) {
                words.extend_from_slice(columns[*place]);
            }
        }
    }

    pub(crate) fn held(&self) -> HeldGroups {
        let held = self.groups.held();
        HeldGroups {
            len_bytes: held.len_bytes + 16 * held.rows * self.values.len(),
            ..held
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.groups.held().rows >= MAX_ROWS
    }

    pub(crate) fn finish(self) -> (Groups, Vec<GroupedValues>) {
        let (groups, numbers) = self.groups.finish();
        let by_group =
            |CollectedValue { low, high, present }: CollectedValue<(usize, Vec<u64>)>| {
                let rows = || {
                    numbers
                        .iter()
                        .enumerate()
                        .filter(|(row, _)| present.as_ref().is_none_or(|it| it.1[*row] != 0))
                };
                let mut starts = vec![0; groups.len() + 1];
                rows().for_each(|(_, &group)| starts[group as usize + 1] += 1);
                (1..starts.len()).for_each(|group| starts[group] += starts[group - 1]);
                let scatter = |(_, words): (usize, Vec<u64>)| {
                    let (mut next, mut sorted) = (starts.clone(), vec![0; starts[groups.len()]]);
                    for (row, &group) in rows() {
                        sorted[next[group as usize]] = words[row];
                        next[group as usize] += 1;
                    }
                    sorted
                };
                GroupedValues {
                    low: scatter(low),
                    high: high.map(scatter),
                    starts,
                }
            };
        let values = self.values.into_iter().map(by_group).collect();
        (groups, values)
    }
}

impl GroupedValues {
    /// The lists, of the type `ty`, of these `groups`.
    pub(super) fn lists(&self, ty: &DataType, groups: Range<usize>) -> Result<ArrayRef> {
        let DataType::List(field) = ty else {
            return internal_err!("the state of a median is {ty}");
        };
        let (starts, item) = (&self.starts[groups.start..=groups.end], field.data_type());
        let all = starts[0]..starts[groups.len()];
        let low = self.low[all.clone()].iter().copied();
        let values = match &self.high {
            Some(high) => decimal_array(
                item,
                low.zip(&high[all]).map(|(low, &high)| wide(&[low, high])),
                None,
            ),
            None if item.is_decimal() => {
                decimal_array(item, low.map(|low| (low as i64).into()), None)
            }
            None => word_array(item, low, None)?,
        };
        let offsets = OffsetBuffer::from_lengths(starts.windows(2).map(|pair| pair[1] - pair[0]));
        Ok(Arc::new(ListArray::try_new(
            field.clone(),
            offsets,
            values,
            None,
        )?))
    }
}
