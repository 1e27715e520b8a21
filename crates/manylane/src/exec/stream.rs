//! One partition of a [`FusedExec`]: gathers batches into morsels and hands on the results in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, internal_datafusion_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::coalesce::{LimitedBatchCoalescer, PushBatchStatus};
use datafusion::physical_plan::metrics::{BaselineMetrics, RecordOutput};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, collect};
use futures::StreamExt;

use super::series::{self, RUN_ROWS, SeriesExec};
use super::worker::{self, Done, Work, Worker};
use super::{FusedExec, batch, rebuild};
use crate::Plan;

/// The most input that a morsel holds on to, columns that pass through included.
const MAX_MORSEL_BYTES: usize = 256 << 20;

/// Morsels start at one batch and grow by this factor, so that a `LIMIT` reads little.
const MORSEL_GROWTH: usize = 4;

pub(super) fn execute(
    fused: &FusedExec,
    partition: usize,
    context: Arc<TaskContext>,
) -> Result<SendableRecordBatchStream> {
    let batch_rows = context.session_config().batch_size();
    let source = match fused.series() {
        Some(series) => Source::Series {
            series: series.clone(),
            rows: series.range(partition),
            batch_rows: if fused.reduces() {
                RUN_ROWS
            } else {
                batch_rows as u64
            },
            no_columns: Arc::new(Schema::empty()),
        },
        None => Source::Batches(fused.input().execute(partition, context.clone())?),
    };
    let coalesces = fused.filters() && !fused.reduces();
    let partition = Partition {
        source: Some(source),
        worker: Some(Worker::new(fused, partition)?),
        morsel_rows: 1,
        gathers: !fused.input().boundedness().is_unbounded(),
        reduces: fused.reduces(),
        coalescer: coalesces
            .then(|| LimitedBatchCoalescer::new(fused.schema(), batch_rows, fused.fetch)),
        ready: VecDeque::new(),
        error: None,
        steps: fused.steps.clone(),
        metrics: BaselineMetrics::new(&fused.metrics, partition),
        context,
    };
    let batches = futures::stream::try_unfold(partition, |mut partition| async {
        Ok(partition.next().await?.map(|batch| (batch, partition)))
    });
    Ok(Box::pin(RecordBatchStreamAdapter::new(
        fused.schema(),
        batches.fuse(),
    )))
}

enum Source {
    Batches(SendableRecordBatchStream),
    Series {
        series: SeriesExec,
        rows: Range<u64>,
        batch_rows: u64,
        no_columns: SchemaRef,
    },
}

impl Source {
    async fn next(&mut self) -> Option<Result<RecordBatch>> {
        match self {
            Self::Batches(stream) => stream.next().await,
            Self::Series {
                rows,
                batch_rows,
                no_columns,
                ..
            } => {
                // Nothing below yields, and a query can be cancelled only where it does.
                tokio::task::consume_budget().await;
                let rows = series::take(rows, *batch_rows)?;
                Some(batch::record_batch(
                    no_columns,
                    Vec::new(),
                    (rows.end - rows.start) as usize,
                ))
            }
        }
    }

    fn position(&self) -> u64 {
        match self {
            Self::Batches(_) => 0,
            Self::Series { rows, .. } => rows.start,
        }
    }

    /// The input row at `row` of `work`, with all its columns.
    fn row(&self, work: &Work, row: usize) -> Result<Vec<RecordBatch>> {
        let position = work.first_row + row as u64;
        match self {
            Self::Batches(_) => Ok(worker::slice(&work.batches, row, row + 1)),
            Self::Series { series, .. } => Ok(vec![series.batch(position..position + 1)?]),
        }
    }
}

struct Partition {
    /// Dropped as soon as no more is needed, which stops the operators below.
    source: Option<Source>,
    /// Absent while it runs on another thread.
    worker: Option<Worker>,
    /// The rows to gather for the next morsel.
    morsel_rows: usize,
    /// Whether a batch may wait for others. On an endless input, they might never come.
    gathers: bool,
    reduces: bool,
    coalescer: Option<LimitedBatchCoalescer>,
    ready: VecDeque<RecordBatch>,
    /// Raised once the rows before it have been handed on.
    error: Option<DataFusionError>,
    steps: Vec<Plan>,
    metrics: BaselineMetrics,
    context: Arc<TaskContext>,
}

