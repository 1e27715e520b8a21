//! Keeps a scan's rows in the order of its input, as people expect of a file, with every core busy.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::StreamExt;

use crate::exec::{SeriesExec, VectorExec};
use crate::lower::Expr;
use crate::{FusedExec, Plan};

/// The batches that a partition may compute before its turn.
const BATCHES_AHEAD: usize = 64;

/// `plan`, taking a scan's partitions in turn wherever DataFusion would take them as they come.
pub(super) fn keep_scan_order(plan: Plan) -> Result<Plan> {
    if is_scan(&plan) && plan.output_partitioning().partition_count() > 1 {
        return Ok(Arc::new(InOrderExec::new(plan)));
    }
    let replace =
        |node: Plan| Ok(take_in_turn(&node).map_or(Transformed::no(node), Transformed::yes));
    plan.transform_up(replace).data()
}

/// Without the merge that [`keep_scan_order`] puts on top, for a caller that takes the partitions in turn itself.
pub(super) fn unmerged(plan: Plan) -> Plan {
    let merge = plan.downcast_ref::<InOrderExec>();
    merge.map(|merge| merge.input.clone()).unwrap_or(plan)
}

/// `plan` as one partition, taking partitions in turn wherever they would be taken as they come. It must not
/// repartition, since a partition that waits could then hold up the others.
pub(crate) fn all_in_turn(plan: Plan) -> Result<Plan> {
    let plan: Plan = match plan.output_partitioning().partition_count() {
        1 => plan,
        _ => Arc::new(CoalescePartitionsExec::new(plan)),
    };
    let replace = |node: Plan| {
        Ok(node
            .downcast_ref()
            .map(in_turn)
            .map_or(Transformed::no(node), Transformed::yes))
    };
    plan.transform_up(replace).data()
}

/// `node` with the partitions in turn, if it takes those of a scan as they come.
pub(crate) fn take_in_turn(node: &Plan) -> Option<Plan> {
    let merge = node.downcast_ref::<CoalescePartitionsExec>();
    merge.filter(|merge| is_scan(merge.input())).map(in_turn)
}

pub(crate) fn in_turn(merge: &CoalescePartitionsExec) -> Plan {
    let ordered = Arc::new(InOrderExec::new(merge.input().clone()));
    match merge.fetch() {
        Some(fetch) => Arc::new(GlobalLimitExec::new(ordered, 0, Some(fetch))),
        None => ordered,
    }
}

/// Whether each partition of `plan` reads its own stretch of a source that ends, and nothing else.
fn is_scan(mut plan: &Plan) -> bool {
    while plan
        .downcast_ref::<FusedExec>()
        .is_some_and(|fused| !fused.reduces())
        || plan.is::<ProjectionExec>()
        || plan.is::<VectorExec>()
        || plan.is::<FilterExec>()
        || plan.is::<LocalLimitExec>()
        || plan.is::<CooperativeExec>()
        || plan.is::<ScalarSubqueryExec>()
    {
        plan = plan.children()[0];
    }
    (plan.is::<DataSourceExec>() || plan.is::<SeriesExec>()) && !plan.boundedness().is_unbounded()
}

/// Runs all partitions at once, and gives the rows of one after another.
#[derive(Debug)]
struct InOrderExec {
    input: Plan,
    properties: Arc<PlanProperties>,
}

impl InOrderExec {
    fn new(input: Plan) -> Self {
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
        _f: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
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
