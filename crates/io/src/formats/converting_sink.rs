//! Gives the writers of Parquet and Arrow their rows in a form that other programs read as the same types.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast_with_options;
use datafusion::arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef, TimeUnit};
use datafusion::common::Result;
use datafusion::common::format::DEFAULT_CAST_OPTIONS;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};
use futures::StreamExt;
use manylane_common::Plan;
use manylane_common::batch::record_batch;

use super::parquet::types::map_leaves;

/// Parquet has no seconds and no dates in milliseconds. Arrow's writer would store them as plain integers.
fn parquet_type(ty: &DataType) -> DataType {
    match ty {
        DataType::Timestamp(TimeUnit::Second, zone) => {
            DataType::Timestamp(TimeUnit::Millisecond, zone.clone())
        }
        DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
        DataType::Date64 => DataType::Date32,
        DataType::Dictionary(_, values) if parquet_type(values) != **values => parquet_type(values),
        _ => ty.clone(),
    }
}

/// `schema` in the types that Parquet has.
pub(crate) fn for_parquet(schema: &Schema) -> SchemaRef {
    let fields = schema.fields().iter();
    let fields: Fields = fields.map(|it| map_leaves(it, &mut parquet_type)).collect();
    Arc::new(Schema::new_with_metadata(fields, schema.metadata.clone()))
}

#[derive(Debug)]
pub(crate) struct ConvertingSink {
    /// The operator of the writer.
    inner: DataSinkExec,
    schema: SchemaRef,
    compacts_views: bool,
}

impl ConvertingSink {
    /// `writer`, which ends in a sink, taking the columns of its input. With `compacts_views`, strings leave behind the
    /// bytes that they share with other batches, which Arrow's format would store again with each.
    pub(crate) fn around(writer: Plan, compacts_views: bool) -> Plan {
        let Some(inner) = writer.downcast_ref::<DataSinkExec>() else {
            return writer;
        };
        let sink = Self {
            inner: inner.clone(),
            schema: inner.input().schema(),
            compacts_views,
        };
        let (input, order) = (inner.input().clone(), inner.sort_order().clone());
        Arc::new(DataSinkExec::new(input, Arc::new(sink), order))
    }
}

fn convert(batch: &RecordBatch, schema: &SchemaRef, compacts_views: bool) -> Result<RecordBatch> {
    let convert = |(column, field): (&ArrayRef, &FieldRef)| match field.data_type() {
        DataType::Utf8View if compacts_views => Ok(Arc::new(column.as_string_view().gc()) as _),
        DataType::BinaryView if compacts_views => Ok(Arc::new(column.as_binary_view().gc()) as _),
        ty => cast_with_options(column, ty, &DEFAULT_CAST_OPTIONS),
    };
    let columns = batch.columns().iter().zip(schema.fields()).map(convert);
    record_batch(schema, columns.collect::<Result<_, _>>()?, batch.num_rows())
}

impl DisplayAs for ConvertingSink {
    fn fmt_as(&self, style: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.sink().fmt_as(style, f)
    }
}

#[async_trait]
impl DataSink for ConvertingSink {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.inner.sink().metrics()
    }

    async fn write_all(
        &self,
        rows: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        let (sink, compacts_views) = (self.inner.sink(), self.compacts_views);
        let schema = sink.schema().clone();
        let rows = rows.map(move |batch| convert(&batch?, &schema, compacts_views));
        let rows = RecordBatchStreamAdapter::new(sink.schema().clone(), rows);
        sink.write_all(Box::pin(rows), context).await
    }
}
