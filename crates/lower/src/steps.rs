//! What a pipeline's steps need beyond DataFusion's operators: the top-k filter, and a step's input.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SortOrderPushdownResult,
};
use manylane_common::{ExprRef, Plan};

/// Drops the rows that cannot be among the first k of a sort above it.
///
/// In a kernel it is a filter on the sort's first key, against a threshold that the host tightens after
/// each morsel, and it keeps all ties. The sort orders the few rows that are left. Outside a kernel it
/// keeps every row.
#[derive(Clone, Debug)]
pub struct TopKFilterExec {
    /// The rows to be sorted.
    pub input: Plan,
    /// The sort's first key.
    pub key: PhysicalSortExpr,
    /// The k: how many rows the sort gives.
    pub rows: usize,
}

impl TopKFilterExec {
    fn over(&self, input: Plan) -> Plan {
        Arc::new(Self {
            input,
            ..self.clone()
        })
    }
}

impl DisplayAs for TopKFilterExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for TopKFilterExec {
    fn name(&self) -> &str {
        "TopKFilterExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        f(&self.key.expr)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children.pop();
        Ok(self.over(input.ok_or_else(|| internal_datafusion_err!("TopKFilterExec has input"))?))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }

    fn statistics_from_inputs(
        &self,
        input: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Statistics::clone(&input[0]).to_inexact()))
    }

    fn try_pushdown_sort(
        &self,
        order: &[PhysicalSortExpr],
    ) -> Result<SortOrderPushdownResult<Plan>> {
        self.input
            .try_pushdown_sort(order)?
            .try_map(|input| Ok(self.over(input)))
    }

    fn with_preserve_order(&self, preserve_order: bool) -> Option<Plan> {
        Some(self.over(self.input.with_preserve_order(preserve_order)?))
    }
}

/// The input of a step, which for a join is its probe side.
pub fn step_input(step: &Plan) -> &Plan {
    let children = step.children();
    children[children.len() - 1]
}
