//! Refuses a Parquet column of intervals that has months, as DuckDB and Spark may write it. Arrow's reader gives either an
//! interval's months or its days and time, and leaves out the rest without a word.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayData, IntervalYearMonthArray};
use datafusion::arrow::datatypes::{DataType, FieldRef, IntervalUnit, Schema};
use datafusion::common::{Result, exec_err};
use datafusion::datasource::physical_plan::ParquetFileReaderFactory;
use datafusion::parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use futures::TryStreamExt;
use manylane_common::scan::contain_future;
use object_store::ObjectMeta;

use super::ParquetFiles;
use super::types::map_leaves;

const MONTHS: DataType = DataType::Interval(IntervalUnit::YearMonth);

/// `field`, with the months of each interval in place of its days and time.
fn with_months(field: &FieldRef) -> FieldRef {
    map_leaves(field, &mut |ty| match ty {
        DataType::Interval(IntervalUnit::DayTime) => MONTHS,
        ty => ty.clone(),
    })
}

fn has_months(data: &ArrayData) -> bool {
    match *data.data_type() == MONTHS {
        true => (IntervalYearMonthArray::from(data.clone()).iter().flatten()).any(|n| n != 0),
        false => data.child_data().iter().any(has_months),
    }
}

impl ParquetFiles {
    /// Fails if one of the `columns` that a scan reads of `file` would lose months.
    pub(crate) async fn refuse_months(&self, file: &ObjectMeta, columns: &Schema) -> Result<()> {
        contain_future(find_months(self, file, columns)).await
    }
}

async fn find_months(files: &ParquetFiles, file: &ObjectMeta, columns: &Schema) -> Result<()> {
    for column in (columns.fields().iter()).filter(|field| with_months(field) != **field) {
        let mut reader: Box<dyn AsyncFileReader> =
            files.create_reader(0, file.clone().into(), None, &Default::default())?;
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let footer = ArrowReaderMetadata::load_async(&mut reader, options.clone()).await?;
        let Some((place, _)) = footer.schema().column_with_name(column.name()) else {
            continue;
        };
        let fields: Vec<_> = footer.schema().fields().iter().map(with_months).collect();
        let options = options.with_schema(Arc::new(Schema::new(fields)));
        let footer = ArrowReaderMetadata::try_new(footer.metadata().clone(), options)?;
        let only = ProjectionMask::roots(footer.parquet_schema(), [place]);
        let builder = ParquetRecordBatchStreamBuilder::new_with_metadata(reader, footer);
        let mut batches = builder.with_projection(only).build()?;
        while let Some(batch) = batches.try_next().await? {
            if has_months(&batch.column(0).to_data()) {
                return exec_err!(
                    "the column {} is of intervals that have months; leave it out, or write it as text",
                    column.name()
                );
            }
        }
    }
    Ok(())
}
