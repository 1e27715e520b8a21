//! Arrow's file and stream formats. DataFusion's reader goes by the positions of columns, and not by their names.

use std::io::{BufReader, Cursor, Read, Seek};
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchReader, new_null_array};
use datafusion::arrow::compute::CastOptions;
use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::arrow::ipc::reader::{FileReader, StreamReader};
use datafusion::common::Result;
use datafusion::common::nested_struct::cast_column;
use datafusion::object_store::{GetResultPayload, ObjectStoreExt};
use futures::StreamExt;
use manylane_common::batch::{Batches, record_batch};
use manylane_common::task::blocking;

use super::input::InputFile;

type IpcReader = Box<dyn RecordBatchReader + Send>;

/// A file in an object store is fetched whole.
async fn open(input: &InputFile) -> Result<IpcReader> {
    fn reader(mut bytes: impl Read + Seek + Send + 'static) -> Result<IpcReader> {
        let mut magic = [0; 6];
        bytes.read_exact(&mut magic)?;
        bytes.rewind()?;
        Ok(match &magic {
            b"ARROW1" => Box::new(FileReader::try_new(bytes, None)?),
            _ => Box::new(StreamReader::try_new(bytes, None)?),
        })
    }
    let found = input.store.get(&input.meta.location).await?;
    match found.payload {
        GetResultPayload::File(file, _) => blocking(|| reader(BufReader::new(file))).await,
        GetResultPayload::Stream(_) => reader(Cursor::new(found.bytes().await?)),
    }
}

pub(super) async fn schema(input: &InputFile) -> Result<SchemaRef> {
    Ok(open(input).await?.schema())
}

/// The rows of `input`, with the columns of `schema`.
pub(super) async fn read(input: &InputFile, schema: SchemaRef) -> Result<Batches> {
    let next = move |mut reader: IpcReader| {
        let schema = Arc::clone(&schema);
        blocking(move || match reader.next() {
            Some(batch) => Ok(Some((adapt(&batch?, &schema)?, reader))),
            None => Ok(None),
        })
    };
    Ok(futures::stream::try_unfold(open(input).await?, next).boxed())
}

fn adapt(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let strict = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    let column = |field: &FieldRef| match batch.column_by_name(field.name()) {
        Some(column) if column.data_type() == field.data_type() => Ok(column.clone()),
        Some(column) => cast_column(column, field.data_type(), &strict),
        None => Ok(new_null_array(field.data_type(), batch.num_rows())),
    };
    let columns = schema.fields().iter().map(column).collect::<Result<_>>()?;
    record_batch(schema, columns, batch.num_rows())
}
