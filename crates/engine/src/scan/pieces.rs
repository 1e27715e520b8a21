//! [`PiecesExec`], which deals one stream out to partitions of consecutive rows.
//!
//! A text file has no place where a second reader could start. Its chunks are decoded on all threads and come as one stream. As
//! morsels, they go through the operators above on all threads too.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use futures::{FutureExt, StreamExt};
use manylane_common::{ExprRef, Plan};
use tokio::sync::Mutex;

/// Its partitions must be started in their order, a few at a time, since it holds the rows of those that are passed over.
pub(crate) struct PiecesExec {
    input: Plan,
    piece_rows: usize,
    properties: Arc<PlanProperties>,
    dealer: Arc<Mutex<Dealer>>,
}

#[derive(Default)]
struct Dealer {
    input: Option<futures::stream::Fuse<SendableRecordBatchStream>>,
    /// The pieces that have been cut, and the rows in them.
    count: usize,
    rows: usize,
    waiting: HashMap<usize, Vec<Result<RecordBatch>>>,
}

impl PiecesExec {
    /// The one partition of `input` in `count` pieces of about `piece_rows`. The last has all that is left.
    pub(crate) fn new(input: Plan, count: usize, piece_rows: usize) -> Self {
        let properties = PlanProperties::clone(input.properties());
        Self {
            properties: Arc::new(
                properties.with_partitioning(Partitioning::UnknownPartitioning(count)),
            ),
            input,
            piece_rows,
            dealer: Arc::default(),
        }
    }
}

impl fmt::Debug for PiecesExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for PiecesExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PiecesExec: rows={}", self.piece_rows)
    }
}

impl ExecutionPlan for PiecesExec {
    fn name(&self) -> &str {
        "PiecesExec"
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
        let count = self.properties.partitioning.partition_count();
        Ok(Arc::new(Self::new(
            children.swap_remove(0),
            count,
            self.piece_rows,
        )))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (plan, dealer, piece_rows) = (self.input.clone(), self.dealer.clone(), self.piece_rows);
        let last = (self as &dyn ExecutionPlan)
            .output_partitioning()
            .partition_count()
            - 1;
        let piece = async move {
            let Dealer {
                input,
                count,
                rows,
                waiting,
            } = &mut *dealer.lock().await;
            let input = match input {
                Some(input) => input,
                None => match plan.execute(0, context) {
                    Ok(started) => input.insert(started.fuse()),
                    Err(error) => return futures::stream::iter(vec![Err(error)]),
                },
            };
            while *count <= partition {
                let piece = waiting.entry(*count).or_default();
                while (*count == last || *rows < (*count + 1) * piece_rows)
                    && !piece.last().is_some_and(Result::is_err)
                    && let Some(batch) = input.next().await
                {
                    *rows += batch.as_ref().map_or(0, RecordBatch::num_rows);
                    piece.push(batch);
                }
                *count += 1;
            }
            futures::stream::iter(waiting.remove(&partition).unwrap_or_default())
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            piece.flatten_stream(),
        )))
    }
}
