//! Prepares rows and errors to be sent to another process.

use std::fmt;
use std::sync::{Arc, Weak};

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
};
use futures::StreamExt;

use super::only_child;
use crate::common::Plan;
use crate::report::RemoteError;
use crate::upstream::uncancellable_tasks;

/// Drops the text that views no longer use. Arrow would send the whole of each buffer, with every batch.
pub fn compact(batch: &RecordBatch) -> Result<RecordBatch> {
    let column =
        |column: &ArrayRef| match (column.as_string_view_opt(), column.as_binary_view_opt()) {
            (Some(texts), _) => Arc::new(texts.gc()) as ArrayRef,
            (_, Some(bytes)) => Arc::new(bytes.gc()),
            _ => column.clone(),
        };
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    let columns = batch.columns().iter().map(column).collect();
    Ok(RecordBatch::try_new_with_options(
        batch.schema(),
        columns,
        &options,
    )?)
}

/// `batch` as a stream in Arrow's format.
pub fn to_ipc(batch: &RecordBatch) -> Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
    writer.write(batch)?;
    Ok(writer.into_inner()?)
}

/// The last operator of a task, below Ballista's writer.
#[derive(Clone, Debug)]
pub struct TaskOutputExec {
    pub input: Plan,
    /// Its host and port, for errors. They are worded here, since the writer buries their causes.
    pub executor: String,
    /// Ballista compacts batches itself only in a hash shuffle.
    pub compacts: bool,
    /// The task's cancellation token; see [`uncancellable_tasks`].
    pub task: Weak<()>,
}

impl DisplayAs for TaskOutputExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for TaskOutputExec {
    fn name(&self) -> &str {
        "TaskOutputExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self {
            input: only_child(children)?,
            ..Self::clone(&self)
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let Self {
            input,
            executor,
            compacts,
            task,
        } = self.clone();
        let batches = uncancellable_tasks::while_alive(input.execute(partition, context)?, task);
        let batches = batches.map(move |batch| match batch {
            Ok(batch) if compacts => compact(&batch),
            batch => batch.map_err(|error| RemoteError::wrap(error, &executor)),
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }
}
