//! Runs `SUMMARIZE`.
//!
//! DataFusion looks each name up among all of a node's, so the measures of many columns take quadratic time to plan.
//! A wide query therefore runs once, and gives each few of its columns to an aggregate of their own.

use std::sync::{Arc, Mutex};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::execute_stream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::channel::mpsc::{Receiver, channel};
use futures::future::{try_join, try_join_all};
use futures::{SinkExt, Stream, StreamExt, TryStreamExt};
use manylane_common::batch::record_batch;
use manylane_common::task::spawn;
use manylane_common::{Plan, lock};
use manylane_engine::physical_plan;
use manylane_sql::describe::{measure, summary};

use super::Session;

/// The most columns that one aggregate measures.
const MAX_COLUMNS: usize = 16;

/// Some columns of a running query. It can be read once.
#[derive(Debug)]
struct Columns {
    schema: SchemaRef,
    batches: Mutex<Option<Receiver<RecordBatch>>>,
}

impl PartitionStream for Columns {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = futures::stream::iter(lock(&self.batches).take()).flatten();
        Box::pin(RecordBatchStreamAdapter::new(
            self.schema.clone(),
            batches.map(Ok),
        ))
    }
}

/// The rows for `fields`, from their `measures`.
async fn summary_of(
    fields: Vec<FieldRef>,
    mut measures: impl Stream<Item = Result<RecordBatch>> + Unpin,
) -> Result<RecordBatch> {
    let row = measures.try_next().await?;
    summary(
        &fields,
        &row.ok_or_else(|| internal_datafusion_err!("an aggregate gave no row"))?,
    )
}

impl Session {
    /// The result, and the plan that read `query`.
    pub(super) async fn summarize(
        &self,
        query: LogicalPlan,
        state: &SessionState,
    ) -> Result<(RecordBatch, Option<Plan>)> {
        let fields = query.schema().fields().clone();
        if fields.len() <= MAX_COLUMNS {
            let measures = self.run(measure(query)?, state, false, None).await?;
            let plan = measures.plan.clone();
            return Ok((summary_of(fields.to_vec(), measures).await?, plan));
        }
        // The aggregates share out the threads among them. Partitions would give each large buffers of its own.
        let mut serial = state.clone();
        serial
            .config_mut()
            .options_mut()
            .execution
            .target_partitions = 1;
        let (mut senders, mut summaries) = (Vec::new(), Vec::new());
        for own in fields.chunks(MAX_COLUMNS) {
            // Two columns of a query may have the same name.
            let numbered = (own.iter().enumerate()).map(|(index, field)| {
                Field::new(format!("c{index}"), field.data_type().clone(), true)
            });
            let schema = Arc::new(Schema::new(Vec::from_iter(numbered)));
            let (sender, receiver) = channel(1);
            let columns = Columns {
                schema: schema.clone(),
                batches: Mutex::new(Some(receiver)),
            };
            let table = StreamingTable::try_new(schema.clone(), vec![Arc::new(columns)])?;
            let scan =
                LogicalPlanBuilder::scan("columns", provider_as_source(Arc::new(table)), None)?;
            let plan = physical_plan(&serial, &serial.optimize(&measure(scan.build()?)?)?).await?;
            let measures = execute_stream(plan, serial.task_ctx())?;
            summaries.push(spawn(summary_of(own.to_vec(), measures)));
            senders.push((schema, sender));
        }
        let mut rows = self.run(query, state, false, None).await?;
        let plan = rows.plan.clone();
        let deal = async move {
            while let Some(batch) = rows.try_next().await? {
                for (own, (schema, sender)) in batch.columns().chunks(MAX_COLUMNS).zip(&mut senders)
                {
                    // An aggregate that has hung up gives its own error.
                    let _ = sender
                        .send(record_batch(schema, own.to_vec(), batch.num_rows())?)
                        .await;
                }
            }
            Ok(())
        };
        let ((), parts) = try_join(deal, try_join_all(summaries)).await?;
        Ok((concat_batches(parts[0].schema_ref(), &parts)?, plan))
    }
}
