//! The Parquet files of points. Each row group is one block.

use std::fs::{self, File};
use std::sync::{Arc, LazyLock, Mutex};

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, DictionaryArray, Int32Array, Int64Array, RecordBatch,
    StringArray,
};
use datafusion::arrow::datatypes::{
    DataType, Field, Float64Type, Int32Type, Int64Type, Schema, SchemaRef, TimestampMillisecondType,
};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::parquet::arrow::arrow_reader::{
    ArrowPredicateFn, ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
    RowFilter,
};
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::arrow::{ArrowWriter, ProjectionMask};
use datafusion::parquet::basic::{Compression, Encoding, ZstdLevel};
use datafusion::parquet::file::metadata::RowGroupMetaData;
use datafusion::parquet::file::properties::{
    EnabledStatistics, WriterProperties, WriterPropertiesBuilder,
};
use foldhash::HashMap;

use super::series::{ZONE, time_field};
use super::{ManifestEntry, POINTS, StoreFolder};
use crate::block::{BATCH_ROWS, PointBlock, PointColumns, PointsView};
use crate::point::{PointRow, tags_json};
use crate::selection::Selection;
use crate::{Result, Series, Value, at, damaged, lock};

static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
    let text = |name| Field::new_dictionary(name, DataType::Int32, DataType::Utf8, false);
    Arc::new(Schema::new(vec![
        text("metric"),
        text("tags"),
        Field::new("series", DataType::Int32, false),
        time_field("time"),
        Field::new("value", DataType::Float64, false),
        Field::new("integer", DataType::Int64, true),
    ]))
});

pub(super) fn properties() -> WriterPropertiesBuilder {
    WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()))
}

/// Stages a file of sorted `blocks`. `label` tells it from the others of its day.
pub(crate) fn write_points(
    folder: &StoreFolder,
    label: &str,
    blocks: &[Arc<PointBlock>],
    series: &HashMap<i32, &Series>,
) -> Result<ManifestEntry> {
    let times = blocks.iter().fold([i64::MAX, 0], |[first, last], block| {
        [first.min(block.times[0]), last.max(block.times[1])]
    });
    let day = chrono::DateTime::from_timestamp_millis(times[0])
        .unwrap_or_default()
        .date_naive();
    // A scan goes by the whole names in the statistics of `metric`.
    let mut properties = properties()
        .set_max_row_group_row_count(None)
        .set_statistics_truncate_length(None)
        .set_column_statistics_enabled("tags".into(), EnabledStatistics::None)
        .set_column_statistics_enabled("metric".into(), EnabledStatistics::Chunk)
        .set_column_dictionary_page_size_limit("tags".into(), 1 << 26)
        .set_column_dictionary_enabled("value".into(), false);
    for name in ["time", "integer"] {
        properties = properties
            .set_column_dictionary_enabled(name.into(), false)
            .set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED);
    }
    let options = ArrowWriterOptions::new()
        .with_properties(properties.build())
        .with_skip_arrow_metadata(true);
    let file = folder.stage(&format!("{POINTS}/{day}.{label}.parquet"), |file| {
        let mut writer = ArrowWriter::try_new_with_options(file, SCHEMA.clone(), options)?;
        for block in blocks {
            for (batch, runs) in block
                .piece
                .batches()
                .iter()
                .zip(block.order.iter().flat_map(|order| &order.runs))
            {
                writer.write(&RecordBatch::try_new(
                    SCHEMA.clone(),
                    stored(batch, runs, series),
                )?)?;
            }
            writer.flush()?;
        }
        writer.close().map(drop)
    })?;
    Ok(ManifestEntry {
        file,
        rows: blocks.iter().map(|block| block.len).sum(),
        times,
    })
}

