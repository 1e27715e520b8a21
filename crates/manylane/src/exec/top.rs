//! The step that drops the rows which cannot be among the first k of a sort above it.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SortOrderPushdownResult,
};

use crate::Plan;
use crate::lower::Expr;

/// It goes by the sort's first key alone, and keeps all ties. Outside a kernel it keeps every row.
#[derive(Clone, Debug)]
pub(crate) struct TopExec {
    pub input: Plan,
    pub key: PhysicalSortExpr,
    pub rows: usize,
}

impl TopExec {
    fn over(&self, input: Plan) -> Plan {
        Arc::new(Self {
            input,
            ..self.clone()
        })
    }
}

/// The earliest places in the order that one partition has seen.
pub(super) struct Leaders {
    rows: usize,
    places: Vec<u64>,
    /// A row with a later place has at least `rows` others before it.
    pub threshold: u64,
}

impl Leaders {
    pub(super) fn new(rows: usize) -> Self {
        Self {
            rows: rows.max(1),
            places: Vec::new(),
            threshold: u64::MAX,
        }
    }

    /// Takes in the places of more rows, and says which of them may still lead.
    pub(super) fn admit(&mut self, places: &[u64]) -> BooleanBuffer {
        self.places
            .extend(places.iter().filter(|&&place| place != 0));
        if self.places.len() >= 2 * self.rows {
            self.threshold = *self.places.select_nth_unstable(self.rows - 1).1;
            self.places.truncate(self.rows);
        }
        BooleanBuffer::collect_bool(places.len(), |row| places[row] <= self.threshold)
    }
}

impl DisplayAs for TopExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for TopExec {
    fn name(&self) -> &str {
        "TopExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        f(&self.key.expr)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let input = children.pop();
        Ok(self.over(input.ok_or_else(|| internal_datafusion_err!("TopExec has input"))?))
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
