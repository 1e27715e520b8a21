//! One partition of a [`FusedExec`], as a stream: its batches, its limit and its error.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::BatchCoalescer;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, JoinType, Result, exec_datafusion_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::{BaselineMetrics, RecordOutput};
use datafusion::physical_plan::{ExecutionPlan, collect};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use manylane_common::Plan;
use manylane_common::batch::Batches;
use manylane_common::encoding::decoded;
use manylane_common::encoding::strings::compact_views;
use manylane_common::lock;
use manylane_lower::{TopKFilterExec, Variant, step_input};

use super::dispatcher::Dispatcher;
use super::driver::{DriverStep, PipelineDriver};
use super::runner::PartitionContext;
use super::scheduler::AdaptiveScheduler;
use super::source::MorselSource;
use super::worker::PipelineSpec;
use super::{FusedExec, rebuild};
use crate::batch::encoded;
use crate::join::build::{BuildSide, Builds, read_all};
use crate::join::key_filter::BatchFilter;
use crate::upstream::unfused::correct_plan;

type FinalBatches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// The drivers of the partitions that have ended, where there are more partitions than threads.
pub(super) type IdleDrivers = Arc<Mutex<Vec<PipelineDriver>>>;

/// A batch of at least one in so many of the usual rows is long enough to pass as it is.
const UNCOALESCED_SHARE: usize = 8;

/// For a reader that `takes_compact` forms, columns that go round the kernel may keep theirs.
pub(crate) fn open(
    fused: &FusedExec,
    partition: usize,
    context: Arc<TaskContext>,
    takes_compact: bool,
) -> Batches {
    let batch_rows = context.session_config().batch_size();
    let (input, reduces, partitions) = (fused.input().clone(), fused.reduces(), fused.partitions());
    let joins = fused.joins_and_filters().collect();
    let builds = read_all(joins, partitions, context.clone());
    let shared =
        (fused.rendezvous).join(partitions, builds.map_ok(|builds| (builds, Arc::default())));
    let threads = fused.threads(&context);
    let hands_on = partitions > threads && fused.is_row_by_row();
    let top = fused.top().downcast_ref::<TopKFilterExec>();
    let rows = reduces.then(|| fused.input_rows()).flatten();
    let keeps_compact = takes_compact && fused.fetch.is_none() && !fused.ends_in_top();
    let mut spec = PipelineSpec {
        steps: fused.steps.clone(),
        builds: Builds::default(),
        variant: Variant {
            is_running: true,
            ..fused.plain_variant()
        },
        schemas: fused.children().iter().map(|plan| plan.schema()).collect(),
        schema: fused.schema(),
        keeps_compact,
        top_rows: top.map(|top| top.rows),
        rows_to_group: rows.map(|rows| rows / partitions),
        partition_context: PartitionContext::new(&fused.placement, &fused.device_metrics),
        context,
    };
    let (open_input, filter) = (fused.open_input, BatchFilter::new(&fused.filters.input));
    let stealing = (reduces || fused.is_unordered).then(|| fused.stealing.clone());
    let dispatcher = Dispatcher::new(
        fused,
        (partition, threads),
        AdaptiveScheduler::of(fused, threads),
    );
    // A sort tightens its own filter on the scan by the rows that it sees, so it must see them early.
    let coalesces = fused.filters() && !reduces && !fused.ends_in_top();
    let coalescer = coalesces.then(|| {
        BatchCoalescer::new(fused.schema(), batch_rows)
            .with_biggest_coalesce_batch_size(Some(batch_rows / 2))
    });
    let rows_left = fused.fetch.unwrap_or(usize::MAX);
    let metrics = BaselineMetrics::new(&fused.metrics, partition);
    // The input starts after the builds, so that its scan has their filters.
    let start = async move {
        let (builds, idle): (_, IdleDrivers) = shared.await?;
        spec.builds = builds;
        spec.variant.joins = spec.builds.iter().map(|side| side.keys.clone()).collect();
        let mut source = match spec.builds.iter().any(drops_every_row) {
            true => MorselSource::empty(),
            false => MorselSource::open(
                &input,
                open_input,
                partition,
                stealing.as_ref(),
                &spec.context,
            )?,
        };
        source.filter = filter;
        let compute_time = metrics.elapsed_compute().clone();
        let (schema, known) = (spec.schema.clone(), lock(&idle).pop());
        let driver = match known {
            Some(driver) => driver.restart(source, compute_time),
            None => PipelineDriver::new(spec, source, dispatcher, compute_time)?,
        };
        let partition = Partition {
            driver: Some(driver),
            idle: hands_on.then_some(idle),
            schema,
            uncoalesced_rows: keeps_compact.then_some(batch_rows / UNCOALESCED_SHARE),
            last: None,
            coalescer,
            rows_left,
            ready: VecDeque::new(),
            error: None,
            metrics,
        };
        Ok::<_, DataFusionError>(futures::stream::try_unfold(
            Box::new(partition),
            |mut partition| async { Ok(partition.next().await?.map(|batch| (batch, partition))) },
        ))
    };
    futures::stream::once(start).try_flatten().fuse().boxed()
}

