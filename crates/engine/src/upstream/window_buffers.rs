//! Compacts the strings that one unfused window hands to the next.
//!
//! DataFusion 55 joins a batch from a slice for each partition, and each slice lists all the buffers of its input's
//! strings. So every window multiplies that list by its partitions, and a few of them on 60 rows take gigabytes. This
//! module can go when the test `datafusion_repeats_buffers_for_each_partition` fails.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::StreamExt;
use manylane_common::{ExprRef, Plan};

use crate::plan::with_input;

/// A column with more buffers is copied into one.
const MAX_BUFFERS: usize = 16;

/// It runs last.
#[derive(Debug)]
pub struct CompactWindowInputs;

impl PhysicalOptimizerRule for CompactWindowInputs {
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
        plan.transform_up(compact).data()
    }

    fn name(&self) -> &str {
        "manylane_compact_window_inputs"
    }

    fn schema_check(&self) -> bool {
        true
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

    use super::CompactWindowInputs;
    use crate::upstream::stock::{MENDED, context, first_column};

    #[tokio::test]
    async fn datafusion_repeats_buffers_for_each_partition() {
        let context = context();
        let table = "CREATE TABLE t AS SELECT value AS n, 99 - value AS m, concat('longer than twelve bytes', value)::VARCHAR AS s FROM range(99)";
        first_column(&context, table).await;
        let sql = "SELECT s, rank() OVER (PARTITION BY n ORDER BY s), rank() OVER (PARTITION BY m ORDER BY s) FROM t";
        let query = context.sql(sql).await.unwrap();
        let plan = || async { query.clone().create_physical_plan().await.unwrap() };
        let corrected = CompactWindowInputs.optimize(plan().await, &Default::default());
        let mut buffers = Vec::new();
        for plan in [plan().await, corrected.unwrap()] {
            let batches = collect(plan, context.task_ctx()).await.unwrap();
            buffers.push(batches[0].column(0).as_string_view().data_buffers().len());
        }
        assert!(buffers[0] > 99 * 50, "{MENDED}");
        assert!(buffers[1] <= 99, "{buffers:?}");
    }
}
