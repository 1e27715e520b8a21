//! The state of a whole table's aggregate in one partition.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use manylane_common::batch::record_batch;
use manylane_kernel::{Reduction, Scalar};
use manylane_lower::TotalColumn;

use crate::batch::arrays::word_array;

/// Each column so far, or `None` for NULL.
#[derive(Default)]
pub(crate) struct Totals(Vec<Option<Scalar>>);

impl Totals {
    pub(crate) fn add(
        &mut self,
        totals: &[TotalColumn],
        reductions: &[Reduction],
        results: &[Scalar],
    ) {
        self.0.resize(totals.len(), None);
        for (&TotalColumn { value, rows }, total) in totals.iter().zip(&mut self.0) {
            if rows.is_none_or(|rows| results[rows].bits() > 0) {
                let (op, next) = (reductions[value].op, results[value]);
                *total = Some(total.map_or(next, |total| op.merge(total, next)));
            }
        }
    }

    /// Without any run there is no row, which the final stage takes for a state of no rows.
    pub(crate) fn batch(&self, schema: &SchemaRef) -> Result<Option<RecordBatch>> {
        let columns = schema.fields().iter().zip(&self.0).map(|(field, total)| {
            let nulls = total.is_none().then(|| NullBuffer::new_null(1));
            word_array(
                field.data_type(),
                [total.map_or(0, Scalar::bits)].into_iter(),
                nulls,
            )
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        (!columns.is_empty())
            .then(|| record_batch(schema, columns, 1))
            .transpose()
    }
}
