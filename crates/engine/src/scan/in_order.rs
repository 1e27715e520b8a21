//! [`InOrderExec`], which merges partitions one after another.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::StreamExt;
use manylane_common::{ExprRef, Plan};

/// The batches that a partition may compute before its turn.
const BATCHES_AHEAD: usize = 64;

/// Runs all partitions at once, and gives the rows of one after another.
#[derive(Debug)]
pub(crate) struct InOrderExec {
    pub(crate) input: Plan,
    properties: Arc<PlanProperties>,
}

impl InOrderExec {
    pub(crate) fn new(input: Plan) -> Self {
        Self {
            properties: CoalescePartitionsExec::new(input.clone())
                .properties()
                .clone(),
            input,
        }
    }
}

impl DisplayAs for InOrderExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for InOrderExec {
    fn name(&self) -> &str {
        "InOrderExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children
            .pop()
            .ok_or_else(|| internal_datafusion_err!("InOrderExec has input"))?;
        Ok(Arc::new(Self::new(input)))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let start = |partition| {
            let mut input = self.input.execute(partition, context.clone())?;
            let mut ahead = RecordBatchReceiverStream::builder(self.schema(), BATCHES_AHEAD);
            let sender = ahead.tx();
            ahead.spawn(async move {
                while let Some(batch) = input.next().await {
                    let failed = batch.is_err();
                    if sender.send(batch).await.is_err() || failed {
                        break;
                    }
                }
                Ok(())
            });
            Ok(ahead.build())
        };
        let partitions = 0..self.input.output_partitioning().partition_count();
        let streams = partitions.map(start).collect::<Result<Vec<_>>>()?;
        let rows = futures::stream::iter(streams).flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}
