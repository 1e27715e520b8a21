//! Reads a range of one split's rows ahead of their use, and gives them as chunks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::{RecordBatch, UInt64Array};
use datafusion::arrow::compute::take_record_batch;
use datafusion::common::{DataFusionError, Result, exec_err};
use datafusion::execution::SendableRecordBatchStream;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use manylane_common::task::ahead;
use manylane_common::{Plan, lock};
use manylane_engine::usage_of;

use super::LoaderState;
use super::layout::RowChunk;

const CHUNKS_AHEAD: usize = 4;

/// Some of the rows that a split gives.
#[derive(Clone, Copy, Debug)]
pub(super) struct RowRange {
    pub split: usize,
    pub skip: usize,
    /// Absent if it goes to an end that has not been counted.
    pub rows: Option<usize>,
}

impl RowRange {
    pub(super) fn whole(split: usize) -> Self {
        Self {
            split,
            skip: 0,
            rows: None,
        }
    }

    pub(super) fn start(
        self,
        shared: Arc<LoaderState>,
    ) -> BoxStream<'static, Result<Arc<RowChunk>>> {
        let open = async move {
            let plan = shared.splits.plan(self.split).await?;
            let reader = RangeReader {
                batches: plan.execute(0, shared.splits.context())?,
                plan,
                shared,
                left: self,
                seen: 0,
                computed: Duration::ZERO,
            };
            let next = |mut reader: RangeReader| async {
                Ok(reader.next().await?.map(|chunk| (chunk, reader)))
            };
            Ok::<_, DataFusionError>(futures::stream::try_unfold(reader, next))
        };
        ahead(
            futures::stream::once(open).try_flatten().boxed(),
            CHUNKS_AHEAD,
        )
    }
}

struct RangeReader {
    shared: Arc<LoaderState>,
    plan: Plan,
    batches: SendableRecordBatchStream,
    left: RowRange,
    /// The rows that the plan has given, and the time that its operators have taken.
    seen: usize,
    computed: Duration,
}

/// The operators of `plan`, without its sources.
fn operators(plan: &Plan) -> Vec<&Plan> {
    let inputs = plan.children();
    let own = (!inputs.is_empty()).then_some(plan);
    inputs.into_iter().flat_map(operators).chain(own).collect()
}

impl RangeReader {
    async fn next(&mut self) -> Result<Option<Arc<RowChunk>>> {
        while self.left.rows != Some(0) {
            let Some(batch) = self.read().await? else {
                return match self.left.rows {
                    None => Ok(None),
                    Some(_) => exec_err!(
                        "the query gave fewer rows than were counted; its data must not change"
                    ),
                };
            };
            let batch = self.own_rows(batch)?;
            let skip = self.left.skip.min(batch.num_rows());
            let rows = (batch.num_rows() - skip).min(self.left.rows.unwrap_or(usize::MAX));
            self.left.skip -= skip;
            self.left.rows = self.left.rows.map(|left| left - rows);
            if rows > 0 {
                let LoaderState {
                    layout,
                    reservation,
                    ..
                } = &*self.shared;
                let make = || layout.chunk(&batch.slice(skip, rows), reservation.new_empty());
                return Ok(Some(Arc::new(
                    self.shared.time(|work| &mut work.stack, make)?,
                )));
            }
        }
        Ok(None)
    }

    async fn read(&mut self) -> Result<Option<RecordBatch>> {
        let started = Instant::now();
        let batch = self.batches.try_next().await;
        let nanos = operators(&self.plan)
            .into_iter()
            .filter_map(|node| node.metrics()?.elapsed_compute());
        let total = Duration::from_nanos(nanos.sum::<usize>() as u64);
        let computed = total.saturating_sub(std::mem::replace(&mut self.computed, total));
        let mut work = lock(&self.shared.work);
        work.transform += computed;
        work.read += started.elapsed().saturating_sub(computed);
        batch
    }

    /// Of a query that is one split, each shard gets a row in turn.
    fn own_rows(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        let (shard, shards) = self.shared.batching.shard;
        if shards == 1 || self.shared.splits.is_divided() {
            return Ok(batch);
        }
        let turn = self.seen % shards;
        let first = if shard >= turn {
            shard - turn
        } else {
            shards - turn + shard
        };
        self.seen += batch.num_rows();
        let rows = (first as u64..batch.num_rows() as u64).step_by(shards);
        Ok(take_record_batch(
            &batch,
            &UInt64Array::from_iter_values(rows),
        )?)
    }
}

impl Drop for RangeReader {
    fn drop(&mut self) {
        for usage in operators(&self.plan).into_iter().filter_map(usage_of) {
            lock(&self.shared.work).usage.add(&usage);
        }
    }
}
