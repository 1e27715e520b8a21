//! [`MergeGroupsExec`], the final stage of a fused `GROUP BY`.
//!
//! The partial groups stay in the batches that they came in. Once the [duplicates](super::duplicates) are known, each
//! batch keeps the groups that it has first, and takes in the states of the others. So a key that occurs once is never
//! copied, compared or put in a large table.
//!
//! That holds all partial groups at once. If memory is short, or if they repeat so often that they outgrow the groups
//! themselves, DataFusion's final stage takes over, which merges as it reads and can spill.

use std::collections::HashSet;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, AggregateOutputMode};
use datafusion::physical_plan::execution_plan::{EmissionType, SchedulingType};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput, Time,
};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use manylane_common::batch::{Batches, record_batch};
use manylane_common::memory::share_of_limit;
use manylane_common::task::spawn;
use manylane_common::{ExprRef, Plan, join, lock};

use super::duplicates::{self, BUCKETS, HashedBatch, MAX_BATCH_ROWS, slice_bytes};
use super::states::{SearchedGroups, can_merge};
use crate::batch::encoded::slices;
use crate::join::key_filter::ColumnFilter;
use crate::plan::only_child;
use crate::rendezvous::Rendezvous;

/// Beyond so many partial groups, a partition goes on only while most have a key of their own.
const MAX_REPEATING_ROWS: usize = 1 << 24;

/// The partial groups may take this part of a limit on memory, which leaves DataFusion room to take over.
const PARTS_OF_LIMIT: usize = 4;

/// For the search, beside the batch itself.
const BYTES_PER_ROW: usize = 24;

/// Fewer groups are searched in less time than a task takes to start.
const ROWS_PER_TASK: usize = 1 << 12;

/// Merges the partial groups of all partitions, and finishes their aggregates.
#[derive(Debug)]
pub struct MergeGroupsExec {
    /// The stage that it stands for, which may have an earlier form of `input`.
    aggregate: Arc<AggregateExec>,
    input: Plan,
    /// Groups that do not pass may lack some of their rows, and are dropped.
    filters: Vec<ColumnFilter>,
    properties: Arc<PlanProperties>,
    rendezvous: Rendezvous<Arc<Merged>>,
    metrics: ExecutionPlanMetricsSet,
}

enum Merged {
    Held(
        SearchedGroups,
        #[expect(dead_code, reason = "they cover it")] Vec<MemoryReservation>,
    ),
    ByDataFusion(Plan),
}

/// What has been read of a partition of the input.
struct Gathered {
    batches: Vec<HashedBatch>,
    reservation: MemoryReservation,
    rest: Batches,
}

