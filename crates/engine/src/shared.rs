//! [`SharedScanExec`], which reads the rows of a CTE or subquery that are computed once for several readers.
//!
//! The definition is a finished plan of its own, and no child of a reader. It runs when the first reader is polled.
//!
//! It computes every column that any reader needs for every row that any may keep, and so can fail where no reader
//! would alone. If sharing was a choice, each reader then falls back on a plan of its own, as it does if the rows are too many.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, Statistics, resources_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, reset_plan_states};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties, execute_stream,
};
use futures::future::{BoxFuture, Shared, WeakShared, try_join_all};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use manylane_common::batch::record_batch;
use manylane_common::memory::hold;
use manylane_common::task::spawn;
use manylane_common::{ExprRef, Plan, join, lock};

use crate::plan::estimated_rows;

/// The batches of each partition.
struct StoredRows(
    Vec<Vec<RecordBatch>>,
    #[expect(dead_code, reason = "it covers them")] Arc<MemoryReservation>,
);

/// Gives no rows if the readers must fall back.
type Computation = BoxFuture<'static, Result<Option<Arc<StoredRows>>, Arc<DataFusionError>>>;

/// Plans the rows of one reader alone.
type Fallback = Arc<dyn Fn() -> BoxFuture<'static, Result<Plan>> + Send + Sync>;

/// What the readers of one definition have in common.
pub struct SharedRows {
    name: String,
    definition: Plan,
    most_bytes: Option<usize>,
    /// Only readers keep it running, so that it stops with their query.
    running: Mutex<Option<WeakShared<Computation>>>,
    stored: OnceLock<Option<Arc<StoredRows>>>,
}

impl fmt::Debug for SharedRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl SharedRows {
    /// `EXPLAIN` shows `definition` under `name`. `most_bytes` is absent if the readers must not fall back.
    pub fn new(name: String, definition: Plan, most_bytes: Option<usize>) -> Arc<Self> {
        Arc::new(Self {
            name,
            definition,
            most_bytes,
            running: Default::default(),
            stored: OnceLock::new(),
        })
    }

    /// A reader of these `columns`.
    pub fn scan(self: &Arc<Self>, columns: Vec<usize>, fallback: Fallback) -> Result<Plan> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(self.definition.schema().project(&columns)?)),
            Partitioning::UnknownPartitioning(
                self.definition.output_partitioning().partition_count(),
            ),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Ok(Arc::new(SharedScanExec {
            rows: self.clone(),
            columns: columns.into(),
            fallback,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        }))
    }

    fn computation(self: &Arc<Self>, context: Arc<TaskContext>) -> Shared<Computation> {
        let mut running = lock(&self.running);
        if let Some(known) = running.as_ref().and_then(WeakShared::upgrade) {
            return known;
        }
        // One that all its readers have left has used up the state of its operators.
        let (this, was_started) = (self.clone(), running.is_some());
        let work = async move {
            if let Some(stored) = this.stored.get() {
                return Ok(stored.clone());
            }
            let stored = match this.store(was_started, context).await {
                Err(_) if this.most_bytes.is_some() => None,
                stored => Some(Arc::new(stored?)),
            };
            Ok(this.stored.get_or_init(|| stored).clone())
        };
        let work = work
            .map(|result: Result<_>| result.map_err(Arc::new))
            .boxed()
            .shared();
        *running = work.downgrade();
        work
    }

    async fn store(&self, was_started: bool, context: Arc<TaskContext>) -> Result<StoredRows> {
        let plan = match was_started {
            true => reset_plan_states(self.definition.clone())?,
            false => self.definition.clone(),
        };
        let consumer = MemoryConsumer::new("the rows of a CTE or subquery that is read twice");
        let reservation = Arc::new(consumer.register(context.memory_pool()));
        let most_bytes = self.most_bytes.unwrap_or(usize::MAX);
        let tasks = (0..plan.output_partitioning().partition_count()).map(|partition| {
            let (own, all) = (reservation.clone(), reservation.clone());
            // The end of a partition checks its last batch.
            let rows = plan.execute(partition, context.clone())?;
            let end = stream::iter([Ok(RecordBatch::new_empty(plan.schema()))]);
            let rows = rows
                .chain(end)
                .map(move |batch| match all.size() > most_bytes {
                    true => resources_err!("the shared rows pass {most_bytes} bytes"),
                    false => batch,
                });
            let rows = Box::pin(RecordBatchStreamAdapter::new(plan.schema(), rows));
            Ok(spawn(async move { hold(rows, &own).await }))
        });
        let batches = try_join_all(tasks.collect::<Result<Vec<_>>>()?).await?;
        Ok(StoredRows(batches, reservation))
    }
}

