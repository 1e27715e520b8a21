//! What an aggregate has gathered in one partition, and when it hands that on.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use manylane_kernel::{Reduction, Scalar};

use super::batch::{record_batch, word_array};
use super::build::BuildSide;
use crate::encoding::{PerDictionary, Strings};
use crate::lower::{Source, Total};

/// A table that is flushed at this size stays in cache.
const CACHED_GROUPS: usize = 1 << 14;

/// The state of a whole table's aggregate: each column so far, or `None` for NULL.
#[derive(Default)]
pub(super) struct Totals(Vec<Option<Scalar>>);

impl Totals {
    pub(super) fn add(&mut self, totals: &[Total], reductions: &[Reduction], results: &[Scalar]) {
        self.0.resize(totals.len(), None);
        for (&Total { value, rows }, total) in totals.iter().zip(&mut self.0) {
            if rows.is_none_or(|rows| results[rows].bits() > 0) {
                let (op, next) = (reductions[value].op, results[value]);
                *total = Some(total.map_or(next, |total| op.merge(total, next)));
            }
        }
    }

    /// Without any run there is no row, which the final stage takes for a state of no rows.
    pub(super) fn batch(&self, schema: &SchemaRef) -> Result<Option<RecordBatch>> {
        let columns = schema.fields().iter().zip(&self.0).map(|(field, total)| {
            let nulls = total.is_none().then(|| NullBuffer::new_null(1));
            word_array(
                field.data_type(),
                [total.map_or(0, Scalar::bits)].into_iter(),
                nulls,
            )
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        (!columns.is_empty())
            .then(|| record_batch(schema, columns, 1))
            .transpose()
    }
}

/// The strings that groups have as keys, and the memory that they and the groups may take.
pub(super) struct Grouping {
    strings: HashMap<Source, (Strings, PerDictionary<Vec<u32>>)>,
    reservation: MemoryReservation,
    max_groups: usize,
    /// The input rows since the last flush.
    rows: usize,
}

impl Grouping {
    pub(super) fn new(max_groups: usize, context: &Arc<TaskContext>) -> Self {
        let consumer = MemoryConsumer::new("a table of groups").with_can_spill(true);
        Self {
            strings: HashMap::new(),
            reservation: consumer.register(context.memory_pool()),
            max_groups,
            rows: 0,
        }
    }

    /// The codes of an array of `source`, which is the input's.
    pub(super) fn encode(&mut self, source: &Source, array: &ArrayRef) -> Result<Vec<u32>> {
        let (strings, known) = self.strings.entry(source.clone()).or_default();
        strings.insert(array, known)
    }

    pub(super) fn decode(
        &self,
        builds: &[BuildSide],
        source: &Source,
        codes: Vec<u32>,
    ) -> Result<ArrayRef> {
        Ok(match source.relation.checked_sub(1) {
            Some(join) => take(
                &builds[join].source(source)?.0,
                &UInt32Array::from(codes),
                None,
            )?,
            None => self.strings[source].0.array(codes.into_iter()),
        })
    }

    /// Notes that `rows` more rows have left so many `groups`, of `len_bytes`. Returns whether those
    /// must be flushed.
    pub(super) fn is_full(&mut self, rows: usize, (groups, len_bytes): (usize, usize)) -> bool {
        self.rows += rows;
        let strings = self.strings.values().map(|(strings, _)| strings);
        let (most, of_strings) = strings.fold((groups, 0), |all, s| {
            (all.0.max(s.len()), all.1 + s.len_bytes())
        });
        if most >= self.max_groups && 4 * self.rows < 5 * groups {
            // A large table that hardly merges rows only adds to the final stage's work.
            self.max_groups = self.max_groups.min(CACHED_GROUPS);
        }
        // The table may double in the next run, and its batches are as large again.
        most >= self.max_groups
            || self
                .reservation
                .try_resize(2 * (len_bytes + of_strings))
                .is_err()
    }

    /// Forgets all strings, once no group or prepared morsel has their codes.
    pub(super) fn reset(&mut self) {
        self.strings.clear();
        self.reservation.free();
        self.rows = 0;
    }
}
