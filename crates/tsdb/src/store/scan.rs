//! The points of chosen series and times, as a table for the engine.
//!
//! A block whose rows are mostly selected is given whole, so that a GPU can keep it. So the table may have other rows too,
//! and its reader must filter by series, and by time if it says so. It never has a row that a late point hides.

use std::cell::LazyCell;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::union::UnionExec;
use futures::{StreamExt, TryStreamExt, stream};
use manylane::{Piece, Pieces};

use super::Store;
use crate::block::{BATCH_ROWS, PointBlock, PointColumns, PointsView, SCHEMA, batches};
use crate::disk::SealedFile;
use crate::head::LatePoints;
use crate::point::PointRow;
use crate::selection::Selection;
use crate::{Series, lock};

/// A shorter run of rows is copied and not sliced, since each batch has a fixed cost.
const SLICE_ROWS: usize = 4096;

/// A snapshot of the selected points.
#[derive(Debug)]
pub(crate) struct PointsTable {
    /// Whether some are outside the chosen times.
    pub has_other_times: bool,
    memory: Pieces,
    files: Arc<[Arc<SealedFile>]>,
    selection: Arc<Selection>,
    _copies: MemoryReservation,
}

impl Store {
    /// The points of `series` from the first of `times` to the last, which must not be before the cutoff.
    pub(crate) fn points(&self, series: &[Series], times: [i64; 2]) -> Result<PointsTable> {
        let (mut selection, mut late) = (Selection::new(series, times), LatePoints::default());
        let state = lock(&self.state);
        let (files, open, mut blocks) = (state.files.clone(), state.head.open.clone(), Vec::new());
        for head in state
            .frozen
            .iter()
            .map(|frozen| &frozen.head)
            .chain([&state.head])
        {
            blocks.extend_from_slice(&head.blocks);
            late.extend(
                head.late
                    .iter()
                    .filter(|&(&(id, time), _)| selection.covers(id, time)),
            );
        }
        drop(state);
        blocks.push(Arc::new(PointBlock::new(vec![open.finish()], None)));
        let mut streamed = Vec::new();
        for file in files
            .into_iter()
            .filter(|file| selection.has_time_within(file.entry.times))
        {
            match file.held() {
                Some(held) => blocks.extend(held),
                None => streamed.push(file),
            }
        }
        selection.hidden = late.keys().copied().collect();
        selection.hidden.sort_unstable();
        let late: Vec<_> = selection
            .hidden
            .iter()
            .map(|&(series, time)| PointRow {
                series,
                time,
                value: late[&(series, time)],
            })
            .collect();

        let (mut whole, mut parts) = (Vec::new(), batches(&late));
        let (mut copied, copies) = (PointColumns::default(), self.memory.new_empty());
        for block in blocks
            .iter()
            .filter(|block| selection.has_time_within(block.times))
        {
            if (block.order.as_ref()).is_some_and(|order| {
                !selection.has_metric_within([&order.metrics[0], &order.metrics[1]])
            }) {
                continue;
            }
            let rows = LazyCell::new(|| selection.rows_of(block));
            if selection.covers_most_of(block) && (selection.hidden.is_empty() || !rows.1) {
                whole.push(block);
                continue;
            }
            for (batch, kept) in block.piece.batches().iter().zip(&rows.0) {
                let view = PointsView::of(batch);
                for rows in kept.iter().cloned() {
                    if rows.len() >= SLICE_ROWS {
                        parts.push(batch.slice(rows.start, rows.len()));
                        continue;
                    }
                    if copied.len() + rows.len() > BATCH_ROWS {
                        let full =
                            std::mem::replace(&mut copied, PointColumns::with_capacity(BATCH_ROWS))
                                .finish();
                        copies.try_grow(full.get_array_memory_size())?;
                        parts.push(full);
                    }
                    copied.extend(&view, rows);
                }
            }
        }
        parts.push(copied.finish());
        let parts = Piece::new(parts);
        let pieces = whole.iter().map(|block| &block.piece).chain([&parts]);
        Ok(PointsTable {
            has_other_times: !whole
                .iter()
                .all(|block| selection.has_all_times(block.times)),
            memory: Pieces::new(SCHEMA.clone(), pieces),
            files: streamed.into(),
            selection: Arc::new(selection),
            _copies: copies,
        })
    }
}

#[async_trait]
impl TableProvider for PointsTable {
    fn schema(&self) -> SchemaRef {
        SCHEMA.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let memory = self.memory.scan(state, projection, &[], None).await?;
        if self.files.is_empty() {
            return Ok(memory);
        }
        let partitions = state.config().target_partitions();
        let partition = |partition| {
            Arc::new(FilePartition {
                files: self.files.clone(),
                selection: self.selection.clone(),
                partition,
                partitions,
            }) as _
        };
        let files = StreamingTableExec::try_new(
            SCHEMA.clone(),
            (0..partitions).map(partition).collect(),
            projection,
            [],
            false,
            None,
        )?;
        UnionExec::try_new(vec![memory, Arc::new(files)])
    }
}

/// One partition's share of the row groups of the files that are not in memory.
#[derive(Clone, Debug)]
struct FilePartition {
    files: Arc<[Arc<SealedFile>]>,
    selection: Arc<Selection>,
    partition: usize,
    partitions: usize,
}

impl FilePartition {
    fn read(
        &self,
        number: usize,
    ) -> crate::Result<impl futures::Stream<Item = crate::Result<RecordBatch>> + use<>> {
        let (reader, selection) = (self.files[number].open()?, self.selection.clone());
        let groups = reader
            .groups(&selection)
            .into_iter()
            .skip((self.partition + number) % self.partitions)
            .step_by(self.partitions);
        Ok(stream::iter(groups)
            .map(move |group| {
                reader
                    .read(group, Some(selection.clone()))
                    .map(stream::iter)
            })
            .try_flatten())
    }
}

impl PartitionStream for FilePartition {
    fn schema(&self) -> &SchemaRef {
        &SCHEMA
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let own = self.clone();
        let batches = stream::iter(0..self.files.len())
            .map(move |number| own.read(number))
            .try_flatten();
        let batches = batches.map_err(|error| DataFusionError::Execution(error.to_string()));
        Box::pin(RecordBatchStreamAdapter::new(SCHEMA.clone(), batches))
    }
}