pub(crate) struct SharedScanExec {
    rows: Arc<SharedRows>,
    fallback: Fallback,
    columns: Arc<[usize]>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl fmt::Debug for SharedScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl SharedScanExec {
    pub(crate) fn definition(&self) -> &Plan {
        &self.rows.definition
    }

    pub(crate) fn columns(&self) -> &[usize] {
        &self.columns
    }
}

/// The definitions that `plan` reads, even through others, each once and with its name.
pub(crate) fn definitions(plan: &Plan) -> Vec<(&str, &Plan)> {
    let (mut found, mut pending) = (Vec::<(&str, &Plan)>::new(), vec![plan]);
    while let Some(node) = pending.pop() {
        pending.extend(node.children());
        if let Some(SharedScanExec { rows, .. }) = node.downcast_ref()
            && !found
                .iter()
                .any(|known| Arc::ptr_eq(known.1, &rows.definition))
        {
            found.push((&rows.name, &rows.definition));
            pending.push(&rows.definition);
        }
    }
    found
}

/// Every operator of `plan` and of the definitions that it reads, each before its inputs.
pub fn all_operators(plan: &Plan) -> impl Iterator<Item = &Plan> {
    let roots = definitions(plan)
        .into_iter()
        .rev()
        .map(|(_, definition)| definition);
    let mut pending = Vec::from_iter(roots.chain([plan]));
    std::iter::from_fn(move || {
        pending
            .pop()
            .inspect(|node| pending.extend(node.children().into_iter().rev()))
    })
}

impl DisplayAs for SharedScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            write!(f, "{}: ", self.name())?;
        }
        let schema = self.schema();
        write!(
            f,
            "name={}, projection=[{}]",
            self.rows.name,
            join(schema.fields().iter().map(|it| it.name()), ", ")
        )
    }
}

impl ExecutionPlan for SharedScanExec {
    fn name(&self) -> &str {
        "SharedScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (rows, columns, fallback) = (
            self.rows.clone(),
            self.columns.clone(),
            self.fallback.clone(),
        );
        let (schema, metrics) = (
            self.schema(),
            BaselineMetrics::new(&self.metrics, partition),
        );
        let batches = async move {
            let stored = rows.computation(context.clone()).await;
            let batches: BoxStream<'_, Result<RecordBatch>> =
                match stored.map_err(DataFusionError::Shared)? {
                    Some(stored) => stream::iter(stored.0[partition].clone())
                        .map(move |batch| Ok(batch.project(&columns)?))
                        .boxed(),
                    None if partition > 0 => stream::empty().boxed(),
                    None => execute_stream(fallback().await?, context)?
                        .map(move |batch| {
                            batch.and_then(|it| {
                                record_batch(&schema, it.columns().to_vec(), it.num_rows())
                            })
                        })
                        .boxed(),
                };
            Ok::<_, DataFusionError>(batches)
        };
        let batches = stream::once(batches)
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

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let rows = estimated_rows(self.definition()).map_or(Precision::Absent, Precision::Inexact);
        Ok(Arc::new(
            Statistics::new_unknown(&self.schema()).with_num_rows(rows),
        ))
    }
}
