//! Writes Parquet files on all threads.
//!
//! A file's rows are cut into *pieces*, and each field of a piece is a task. [`manylane_parquet::write`] has the steps of one.
//! The tasks of a field hand its encoder on, in the order of their pieces. A row group is held only in its compressed form.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::file_format::parquet::ParquetSink as StockSink;
use datafusion::datasource::file_format::write::demux::DemuxedStreamReceiver;
use datafusion::datasource::file_format::write::get_writer_schema;
use datafusion::datasource::physical_plan::{FileSink, FileSinkConfig};
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::parquet::file::metadata::SortingColumn;
use datafusion::parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};
use datafusion::physical_expr::LexRequirement;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use manylane_common::Plan;
use manylane_common::batch::{batch_bytes, record_batch};
use manylane_common::encoding::{decode, strings::compact_views};
use manylane_common::memory::share_of_limit;
use manylane_common::task::spawn;
use manylane_parquet::write::{
    EncodedPage, FieldEncoder, FieldEnd, FieldFormat, FileWriter, GroupStarter,
};
use object_store::ObjectStore;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::Receiver;
use tokio::sync::{mpsc, oneshot};

use super::sink::{is_on_disk, write_files};

/// The most rows and bytes in a piece.
const PIECE_ROWS: usize = 80_000;
const PIECE_BYTES: usize = 16 << 20;

/// The files of a partitioned `COPY` gather their pieces at the same time. They share so many bytes, down to a least size.
const GATHERED_BYTES: usize = 64 << 20;
const MIN_PIECE_BYTES: usize = 256 << 10;

/// About what an array takes beside its values.
const ARRAY_BYTES: usize = 200;

/// The first piece of a row group is so many times as large. It is the sample for the dictionaries, and should have more
/// values than a full one.
const FIRST_PIECE_GROWTH: usize = 3;

#[derive(Clone, Debug)]
pub(crate) struct ParquetSink {
    config: FileSinkConfig,
    properties: Arc<WriterProperties>,
    open_files: Arc<AtomicUsize>,
}

impl ParquetSink {
    /// `writer` with this sink in place of DataFusion's, unless it has an option that only that one heeds.
    pub(crate) fn replace(writer: Plan) -> Result<Plan> {
        let exec = writer.downcast_ref::<DataSinkExec>();
        let Some((exec, stock)) =
            exec.and_then(|it| Some((it, it.sink().downcast_ref::<StockSink>()?)))
        else {
            return Ok(writer);
        };
        let (config, mut options) = (stock.config().clone(), stock.parquet_options().clone());
        if options.crypto != Default::default()
            || options.global.content_defined_chunking.enabled
            || options.global.max_row_group_bytes.is_some()
        {
            return Ok(writer);
        }
        let (schema, order) = (get_writer_schema(&config), exec.sort_order().clone());
        if !options.global.skip_arrow_metadata {
            options.arrow_schema(&schema);
        }
        let sorted = order
            .as_ref()
            .map(|order| sorting_columns(order, &config, &schema));
        let properties = WriterPropertiesBuilder::try_from(&options)?
            .set_sorting_columns(sorted.filter(|it| !it.is_empty()));
        let properties = Arc::new(properties.build());
        let sink = Arc::new(Self {
            config,
            properties,
            open_files: Arc::default(),
        });
        Ok(Arc::new(DataSinkExec::new(
            exec.input().clone(),
            sink,
            order,
        )))
    }

