//! A table's rows, and what is done to a column when a query first reads it.
//!
//! It is given its compact form then, so that a result which is only stored or copied out does not pay for
//! that. It also gets statistics, with the range of each integer and date, for the planner. `INSERT` adds its own
//! rows to those, and the column is looked at again only once the table has grown by a good part.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, Result, ScalarValue};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::Accumulator;
use futures::future::try_join_all;
use manylane_common::memory::MemoryCounter;
use manylane_common::task::spawn;

use super::compact::{MIN_ROWS, compact};
use super::segment::Snapshot;

#[derive(Debug)]
pub(super) struct Contents {
    schema: SchemaRef,
    pub rows: Arc<Snapshot>,
    /// The scans for kernels since the rows were replaced.
    pub reads: usize,
    /// For each column that has been read.
    statistics: Vec<Option<ColumnStatistics>>,
    /// The rows that have been added since those were last forgotten.
    appended: usize,
    pub reservation: Arc<MemoryReservation>,
}

impl Contents {
    /// `reservation` already covers `batches`.
    pub(super) fn new(
        schema: SchemaRef,
        batches: Vec<RecordBatch>,
        reservation: Arc<MemoryReservation>,
    ) -> Self {
        Self {
            statistics: vec![None; schema.fields().len()],
            schema,
            rows: rows(batches),
            reads: 0,
            appended: 0,
            reservation,
        }
    }

    pub(super) fn batches(&self) -> &[RecordBatch] {
        &self.rows.batches
    }

    /// Adds rows, and takes over the `reservation` that covers them. Short batches are united, up to `batch_rows`.
    pub(super) fn append(
        &mut self,
        batches: Vec<RecordBatch>,
        reservation: &MemoryReservation,
        batch_rows: usize,
    ) {
        self.reservation.grow(reservation.free());
        self.appended += batches.iter().map(RecordBatch::num_rows).sum::<usize>();
        if self.appended >= MIN_ROWS.max(self.rows.len() / 8) {
            self.appended = 0;
            self.statistics.fill(None);
        }
        for (index, known) in self.statistics.iter_mut().enumerate() {
            let arrays = Vec::from_iter(batches.iter().map(|batch| batch.column(index).clone()));
            let ty = self.schema.field(index).data_type();
            *known = known
                .take()
                .and_then(|old| Some(united(old, &statistics(&arrays, ty).ok()?)));
        }
        let rows = Arc::make_mut(&mut self.rows);
        rows.append(batches);
        // Batches that cannot be united stay as they are.
        let saved = rows.unite_last(&self.schema, batch_rows).unwrap_or(0);
        self.reservation
            .resize(self.reservation.size().saturating_add_signed(-saved));
    }

    pub(super) fn replace(&mut self, batches: Vec<RecordBatch>) -> Result<()> {
        self.reservation.try_resize(len_bytes(&batches))?;
        (self.rows, self.reads) = (rows(batches), 0);
        self.statistics.fill(None);
        Ok(())
    }

    /// The statistics of `columns`, which are made compact if `compacts` and there is room to.
    pub(super) async fn prepare(
        &mut self,
        columns: &[usize],
        compacts: bool,
    ) -> Result<Vec<ColumnStatistics>> {
        let new: Vec<usize> = columns
            .iter()
            .copied()
            .filter(|&c| self.statistics[c].is_none())
            .collect();
        let rows = self.rows.len();
        let room = self.reservation.new_empty();
        let tasks = new.iter().map(|&index| {
            let ty = self.schema.field(index).data_type().clone();
            let mut arrays: Vec<_> = self
                .batches()
                .iter()
                .map(|b| b.column(index).clone())
                .collect();
            let compacts = compacts && room.try_grow(8 * rows).is_ok();
            let work = async move {
                let has_shrunk = compacts && compact(&mut arrays, &ty)?;
                Ok((statistics(&arrays, &ty)?, has_shrunk.then_some(arrays)))
            };
            async move {
                if rows < MIN_ROWS {
                    work.await
                } else {
                    spawn(work).await
                }
            }
        });
        let mut shrunk: Vec<Option<Vec<ArrayRef>>> = vec![None; self.statistics.len()];
        for (&index, (statistics, arrays)) in new.iter().zip(try_join_all(tasks).await?) {
            (self.statistics[index], shrunk[index]) = (Some(statistics), arrays);
        }
        if shrunk.iter().any(Option::is_some) {
            let rows = Arc::make_mut(&mut self.rows);
            for (index, arrays) in shrunk.iter().enumerate() {
                arrays.iter().for_each(|arrays| rows.renew(index, arrays));
            }
            for (position, batch) in rows.batches.iter_mut().enumerate() {
                let columns = self
                    .schema
                    .fields()
                    .iter()
                    .zip(batch.columns())
                    .zip(&shrunk);
                *batch = RecordBatch::try_from_iter(columns.map(|((field, old), new)| {
                    (
                        field.name(),
                        new.as_ref().map_or(old, |new| &new[position]).clone(),
                    )
                }))?;
            }
            self.reservation.resize(len_bytes(self.batches()));
        }
        Ok(columns
            .iter()
            .flat_map(|&c| self.statistics[c].clone())
            .collect())
    }
}

fn rows(batches: Vec<RecordBatch>) -> Arc<Snapshot> {
    let mut rows = Snapshot::default();
    rows.append(batches);
    Arc::new(rows)
}

fn len_bytes(batches: &[RecordBatch]) -> usize {
    let mut counter = MemoryCounter::default();
    batches
        .iter()
        .map(|batch| counter.add(batch.columns()))
        .sum()
}

/// The statistics of a column with those of some `new` rows.
fn united(old: ColumnStatistics, new: &ColumnStatistics) -> ColumnStatistics {
    let bound = |old: &Precision<ScalarValue>,
                 new: &Precision<ScalarValue>,
                 both: fn(&_, &_) -> _| match (old, new) {
        (Precision::Absent, only) | (only, Precision::Absent) => only.clone(),
        _ => both(old, new),
    };
    ColumnStatistics {
        null_count: old.null_count.add(&new.null_count),
        min_value: bound(
            &old.min_value,
            &new.min_value,
            Precision::<ScalarValue>::min,
        ),
        max_value: bound(
            &old.max_value,
            &new.max_value,
            Precision::<ScalarValue>::max,
        ),
        ..old
    }
}

fn statistics(arrays: &[ArrayRef], ty: &DataType) -> Result<ColumnStatistics> {
    let nulls = arrays.iter().map(|array| array.logical_null_count()).sum();
    let mut column = ColumnStatistics::new_unknown().with_null_count(Precision::Exact(nulls));
    let dictionaries = arrays
        .iter()
        .filter_map(|array| array.as_any_dictionary_opt());
    if let Some(distinct) = dictionaries.map(|d| d.values().len()).max() {
        column.distinct_count = Precision::Inexact(distinct);
    } else if ty.is_integer() || *ty == DataType::Date32 {
        let (mut least, mut greatest) =
            (MinAccumulator::try_new(ty)?, MaxAccumulator::try_new(ty)?);
        for array in arrays.chunks(1) {
            least.update_batch(array)?;
            greatest.update_batch(array)?;
        }
        let (least, greatest) = (least.evaluate()?, greatest.evaluate()?);
        if !least.is_null() {
            // As estimates, so that no query is answered from them.
            column.min_value = Precision::Inexact(least);
            column.max_value = Precision::Inexact(greatest);
        }
    }
    Ok(column)
}
