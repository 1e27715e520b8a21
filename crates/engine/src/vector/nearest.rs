//! The operator of `nearest`: it holds the queries, and takes the items past them once.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use futures::TryStreamExt;
use manylane_common::{ExprRef, Plan};
use manylane_kernel::vector::Metric;
use manylane_placement::Placement;

use super::search::Search;
use crate::device::pool::DevicePool;
use crate::metrics::DeviceMetrics;
use crate::metrics::explain_line::ExplainLine;

/// Where a column of the result comes from.
#[derive(Clone, Copy, Debug, Hash)]
pub enum ColumnOrigin {
    /// The queries or the items, and the column there.
    Side(usize, usize),
    /// The pair's distance or similarity.
    Score,
    /// The item's rank among the matches of its query, from 1.
    Rank,
}

/// What a call of `nearest` asks for.
#[derive(Debug)]
pub struct SimilarityJoin {
    /// The most items for each query.
    pub k: usize,
    /// How a pair is scored.
    pub metric: Metric,
    /// One for each column of `schema`.
    pub origins: Vec<ColumnOrigin>,
    /// The columns of the result.
    pub schema: SchemaRef,
    /// What the inputs were planned for.
    pub context: Arc<TaskContext>,
}

/// An exact k-nearest-neighbour join, with one partition of output.
#[derive(Clone, Debug)]
pub struct NearestExec {
    join: Arc<SimilarityJoin>,
    /// The queries and the items, each with its vectors as the last column.
    inputs: [Plan; 2],
    /// The inputs are finished plans, so they are no children until the optimiser is done.
    is_revealed: bool,
    properties: Arc<PlanProperties>,
    placement: Placement,
    metrics: ExecutionPlanMetricsSet,
    pub(super) device_metrics: Arc<DeviceMetrics>,
}

impl NearestExec {
    /// `inputs` are finished plans of the queries and the items, each with its vectors as the last column.
    pub fn new(join: SimilarityJoin, inputs: [Plan; 2], placement: Placement) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(join.schema.clone()),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Self {
            join: Arc::new(join),
            inputs,
            is_revealed: false,
            properties: Arc::new(properties),
            placement,
            metrics: ExecutionPlanMetricsSet::new(),
            device_metrics: Arc::default(),
        }
    }

    /// `plan`, with the inputs of each join as its children.
    pub(crate) fn reveal_all(plan: Plan) -> Result<Plan> {
        let reveal = |node: Plan| {
            let revealed = node.downcast_ref().map(|own: &Self| {
                Arc::new(Self {
                    is_revealed: true,
                    ..own.clone()
                }) as Plan
            });
            Ok(revealed.map_or(Transformed::no(node), Transformed::yes))
        };
        plan.transform_up(reveal).data()
    }
}

impl DisplayAs for NearestExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = format!("nearest({} by {})", self.join.k, self.join.metric.name());
        ExplainLine::of_vectors(&self.placement, &self.device_metrics, steps).write(
            self.name(),
            format,
            f,
        )
    }
}

impl ExecutionPlan for NearestExec {
    fn name(&self) -> &str {
        "NearestExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.inputs.iter().filter(|_| self.is_revealed).collect()
    }

    fn apply_expressions(
        &self,
        _f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        if children.is_empty() {
            return Ok(self);
        }
        let inputs = children
            .try_into()
            .map_err(|_| internal_datafusion_err!("nearest has two inputs"))?;
        Ok(Arc::new(Self {
            inputs,
            metrics: ExecutionPlanMetricsSet::new(),
            device_metrics: Arc::default(),
            ..Self::clone(&self)
        }))
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let search = Search {
            join: self.join.clone(),
            inputs: self.inputs.clone(),
            placement: self.placement.clone(),
            device_metrics: self.device_metrics.clone(),
            pool: DevicePool::new(
                &self.placement,
                &self.device_metrics,
                metrics.elapsed_compute(),
            ),
        };
        let batches = futures::stream::once(search.run())
            .map_ok(futures::stream::iter)
            .try_flatten();
        let batches = batches.map_ok(move |batch| batch.record_output(&metrics));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
