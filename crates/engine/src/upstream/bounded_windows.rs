//! Corrects two faults of the unfused window that gives rows before its partition has ended.
//!
//! In DataFusion 55 it takes a `RANGE` frame that ends with `PRECEDING` to need no later rows, although that of a NULL or
//! an infinity has all its peers. Such a window is replaced by one that waits.
//!
//! While it does wait for rows, it lists in each batch the string buffers of all that it has read. So each window
//! multiplies that list by the number of batches, and a few of them take gigabytes. The strings between two are compacted.
//!
//! This module can go when both its tests fail.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{WindowFrameBound, WindowFrameUnits};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec, WindowExpr};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, InputOrderMode, PlanProperties,
};
use futures::StreamExt;
use manylane_common::{ExprRef, Plan};

use crate::plan::with_input;

/// A column with more buffers is copied into one.
const MAX_BUFFERS: usize = 16;

/// It runs last.
#[derive(Debug)]
pub struct BoundedWindows;

impl PhysicalOptimizerRule for BoundedWindows {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let is_window = |node: &Plan| node.is::<BoundedWindowAggExec>();
        let is_view = |ty: &DataType| matches!(ty, DataType::Utf8View | DataType::BinaryView);
        let compact = |node: Plan| match node.children()[..] {
            [input]
                if is_window(&node)
                    && (input.schema().fields().iter()).any(|own| is_view(own.data_type()))
                    && input.exists(|below| Ok(is_window(below)))? =>
            {
                with_input(&node, Arc::new(CompactStringsExec(input.clone()))).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(node.clone())),
        };
        plan.transform_up(|node| wait_for_peers(node)?.transform_data(compact))
            .data()
    }

    fn name(&self) -> &str {
        "manylane_bounded_windows"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn wait_for_peers(node: Plan) -> Result<Transformed<Plan>> {
    let ends_early = |call: &Arc<dyn WindowExpr>| {
        let frame = call.get_window_frame();
        frame.units == WindowFrameUnits::Range
            && matches!(frame.end_bound, WindowFrameBound::Preceding(_))
    };
    match node.downcast_ref::<BoundedWindowAggExec>() {
        Some(window)
            if window.input_order_mode == InputOrderMode::Sorted
                && window.window_expr().iter().any(ends_early) =>
        {
            let (calls, is_split) = (
                window.window_expr().to_vec(),
                !window.partition_keys().is_empty(),
            );
            let whole = WindowAggExec::try_new(calls, window.input().clone(), is_split)?;
            Ok(Transformed::yes(Arc::new(whole)))
        }
        _ => Ok(Transformed::no(node)),
    }
}

fn compacted(column: &ArrayRef) -> ArrayRef {
    match (column.as_string_view_opt(), column.as_binary_view_opt()) {
        (Some(views), _) if views.data_buffers().len() > MAX_BUFFERS => Arc::new(views.gc()),
        (_, Some(views)) if views.data_buffers().len() > MAX_BUFFERS => Arc::new(views.gc()),
        _ => column.clone(),
    }
}

#[derive(Debug)]
struct CompactStringsExec(Plan);

impl DisplayAs for CompactStringsExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for CompactStringsExec {
    fn name(&self) -> &str {
        "CompactStringsExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.0]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self(children.swap_remove(0))))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batches = self.0.execute(partition, context)?.map(|batch| {
            let batch = batch?;
            let columns = batch.columns().iter().map(compacted).collect();
            Ok(RecordBatch::try_new(batch.schema(), columns)?)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::AsArray;
    use datafusion::physical_optimizer::PhysicalOptimizerRule;
    use datafusion::physical_plan::collect;

    use super::BoundedWindows;
    use crate::upstream::stock::{MENDED, context, first_column};

    #[tokio::test]
    async fn datafusion_misses_the_later_peers_of_a_null() {
        let context = context();
        first_column(&context, "SET datafusion.execution.batch_size = 1").await;
        let sql = "SELECT sum(value) OVER (ORDER BY nullif(value, value) RANGE BETWEEN 2 PRECEDING AND 1 PRECEDING) FROM range(1, 4)";
        assert_ne!(first_column(&context, sql).await, ["6"; 3], "{MENDED}");
    }

    #[tokio::test]
    async fn datafusion_keeps_the_buffers_of_all_batches() {
        let context = context();
        let table = "CREATE TABLE t AS SELECT value AS n, 99 - value AS m, concat('longer than twelve bytes', value)::VARCHAR AS s FROM range(99)";
        first_column(&context, table).await;
        first_column(&context, "SET datafusion.execution.batch_size = 1").await;
        let sql = "SELECT s, lead(n) OVER (ORDER BY m), lead(n) OVER (ORDER BY m, n) FROM t";
        let query = context.sql(sql).await.unwrap();
        let plan = || async { query.clone().create_physical_plan().await.unwrap() };
        let corrected = BoundedWindows.optimize(plan().await, &Default::default());
        let mut buffers = Vec::new();
        for plan in [plan().await, corrected.unwrap()] {
            let batches = collect(plan, context.task_ctx()).await.unwrap();
            let last = batches.last().unwrap().column(0);
            buffers.push(last.as_string_view().data_buffers().len());
        }
        assert!(buffers[0] > 4000, "{MENDED}: {buffers:?}");
        assert!(buffers[1] < 400, "{buffers:?}");
    }
}
