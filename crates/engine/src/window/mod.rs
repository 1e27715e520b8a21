//! [`FusedWindowExec`], which computes window functions on rows that come in the order of their keys.
//!
//! The host finds the bounds of partitions, peers and frames. A device does the scans and gathers. Kernels
//! compute the keys and arguments before, and any expressions after. A window whose input comes from one with
//! the same keys needs no sort of its own.
//!
//! | Module | Job |
//! |---|---|
//! | `call` | Which of DataFusion's functions have a form here |
//! | `stream` | Cuts the input into chunks, and carries a partition from one to the next |
//! | `chunk`, `range` | The partitions, peers and frames of some rows |
//! | `ranking`, `value`, `aggregate` | The three kinds of function |

mod aggregate;
pub(crate) mod call;
mod chunk;
mod range;
mod ranking;
mod stream;
mod value;

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, OrderingRequirements};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, Partitioning, PlanProperties,
};
use futures::StreamExt;
use manylane_common::batch::Batches;
use manylane_common::{ExprRef, Plan, join};
use manylane_placement::Placement;

use crate::batch::encoded;
use crate::device::pool::DevicePool;
use crate::metrics::DeviceMetrics;
use crate::metrics::explain_line::ExplainLine;
use crate::plan::{kept_statistics, only_child};
use crate::scan::OpenInput;
use crate::sort::SortKeys;
use call::WindowCall;

/// Functions over the same keys.
#[derive(Debug)]
pub(crate) struct WindowSpec {
    pub keys: SortKeys,
    pub calls: Vec<WindowCall>,
    /// The input's first columns, and then one for each call.
    pub schema: SchemaRef,
    /// Without keys, the order that the input must keep.
    pub input_order: Option<LexOrdering>,
}

impl WindowSpec {
    /// The input's columns that come out.
    pub(crate) fn passed_columns(&self) -> usize {
        self.schema.fields().len() - self.calls.len()
    }

    pub(crate) fn has_keys(&self) -> bool {
        self.keys.all().next().is_some()
    }
}

/// If it has keys, its input is a [`FusedSortExec`](crate::sort::FusedSortExec) on them, or keeps the order
/// of one.
#[derive(Debug)]
pub(crate) struct FusedWindowExec {
    input: Plan,
    open_input: OpenInput,
    pub window: Arc<WindowSpec>,
    properties: Arc<PlanProperties>,
    pub(crate) placement: Placement,
    metrics: ExecutionPlanMetricsSet,
    pub(crate) device_metrics: Arc<DeviceMetrics>,
}

impl FusedWindowExec {
    pub(crate) fn new(
        input: Plan,
        open_input: OpenInput,
        window: Arc<WindowSpec>,
        placement: Placement,
    ) -> Self {
        let partitions = match window.has_keys() {
            true => input.output_partitioning().partition_count(),
            false => 1,
        };
        let properties = PlanProperties::new(
            EquivalenceProperties::new(window.schema.clone()),
            Partitioning::UnknownPartitioning(partitions),
            input.pipeline_behavior(),
            input.boundedness(),
        );
        Self {
            input,
            open_input,
            window,
            properties: Arc::new(properties),
            placement,
            metrics: ExecutionPlanMetricsSet::new(),
            device_metrics: Arc::default(),
        }
    }

    pub(crate) fn open(&self, partition: usize, context: &Arc<TaskContext>) -> Result<Batches> {
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let pool = DevicePool::new(
            &self.placement,
            &self.device_metrics,
            metrics.elapsed_compute(),
        );
        let input = (self.open_input)(&self.input, partition, context)?;
        let batches = stream::compute(
            input,
            self.input.schema(),
            self.window.clone(),
            pool,
            context,
        );
        Ok((batches.map(move |batch| Ok(batch?.record_output(&metrics)))).boxed())
    }
}

impl DisplayAs for FusedWindowExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = format!(
            "window({})",
            join(self.window.calls.iter().map(|call| &call.label), ", ")
        );
        ExplainLine::of_primitives(&self.placement, &self.device_metrics, steps).write(
            self.name(),
            format,
            f,
        )
    }
}

impl ExecutionPlan for FusedWindowExec {
    fn name(&self) -> &str {
        "FusedWindowExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        InputDistributionRequirements::new(vec![match self.window.has_keys() {
            true => Distribution::UnspecifiedDistribution,
            false => Distribution::SinglePartition,
        }])
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        vec![self.window.input_order.clone().map(Into::into)]
    }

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
        let (window, placement) = (self.window.clone(), self.placement.clone());
        Ok(Arc::new(Self::new(
            only_child(children)?,
            self.open_input,
            window,
            placement,
        )))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        Ok(encoded::expand(
            self.open(partition, &context)?,
            self.schema(),
            &context,
        ))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition.filter(|_| self.window.has_keys()))]
    }

    fn statistics_from_inputs(
        &self,
        input: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let (schema, kept) = (&self.window.schema, self.window.passed_columns());
        Ok(Arc::new(kept_statistics(&input[0], schema, kept)))
    }
}
