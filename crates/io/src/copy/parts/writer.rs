//! Writes one attempt, in an executor.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchema, DataFusionError, Result, exec_err, internal_datafusion_err};
use datafusion::datasource::file_format::format_as_file_type;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::datasource::sink::DataSinkExec;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::dml::CopyTo;
use datafusion::logical_expr::{EmptyRelation, LogicalPlan};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::folder::PartsFolder;
use crate::copy::sink;
use crate::formats::FileKind;

/// All that another process needs to write a part.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PartWriter {
    pub(super) root: String,
    pub(super) kind: FileKind,
    pub(super) keys: Vec<String>,
    pub(super) options: HashMap<String, String>,
    pub(super) escapes_formulas: bool,
}

impl PartWriter {
    /// Writes `rows` under the name `attempt`, which no other has, and returns their number. An attempt that fails,
    /// is dropped, or outlasts its `COPY` removes its files.
    pub async fn write(
        &self,
        rows: SendableRecordBatchStream,
        attempt: &str,
        state: &SessionState,
    ) -> Result<u64> {
        let folder = PartsFolder::new(ListingTableUrl::parse(&self.root)?, state)?;
        if !folder.is_open().await {
            let advice = match folder.on_disk() {
                Some(_) => {
                    "write to a folder that all machines share, to s3://, or to a single file"
                }
                None => "give all machines the same S3 endpoint",
            };
            return exec_err!("the output's folder is not on this executor; {advice}");
        }
        let exec = self.plan(rows.schema(), attempt, state).await?;
        let (sender, mut receiver) = mpsc::channel(1);
        let received = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        let received = RecordBatchStreamAdapter::new(rows.schema(), received.map(Ok));
        let (all_sent, was_all_sent) = oneshot::channel();
        let (prefix, context) = (folder.attempt(attempt), state.task_ctx());
        // The files' task is never aborted, since a write that is under way could then land after their removal.
        // It gets no more rows once this future is gone.
        let files = tokio::spawn(async move {
            let write = async {
                let count = exec.sink().write_all(Box::pin(received), &context).await?;
                match was_all_sent.await.is_ok() && folder.is_open().await {
                    true => Ok(count),
                    false => exec_err!("the COPY has ended without this part of its rows"),
                }
            };
            let written = write.await;
            if written.is_err() {
                folder.remove(&prefix).await;
            }
            written
        });
        feed(rows, sender, all_sent).await?;
        (files.await).map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
    }

    async fn plan(
        &self,
        schema: SchemaRef,
        attempt: &str,
        state: &SessionState,
    ) -> Result<DataSinkExec> {
        let format = state.get_file_format_factory(self.kind.name());
        let format = format.ok_or_else(|| internal_datafusion_err!("no such format"))?;
        let columns = EmptyRelation {
            produce_one_row: false,
            schema: Arc::new(DFSchema::try_from(schema)?),
        };
        let copy = CopyTo::new(
            Arc::new(LogicalPlan::EmptyRelation(columns)),
            format!("{}{attempt}/", self.root),
            self.keys.clone(),
            format_as_file_type(format),
            self.options.clone(),
        );
        let planner = DefaultPhysicalPlanner::default();
        let plan = planner
            .create_physical_plan(&LogicalPlan::Copy(copy), state)
            .await?;
        let plan = sink::replace(plan, self.escapes_formulas)?;
        let exec = plan.downcast_ref::<DataSinkExec>().cloned();
        exec.ok_or_else(|| internal_datafusion_err!("a COPY ends in a sink"))
    }
}

/// Sends `rows` for as long as they are taken, and signals `all_sent` if that was to their end.
async fn feed(
    mut rows: SendableRecordBatchStream,
    sender: mpsc::Sender<RecordBatch>,
    all_sent: oneshot::Sender<()>,
) -> Result<()> {
    while let Some(batch) = rows.try_next().await? {
        if sender.send(batch).await.is_err() {
            return Ok(());
        }
    }
    let _ = all_sent.send(());
    Ok(())
}
