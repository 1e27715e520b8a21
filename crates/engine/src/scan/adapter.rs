//! [`EncodingExec`], where encoded batches meet an operator that starts its input as DataFusion does.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::statistics::{ChildStats, StatisticsArgs};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use manylane_common::{ExprRef, Plan};

use super::OpenInput;
use crate::batch::encoded::expand;

/// What the operator above takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BatchForm {
    /// The declared types. Above a scan of Parquet, this has our decoders read it.
    Decoded,
    /// Any [encoding](manylane_common::encoding), although the stream declares the types that they stand for.
    Encoded,
}

/// Starts its input as the engine's operators do. It is put into a plan once that is optimised.
#[derive(Clone, Debug)]
pub(crate) struct EncodingExec {
    pub input: Plan,
    pub open_input: OpenInput,
    pub form: BatchForm,
}

impl DisplayAs for EncodingExec {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for EncodingExec {
    fn name(&self) -> &str {
        match self.form {
            BatchForm::Decoded => "DecodeExec",
            BatchForm::Encoded => "KeepEncodedExec",
        }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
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
        let input = children.swap_remove(0);
        Ok(Arc::new(Self { input, ..*self }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batches = (self.open_input)(&self.input, partition, &context)?;
        Ok(match self.form {
            BatchForm::Decoded => expand(batches, self.schema(), &context),
            BatchForm::Encoded => Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)),
        })
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        input: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(input[0].clone())
    }
}
