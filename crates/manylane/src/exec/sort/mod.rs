//! [`SortExec`], which orders rows for an `ORDER BY`, or partitions and orders them for windows.
//!
//! It deals the rows into *buckets* by ranges of their keys, and then sorts each bucket while that is in the
//! cache. So nothing is merged unless it has spilled. Ties keep the order of the input, one partition after
//! another, on any device and any number of threads.
//!
//! | Module | Job |
//! |---|---|
//! | `intake` | Reads the input, and spills and merges runs if memory is short |
//! | `form` | Gives each column one form in all batches, and strings codes that sort as they do |
//! | `splitters` | Chooses the buckets' ranges from a sample, and finds each row's |
//! | `buckets` | Deals the rows, and sorts a bucket |

mod buckets;
mod form;
mod intake;
mod splitters;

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

use super::compact::{self, Batches};
use super::display::Line;
use super::rendezvous::Rendezvous;
use super::tools::Tools;
use super::usage::Ledger;
use super::{kept_statistics, only_child};
use crate::lower::Expr;
use crate::placement::Placement;
use crate::{Plan, join};
use intake::Taken;

/// A column to order by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub column: usize,
    pub options: SortOptions,
}

/// What rows are partitioned by, and then ordered by.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Keys {
    pub partition: Vec<Key>,
    pub order: Vec<Key>,
}

impl Keys {
    pub(crate) fn all(&self) -> impl Iterator<Item = &Key> {
        self.partition.iter().chain(&self.order)
    }
}

impl Key {
    pub(crate) fn expr(self, schema: &SchemaRef) -> PhysicalSortExpr {
        let column = Column::new(schema.field(self.column).name(), self.column);
        PhysicalSortExpr::new(Arc::new(column), self.options)
    }
}

/// Which rows are sorted together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// All, with each of a window's partitions whole in one of the output's.
    Whole,
    /// Those of each partition of the input.
    Each,
}

#[derive(Debug)]
pub(crate) struct SortExec {
    input: Plan,
    pub keys: Keys,
    scope: Scope,
    /// Its schema has the input's first columns. Any others are keys.
    properties: Arc<PlanProperties>,
    placement: Placement,
    rendezvous: Rendezvous<Arc<Taken>>,
    metrics: ExecutionPlanMetricsSet,
    pub(super) ledger: Arc<Ledger>,
}

/// What the steps of one sort share.
#[derive(Clone)]
struct Job {
    keys: Arc<Keys>,
    /// Of the input.
    schema: SchemaRef,
    threads: usize,
    context: Arc<TaskContext>,
    tools: Tools,
    /// The rows that were not found in order.
    sorted_rows: Count,
    spills: SpillMetrics,
}

impl SortExec {
    /// A sort that stands in for an operator with these `properties`.
    pub(crate) fn new(
        input: Plan,
        keys: Keys,
        scope: Scope,
        properties: Arc<PlanProperties>,
        placement: Placement,
    ) -> Self {
        Self {
            input,
            keys,
            scope,
            properties,
            placement,
            rendezvous: Rendezvous::default(),
            metrics: ExecutionPlanMetricsSet::new(),
            ledger: Arc::default(),
        }
    }

    /// A sort for windows. It promises DataFusion nothing, since that would take its partitions for a hash's.
    pub(crate) fn for_windows(
        input: Plan,
        keys: Keys,
        threads: usize,
        scope: Scope,
        placement: Placement,
    ) -> Self {
        let partitions = match scope {
            Scope::Each => input.output_partitioning().partition_count(),
            Scope::Whole if keys.partition.is_empty() => 1,
            Scope::Whole => threads,
        };
        let properties = PlanProperties::new(
            EquivalenceProperties::new(input.schema()),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        let properties = properties.with_scheduling_type(SchedulingType::Cooperative);
        Self::new(input, keys, scope, Arc::new(properties), placement)
    }

    pub(super) fn open(&self, partition: usize, context: &Arc<TaskContext>) -> Batches {
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let job = Job {
            keys: Arc::new(self.keys.clone()),
            schema: self.input.schema(),
            threads: match self.scope {
                Scope::Whole => context.session_config().target_partitions(),
                Scope::Each => 1,
            },
            context: context.clone(),
            tools: Tools::new(&self.placement, &self.ledger, metrics.elapsed_compute()),
            sorted_rows: MetricBuilder::new(&self.metrics).counter("sorted_rows", partition),
            spills: SpillMetrics::new(&self.metrics, partition),
        };
        let (input, outputs) = (
            self.input.clone(),
            self.properties.partitioning.partition_count(),
        );
        let (taken, share) = match self.scope {
            Scope::Whole => {
                let partitions = 0..input.output_partitioning().partition_count();
                let taken = Taken::read(input, partitions, job).map_ok(Arc::new);
                (self.rendezvous.join(outputs, taken), (partition, outputs))
            }
            Scope::Each => {
                let taken = Taken::read(input, partition..partition + 1, job);
                (taken.map_ok(Arc::new).boxed(), (0, 1))
            }
        };
        let batches = taken.map(move |taken| taken?.share(share));
        let columns: Vec<usize> = (0..self.schema().fields().len()).collect();
        (batches.try_flatten_stream())
            .map(move |batch| Ok(batch?.project(&columns)?.record_output(&metrics)))
            .boxed()
    }
}

impl DisplayAs for SortExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (schema, Keys { partition, order }) = (self.input.schema(), &self.keys);
        let columns = join(partition.iter().map(|key| key.expr(&schema).expr), ", ");
        let keys = join(order.iter().map(|key| key.expr(&schema)), ", ");
        let steps = [("partition", columns), ("sort", keys)].into_iter();
        let steps = steps.filter(|(_, keys)| !keys.is_empty());
        let steps = join(steps.map(|(step, keys)| format!("{step}({keys})")), " -> ");
        Line::of_primitives(&self.placement, &self.ledger, steps).write(format, f)
    }
}

impl ExecutionPlan for SortExec {
    fn name(&self) -> &str {
        "FusedExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    /// Dealing batches round would lose the order of ties.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _f: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self::new(
            only_child(children)?,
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
        Ok(compact::expand(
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
