//! [`FusedSortExec`], which orders rows for an `ORDER BY`, or partitions and orders them for windows.
//!
//! It is a sample sort: it distributes the rows into *buckets* by ranges of their keys, and then sorts each
//! bucket while that is in the cache. So nothing is merged unless it has spilled, and then DataFusion merges
//! the runs. Ties keep the order of the input, one partition after another, on any device and any number of
//! threads.
//!
//! A sort sees many rows at once, so it is made of a device's
//! [primitives](manylane_kernel::ordered::Primitives) and not of a kernel. Those work on [normalised
//! keys](crate::batch::ranks). A kernel below computes any key that is an expression.
//!
//! | Module | Job |
//! |---|---|
//! | `input` | Reads the input, and spills and merges runs if memory is short |
//! | `unify` | Gives each column one form in all batches, and strings codes that sort as they do |
//! | `splitters` | Chooses the buckets' ranges from a sample, and finds each row's |
//! | `buckets` | Distributes the rows, and sorts a bucket |

mod buckets;
mod input;
mod splitters;
mod unify;

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, Count, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet, RecordOutput,
    SpillMetrics,
};
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use futures::{FutureExt, StreamExt, TryFutureExt};
use manylane_common::batch::Batches;
use manylane_common::{ExprRef, Plan, join};
use manylane_placement::Placement;

use crate::batch::encoded;
use crate::device::pool::DevicePool;
use crate::metrics::DeviceMetrics;
use crate::metrics::explain_line::ExplainLine;
use crate::plan::{kept_statistics, only_child};
use crate::rendezvous::Rendezvous;
use crate::scan::OpenInput;
use input::SortInput;

/// A column to order by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SortKey {
    pub column: usize,
    pub options: SortOptions,
}

/// What rows are partitioned by, and then ordered by.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SortKeys {
    pub partition: Vec<SortKey>,
    pub order: Vec<SortKey>,
}

impl SortKeys {
    pub(crate) fn all(&self) -> impl Iterator<Item = &SortKey> {
        self.partition.iter().chain(&self.order)
    }
}

impl SortKey {
    pub(crate) fn expr(self, schema: &SchemaRef) -> PhysicalSortExpr {
        let column = Column::new(schema.field(self.column).name(), self.column);
        PhysicalSortExpr::new(Arc::new(column), self.options)
    }
}

/// Which rows are sorted together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SortScope {
    /// All, with each of a window's partitions whole in one of the output's.
    Whole,
    /// Those of each partition of the input.
    Each,
}

#[derive(Debug)]
pub(crate) struct FusedSortExec {
    input: Plan,
    open_input: OpenInput,
    pub keys: SortKeys,
    scope: SortScope,
    /// Its schema has the input's first columns. Any others are keys.
    properties: Arc<PlanProperties>,
    placement: Placement,
    rendezvous: Rendezvous<Arc<SortInput>>,
    metrics: ExecutionPlanMetricsSet,
    pub(crate) device_metrics: Arc<DeviceMetrics>,
}

/// What the steps of one sort share.
#[derive(Clone)]
struct SortContext {
    keys: Arc<SortKeys>,
    /// Of the input.
    schema: SchemaRef,
    open_input: OpenInput,
    threads: usize,
    context: Arc<TaskContext>,
    pool: DevicePool,
    /// The rows that were not found in order.
    sorted_rows: Count,
    spills: SpillMetrics,
}

impl FusedSortExec {
    /// A sort that stands in for an operator with these `properties`.
    pub(crate) fn new(
        input: Plan,
        open_input: OpenInput,
        keys: SortKeys,
        scope: SortScope,
        properties: Arc<PlanProperties>,
        placement: Placement,
    ) -> Self {
        Self {
            input,
            open_input,
            keys,
            scope,
            properties,
            placement,
            rendezvous: Rendezvous::default(),
            metrics: ExecutionPlanMetricsSet::new(),
            device_metrics: Arc::default(),
        }
    }

