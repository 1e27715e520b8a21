//! [`SharedScanExec`], which reads the rows of a CTE or subquery that are computed once for several readers.
//!
//! The definition is a finished plan of its own, and no child of a reader. It runs when the first reader is polled.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, Statistics};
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
    PlanProperties,
};
use futures::future::{BoxFuture, Shared, WeakShared, try_join_all};
use futures::{FutureExt, StreamExt, TryStreamExt};
use manylane_common::memory::hold;
use manylane_common::task::spawn;
use manylane_common::{ExprRef, Plan, join, lock};

use crate::plan::estimated_rows;

/// The batches of each partition.
struct StoredRows(
    Vec<Vec<RecordBatch>>,
    #[expect(dead_code, reason = "it covers them")] Arc<MemoryReservation>,
);

type Computation = BoxFuture<'static, Result<Arc<StoredRows>, Arc<DataFusionError>>>;

/// What the readers of one definition have in common.
pub struct SharedRows {
    name: String,
    definition: Plan,
    /// Only readers keep it running, so that it stops with their query.
    running: Mutex<Option<WeakShared<Computation>>>,
    stored: OnceLock<Arc<StoredRows>>,
}

impl fmt::Debug for SharedRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl SharedRows {
    /// `EXPLAIN` shows `definition` under `name`.
    pub fn new(name: String, definition: Plan) -> Arc<Self> {
        Arc::new(Self {
            name,
            definition,
            running: Default::default(),
            stored: OnceLock::new(),
        })
    }

    /// A reader of these `columns`.
    pub fn scan(self: &Arc<Self>, columns: Vec<usize>) -> Result<Plan> {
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
            let plan = match was_started {
                true => reset_plan_states(this.definition.clone())?,
                false => this.definition.clone(),
            };
            let consumer = MemoryConsumer::new("the rows of a CTE or subquery that is read twice");
            let reservation = Arc::new(consumer.register(context.memory_pool()));
            let tasks = (0..plan.output_partitioning().partition_count()).map(|partition| {
                let (rows, reservation) = (
                    plan.execute(partition, context.clone())?,
                    reservation.clone(),
                );
                Ok(spawn(async move { hold(rows, &reservation).await }))
            });
            let batches = try_join_all(tasks.collect::<Result<Vec<_>>>()?).await?;
            Ok(this
                .stored
                .get_or_init(|| Arc::new(StoredRows(batches, reservation)))
                .clone())
        };
        let work = work
            .map(|result: Result<_>| result.map_err(Arc::new))
            .boxed()
            .shared();
        *running = work.downgrade();
        work
    }
}

#[derive(Debug)]
pub(crate) struct SharedScanExec {
    rows: Arc<SharedRows>,
    columns: Arc<[usize]>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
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
        let (rows, columns) = (self.rows.clone(), self.columns.clone());
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let stored = async move {
            rows.computation(context)
                .await
                .map_err(DataFusionError::Shared)
        };
        let batches = futures::stream::once(stored)
            .map_ok(move |stored| futures::stream::iter(stored.0[partition].clone()).map(Ok));
        let batches = (batches.try_flatten()).map(move |batch: Result<RecordBatch>| {
            Ok(batch?.project(&columns)?.record_output(&metrics))
        });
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
