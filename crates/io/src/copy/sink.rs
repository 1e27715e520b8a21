//! Has a `COPY` write CSV and JSON as the program prints them. DataFusion's own loop would also hide why a write
//! failed, and hold a hundred batches for each file.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::csv::QuoteStyle;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::file_format::csv::CsvSink;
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
use object_store::ObjectStore;
use object_store::path::Path;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::Receiver;

use crate::formats::csv::write::CsvWriter;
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

#[derive(Debug)]
enum LineFormat {
    /// With whether there is a header.
    Csv(CsvWriter, bool),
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
            marks_null_rows: true,
        };
        Some(Self {
            config: csv.config().clone(),
            lines: Arc::new(LineFormat::Csv(writer, given.header())),
            compression: (options.compression, options.compression_level),
        })
    }

    /// Writes one file, and returns its rows.
    async fn write(
        self,
        (path, mut batches): (Path, Receiver<RecordBatch>),
        store: Arc<dyn ObjectStore>,
        threads: usize,
    ) -> Result<u64> {
        let (compression, level) = self.compression;
        let is_on_disk = (self.config.table_paths.iter()).all(|url| url.scheme() == "file");
        let mut file = ObjectWriterBuilder::new(compression.into(), &path, store)
            .with_buffer_size(is_on_disk.then_some(DISK_BUFFER_BYTES))
            .with_compression_level(level)
            .build()?;
        let start = |(place, batch): (usize, RecordBatch)| {
            let lines = self.lines.clone();
            spawn(async move { Ok((lines.of(&batch, place == 0)?, batch.num_rows())) })
        };
        let batches = futures::stream::poll_fn(move |context| batches.poll_recv(context));
        let (mut parts, mut total) = (batches.enumerate().map(start).buffered(threads + 1), 0);
        while let Some((text, rows)) = parts.try_next().await? {
            file.write_all(&text).await?;
            total += rows as u64;
        }
        file.shutdown().await?;
        Ok(total)
    }
}

impl LineFormat {
    fn of(&self, batch: &RecordBatch, is_first: bool) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Csv(writer, has_header) => writer.write(batch, *has_header && is_first)?.into(),
            Self::Json => json_lines(batch)?,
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
        mut files: DemuxedStreamReceiver,
        store: Arc<dyn ObjectStore>,
    ) -> Result<u64> {
        let (threads, mut writers) = (context.session_config().target_partitions(), Vec::new());
        while let Some(file) = files.recv().await {
            writers.push(SpawnedTask::spawn(self.clone().write(
                file,
                store.clone(),
                threads,
            )));
        }
        let lost = |error| DataFusionError::ExecutionJoin(Box::new(error));
        // A writer's failure comes first, since it makes the rows' distributor fail too.
        let mut rows = 0;
        for writer in writers {
            rows += writer.join_unwind().await.map_err(lost)??;
        }
        demux.join_unwind().await.map_err(lost)??;
        Ok(rows)
    }
}
