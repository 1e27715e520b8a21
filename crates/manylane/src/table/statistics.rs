//! What DataFusion is told of a table, so that it builds each join on the smaller side.

use std::sync::OnceLock;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, Result};
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::Accumulator;

/// A table's rows, and the statistics of the columns that have been scanned since they changed.
#[derive(Debug, Default)]
pub(super) struct Contents {
    batches: Vec<RecordBatch>,
    columns: Vec<OnceLock<ColumnStatistics>>,
}

impl Contents {
    pub(super) fn batches(&self) -> &[RecordBatch] {
        &self.batches
    }

    pub(super) fn batches_mut(&mut self, schema: &SchemaRef) -> &mut Vec<RecordBatch> {
        self.columns = vec![OnceLock::new(); schema.fields().len()];
        &mut self.batches
    }

    pub(super) fn column(&self, index: usize, ty: &DataType) -> Result<ColumnStatistics> {
        if let Some(known) = self.columns[index].get() {
            return Ok(known.clone());
        }
        let arrays = || self.batches.iter().map(|batch| batch.column(index));
        let nulls = arrays().map(|array| array.logical_null_count()).sum();
        let mut column = ColumnStatistics::new_unknown().with_null_count(Precision::Exact(nulls));
        let dictionaries = arrays().filter_map(|array| array.as_any_dictionary_opt());
        if let Some(distinct) = dictionaries.map(|d| d.values().len()).max() {
            column.distinct_count = Precision::Inexact(distinct);
        } else if ty.is_integer() || *ty == DataType::Date32 {
            // As estimates, so that no query is answered from them.
            let (mut least, mut greatest) =
                (MinAccumulator::try_new(ty)?, MaxAccumulator::try_new(ty)?);
            for array in arrays().map(std::slice::from_ref) {
                least.update_batch(array)?;
                greatest.update_batch(array)?;
            }
            if let (Ok(least), Ok(greatest)) = (least.evaluate(), greatest.evaluate())
                && !least.is_null()
            {
                (column.min_value, column.max_value) =
                    (Precision::Inexact(least), Precision::Inexact(greatest));
            }
        }
        Ok(self.columns[index].get_or_init(|| column).clone())
    }
}