fn drops_every_row(side: &BuildSide) -> bool {
    use JoinType as J;
    side.rows() == 0
        && !matches!(
            side.join.join_type(),
            J::Right | J::Full | J::RightAnti | J::RightMark
        )
}

struct Partition {
    /// Dropped as soon as no more is needed, which stops the operators below.
    driver: Option<PipelineDriver>,
    /// Where the driver goes once the input has ended, if a later partition can use it.
    idle: Option<IdleDrivers>,
    schema: SchemaRef,
    /// If its columns may stay encoded, the rows from which a batch goes round the coalescer.
    uncoalesced_rows: Option<usize>,
    /// What comes out once the input has ended.
    last: Option<FinalBatches>,
    coalescer: Option<BatchCoalescer>,
    /// Those that it may still fetch.
    rows_left: usize,
    ready: VecDeque<RecordBatch>,
    /// Raised once the rows before it have been handed on.
    error: Option<DataFusionError>,
    metrics: BaselineMetrics,
}

impl Partition {
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            if let Some(batch) = self.ready.pop_front() {
                return Ok(Some(batch.record_output(&self.metrics)));
            }
            // Not every source yields, and a query can be cancelled only where something does.
            tokio::task::consume_budget().await;
            if let Some(driver) = &mut self.driver {
                let step = driver.step().await?;
                self.follow(step).await?;
            } else if let Some(batch) = self.last.as_mut().and_then(Iterator::next) {
                if self.push(vec![batch?])? {
                    self.last = None;
                }
            } else if self.coalescer.is_some() {
                self.flush()?;
                self.coalescer = None;
            } else {
                return self.error.take().map_or(Ok(None), Err);
            }
        }
    }

    async fn follow(&mut self, step: DriverStep) -> Result<()> {
        match step {
            DriverStep::Rows(batches) => {
                if self.push(batches)? {
                    self.driver = None;
                }
            }
            DriverStep::RowFailed(row, spec) => {
                self.driver = None;
                self.error = Some(replay(&spec.steps, row, &spec.builds, &spec.context).await);
            }
            DriverStep::InputFailed(error) => (self.driver, self.error) = (None, Some(error)),
            DriverStep::Ended if let Some(idle) = self.idle.take() => {
                lock(&idle).extend(self.driver.take())
            }
            DriverStep::Ended => {
                let _timer = self.metrics.elapsed_compute().timer();
                let last = self.driver.take().map(PipelineDriver::finish).transpose()?;
                self.last = last.map(|batches| Box::new(batches) as FinalBatches);
            }
        }
        Ok(())
    }

    /// Queues `batches`. Returns whether the partition has all the rows that it should fetch.
    fn push(&mut self, batches: Vec<RecordBatch>) -> Result<bool> {
        let time = self.metrics.elapsed_compute().clone();
        let _timer = time.timer();
        for batch in batches.into_iter().filter(|batch| batch.num_rows() > 0) {
            let Some(coalescer) = &mut self.coalescer else {
                self.ready.push_back(batch);
                continue;
            };
            if self
                .uncoalesced_rows
                .is_some_and(|least| batch.num_rows() >= least)
            {
                self.flush()?;
                let columns = batch.columns().iter().map(compact_views).collect();
                self.ready
                    .push_back(encoded::batch(columns, batch.num_rows())?);
                continue;
            }
            let batch = decoded(&batch, &self.schema)?;
            let batch = batch.slice(0, batch.num_rows().min(self.rows_left));
            self.rows_left -= batch.num_rows();
            coalescer.push_batch(batch)?;
            self.ready
                .extend(std::iter::from_fn(|| coalescer.next_completed_batch()));
            if self.rows_left == 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Queues the rows that the coalescer holds.
    fn flush(&mut self) -> Result<()> {
        if let Some(coalescer) = &mut self.coalescer {
            coalescer.finish_buffered_batch()?;
            self.ready.extend(coalescer.next_completed_batch());
        }
        Ok(())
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
        let top = correct_plan(top, context.session_config().options())?;
        collect(top, context.clone()).await
    };
    replayed.await.err().unwrap_or_else(|| {
        exec_datafusion_err!(
            "a value is outside the range of an operation, such as a division, a cast or sqrt; \
             guard it with CASE, NULLIF or TRY_CAST"
        )
    })
}
