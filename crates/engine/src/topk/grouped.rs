//! [`GroupTopKExec`], which drops the rows that cannot be among the first k of their group.
//!
//! It sorts nothing, and is only ever an aid: the operators above it give the same answer on any rows that it
//! leaves in. So it may keep ties, and gives up where it would not pay. It has too little arithmetic to repay a
//! copy, so it runs on the CPU whichever device is named.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::EmissionType;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use futures::{StreamExt, TryStreamExt};
use manylane_common::batch::Batches;
use manylane_common::{ExprRef, Plan, join};

use super::candidates::GroupCandidates;
use crate::batch::encoded;
use crate::plan::only_child;
use crate::scan::OpenInput;

/// Which rows are wanted.
#[derive(Debug)]
pub(crate) struct GroupTopK {
    pub groups: Vec<ExprRef>,
    /// The first key of the order, whose type has fixed ranks or is a decimal.
    pub key: Option<PhysicalSortExpr>,
    /// At least one.
    pub rows: usize,
    /// If not, the earlier of two rows that tie on the key comes first.
    pub keeps_ties: bool,
}

#[derive(Debug)]
pub(crate) struct GroupTopKExec {
    input: Plan,
    open_input: OpenInput,
    top: Arc<GroupTopK>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl GroupTopKExec {
    pub(crate) fn new(input: Plan, open_input: OpenInput, top: Arc<GroupTopK>) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(input.schema()),
            Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
            EmissionType::Final,
            input.boundedness(),
        );
        Self {
            input,
            open_input,
            top,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    pub(crate) fn open(&self, partition: usize, context: &Arc<TaskContext>) -> Result<Batches> {
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let mut candidates = GroupCandidates::new(self.top.clone(), self.schema(), context)?;
        let batches = (self.open_input)(&self.input, partition, context)?;
        let time = metrics.elapsed_compute().clone();
        let step = move |batch: Option<Result<_>>| {
            let _timer = time.timer();
            let batches = batch.map_or_else(|| Ok(None), |batch| batch.map(Some));
            batches.and_then(|batch| candidates.take(batch))
        };
        let steps = batches
            .map(Some)
            .chain(futures::stream::iter([None]))
            .map(step);
        let kept = steps.map_ok(|batches| futures::stream::iter(batches).map(Ok));
        Ok((kept
            .try_flatten()
            .map_ok(move |batch| batch.record_output(&metrics)))
        .boxed())
    }
}

impl DisplayAs for GroupTopKExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GroupTopK {
            groups,
            key,
            rows,
            keeps_ties,
        } = &*self.top;
        if format != DisplayFormatType::TreeRender {
            write!(f, "{}: ", self.name())?;
        }
        write!(
            f,
            "rows={rows}, groups=[{}], key=[{}]",
            join(groups, ", "),
            join(key, "")
        )?;
        f.write_str(if *keeps_ties { ", with ties" } else { "" })
    }
}

impl ExecutionPlan for GroupTopKExec {
    fn name(&self) -> &str {
        "GroupTopKExec"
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
            self.top.clone(),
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
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        input: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Statistics::clone(&input[0]).to_inexact()))
    }
}