    /// Writes one file, and returns its rows.
    async fn write(
        self,
        (path, batches): (Path, Receiver<RecordBatch>),
        store: Arc<dyn ObjectStore>,
        context: Arc<TaskContext>,
    ) -> Result<u64> {
        let (schema, threads) = (
            get_writer_schema(&self.config),
            context.session_config().target_partitions(),
        );
        let (mut layout, starter) =
            FileWriter::new(schema, WriterProperties::clone(&self.properties))?;
        let reservation =
            MemoryConsumer::new("the writer of Parquet").register(context.memory_pool());
        let mut pages = Vec::from_iter(starter.fields().iter().map(|_| Vec::new()));
        let file = match is_on_disk(&self.config) {
            // Writes to one file would only wait for each other's lock.
            true => BufWriter::new(store, path).with_max_concurrency(1),
            false => BufWriter::new(store, path),
        };
        self.open_files.fetch_add(1, Relaxed);
        let (to_file, groups) = mpsc::channel(1);
        let stored = spawn(store_all(groups, file));
        let cutter = PieceCutter {
            batches,
            ahead: None,
            starter,
            encoders: Vec::new(),
            group_rows: self
                .properties
                .max_row_group_row_count()
                .unwrap_or(usize::MAX)
                .max(1),
            rows_left: 0,
            shared_bytes: share_of_limit(&context, 16).min(GATHERED_BYTES),
            open_files: self.open_files.clone(),
        };
        let pieces = futures::stream::try_unfold(cutter, |mut cutter| async {
            Ok(cutter.next().await?.map(|piece| (piece, cutter)))
        });
        let mut pieces = pieces.try_buffered(threads + 2).boxed();
        let (mut total, mut held_bytes) = (0, 0);
        while let Some((rows, fields)) = pieces.try_next().await? {
            let (mut ends, mut foreign_bytes) = (Vec::new(), 0);
            for (all, field) in pages.iter_mut().zip(fields) {
                held_bytes += field
                    .pages
                    .iter()
                    .map(EncodedPage::len_bytes)
                    .sum::<usize>();
                foreign_bytes += field.foreign_bytes;
                all.extend(field.pages);
                ends.extend(field.end);
            }
            reservation.try_resize(held_bytes + foreign_bytes)?;
            total += rows as u64;
            if !ends.is_empty() {
                let group = layout.append(pages.iter_mut().map(std::mem::take).zip(ends))?;
                if to_file.send(Some(group)).await.is_err() {
                    return stored.await.map(|()| total);
                }
                held_bytes = 0;
            }
        }
        // If they are not taken, `stored` says why.
        for last in [Some(layout.finish()?), None] {
            let _ = to_file.send(last).await;
        }
        stored.await?;
        self.open_files.fetch_sub(1, Relaxed);
        Ok(total)
    }
}

/// The first keys of `order` that a file of `schema` can state. A folder's key is the same in all its rows.
fn sorting_columns(
    order: &LexRequirement,
    config: &FileSinkConfig,
    schema: &Schema,
) -> Vec<SortingColumn> {
    let keys = order
        .iter()
        .map_while(|key| Some((key.expr.downcast_ref::<Column>()?, key.options?)));
    let keys = keys.filter_map(|(column, options)| {
        let name = config.output_schema().field(column.index()).name();
        Some((schema.index_of(name).ok()?, options))
    });
    // The format counts leaves.
    let is_leaf = |index: usize| {
        schema.fields()[..=index]
            .iter()
            .all(|it| !it.data_type().is_nested())
    };
    let stated = keys
        .take_while(|key| is_leaf(key.0))
        .map(|(index, options)| SortingColumn {
            column_idx: index as i32,
            descending: options.descending,
            nulls_first: options.nulls_first,
        });
    stated.collect()
}

/// Stores `parts` while later ones are encoded. The file is complete only if they end with `None`.
async fn store_all(mut parts: Receiver<Option<Vec<Bytes>>>, mut file: BufWriter) -> Result<()> {
    while let Some(part) = parts.recv().await {
        let Some(part) = part else {
            return Ok(file.shutdown().await?);
        };
        for bytes in part {
            file.put(bytes).await?;
        }
    }
    Ok(())
}

/// Whether `sink` takes batches whose columns are [encoded](manylane_common::encoding).
pub fn takes_encoded(sink: &dyn DataSink) -> bool {
    let sink = sink.downcast_ref::<ParquetSink>();
    sink.is_some_and(|sink| sink.config.table_partition_cols.is_empty())
}

/// One field of a piece, once its task has ended.
struct EncodedField {
    pages: Vec<EncodedPage>,
    foreign_bytes: usize,
    /// Present if the row group ends here.
    end: Option<FieldEnd>,
}

struct PieceCutter {
    batches: Receiver<RecordBatch>,
    /// Rows that have been received and are in no piece yet.
    ahead: Option<RecordBatch>,
    starter: GroupStarter,
    /// Each field's, once the last piece is done with it.
    encoders: Vec<oneshot::Receiver<FieldEncoder>>,
    group_rows: usize,
    /// Those that the current row group has room for.
    rows_left: usize,
    shared_bytes: usize,
    open_files: Arc<AtomicUsize>,
}

impl PieceCutter {
    fn piece_bytes(&self) -> usize {
        let share = self.shared_bytes / self.open_files.load(Relaxed).max(4);
        share.clamp(MIN_PIECE_BYTES, PIECE_BYTES)
    }