impl MergeGroupsExec {
    /// In place of a final stage with keys, if it can be, and in so many `partitions`.
    pub(crate) fn of(aggregate: &AggregateExec, partitions: usize) -> Option<Self> {
        let is_fit = matches!(
            aggregate.mode(),
            AggregateMode::Final | AggregateMode::FinalPartitioned
        ) && !aggregate.group_expr().is_empty()
            && aggregate.limit_options().is_none()
            && can_merge(aggregate, &aggregate.input().schema());
        let mut equivalences = aggregate.cache().eq_properties.clone();
        equivalences.clear_orderings();
        let partitioning = Partitioning::UnknownPartitioning(partitions);
        let properties = PlanProperties::new(
            equivalences,
            partitioning,
            EmissionType::Final,
            aggregate.input().boundedness(),
        );
        is_fit.then(|| Self {
            aggregate: Arc::new(aggregate.clone()),
            input: aggregate.input().clone(),
            filters: Vec::new(),
            properties: Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative)),
            rendezvous: Rendezvous::default(),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    /// The final stage that it takes the place of.
    pub fn aggregate(&self) -> &AggregateExec {
        &self.aggregate
    }

    pub(crate) fn with_filters(&self, filters: Vec<ColumnFilter>) -> Self {
        Self {
            aggregate: self.aggregate.clone(),
            input: self.input.clone(),
            filters,
            properties: self.properties.clone(),
            rendezvous: Rendezvous::default(),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    fn partitions(&self) -> usize {
        self.properties.partitioning.partition_count()
    }

    /// Reads the input, and finds its duplicates.
    async fn merge(self, context: Arc<TaskContext>, time: Time) -> Result<Arc<Merged>> {
        let (count, gives_up) = (
            self.input.output_partitioning().partition_count(),
            Arc::new(AtomicBool::new(false)),
        );
        let room = share_of_limit(&context, PARTS_OF_LIMIT * count.max(1));
        let tasks = (0..count).map(|partition| {
            let filters = self.filters.clone();
            let batches = self.input.execute(partition, context.clone())?;
            let batches = batches.map(move |batch| drop_filtered(batch?, &filters));
            let batches = batches
                .map_ok(|batch| futures::stream::iter(slices(batch, MAX_BATCH_ROWS)).map(Ok));
            let gathered = Gathered {
                batches: Vec::new(),
                reservation: MemoryConsumer::new("the groups of all partitions")
                    .register(context.memory_pool()),
                rest: batches.try_flatten().fuse().boxed(),
            };
            let keys = self.aggregate.group_expr().expr().len();
            Ok(spawn(gathered.fill(
                keys,
                room,
                gives_up.clone(),
                time.clone(),
            )))
        });
        let all = try_join_all(tasks.collect::<Result<Vec<_>>>()?).await?;
        if gives_up.load(Ordering::Relaxed) {
            return Ok(Arc::new(Merged::ByDataFusion(self.final_stage(all)?)));
        }
        let (batches, reservations): (Vec<_>, _) = all
            .into_iter()
            .map(|it| (it.batches, it.reservation))
            .unzip();
        let batches = Arc::new(Vec::from_iter(batches.into_iter().flatten()));
        let rows: usize = batches.iter().map(|it| it.batch.num_rows()).sum();
        let search = |task: usize, count: usize| {
            let (batches, time) = (batches.clone(), time.clone());
            async move {
                let _timer = time.timer();
                Ok(duplicates::find(
                    &batches,
                    task * BUCKETS / count..(task + 1) * BUCKETS / count,
                ))
            }
        };
        let duplicates = match (rows / ROWS_PER_TASK)
            .min(2 * self.partitions())
            .min(BUCKETS)
        {
            0 | 1 => vec![search(0, 1).await?],
            count => try_join_all((0..count).map(|task| spawn(search(task, count)))).await?,
        };
        Ok(Arc::new(Merged::Held(
            SearchedGroups {
                batches,
                duplicates,
            },
            reservations,
        )))
    }

    /// DataFusion's final stage, over what has been gathered and then the rest.
    fn final_stage(&self, all: Vec<Gathered>) -> Result<Plan> {
        let (aggregate, schema) = (&self.aggregate, self.input.schema());
        let resume = |it| Arc::new(ResumedPartition(schema.clone(), Mutex::new(Some(it)))) as _;
        let input = StreamingTableExec::try_new(
            schema.clone(),
            all.into_iter().map(resume).collect(),
            None,
            [],
            false,
            None,
        )?;
        let by_key = Partitioning::Hash(aggregate.group_expr().input_exprs(), self.partitions());
        Ok(Arc::new(AggregateExec::try_new(
            AggregateMode::FinalPartitioned,
            aggregate.group_expr().clone(),
            aggregate.aggr_expr().to_vec(),
            aggregate.filter_expr().to_vec(),
            Arc::new(RepartitionExec::try_new(Arc::new(input), by_key)?),
            aggregate.input_schema(),
        )?))
    }
}

fn drop_filtered(mut batch: RecordBatch, filters: &[ColumnFilter]) -> Result<RecordBatch> {
    for ColumnFilter { filter, column } in filters {
        if let Some(passes) = filter.passes(batch.column(*column))? {
            batch = filter_record_batch(&batch, &BooleanArray::new(passes, None))?;
        }
    }
    Ok(batch)
}

impl Gathered {
    /// Reads on until the end, or until this partition or another `gives_up`.
    async fn fill(
        mut self,
        keys: usize,
        room: usize,
        gives_up: Arc<AtomicBool>,
        time: Time,
    ) -> Result<Self> {
        let (mut rows, mut sampled, mut distinct) = (0, 0, HashSet::new());
        while !gives_up.load(Ordering::Relaxed)
            && let Some(batch) = self.rest.try_next().await?
        {
            let _timer = time.timer();
            let (len_bytes, hashed) = (
                slice_bytes(&batch) + BYTES_PER_ROW * batch.num_rows(),
                HashedBatch::new(batch, keys)?,
            );
            rows += hashed.batch.num_rows();
            distinct.extend(hashed.sampled_hashes().inspect(|_| sampled += 1));
            self.batches.push(hashed);
            if self.reservation.size() + len_bytes > room
                || self.reservation.try_grow(len_bytes).is_err()
                || rows > MAX_REPEATING_ROWS && sampled > 2 * distinct.len()
            {
                gives_up.store(true, Ordering::Relaxed);
            }
        }
        Ok(self)
    }
}

/// A partition of the input that can be read once more from its start.
struct ResumedPartition(SchemaRef, Mutex<Option<Gathered>>);

impl fmt::Debug for ResumedPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ResumedPartition")
    }
}

impl PartitionStream for ResumedPartition {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let resume = |Gathered {
                          batches,
                          reservation,
                          rest,
                      }| {
            let share = reservation.size() / batches.len().max(1);
            let held = batches.into_iter().map(move |hashed| {
                reservation.shrink(share);
                Ok(hashed.batch)
            });
            futures::stream::iter(held).chain(rest)
        };
        let batches = futures::stream::iter(lock(&self.1).take().map(resume)).flatten();
        Box::pin(RecordBatchStreamAdapter::new(self.0.clone(), batches))
    }
}