/// The file's columns for a batch in memory.
fn stored(
    batch: &RecordBatch,
    runs: &[(i32, u32)],
    series: &HashMap<i32, &Series>,
) -> Vec<ArrayRef> {
    let mut keys = Vec::with_capacity(batch.num_rows());
    (0..)
        .zip(runs)
        .for_each(|(key, &(_, end))| keys.resize(end as usize, key));
    let (keys, series) = (
        Int32Array::from(keys),
        runs.iter().map(|(id, _)| series[id]),
    );
    let texts = |texts: StringArray| Arc::new(DictionaryArray::new(keys.clone(), Arc::new(texts)));
    let integers = PointsView::of(batch).rows().map(|row| match row.value {
        Value::Integer(integer) => integer,
        Value::Float(_) => 0,
    });
    let times = batch
        .column(1)
        .as_primitive::<Int64Type>()
        .reinterpret_cast::<TimestampMillisecondType>();
    vec![
        texts(StringArray::from_iter_values(
            series.clone().map(Series::metric),
        )),
        texts(StringArray::from_iter_values(
            series.map(|series| tags_json(&series.key)),
        )),
        batch.column(0).clone(),
        Arc::new(times.with_timezone(ZONE)),
        batch.column(2).clone(),
        Arc::new(Int64Array::new(
            integers.collect(),
            batch.column(3).nulls().cloned(),
        )),
    ]
}

/// The other way round, from the file's last four columns.
fn in_memory(batch: &RecordBatch) -> RecordBatch {
    let (series, times) = keys_of(batch);
    let floats = batch.column(2).as_primitive::<Float64Type>().values();
    let mut columns = PointColumns::with_capacity(batch.num_rows());
    for (row, integer) in batch
        .column(3)
        .as_primitive::<Int64Type>()
        .iter()
        .enumerate()
    {
        let value = integer.map_or(Value::Float(floats[row]), Value::Integer);
        columns.push(PointRow {
            series: series[row],
            time: times[row],
            value,
        });
    }
    columns.finish()
}

fn keys_of(batch: &RecordBatch) -> (&[i32], &[i64]) {
    (
        batch.column(0).as_primitive::<Int32Type>().values(),
        batch
            .column(1)
            .as_primitive::<TimestampMillisecondType>()
            .values(),
    )
}

fn metrics_of(group: &RowGroupMetaData) -> Option<[&str; 2]> {
    let statistics = group.column(0).statistics()?;
    Some([
        str::from_utf8(statistics.min_bytes_opt()?).ok()?,
        str::from_utf8(statistics.max_bytes_opt()?).ok()?,
    ])
}

/// A file that the manifest names, or did when a query started.
#[derive(Debug)]
pub(crate) struct SealedFile {
    pub entry: ManifestEntry,
    folder: Arc<StoreFolder>,
    memory: Mutex<Option<(Vec<Arc<PointBlock>>, MemoryReservation)>>,
}

impl SealedFile {
    pub fn new(entry: ManifestEntry, folder: &Arc<StoreFolder>) -> Self {
        Self {
            entry,
            folder: folder.clone(),
            memory: Mutex::default(),
        }
    }

    /// Its blocks, if they are in memory.
    pub fn held(&self) -> Option<Vec<Arc<PointBlock>>> {
        lock(&self.memory)
            .as_ref()
            .map(|(blocks, _)| blocks.clone())
    }

    pub fn held_bytes(&self) -> usize {
        lock(&self.memory)
            .as_ref()
            .map_or(0, |(_, reservation)| reservation.size())
    }

    pub fn hold(&self, blocks: Option<(Vec<Arc<PointBlock>>, MemoryReservation)>) {
        *lock(&self.memory) = blocks;
    }

    /// Moves the file out of other tools' sight. It is removed once no query has it.
    pub fn retire(&self) {
        let name = &self.entry.file.name;
        let _ = fs::rename(self.folder.path(name), self.folder.spare(name));
    }

