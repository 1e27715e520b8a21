//! One partition of a [`FusedExec`]: gathers batches into morsels and hands on the results in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{DataFusionError, JoinType, Result, exec_datafusion_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::coalesce::{LimitedBatchCoalescer, PushBatchStatus};
use datafusion::physical_plan::metrics::{BaselineMetrics, RecordOutput};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, collect};
use futures::{StreamExt, TryStreamExt};

use super::build::BuildSide;
use super::series::{self, RUN_ROWS, SeriesExec};
use super::worker::{Work, Worker};
use super::{FusedExec, rebuild, record_batch, step_input};
use crate::Plan;
use crate::table::{TableScan, decoded};

/// The most input that a morsel holds on to, columns that pass through included.
const MAX_MORSEL_BYTES: usize = 256 << 20;

/// Morsels start at one batch and grow by this factor, so that a `LIMIT` reads little.
const MORSEL_GROWTH: usize = 4;

type Batches<T> = Box<dyn Iterator<Item = T> + Send>;

pub(super) fn execute(
    fused: &FusedExec,
    partition: usize,
    context: Arc<TaskContext>,
) -> Result<SendableRecordBatchStream> {
    let batch_rows = context.session_config().batch_size();
    let (input, reduces) = (fused.input().clone(), fused.reduces());
    let partitions = input.output_partitioning().partition_count();
    let builds = fused
        .rendezvous
        .join(fused.joins_and_filters(), partitions, &context);
    let mut worker = Worker::new(fused, partition, &context);
    // A sort tightens its own filter on the scan by the rows that it sees, so it must see them early.
    let coalesces = fused.filters() && !reduces && !fused.ends_in_top();
    let coalescer =
        coalesces.then(|| LimitedBatchCoalescer::new(fused.schema(), batch_rows, fused.fetch));
    let (steps, metrics) = (
        fused.steps.clone(),
        BaselineMetrics::new(&fused.metrics, partition),
    );
    // The input starts after the builds, so that its scan has their filters.
    let start = async move {
        worker.bind(builds.await?);
        let source = match worker.builds.iter().any(drops_every_row) {
            true => Source::Stored(Box::new(std::iter::empty())),
            false => Source::open(&input, partition, reduces, &context)?,
        };
        let partition = Partition {
            running: Some((source, worker)),
            work: None,
            has_more: true,
            morsel_rows: 1,
            gathers: !input.boundedness().is_unbounded(),
            last: None,
            coalescer,
            ready: VecDeque::new(),
            error: None,
            steps,
            metrics,
            context,
        };
        Ok::<_, DataFusionError>(futures::stream::try_unfold(
            partition,
            |mut partition| async { Ok(partition.next().await?.map(|batch| (batch, partition))) },
        ))
    };
    let batches = futures::stream::once(start).try_flatten().fuse();
    Ok(Box::pin(RecordBatchStreamAdapter::new(
        fused.schema(),
        batches,
    )))
}

fn drops_every_row(side: &BuildSide) -> bool {
    use JoinType as J;
    side.rows() == 0
        && !matches!(
            side.join.join_type(),
            J::Right | J::Full | J::RightAnti | J::RightMark
        )
}

enum Source {
    Batches(SendableRecordBatchStream),
    /// A table in memory, in its compact forms.
    Stored(Batches<RecordBatch>),
    Series {
        series: SeriesExec,
        rows: Range<u64>,
        batch_rows: u64,
        no_columns: SchemaRef,
    },
}

impl Source {
    fn open(
        input: &Plan,
        partition: usize,
        reduces: bool,
        context: &Arc<TaskContext>,
    ) -> Result<Self> {
        Ok(if let Some(series) = input.downcast_ref::<SeriesExec>() {
            Self::Series {
                series: series.clone(),
                rows: series.range(partition),
                batch_rows: match reduces {
                    true => RUN_ROWS,
                    false => context.session_config().batch_size() as u64,
                },
                no_columns: Arc::new(Schema::empty()),
            }
        } else if let Some(table) = TableScan::of(input) {
            Self::Stored(Box::new(table.stored(partition)))
        } else {
            Self::Batches(input.execute(partition, context.clone())?)
        })
    }

    async fn next(&mut self) -> Option<Result<RecordBatch>> {
        match self {
            Self::Batches(stream) => stream.next().await,
            Self::Stored(batches) => batches.next().map(Ok),
            Self::Series {
                rows,
                batch_rows,
                no_columns,
                ..
            } => {
                let rows = series::take(rows, *batch_rows)?;
                Some(record_batch(
                    no_columns,
                    Vec::new(),
                    (rows.end - rows.start) as usize,
                ))
            }
        }
    }

    fn position(&self) -> u64 {
        match self {
            Self::Series { rows, .. } => rows.start,
            _ => 0,
        }
    }

    /// The input row at `row` of `work`, with all its columns.
    fn row(&self, work: &Work, mut row: usize) -> Result<RecordBatch> {
        if let Self::Series { series, .. } = self {
            let position = work.first_row + row as u64;
            return series.batch(position..position + 1);
        }
        let mut batches = &work.batches[..];
        while row >= batches[0].num_rows() {
            (row, batches) = (row - batches[0].num_rows(), &batches[1..]);
        }
        Ok(batches[0].slice(row, 1))
    }
}