    async fn has_more(&mut self) -> bool {
        while self
            .ahead
            .as_ref()
            .is_none_or(|batch| batch.num_rows() == 0)
        {
            self.ahead = self.batches.recv().await;
            if self.ahead.is_none() {
                return false;
            }
        }
        true
    }

    /// Starts the tasks of the next piece. They give its rows and its fields.
    async fn next(
        &mut self,
    ) -> Result<Option<impl Future<Output = Result<(usize, Vec<EncodedField>)>> + use<>>> {
        if !self.has_more().await {
            return Ok(None);
        }
        let is_first = self.rows_left == 0;
        if is_first {
            self.rows_left = self.group_rows;
        }
        let growth = if is_first { FIRST_PIECE_GROWTH } else { 1 };
        let most_rows = self.rows_left.min(growth * PIECE_ROWS);
        let mut columns = vec![Vec::new(); self.starter.fields().len()];
        let (mut rows, mut len_bytes) = (0, 0);
        while rows < most_rows
            && len_bytes <= growth * self.piece_bytes()
            && self.has_more().await
            && let Some(batch) = self.ahead.take()
        {
            let len = batch.num_rows().min(most_rows - rows);
            let mut taken = batch.slice(0, len);
            if len == batch.num_rows() {
                // A few rows of a partition must not keep alive the strings of all others.
                taken = record_batch(
                    batch.schema_ref(),
                    batch.columns().iter().map(compact_views).collect(),
                    len,
                )?;
            }
            len_bytes += batch_bytes(&taken) + ARRAY_BYTES * columns.len();
            for (arrays, array) in columns.iter_mut().zip(taken.columns()) {
                arrays.push(array.clone());
            }
            (rows, self.ahead) = (rows + len, Some(batch.slice(len, batch.num_rows() - len)));
        }
        self.rows_left -= rows;
        let is_last = self.rows_left == 0 || !self.has_more().await;
        if is_first {
            let ready = |encoder| {
                let (sender, receiver) = oneshot::channel();
                drop(sender.send(encoder));
                receiver
            };
            self.encoders = self.starter.start()?.into_iter().map(ready).collect();
        }
        let fields = self
            .starter
            .fields()
            .iter()
            .zip(columns)
            .zip(&mut self.encoders);
        let tasks = fields.map(|((format, arrays), encoder)| {
            let (next, later) = oneshot::channel();
            let earlier = std::mem::replace(encoder, later);
            spawn(encode(
                format.clone(),
                arrays,
                earlier,
                (!is_last).then_some(next),
            ))
        });
        let fields = try_join_all(tasks.collect::<Vec<_>>());
        Ok(Some(async move { Ok((rows, fields.await?)) }))
    }
}

/// One field of a piece. Without a `next` piece, the row group ends.
async fn encode(
    format: Arc<FieldFormat>,
    mut arrays: Vec<ArrayRef>,
    earlier: oneshot::Receiver<FieldEncoder>,
    next: Option<oneshot::Sender<FieldEncoder>>,
) -> Result<EncodedField> {
    for array in arrays.iter_mut().filter(|_| !format.takes_encoded()) {
        *array = decode(array, format.field().data_type())?;
    }
    let piece = format.cut(&arrays)?;
    // That piece's own error comes first.
    let mut encoder =
        (earlier.await).map_err(|_| internal_datafusion_err!("an earlier piece has failed"))?;
    let mut piece = encoder.plan(piece, next.is_none())?;
    let (foreign_bytes, mut end) = (encoder.foreign_bytes(), None);
    match next {
        Some(next) => drop(next.send(encoder)),
        None => end = Some(encoder.finish()?),
    }
    let later =
        std::iter::from_fn(|| piece.split_off()).map(|part| spawn(async { Ok(part.encode()?) }));
    let later: Vec<_> = later.collect();
    let mut pages = piece.encode()?;
    for part in later.into_iter().rev() {
        pages.extend(part.await?);
    }
    Ok(EncodedField {
        pages,
        foreign_bytes,
        end,
    })
}

impl DisplayAs for ParquetSink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ParquetSink")
    }
}

#[async_trait]
impl DataSink for ParquetSink {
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
impl FileSink for ParquetSink {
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
        let write = |file| self.clone().write(file, store.clone(), context.clone());
        write_files(demux, files, write).await
    }
}
