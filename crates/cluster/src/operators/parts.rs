//! The executors' half of a `COPY` to a folder.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch, StringArray, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, UInt64Type};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PhysicalExpr, PlanProperties,
};
use manylane::cluster::PartWriter;
use uuid::Uuid;

use super::only_child;
use crate::common::Plan;

/// Writes each partition of its input as an attempt, and gives the attempt's name and its number of rows. Ballista
/// keeps the output of one run of each partition, so that is also how the attempts are chosen.
#[derive(Clone, Debug)]
pub struct PartsExec {
    input: Plan,
    pub writer: PartWriter,
    /// Present in a task.
    state: Option<Arc<SessionState>>,
    properties: Arc<PlanProperties>,
}

impl PartsExec {
    pub fn new(input: Plan, writer: PartWriter) -> Self {
        let fields = [("attempt", DataType::Utf8), ("count", DataType::UInt64)];
        let schema = Schema::new(
            fields
                .map(|(name, ty)| Field::new(name, ty, false))
                .to_vec(),
        );
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(schema)),
            Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
            EmissionType::Final,
            Boundedness::Bounded,
        );
        Self {
            input,
            writer,
            state: None,
            properties: Arc::new(properties),
        }
    }

    pub(super) fn within(&self, state: &SessionState) -> Self {
        Self {
            state: Some(Arc::new(state.clone())),
            ..self.clone()
        }
    }

    /// The attempts in a batch of its output, each with its rows.
    pub fn attempts(batch: &RecordBatch) -> impl Iterator<Item = (&str, u64)> {
        let names = batch.column(0).as_string::<i32>().iter().flatten();
        names.zip(
            batch
                .column(1)
                .as_primitive::<UInt64Type>()
                .values()
                .iter()
                .copied(),
        )
    }
}

impl DisplayAs for PartsExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PartsExec: writes files for each partition")
    }
}

impl ExecutionPlan for PartsExec {
    fn name(&self) -> &str {
        "PartsExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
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
            state: self.state.clone(),
            ..Self::new(only_child(children)?, self.writer.clone())
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let state = (self.state.clone())
            .ok_or_else(|| internal_datafusion_err!("only a task writes parts"))?;
        let (rows, writer, schema) = (
            self.input.execute(partition, context)?,
            self.writer.clone(),
            self.schema(),
        );
        let write = async move {
            let attempt = Uuid::new_v4().simple().to_string();
            let count = writer.write(rows, &attempt, &state).await?;
            let (attempt, count) = (
                StringArray::from(vec![attempt]),
                UInt64Array::from(vec![count]),
            );
            Ok(RecordBatch::try_new(
                schema,
                vec![Arc::new(attempt), Arc::new(count)],
            )?)
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            futures::stream::once(write),
        )))
    }
}
