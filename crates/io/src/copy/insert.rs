//! `INSERT INTO` an external table, whose files appear as those of a `COPY ... (APPEND)` do. DataFusion would leave the rows
//! before an error in the table's folder.

use std::fmt;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::datasource::physical_plan::FileSinkConfig;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};
use manylane_common::{Plan, lock};

use super::cancel::to_its_end;
use super::existing::{FolderWrite, IfExists};
use super::staging::Staging;
use crate::formats::FileKind;
use crate::stores::literal_url;

/// The hidden folder of one such statement.
pub(crate) struct StagedInsert {
    target: String,
    /// Absent once the statement has run.
    staging: Mutex<Option<Staging>>,
}

fn with_name(target: &str) -> impl Fn(DataFusionError) -> DataFusionError {
    move |error| error.context(format!("cannot write '{target}'"))
}

impl StagedInsert {
    /// Has `config` write to a hidden folder, if it is an `INSERT`'s. That of a `COPY` has the name that the user wrote.
    pub(crate) async fn redirect(
        config: &mut FileSinkConfig,
        kind: FileKind,
        runtime: &RuntimeEnv,
    ) -> Result<Option<Self>> {
        let Some(url) = (config.table_paths.first()).filter(|_| config.original_url.is_empty())
        else {
            return Ok(None);
        };
        let write = FolderWrite {
            existing: IfExists::Insert,
            kind,
            keys: config.table_partition_cols.clone(),
        };
        let target = url.to_string();
        let staging = Staging::at(url.clone(), Some(write), runtime).await;
        let staging = staging.map_err(with_name(&target))?;
        std::fs::create_dir(staging.path())?;
        config.table_paths = vec![literal_url(&staging.path(), true)?];
        config.object_store_url = ObjectStoreUrl::local_filesystem();
        let staging = Mutex::new(Some(staging));
        Ok(Some(Self { target, staging }))
    }

    /// `writer`, which ends in a sink, followed by the move of its files to the table.
    pub(crate) fn around(self, writer: &Plan) -> Result<Plan> {
        let inner = (writer.downcast_ref::<DataSinkExec>().cloned())
            .ok_or_else(|| internal_datafusion_err!("an INSERT ends in a sink"))?;
        let (input, order) = (inner.input().clone(), inner.sort_order().clone());
        Ok(Arc::new(DataSinkExec::new(
            input,
            Arc::new(InsertSink(inner, self)),
            order,
        )))
    }
}

struct InsertSink(DataSinkExec, StagedInsert);

impl fmt::Debug for InsertSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "InsertSink({})", self.1.target)
    }
}

impl DisplayAs for InsertSink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[async_trait]
impl DataSink for InsertSink {
    fn schema(&self) -> &SchemaRef {
        self.0.sink().schema()
    }

    async fn write_all(
        &self,
        rows: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        let staging = lock(&self.1.staging).take();
        let staging =
            staging.ok_or_else(|| internal_datafusion_err!("an INSERT's plan runs once"))?;
        let count = self.0.sink().write_all(rows, context).await?;
        let published = to_its_end(|cancelled| staging.publish(Vec::new(), cancelled)).await;
        published.map(|()| count).map_err(with_name(&self.1.target))
    }
}