impl Partition {
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            let coalesced = self
                .coalescer
                .as_mut()
                .and_then(|c| c.next_completed_batch());
            if let Some(batch) = coalesced.or_else(|| self.ready.pop_front()) {
                return Ok(Some(batch.record_output(&self.metrics)));
            }
            match self.source.take() {
                Some(source) => self.advance(source).await?,
                None => return self.error.take().map_or(Ok(None), Err),
            }
        }
    }

    /// Runs one morsel, and puts `source` back if there may be another.
    async fn advance(&mut self, mut source: Source) -> Result<()> {
        let (work, mut more) = self.gather(&mut source).await;
        if !work.batches.is_empty() {
            let (work, done) = self.run(work).await?;
            if self.push(done.batches)? {
                (more, self.error) = (false, None);
            } else if let Some(row) = done.failed_row {
                let error = replay(&self.steps, source.row(&work, row)?, &self.context).await;
                (more, self.error) = (false, Some(error));
            }
        }
        if more {
            self.source = Some(source);
        } else if let Some(coalescer) = &mut self.coalescer {
            coalescer.finish()?;
        } else if let (true, None, Some(worker)) = (self.reduces, &self.error, &self.worker) {
            self.ready.push_back(worker.state()?);
        }
        Ok(())
    }

    /// The next morsel, and whether the source may have more.
    async fn gather(&mut self, source: &mut Source) -> (Work, bool) {
        let mut work = Work {
            batches: Vec::new(),
            first_row: source.position(),
        };
        let (mut rows, mut bytes) = (0, 0);
        loop {
            let batch = match source.next().await {
                Some(Ok(batch)) if batch.num_rows() == 0 => continue,
                Some(Ok(batch)) => batch,
                end => {
                    self.error = end.and_then(Result::err);
                    return (work, false);
                }
            };
            rows += batch.num_rows();
            let full = rows >= self.morsel_rows || {
                let columns = batch
                    .columns()
                    .iter()
                    .map(|c| c.to_data().get_slice_memory_size());
                bytes += columns.flatten().sum::<usize>();
                bytes >= MAX_MORSEL_BYTES
            };
            work.batches.push(batch);
            if full {
                return (work, true);
            }
        }
    }

    async fn run(&mut self, work: Work) -> Result<(Work, Done)> {
        let mut worker = self
            .worker
            .take()
            .ok_or_else(|| internal_datafusion_err!("no worker"))?;
        let _timer = self.metrics.elapsed_compute().timer();
        let blocks = worker.blocks();
        let run = move || (worker.run(&work), worker, work);
        let (done, worker, work) = match blocks {
            false => run(),
            true => tokio::task::spawn_blocking(run)
                .await
                .map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?,
        };
        if self.gathers {
            let rows: usize = work.batches.iter().map(RecordBatch::num_rows).sum();
            self.morsel_rows = worker.morsel_rows().min(rows.saturating_mul(MORSEL_GROWTH));
        }
        self.worker = Some(worker);
        Ok((work, done?))
    }

    /// Queues `batches`. Returns whether the partition has all the rows that it should fetch.
    fn push(&mut self, batches: Vec<RecordBatch>) -> Result<bool> {
        let Some(coalescer) = &mut self.coalescer else {
            self.ready.extend(batches);
            return Ok(false);
        };
        let _timer = self.metrics.elapsed_compute().timer();
        for batch in batches {
            if coalescer.push_batch(batch)? == PushBatchStatus::LimitReached {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The error that DataFusion raises for a row that failed in the kernel.
async fn replay(
    steps: &[Plan],
    row: Vec<RecordBatch>,
    context: &Arc<TaskContext>,
) -> DataFusionError {
    let replayed = async {
        let input =
            MemorySourceConfig::try_new_exec(&[row], steps[0].children()[0].schema(), None)?;
        let top = rebuild(steps, input.clone())?.pop().unwrap_or(input);
        collect(top, context.clone()).await
    };
    // A math function's last bit can carry a value over an edge that DataFusion's stays short of.
    replayed.await.err().unwrap_or_else(|| {
        exec_datafusion_err!(
            "a value is outside the range of an operation, such as a division, a cast or sqrt; \
             guard it with CASE, NULLIF or TRY_CAST"
        )
    })
}
