//! Has a `COPY` write CSV and JSON as the program prints them. DataFusion's own loop would also hide why a write
//! failed, and hold a hundred batches for each file.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::csv::QuoteStyle;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::file_format::csv::CsvSink;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::file_format::json::JsonSink;
use datafusion::datasource::file_format::write::ObjectWriterBuilder;
use datafusion::datasource::file_format::write::demux::DemuxedStreamReceiver;
use datafusion::datasource::physical_plan::{FileSink, FileSinkConfig};
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};
use futures::{StreamExt, TryStreamExt};
use manylane_common::Plan;
use manylane_common::task::spawn;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::Receiver;

use crate::formats::csv::marks::{ExtraQuotes, SAMPLE_ROWS};
use crate::formats::csv::write::{CsvWriter, Header};
use crate::formats::json::write::json_lines;

/// What is held for each file on a disk before it is written. A bucket keeps the writer's default of 10 MB, since that is
/// also the size of a part, and S3 takes none under 5 MB.
const DISK_BUFFER_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
struct TextSink {
    config: FileSinkConfig,
    lines: Arc<LineFormat>,
    compression: (CompressionTypeVariant, Option<u32>),
}

#[derive(Clone, Debug)]
enum LineFormat {
    Csv(CsvWriter, Header),
    Json,
}

pub(super) fn replace(plan: Plan, escapes_formulas: bool) -> Result<Plan> {
    let replace = |node: Plan| {
        let replaced = node.downcast_ref::<DataSinkExec>().and_then(|exec| {
            let sink = Arc::new(TextSink::of(exec.sink(), escapes_formulas)?);
            Some(Arc::new(DataSinkExec::new(
                exec.input().clone(),
                sink,
                exec.sort_order().clone(),
            )) as Plan)
        });
        Ok(replaced.map_or(Transformed::no(node), Transformed::yes))
    };
    plan.transform_down(replace).data()
}

impl TextSink {
    fn of(sink: &dyn DataSink, escapes_formulas: bool) -> Option<Self> {
        if let Some(json) = sink.downcast_ref::<JsonSink>() {
            let options = json.writer_options();
            return Some(Self {
                config: json.config().clone(),
                lines: Arc::new(LineFormat::Json),
                compression: (options.compression, options.compression_level),
            });
        }
        let csv = sink.downcast_ref::<CsvSink>()?;
        let (options, given) = (csv.writer_options(), &csv.writer_options().writer_options);
        let formats = [
            given.date_format(),
            given.time_format(),
            given.timestamp_format(),
            given.timestamp_tz_format(),
        ];
        let writer = CsvWriter {
            delimiter: given.delimiter(),
            quote: given.quote(),
            quotes_all: matches!(given.quote_style(), QuoteStyle::Always),
            null: given.null().to_owned(),
            time_formats: formats.map(|format| format.map(str::to_owned)),
            escapes_formulas,
            extra_quotes: Some(ExtraQuotes::default()),
        };
        Some(Self {
            config: csv.config().clone(),
            lines: Arc::new(LineFormat::Csv(
                writer,
                if given.header() {
                    Header::Earlier
                } else {
                    Header::Never
                },
            )),
            compression: (options.compression, options.compression_level),
        })
    }

    fn create(
        &self,
        path: &Path,
        store: &Arc<dyn ObjectStore>,
    ) -> Result<Box<dyn AsyncWrite + Send + Unpin>> {
        let (compression, level) = self.compression;
        ObjectWriterBuilder::new(compression.into(), path, store.clone())
            .with_buffer_size(is_on_disk(&self.config).then_some(DISK_BUFFER_BYTES))
            .with_compression_level(level)
            .build()
    }

    /// Writes one file, and returns its rows.
    async fn write(
        self,
        (path, mut batches): (Path, Receiver<RecordBatch>),
        store: Arc<dyn ObjectStore>,
        threads: usize,
    ) -> Result<u64> {
        let mut first = Vec::new();
        while first.iter().map(RecordBatch::num_rows).sum::<usize>() < SAMPLE_ROWS
            && let Some(batch) = batches.recv().await
        {
            first.push(batch);
        }
        let (lines, headers) = self.lines.starting_with(&first)?;
        let (lines, mut file) = (Arc::new(lines), self.create(&path, &store)?);
        file.write_all(headers.written.as_bytes()).await?;
        let start = |batch: RecordBatch| {
            let lines = lines.clone();
            spawn(async move { Ok((lines.of(&batch)?, batch.num_rows())) })
        };
        let later = futures::stream::poll_fn(move |context| batches.poll_recv(context));
        let mut parts =
            (futures::stream::iter(first).chain(later).map(start)).buffered(threads + 1);
        let (mut total, mut needs_marks) = (0, false);
        while let Some(((text, needs), rows)) = parts.try_next().await? {
            file.write_all(&text).await?;
            (total, needs_marks) = (total + rows as u64, needs_marks || needs);
        }
        file.shutdown().await?;
        if needs_marks && headers.marked != headers.written {
            self.replace_header(&path, &store, &headers).await?;
        }
        Ok(total)
    }

