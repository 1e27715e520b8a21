//! The [samples](crate::sample) of a table in memory. They last until `INSERT` has added a quarter to its rows.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::compute::{concat, take};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use manylane_common::encoding::decode;
use manylane_common::lock;

use crate::sample::{ColumnSample, SAMPLE_ROWS, SampleWindow, sampled_rows};

#[derive(Debug, Default)]
pub(super) struct TableSamples {
    /// They are taken from so many first rows.
    rows: usize,
    columns: Mutex<HashMap<usize, Arc<ColumnSample>>>,
}

impl TableSamples {
    /// Notes that the table has grown to so many `rows`.
    pub(super) fn grow(self: &mut Arc<Self>, rows: usize) {
        if rows > self.rows + self.rows / 4 {
            *self = Arc::new(Self {
                rows,
                ..Self::default()
            });
        }
    }

    /// The sample of the column at `index` of `batches`, which stands for the type `ty`.
    pub(super) fn column(
        &self,
        batches: &[RecordBatch],
        index: usize,
        ty: &DataType,
    ) -> Result<Arc<ColumnSample>> {
        if let Some(known) = lock(&self.columns).get(&index) {
            return Ok(known.clone());
        }
        let wanted = Vec::from_iter(sampled_rows(0..self.rows, SAMPLE_ROWS));
        let (mut first, mut rest, mut parts) = (0, &wanted[..], Vec::new());
        for batch in batches {
            let own;
            (own, rest) =
                rest.split_at(rest.partition_point(|&row| row < first + batch.num_rows()));
            if !own.is_empty() {
                let rows =
                    UInt32Array::from_iter_values(own.iter().map(|row| (row - first) as u32));
                parts.push(decode(&take(batch.column(index), &rows, None)?, ty)?);
            }
            first += batch.num_rows();
        }
        let values = concat(&Vec::from_iter(parts.iter().map(AsRef::as_ref)))?;
        let window = SampleWindow {
            rows: self.rows,
            sampled: wanted.len(),
        };
        let sample = Arc::new(ColumnSample::new(&values, vec![window])?);
        lock(&self.columns).insert(index, sample.clone());
        Ok(sample)
    }
}
