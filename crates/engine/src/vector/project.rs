//! A projection whose functions of vectors run on devices, a piece of each batch at a time.

use std::fmt;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::execution_plan::CardinalityEffect;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::{StreamExt, TryStreamExt};
use manylane_common::batch::record_batch;
use manylane_common::{ExprRef, Plan, join};
use manylane_kernel::vector::gpus_transform;
use manylane_lower::{VectorFunction, is_leaf, step_input};
use manylane_placement::{DeviceId, Placement};

use super::compute::{evaluate, function, has_work, hosted, walk, width};
use super::scheduler::VectorScheduler;
use super::{InputRows, read_partition};
use crate::device::pool::DevicePool;
use crate::metrics::DeviceMetrics;
use crate::metrics::explain_line::{ExplainLine, describe};
use crate::plan::{estimated_rows, only_child, with_input};

/// The numbers in a piece's widest column. On the CPU it stays in the cache from one function to the next.
const CPU_NUMBERS: usize = 1 << 18;
const GPU_NUMBERS: usize = 1 << 22;

/// A product takes at least so many rows, if they fit a GPU's piece, since each call reads all of the matrix.
const PRODUCT_ROWS: usize = 1024;

#[derive(Debug)]
pub(crate) struct VectorProjectionExec {
    /// The projection that it replaces.
    step: Plan,
    exprs: Arc<[ExprRef]>,
    /// Made early, since a subquery that has run prints its value, which may be a matrix.
    label: String,
    placement: Placement,
    scheduler: OnceLock<Arc<VectorScheduler>>,
    metrics: ExecutionPlanMetricsSet,
    pub(super) device_metrics: Arc<DeviceMetrics>,
}

impl VectorProjectionExec {
    /// What replaces `node`, if that is a projection with work for a device.
    pub(crate) fn of(node: &Plan, placement: &Placement) -> Option<Plan> {
        let items = node.downcast_ref::<ProjectionExec>()?.expr();
        let exprs: Arc<[ExprRef]> = items.iter().map(|item| item.expr.clone()).collect();
        exprs
            .iter()
            .any(has_work)
            .then(|| Self::plan(node.clone(), exprs, placement))
    }

    fn plan(step: Plan, exprs: Arc<[ExprRef]>, placement: &Placement) -> Plan {
        Arc::new(Self {
            label: describe(&step).replacen("project", "vectors", 1),
            step,
            exprs,
            placement: placement.clone(),
            scheduler: OnceLock::new(),
            metrics: ExecutionPlanMetricsSet::new(),
            device_metrics: Arc::default(),
        })
    }

    /// The parts that DataFusion computes.
    pub(crate) fn hosted(&self) -> Vec<&ExprRef> {
        let schema = step_input(&self.step).schema();
        self.exprs
            .iter()
            .flat_map(|expr| hosted(expr, &schema))
            .collect()
    }

    fn parts(&self) -> Vec<&ExprRef> {
        let (schema, mut parts) = (step_input(&self.step).schema(), Vec::new());
        (self.exprs.iter()).for_each(|expr| walk(expr, &schema, &mut |part| parts.push(part)));
        parts
    }

    fn may_use_gpus(&self) -> bool {
        self.placement.is_adaptive() || self.placement.devices != [DeviceId::CPU]
    }

    /// What `EXPLAIN` says of the transforms that no GPU takes.
    fn remark(&self) -> String {
        let schema = step_input(&self.step).schema();
        let remarks = self.parts().into_iter().filter(|_| self.may_use_gpus()).filter_map(|part| {
            let name = function(part).filter(|f| matches!(f, VectorFunction::Rfft | VectorFunction::Irfft))?;
            match part.children()[0].data_type(&schema) {
                Ok(DataType::FixedSizeList(_, len)) if name == VectorFunction::Rfft => (!gpus_transform(len as usize))
                    .then(|| format!("; rfft stays on the CPU, since GPUs take powers of two and its length is {len}")),
                _ => Some(format!("; {} stays on the CPU for any length but a power of two", name.name())),
            }
        });
        join(remarks.collect::<std::collections::BTreeSet<_>>(), "")
    }
}