    pub fn open(&self) -> Result<PointsReader> {
        let (name, path) = (
            &self.entry.file.name,
            self.folder.path(&self.entry.file.name),
        );
        let file = at(
            "read",
            &path,
            File::open(&path).or_else(|_| File::open(self.folder.spare(name))),
        )?;
        let metadata = at(
            "read",
            &path,
            ArrowReaderMetadata::load(&file, ArrowReaderOptions::new()),
        )?;
        Ok(PointsReader {
            path,
            file,
            metadata,
        })
    }

    /// Its blocks, from memory or else from the disk.
    pub fn blocks(&self) -> Result<Vec<Arc<PointBlock>>> {
        if let Some(blocks) = self.held() {
            return Ok(blocks);
        }
        let reader = self.open()?;
        let block = |(number, group)| {
            let metrics = metrics_of(group)
                .ok_or_else(|| damaged(&reader.path, "a row group has no statistics"))?;
            let batches = reader.read(number, None)?.collect::<Result<_>>()?;
            Ok(Arc::new(PointBlock::new(
                batches,
                Some(metrics.map(Into::into)),
            )))
        };
        reader
            .metadata
            .metadata()
            .row_groups()
            .iter()
            .enumerate()
            .map(block)
            .collect()
    }
}

impl Drop for SealedFile {
    fn drop(&mut self) {
        self.folder.discard(&self.entry.file.name);
    }
}

/// An open file, for one thread.
pub(crate) struct PointsReader {
    path: std::path::PathBuf,
    file: File,
    metadata: ArrowReaderMetadata,
}

impl PointsReader {
    /// The row groups that may have some of `selection`.
    pub fn groups(&self, selection: &Selection) -> Vec<usize> {
        let may_have = |group: &RowGroupMetaData| {
            let series = group.column(2).statistics().and_then(|statistics| {
                let id = |bytes: Option<&[u8]>| Some(i32::from_le_bytes(bytes?.try_into().ok()?));
                Some([
                    id(statistics.min_bytes_opt())?,
                    id(statistics.max_bytes_opt())?,
                ])
            });
            metrics_of(group).is_none_or(|metrics| selection.has_metric_within(metrics))
                && series.is_none_or(|ids| selection.has_series_within(ids))
        };
        let groups = self.metadata.metadata().row_groups().iter().enumerate();
        groups
            .filter(|(_, group)| may_have(group))
            .map(|(number, _)| number)
            .collect()
    }

    /// The batches of one row group, as they would be in memory. Times are decoded only for the chosen series, and
    /// values only for the chosen times.
    pub fn read(
        &self,
        group: usize,
        selection: Option<Arc<Selection>>,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let (path, schema) = (self.path.clone(), self.metadata.parquet_schema());
        let file = at("read", &path, self.file.try_clone())?;
        let mut builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(file, self.metadata.clone())
                .with_row_groups(vec![group])
                .with_projection(ProjectionMask::leaves(schema, 2..6))
                .with_batch_size(BATCH_ROWS);
        if let Some(selection) = selection {
            let chosen = selection.clone();
            let by_series = ArrowPredicateFn::new(
                ProjectionMask::leaves(schema, [2]),
                move |batch: RecordBatch| {
                    Ok(BooleanArray::from_unary(
                        batch.column(0).as_primitive::<Int32Type>(),
                        |id| chosen.has(id),
                    ))
                },
            );
            let by_time = ArrowPredicateFn::new(
                ProjectionMask::leaves(schema, 2..4),
                move |batch: RecordBatch| {
                    let (series, times) = keys_of(&batch);
                    let kept: Vec<bool> = series
                        .iter()
                        .zip(times)
                        .map(|(&id, &time)| selection.keeps(id, time))
                        .collect();
                    Ok(kept.into())
                },
            );
            builder = builder
                .with_row_filter(RowFilter::new(vec![Box::new(by_series), Box::new(by_time)]));
        }
        let batches = at("read", &path, builder.build())?;
        Ok(batches.map(move |batch| Ok(in_memory(&at("read", &path, batch)?))))
    }
}
