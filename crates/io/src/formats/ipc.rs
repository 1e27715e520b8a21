//! Arrow's file and stream formats. Arrow's own readers reserve whatever length a file states, and DataFusion's goes by the
//! positions of columns, and not by their names. So the messages are found and checked here, and Arrow decodes them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{ArrayRef, RecordBatch, new_null_array};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::arrow::ipc::convert::fb_to_schema;
use datafusion::arrow::ipc::reader::{read_dictionary, read_footer_length, read_record_batch};
use datafusion::arrow::ipc::{self, CompressionType, Message};
use datafusion::common::format::DEFAULT_CAST_OPTIONS;
use datafusion::common::nested_struct::cast_column;
use datafusion::common::{DataFusionError, Result, exec_err};
use datafusion::parquet::basic::Compression;
use futures::StreamExt;
use manylane_common::batch::{Batches, record_batch};
use manylane_common::scan::{contain, damaged};
use manylane_common::task::blocking;
use manylane_parquet::header::check_expansion;

use crate::stores::pinned::{DiskFile, PinnedFile};

const MAGIC: &[u8] = b"ARROW1";

/// The footer's length, and the magic again.
const TRAILER_BYTES: u64 = 10;

/// It stands before a message's length, except in files from before Arrow 0.15.
const CONTINUATION: i32 = -1;

/// A column of NULLs takes no bytes, so nothing else bounds its length.
const MAX_ARRAY_LEN: i64 = u32::MAX as i64;

enum Contents {
    Disk(DiskFile),
    Fetched(Bytes),
}

struct IpcFile {
    contents: Contents,
    len_bytes: u64,
    /// Where the next part starts.
    at: u64,
}

fn undecodable(part: &str) -> DataFusionError {
    damaged(format!("{part} cannot be decoded as Arrow"))
}

impl IpcFile {
    fn range(&mut self, range: Range<u64>) -> Result<Bytes> {
        match &mut self.contents {
            _ if range.end > self.len_bytes => Err(damaged("it points past its own end")),
            Contents::Disk(file) => file.range(range),
            Contents::Fetched(all) => Ok(all.slice(range.start as usize..range.end as usize)),
        }
    }

    fn take(&mut self, len_bytes: i64) -> Result<Bytes> {
        let start = self.at;
        self.at = start.saturating_add(len_bytes.try_into().unwrap_or(u64::MAX));
        self.range(start..self.at)
    }

    fn take_length(&mut self) -> Result<i32> {
        Ok(bytes::Buf::get_i32_le(&mut self.take(4)?))
    }

    /// The next message, without its body. It is absent at the end of a stream.
    fn take_message(&mut self) -> Result<Option<Bytes>> {
        if self.at == self.len_bytes {
            return Ok(None);
        }
        let len = match self.take_length()? {
            CONTINUATION => self.take_length()?,
            len => len,
        };
        match len {
            0 if self.len_bytes - self.at < 8 => Ok(None),
            0 => Err(damaged("it goes on after the end of its stream")),
            _ => self.take(len.into()).map(Some),
        }
    }
}

struct IpcReader {
    file: IpcFile,
    schema: SchemaRef,
    /// The starts of the messages yet to be read. A stream has no such list.
    starts: Option<std::vec::IntoIter<i64>>,
    dictionaries: HashMap<i64, ArrayRef>,
}

fn message(bytes: &[u8]) -> Result<Message<'_>> {
    ipc::root_as_message(bytes).map_err(|_| undecodable("a message"))
}

fn decode_schema(schema: Option<ipc::Schema<'_>>) -> Result<SchemaRef> {
    let schema = schema.ok_or_else(|| undecodable("its schema"))?;
    match schema.endianness().equals_to_target_endianness() {
        true => {
            let schema = fb_to_schema(schema);
            super::stated_types::check(&schema).map(|()| Arc::new(schema))
        }
        false => exec_err!("its numbers have another byte order than this machine's"),
    }
}

impl IpcReader {
    /// A file in an object store is fetched whole.
    async fn open(file: &PinnedFile) -> Result<Self> {
        let len_bytes = file.meta.size;
        let contents = match file.on_disk().await? {
            Some(file) => Contents::Disk(file),
            None => Contents::Fetched(file.range(0..len_bytes).await?),
        };
        let file = IpcFile {
            contents,
            len_bytes,
            at: 0,
        };
        blocking(|| contain(|| Self::new(file))).await
    }