struct Partition {
    /// Dropped as soon as no more is needed, which stops the operators below.
    running: Option<(Source, Worker)>,
    /// A morsel that a run has stopped in.
    work: Option<Work>,
    /// Whether the source may have more.
    has_more: bool,
    /// The rows to gather for the next morsel.
    morsel_rows: usize,
    /// Whether a batch may wait for others. On an endless input, they might never come.
    gathers: bool,
    /// What comes out once the input has ended.
    last: Option<Batches<Result<RecordBatch>>>,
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
            // Not every source yields, and a query can be cancelled only where something does.
            tokio::task::consume_budget().await;
            if let Some((source, worker)) = self.running.take() {
                self.advance(source, worker).await?;
            } else if let Some(batch) = self.last.as_mut().and_then(Iterator::next) {
                if self.push(vec![batch?])? {
                    self.last = None;
                }
            } else if let Some(mut coalescer) = self.coalescer.take() {
                coalescer.finish()?;
                self.ready
                    .extend(std::iter::from_fn(|| coalescer.next_completed_batch()));
            } else {
                return self.error.take().map_or(Ok(None), Err);
            }
        }
    }

    /// Makes one run, and puts `source` and `worker` back if there may be another.
    async fn advance(&mut self, mut source: Source, mut worker: Worker) -> Result<()> {
        let mut work = match self.work.take() {
            Some(work) => work,
            None => self.gather(&mut source).await,
        };
        if !work.batches.is_empty() {
            let batches;
            (batches, worker, work) = self.run(worker, work).await?;
            if self.push(batches)? {
                self.error = None;
                return Ok(());
            } else if !worker.has_done(&work) {
                (self.work, self.running) = (Some(work), Some((source, worker)));
                return Ok(());
            } else if let Some(row) = work.failed_row {
                let (row, builds) = (source.row(&work, row)?, worker.builds.clone());
                self.error = Some(replay(&self.steps, row, &builds, &self.context).await);
                return Ok(());
            }
        }
        if self.has_more {
            self.running = Some((source, worker));
        } else if self.error.is_none() {
            let _timer = self.metrics.elapsed_compute().timer();
            self.last = Some(Box::new(worker.finish()?));
        }
        Ok(())
    }

    /// The next morsel.
    async fn gather(&mut self, source: &mut Source) -> Work {
        let mut work = Work::new(source.position());
        let (mut rows, mut bytes) = (0, 0);
        loop {
            let batch = match source.next().await {
                Some(Ok(batch)) if batch.num_rows() == 0 => continue,
                Some(Ok(batch)) => batch,
                end => {
                    (self.error, self.has_more) = (end.and_then(Result::err), false);
                    return work;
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
                return work;
            }
        }
    }

    async fn run(
        &mut self,
        mut worker: Worker,
        mut work: Work,
    ) -> Result<(Vec<RecordBatch>, Worker, Work)> {
        let _timer = self.metrics.elapsed_compute().timer();
        let blocks = worker.seats.block();
        let run = move || (worker.run(&mut work), worker, work);
        let (batches, worker, work) = match blocks {
            false => run(),
            true => tokio::task::spawn_blocking(run)
                .await
                .map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?,
        };
        if self.gathers {
            let grown = work.rows().saturating_mul(MORSEL_GROWTH);
            self.morsel_rows = worker.seats.morsel_rows.min(grown);
        }
        Ok((batches?, worker, work))
    }

    /// Queues `batches`. Returns whether the partition has all the rows that it should fetch.
    fn push(&mut self, batches: Vec<RecordBatch>) -> Result<bool> {
        let _timer = self.metrics.elapsed_compute().timer();
        for batch in batches.into_iter().filter(|batch| batch.num_rows() > 0) {
            match &mut self.coalescer {
                Some(coalescer) => {
                    if coalescer.push_batch(batch)? == PushBatchStatus::LimitReached {
                        return Ok(true);
                    }
                }
                None => self.ready.push_back(batch),
            }
        }
        Ok(false)
    }
}

/// The error that DataFusion raises for a row that failed in the kernel.
async fn replay(
    steps: &[Plan],
    row: RecordBatch,
    builds: &[BuildSide],
    context: &Arc<TaskContext>,
) -> DataFusionError {
    let replayed = async {
        let scan = |batch: RecordBatch| {
            Ok(
                MemorySourceConfig::try_new_exec(&[vec![batch.clone()]], batch.schema(), None)?
                    as Plan,
            )
        };
        let row = decoded(&row, &step_input(&steps[0]).schema());
        let inputs = [row].into_iter().chain(builds.iter().map(BuildSide::batch));
        let inputs = inputs
            .map(|batch| scan(batch?))
            .collect::<Result<Vec<_>>>()?;
        let top = rebuild(steps, &inputs)?.pop().unwrap_or(inputs[0].clone());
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
