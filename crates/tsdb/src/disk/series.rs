//! The Parquet file that lists the series.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{
    ArrayRef, AsArray, Int32Array, RecordBatch, StringViewArray, TimestampMillisecondArray,
};
use datafusion::arrow::datatypes::{
    DataType, Field, Int32Type, Schema, SchemaRef, TimeUnit, TimestampMillisecondType,
};
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use super::points::properties;
use super::{StoreFolder, StoredFile};
use crate::block::BATCH_ROWS;
use crate::point::tags_json;
use crate::{Result, Series, at};

pub(super) const ZONE: &str = "+00:00";

pub(super) fn time_field(name: &str) -> Field {
    Field::new(
        name,
        DataType::Timestamp(TimeUnit::Millisecond, Some(ZONE.into())),
        false,
    )
}

/// The columns of the file, and of `tsdb.series`.
pub(crate) static SERIES: LazyLock<SchemaRef> = LazyLock::new(|| {
    Arc::new(Schema::new(vec![
        Field::new("metric", DataType::Utf8View, false),
        Field::new("tags", DataType::Utf8View, false),
        Field::new("series", DataType::Int32, false),
        time_field("earliest"),
        time_field("latest"),
    ]))
});

pub(crate) fn series_batch(series: &[Series]) -> RecordBatch {
    let times = |time: fn(&Series) -> i64| {
        Arc::new(
            TimestampMillisecondArray::from_iter_values(series.iter().map(time))
                .with_timezone(ZONE),
        )
    };
    let columns: Vec<ArrayRef> = vec![
        Arc::new(StringViewArray::from_iter_values(
            series.iter().map(Series::metric),
        )),
        Arc::new(StringViewArray::from_iter_values(
            series.iter().map(|series| tags_json(&series.key)),
        )),
        Arc::new(Int32Array::from_iter_values(
            series.iter().map(|series| series.id),
        )),
        times(|series| series.first),
        times(|series| series.last),
    ];
    RecordBatch::try_new(SERIES.clone(), columns)
        .expect("the columns are those of the schema, and equally long")
}

/// Stages the file of the seal that ends before the log `number`.
pub(crate) fn write_series(
    folder: &StoreFolder,
    number: u64,
    series: &[Series],
) -> Result<StoredFile> {
    folder.stage(&format!("series.{number}.parquet"), |file| {
        let mut writer = ArrowWriter::try_new(file, SERIES.clone(), Some(properties().build()))?;
        series
            .chunks(BATCH_ROWS)
            .try_for_each(|series| writer.write(&series_batch(series)))?;
        writer.close().map(drop)
    })
}

pub(crate) fn read_series(folder: &StoreFolder, file: &StoredFile) -> Result<Vec<Series>> {
    let (path, mut all) = (folder.path(&file.name), Vec::new());
    let file = at("read", &path, File::open(&path))?;
    for batch in at(
        "read",
        &path,
        ParquetRecordBatchReader::try_new(file, BATCH_ROWS),
    )? {
        let batch = at("read", &path, batch)?;
        let time = |column: usize, row| {
            batch
                .column(column)
                .as_primitive::<TimestampMillisecondType>()
                .value(row)
        };
        for row in 0..batch.num_rows() {
            let mut key = batch.column(0).as_string_view().value(row).to_owned();
            let tags: BTreeMap<&str, &str> = at(
                "read",
                &path,
                serde_json::from_str(batch.column(1).as_string_view().value(row)),
            )?;
            tags.iter()
                .for_each(|(name, value)| key.extend([" ", name, "=", value]));
            all.push(Series {
                id: batch.column(2).as_primitive::<Int32Type>().value(row),
                key: key.into(),
                first: time(3, row),
                last: time(4, row),
            });
        }
    }
    Ok(all)
}
