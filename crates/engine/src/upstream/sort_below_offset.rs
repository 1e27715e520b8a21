//! Keeps DataFusion's placing of sorts from reaching below an `OFFSET`.
//!
//! In version 55 it hands a sort down through a limit with the rows that the limit gives, and forgets those that it
//! skips. An outer `ORDER BY` on `... ORDER BY x LIMIT 5 OFFSET 2` then has three rows.
//!
//! The fix upstream is <https://github.com/apache/datafusion/pull/24958>. This module can go when the test
//! `datafusion_loses_rows_below_an_offset` fails.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, Statistics};
use datafusion::config::ConfigOptions;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{LexOrdering, OrderingRequirements};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, PlanProperties,
};
use manylane_common::{ExprRef, Plan};

/// Two rules, for just before `EnsureRequirements` and just after it.
#[derive(Debug)]
pub(crate) enum OffsetBarrier {
    Hide,
    Reveal,
}

impl PhysicalOptimizerRule for OffsetBarrier {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let replace = |node: Plan| {
            let replaced = match self {
                Self::Hide => OffsetBarrierExec::of(&node).map(|hidden| Arc::new(hidden) as Plan),
                Self::Reveal => node
                    .downcast_ref::<OffsetBarrierExec>()
                    .map(|hidden| hidden.limit.clone()),
            };
            Ok(replaced.map_or(Transformed::no(node), Transformed::yes))
        };
        plan.transform_up(replace).data()
    }

    fn name(&self) -> &str {
        match self {
            Self::Hide => "manylane_hide_offsets",
            Self::Reveal => "manylane_reveal_offsets",
        }
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// A limit that asks for the order which its input has, and lets no other through.
#[derive(Debug)]
struct OffsetBarrierExec {
    limit: Plan,
    order: LexOrdering,
}

impl OffsetBarrierExec {
    fn of(node: &Plan) -> Option<Self> {
        let limit = node
            .downcast_ref::<GlobalLimitExec>()
            .filter(|limit| limit.skip() > 0)?;
        Some(Self {
            order: limit.input().output_ordering()?.clone(),
            limit: node.clone(),
        })
    }
}

impl DisplayAs for OffsetBarrierExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.limit.fmt_as(format, f)
    }
}

impl ExecutionPlan for OffsetBarrierExec {
    fn name(&self) -> &str {
        "OffsetBarrierExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.limit.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.limit.children()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        self.limit.input_distribution_requirements()
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        vec![Some(self.order.clone().into())]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self {
            limit: replace_children_if_necessary(self.limit.clone(), children)?,
            order: self.order.clone(),
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.limit.execute(partition, context)
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.limit.child_stats_requests(partition)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.limit.statistics_from_inputs(inputs, args)
    }
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::{MENDED, context, first_column};

    #[tokio::test]
    async fn datafusion_loses_rows_below_an_offset() {
        let context = context();
        let table = "CREATE TABLE t AS SELECT (value * 7) % 25 AS v FROM range(25)";
        first_column(&context, table).await;
        let sql = "SELECT * FROM (SELECT v FROM t ORDER BY v LIMIT 5 OFFSET 2) ORDER BY v";
        let rows = first_column(&context, sql).await;
        assert_ne!(rows, ["2", "3", "4", "5", "6"], "{MENDED}");
    }
}