impl DisplayAs for MergeGroupsExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            write!(f, "{}: ", self.name())?;
        }
        let keys = self
            .aggregate
            .group_expr()
            .expr()
            .iter()
            .map(|(_, name)| name);
        let calls = self.aggregate.aggr_expr().iter().map(|call| call.name());
        write!(
            f,
            "keys=[{}], aggregates=[{}]",
            join(keys, ", "),
            join(calls, ", ")
        )
    }
}

impl ExecutionPlan for MergeGroupsExec {
    fn name(&self) -> &str {
        "MergeGroupsExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self {
            input: only_child(children)?,
            ..self.with_filters(self.filters.clone())
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (metrics, partitions) = (
            BaselineMetrics::new(&self.metrics, partition),
            self.partitions(),
        );
        let (aggregate, time) = (self.aggregate.clone(), metrics.elapsed_compute().clone());
        let work = self
            .with_filters(self.filters.clone())
            .merge(context.clone(), time.clone());
        let start = move |merged: Arc<Merged>| {
            let count = match &*merged {
                Merged::ByDataFusion(plan) => {
                    return Ok(plan.execute(partition, context.clone())?.boxed());
                }
                Merged::Held(groups, _) => groups.batches.len(),
            };
            let (aggregate, time) = (aggregate.clone(), time.clone());
            let finished = (partition..count)
                .step_by(partitions)
                .filter_map(move |index| match &*merged {
                    Merged::Held(groups, _) => {
                        let _timer = time.timer();
                        let merged = groups
                            .merge(index, aggregate.aggr_expr(), AggregateOutputMode::Final)
                            .transpose()?;
                        Some(merged.and_then(|it| {
                            record_batch(&aggregate.schema(), it.columns().to_vec(), it.num_rows())
                        }))
                    }
                    Merged::ByDataFusion(_) => None,
                });
            let yielding = |batch| async {
                tokio::task::consume_budget().await;
                batch
            };
            Result::<Batches>::Ok(futures::stream::iter(finished).then(yielding).boxed())
        };
        let batches = futures::stream::once(self.rendezvous.join(partitions, work))
            .map(move |merged| start(merged?));
        let batches = batches
            .try_flatten()
            .map_ok(move |batch| batch.record_output(&metrics));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn child_stats_requests(&self, _: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(None)]
    }

    fn statistics_from_inputs(
        &self,
        input: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(Arc::new(
            Statistics::new_unknown(&self.schema()).with_num_rows(input[0].num_rows.to_inexact()),
        ))
    }
}
