//! `INSERT INTO` an external table, whose files appear as those of a `COPY ... (APPEND)` do. DataFusion would leave the rows
//! before an error in the table's folder.

use std::fmt;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use datafusion::arrow::array::{AsArray, RecordBatch, StringArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::datasource::physical_plan::FileSinkConfig;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};
use futures::StreamExt;
use manylane_common::batch::record_batch;
use manylane_common::{Plan, lock};

use super::NULL_PLACEHOLDER;
use super::cancel::to_its_end;
use super::existing::{FolderWrite, IfExists};
use super::staging::Staging;
use crate::formats::FileKind;
use crate::stores::literal_url;

/// The hidden folder of one such statement.
pub(crate) struct StagedInsert {
    target: String,
    /// The places of the columns that name folders, and all columns with those as text.
    keys: Vec<usize>,
    schema: SchemaRef,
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
        let keys = config
            .table_partition_cols
            .iter()
            .filter(|_| !config.keep_partition_by_columns);
        let keys = Vec::from_iter(keys.flat_map(|(name, _)| config.output_schema.index_of(name)));
        let mut fields = config.output_schema.fields().to_vec();
        for &key in &keys {
            fields[key] = Arc::new(Field::clone(&fields[key]).with_data_type(DataType::Utf8));
        }
        config.output_schema = Arc::new(Schema::new_with_metadata(
            fields,
            config.output_schema.metadata.clone(),
        ));
        let (schema, staging) = (config.output_schema.clone(), Mutex::new(Some(staging)));
        Ok(Some(Self {
            target,
            keys,
            schema,
            staging,
        }))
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

/// DataFusion would name a NULL's folder after whatever value lies under it.
fn with_keys_as_text(
    batch: &RecordBatch,
    keys: &[usize],
    schema: &SchemaRef,
) -> Result<RecordBatch> {
    let mut columns = batch.columns().to_vec();
    for &key in keys {
        let text = cast(&columns[key], &DataType::Utf8)?;
        let names = text
            .as_string::<i32>()
            .iter()
            .map(|it| it.unwrap_or(NULL_PLACEHOLDER));
        columns[key] = Arc::new(StringArray::from_iter_values(names));
    }
    record_batch(schema, columns, batch.num_rows())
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

    fn metrics(&self) -> Option<MetricsSet> {
        self.0.sink().metrics()
    }

    async fn write_all(
        &self,
        rows: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        let staging = lock(&self.1.staging).take();
        let staging =
            staging.ok_or_else(|| internal_datafusion_err!("an INSERT's plan runs once"))?;
        let (keys, schema) = (self.1.keys.clone(), self.1.schema.clone());
        let rows = rows.map(move |batch| with_keys_as_text(&batch?, &keys, &schema));
        let rows = Box::pin(RecordBatchStreamAdapter::new(self.1.schema.clone(), rows));
        let count = self.0.sink().write_all(rows, context).await?;
        let published = to_its_end(|cancelled| staging.publish(Vec::new(), cancelled)).await;
        published.map(|()| count).map_err(with_name(&self.1.target))
    }
}