    /// Writes the file again, for the rare one that shows only late that it needs a marked header.
    async fn replace_header(
        &self,
        path: &Path,
        store: &Arc<dyn ObjectStore>,
        headers: &Headers,
    ) -> Result<()> {
        let again = Path::parse(format!("{path}.marked")).map_err(object_store::Error::from)?;
        let packed = store
            .get(path)
            .await?
            .into_stream()
            .map_err(Into::into)
            .boxed();
        let mut parts = FileCompressionType::from(self.compression.0).convert_stream(packed)?;
        let (mut file, mut to_skip) = (self.create(&again, store)?, headers.written.len());
        file.write_all(headers.marked.as_bytes()).await?;
        while let Some(part) = parts.try_next().await? {
            let skipped = to_skip.min(part.len());
            file.write_all(&part[skipped..]).await?;
            to_skip -= skipped;
        }
        file.shutdown().await?;
        Ok(store.rename(&again, path).await?)
    }
}

/// A file's first line as its first rows want it, and as later ones may.
#[derive(Default)]
struct Headers {
    written: String,
    marked: String,
}

impl LineFormat {
    /// The format of a file that starts with these batches.
    fn starting_with(&self, first: &[RecordBatch]) -> Result<(Self, Headers)> {
        let (Self::Csv(writer, Header::Earlier), Some(any)) = (self, first.first()) else {
            return Ok((self.clone(), Headers::default()));
        };
        let head = |batch: &RecordBatch| batch.slice(0, batch.num_rows().min(SAMPLE_ROWS));
        let sample = head(&concat_batches(
            any.schema_ref(),
            &Vec::from_iter(first.iter().map(head)),
        )?);
        let with = |must_mark| -> Result<_> {
            let mut writer = writer.clone();
            writer.extra_quotes = Some(ExtraQuotes::choose(&sample, must_mark)?);
            Ok((writer.lines(&sample.slice(0, 0), Header::Here)?.0, writer))
        };
        let (written, writer) = with(writer.lines(&sample, Header::Earlier)?.1)?;
        let marked = with(true)?.0;
        Ok((
            Self::Csv(writer, Header::Earlier),
            Headers { written, marked },
        ))
    }

    /// The lines of `batch`, and whether they need a marked header.
    fn of(&self, batch: &RecordBatch) -> Result<(Vec<u8>, bool)> {
        Ok(match self {
            Self::Csv(writer, header) => {
                let (lines, needs_marks) = writer.lines(batch, *header)?;
                (lines.into(), needs_marks)
            }
            Self::Json => (json_lines(batch)?, false),
        })
    }
}

impl DisplayAs for TextSink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TextSink({})", self.config.file_extension)
    }
}

#[async_trait]
impl DataSink for TextSink {
    fn schema(&self) -> &SchemaRef {
        self.config.output_schema()
    }

    async fn write_all(
        &self,
        data: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        FileSink::write_all(self, data, context).await
    }
}

#[async_trait]
impl FileSink for TextSink {
    fn config(&self) -> &FileSinkConfig {
        &self.config
    }

    async fn spawn_writer_tasks_and_join(
        &self,
        context: &Arc<TaskContext>,
        demux: SpawnedTask<Result<()>>,
        files: DemuxedStreamReceiver,
        store: Arc<dyn ObjectStore>,
    ) -> Result<u64> {
        let threads = context.session_config().target_partitions();
        let write = |file| self.clone().write(file, store.clone(), threads);
        write_files(demux, files, write).await
    }
}

pub(super) fn is_on_disk(config: &FileSinkConfig) -> bool {
    config.table_paths.iter().all(|url| url.scheme() == "file")
}

/// Has a task `write` each of the `files` that `demux` distributes rows to, and returns the rows of all.
pub(super) async fn write_files<F: Future<Output = Result<u64>> + Send + 'static>(
    demux: SpawnedTask<Result<()>>,
    mut files: DemuxedStreamReceiver,
    write: impl Fn((Path, Receiver<RecordBatch>)) -> F,
) -> Result<u64> {
    let mut writers = Vec::new();
    while let Some(file) = files.recv().await {
        writers.push(spawn(write(file)));
    }
    // A writer's failure comes first, since it makes the rows' distributor fail too.
    let mut rows = 0;
    for writer in writers {
        rows += writer.await?;
    }
    (demux.join_unwind().await)
        .map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))??;
    Ok(rows)
}