    /// A sort for windows. It promises DataFusion nothing, since that would take its partitions for a hash's.
    pub(crate) fn for_windows(
        input: Plan,
        open_input: OpenInput,
        keys: SortKeys,
        threads: usize,
        scope: SortScope,
        placement: Placement,
    ) -> Self {
        let partitions = match scope {
            SortScope::Each => input.output_partitioning().partition_count(),
            SortScope::Whole if keys.partition.is_empty() => 1,
            SortScope::Whole => threads,
        };
        let properties = PlanProperties::new(
            EquivalenceProperties::new(input.schema()),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        let properties = properties.with_scheduling_type(SchedulingType::Cooperative);
        Self::new(
            input,
            open_input,
            keys,
            scope,
            Arc::new(properties),
            placement,
        )
    }

    pub(crate) fn open(&self, partition: usize, context: &Arc<TaskContext>) -> Batches {
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let sort_context = SortContext {
            keys: Arc::new(self.keys.clone()),
            schema: self.input.schema(),
            open_input: self.open_input,
            threads: match self.scope {
                SortScope::Whole => context.session_config().target_partitions(),
                SortScope::Each => 1,
            },
            context: context.clone(),
            pool: DevicePool::new(
                &self.placement,
                &self.device_metrics,
                metrics.elapsed_compute(),
            ),
            sorted_rows: MetricBuilder::new(&self.metrics).counter("sorted_rows", partition),
            spills: SpillMetrics::new(&self.metrics, partition),
        };
        let (input, outputs) = (
            self.input.clone(),
            self.properties.partitioning.partition_count(),
        );
        let (sort_input, share) = match self.scope {
            SortScope::Whole => {
                let partitions = 0..input.output_partitioning().partition_count();
                let sort_input = SortInput::read(input, partitions, sort_context).map_ok(Arc::new);
                (
                    self.rendezvous.join(outputs, sort_input),
                    (partition, outputs),
                )
            }
            SortScope::Each => {
                let sort_input = SortInput::read(input, partition..partition + 1, sort_context);
                (sort_input.map_ok(Arc::new).boxed(), (0, 1))
            }
        };
        let batches = sort_input.map(move |sort_input| sort_input?.share(share));
        let columns: Vec<usize> = (0..self.schema().fields().len()).collect();
        (batches.try_flatten_stream())
            .map(move |batch| Ok(batch?.project(&columns)?.record_output(&metrics)))
            .boxed()
    }
}

impl DisplayAs for FusedSortExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (schema, SortKeys { partition, order }) = (self.input.schema(), &self.keys);
        let columns = join(partition.iter().map(|key| key.expr(&schema).expr), ", ");
        let keys = join(order.iter().map(|key| key.expr(&schema)), ", ");
        let steps = [("partition", columns), ("sort", keys)].into_iter();
        let steps = steps.filter(|(_, keys)| !keys.is_empty());
        let steps = join(steps.map(|(step, keys)| format!("{step}({keys})")), " -> ");
        ExplainLine::of_primitives(&self.placement, &self.device_metrics, steps).write(
            self.name(),
            format,
            f,
        )
    }
}

impl ExecutionPlan for FusedSortExec {
    fn name(&self) -> &str {
        "FusedSortExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    /// Round-robin repartitioning would lose the order of ties.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self::new(
            only_child(children)?,
            self.open_input,
            self.keys.clone(),
            self.scope,
            self.properties.clone(),
            self.placement.clone(),
        )))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        Ok(encoded::expand(
            self.open(partition, &context),
            self.schema(),
            &context,
        ))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn child_stats_requests(&self, _partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(None)]
    }

    fn statistics_from_inputs(
        &self,
        input: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let whole = kept_statistics(&input[0], &self.schema(), self.schema().fields().len());
        Ok(Arc::new(match args.partition() {
            Some(_) => whole.to_inexact(),
            None => whole,
        }))
    }
}
