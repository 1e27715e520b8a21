//! The state of a whole table's aggregate in one partition.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::Result;
use manylane_common::batch::record_batch;
use manylane_functions::number::sum_overflow;
use manylane_kernel::{ReduceOp, Reduction, Scalar};
use manylane_lower::TotalColumn;

use crate::batch::arrays::{decimal_array, word_array};

/// Each column so far, or `None` for NULL.
#[derive(Default)]
pub(crate) struct Totals(Vec<Option<Total>>);

#[derive(Clone, Copy)]
enum Total {
    /// A count, or a sum of integers.
    Exact(i128),
    Other(Scalar),
}

impl Totals {
    /// Adds the `results` of a run, which has fewer than 2³² rows.
    pub(crate) fn add(
        &mut self,
        totals: &[TotalColumn],
        reductions: &[Reduction],
        results: &[Scalar],
    ) {
        self.0.resize(totals.len(), None);
        for (&TotalColumn { value, rows, upper }, total) in totals.iter().zip(&mut self.0) {
            if rows.is_some_and(|rows| results[rows].bits() == 0) {
                continue;
            }
            let (op, next) = (reductions[value].op, results[value]);
            // The lower halves of the terms add up to less than 2⁶⁴, so the wrapped sum tells their sum.
            let exact = upper.map_or(next.as_int(), |upper| {
                let upper = results[upper].as_int() << 32;
                upper + i128::from(next.bits().wrapping_sub(upper as u64))
            });
            *total = Some(match *total {
                Some(Total::Exact(sum)) => Total::Exact(sum + exact),
                Some(Total::Other(total)) => Total::Other(op.merge(total, next)),
                None if op == ReduceOp::Sum && next.ty().is_integer() => Total::Exact(exact),
                None => Total::Other(next),
            });
        }
    }

    /// Without any run there is no row, which the final stage takes for a state of no rows.
    pub(crate) fn batch(&self, schema: &SchemaRef) -> Result<Option<RecordBatch>> {
        let columns = schema.fields().iter().zip(&self.0).map(|(field, total)| {
            let (ty, nulls) = (
                field.data_type(),
                total.is_none().then(|| NullBuffer::new_null(1)),
            );
            let word = match (total.unwrap_or(Total::Exact(0)), ty) {
                (Total::Exact(sum), DataType::Decimal128(..)) => {
                    return Ok(decimal_array(ty, [sum].into_iter(), nulls));
                }
                (Total::Exact(sum), _) => i64::try_from(sum).map_err(|_| sum_overflow(ty))? as u64,
                (Total::Other(total), _) => total.bits(),
            };
            word_array(ty, [word].into_iter(), nulls)
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        (!columns.is_empty())
            .then(|| record_batch(schema, columns, 1))
            .transpose()
    }
}