    fn new(mut file: IpcFile) -> Result<Self> {
        let (schema, starts) = match file.range(0..MAGIC.len() as u64)? == MAGIC {
            true => {
                let end = file.len_bytes.saturating_sub(TRAILER_BYTES);
                let trailer = file.range(end..end + TRAILER_BYTES)?;
                let start = (trailer[..].try_into().ok())
                    .and_then(|trailer| read_footer_length(trailer).ok())
                    .and_then(|len| end.checked_sub(len as u64));
                let footer = file.range(start.ok_or_else(|| undecodable("its end"))?..end)?;
                let footer = ipc::root_as_footer(&footer).map_err(|_| undecodable("its footer"))?;
                let batches = (footer.recordBatches()).ok_or_else(|| undecodable("its footer"))?;
                let blocks = footer.dictionaries().into_iter().flatten().chain(batches);
                let starts = Vec::from_iter(blocks.map(|block| block.offset()));
                (decode_schema(footer.schema())?, Some(starts.into_iter()))
            }
            false => {
                let first = file.take_message()?.unwrap_or_default();
                (decode_schema(message(&first)?.header_as_schema())?, None)
            }
        };
        Ok(Self {
            file,
            schema,
            starts,
            dictionaries: HashMap::new(),
        })
    }

    fn next(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            match self.starts.as_mut().map(Iterator::next) {
                Some(Some(start)) => self.file.at = start as u64,
                Some(None) => return Ok(None),
                None => {}
            }
            let bytes = match self.file.take_message()? {
                None if self.starts.is_none() => return Ok(None),
                bytes => bytes.unwrap_or_default(),
            };
            let message = message(&bytes)?;
            let (body, version) = (self.file.take(message.bodyLength())?, message.version());
            let (body, known) = (Buffer::from(body), &mut self.dictionaries);
            if let Some(batch) = message.header_as_record_batch() {
                check_lengths(batch, &body)?;
                let batch =
                    read_record_batch(&body, batch, self.schema.clone(), known, None, &version);
                return batch.map(Some).map_err(|error| damaged(error.to_string()));
            }
            let dictionary = message.header_as_dictionary_batch();
            let (dictionary, values) = (dictionary.zip(dictionary.and_then(|it| it.data())))
                .ok_or_else(|| undecodable("a message"))?;
            check_lengths(values, &body)?;
            read_dictionary(&body, dictionary, &self.schema, known, &version)
                .map_err(|error| damaged(error.to_string()))?;
        }
    }
}

fn check_lengths(batch: ipc::RecordBatch<'_>, body: &[u8]) -> Result<()> {
    let lengths = batch
        .nodes()
        .into_iter()
        .flatten()
        .map(|node| node.length());
    if !(lengths.chain([batch.length()])).all(|len| (0..=MAX_ARRAY_LEN).contains(&len)) {
        return Err(damaged("a batch states a length that it cannot have"));
    }
    let codec = batch.compression().map(|it| match it.codec() {
        CompressionType::LZ4_FRAME => Compression::LZ4_RAW,
        _ => Compression::ZSTD(Default::default()),
    });
    for buffer in batch.buffers().into_iter().flatten() {
        let bytes = (body.get(buffer.offset() as usize..))
            .and_then(|rest| rest.get(..buffer.length() as usize))
            .ok_or_else(|| damaged("a buffer lies outside its batch"))?;
        // A negative length says that the buffer is not compressed.
        if let Some((codec, (stated, packed))) = codec.zip(bytes.split_first_chunk())
            && let Ok(stated) = i64::from_le_bytes(*stated).try_into()
        {
            check_expansion(packed.len(), stated, codec)?;
        }
    }
    Ok(())
}

pub(crate) async fn schema(file: &PinnedFile) -> Result<SchemaRef> {
    Ok(IpcReader::open(file).await?.schema)
}

/// The rows of `file`, with the columns of `schema`.
pub(crate) async fn read(file: &PinnedFile, schema: SchemaRef) -> Result<Batches> {
    let next = move |mut reader: IpcReader| {
        let schema = Arc::clone(&schema);
        blocking(move || match contain(|| reader.next())? {
            Some(batch) => Ok(Some((adapt(&batch, &schema)?, reader))),
            None => Ok(None),
        })
    };
    Ok(futures::stream::try_unfold(IpcReader::open(file).await?, next).boxed())
}

fn adapt(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let column = |field: &FieldRef| match batch.column_by_name(field.name()) {
        Some(column) if column.data_type() == field.data_type() => Ok(column.clone()),
        Some(column) => {
            let wide = cast_column(column, field.data_type(), &DEFAULT_CAST_OPTIONS)?;
            let is_exact = column.data_type().is_integer() || column.data_type().is_decimal();
            if is_exact
                && wide.data_type().is_floating()
                && cast(&wide, column.data_type())? != column.clone()
            {
                return exec_err!(
                    "{} is DOUBLE in another file, which has fewer digits; read them apart",
                    field.name()
                );
            }
            Ok(wide)
        }
        None => Ok(new_null_array(field.data_type(), batch.num_rows())),
    };
    let columns = schema.fields().iter().map(column).collect::<Result<_>>()?;
    record_batch(schema, columns, batch.num_rows())
}