/// Cuts batches into pieces.
struct BatchSplitter {
    /// The columns, and the values that are the same in all rows, such as a matrix.
    leaves: Vec<ExprRef>,
    numbers: usize,
    has_product: bool,
}

impl BatchSplitter {
    fn cut(&self, whole: InputRows) -> Result<impl Iterator<Item = InputRows> + use<>> {
        let (mut widest, none) = (1, RecordBatch::new_empty(Arc::new(Schema::empty())));
        for leaf in &self.leaves {
            widest = widest.max(
                match leaf.evaluate(if leaf.is::<Column>() {
                    &whole.batch
                } else {
                    &none
                })? {
                    ColumnarValue::Array(array) => width(&array),
                    ColumnarValue::Scalar(value) => width(&value.to_array()?),
                },
            );
        }
        let least = if self.has_product {
            PRODUCT_ROWS.min(GPU_NUMBERS / widest)
        } else {
            0
        };
        let (rows, most) = (
            whole.batch.num_rows(),
            (self.numbers / widest).max(least).max(1),
        );
        let step = rows.div_ceil(rows.div_ceil(most).max(1)).max(1);
        Ok((0..rows)
            .step_by(step)
            .map(move |start| whole.slice(start..rows.min(start + step))))
    }
}

impl DisplayAs for VectorProjectionExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = self.label.clone() + &self.remark();
        ExplainLine::of_vectors(&self.placement, &self.device_metrics, steps).write(
            self.name(),
            format,
            f,
        )
    }
}

impl ExecutionPlan for VectorProjectionExec {
    fn name(&self) -> &str {
        "VectorProjectionExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.step.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.step.children()
    }

    /// A partition's pieces go to all threads.
    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.step.apply_expressions(f)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Self::plan(
            with_input(&self.step, only_child(children)?)?,
            self.exprs.clone(),
            &self.placement,
        ))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (input, threads) = (
            step_input(&self.step),
            context.session_config().target_partitions(),
        );
        let scheduler = || {
            VectorScheduler::new(
                &self.placement,
                &self.device_metrics,
                threads,
                estimated_rows(input),
            )
        };
        let (scheduler, metrics) = (
            self.scheduler.get_or_init(scheduler).clone(),
            BaselineMetrics::new(&self.metrics, partition),
        );
        let pool = DevicePool::new(
            &self.placement,
            &self.device_metrics,
            metrics.elapsed_compute(),
        );
        let parts = self.parts();
        let splitter = BatchSplitter {
            has_product: parts
                .iter()
                .any(|part| function(part) == Some(VectorFunction::Matmul)),
            leaves: parts
                .into_iter()
                .filter(|part| is_leaf(part))
                .cloned()
                .collect(),
            numbers: if self.may_use_gpus() {
                GPU_NUMBERS
            } else {
                CPU_NUMBERS
            },
        };
        let cut = move |whole: Result<InputRows>| {
            Ok::<_, datafusion::common::DataFusionError>(
                futures::stream::iter(splitter.cut(whole?)?).map(Ok),
            )
        };
        let (exprs, schema) = (self.exprs.clone(), self.schema());
        let start = move |piece: InputRows| {
            let (exprs, schema, rows) = (exprs.clone(), schema.clone(), piece.batch.num_rows());
            scheduler.start(&pool, rows, move |lease, work_done| {
                let columns = exprs
                    .iter()
                    .map(|expr| evaluate(expr, &piece, lease, work_done)?.into_array(rows));
                record_batch(&schema, columns.collect::<Result<_>>()?, rows)
            })
        };
        let at_once = 1 + threads.div_ceil(input.output_partitioning().partition_count().max(1));
        let batches = read_partition(input, partition, &context)?
            .map(cut)
            .try_flatten()
            .map_ok(start)
            .try_buffered(at_once);
        let batches = batches.map_ok(move |batch| batch.record_output(&metrics));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        input: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.step.statistics_from_inputs(input, args)
    }

    fn cardinality_effect(&self) -> CardinalityEffect {
        CardinalityEffect::Equal
    }

    fn supports_limit_pushdown(&self) -> bool {
        true
    }
}
