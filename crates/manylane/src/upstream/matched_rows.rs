//! Looks a table's rows up among those that an `UPDATE` or a `DELETE` with a subquery has matched.
//!
//! The statement's condition and new values depend only on the columns that it reads. So those columns serve as a key,
//! although it need not be unique, and the table's rows keep their order.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BooleanArray, UInt64Array, new_empty_array};
use datafusion::arrow::compute::{CastOptions, cast_with_options, concat, is_not_null, take};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
    ident, lit,
};
use manylane_common::memory::hold;

/// What an entry of the index takes beside its key.
const ENTRY_BYTES: usize = 64;

/// The columns of the query of the rows that match: `true`, so that there is a key, then `keys`, then the new values.
#[derive(Clone, Debug)]
pub(super) struct Matching {
    /// The table's columns that the statement reads.
    pub keys: Vec<String>,
    /// Those that an `UPDATE` sets.
    pub assigned: Option<Vec<String>>,
}

impl Matching {
    /// Reads `matches`, and gives the assignments and the condition for a table of the columns `table`.
    pub async fn look_ups(
        &self,
        matches: SendableRecordBatchStream,
        table: &Schema,
        reservation: &MemoryReservation,
    ) -> Result<(Option<Vec<(String, Expr)>>, Expr)> {
        let batches = hold(matches, reservation).await?;
        // For the copies that are made here.
        reservation.try_grow(reservation.size())?;
        let count = batches.iter().map(|batch| batch.num_rows()).sum();
        let mut keys: Vec<ArrayRef> = vec![Arc::new(BooleanArray::from(vec![true; count]))];
        for (name, place) in self
            .keys
            .iter()
            .chain(self.assigned.iter().flatten())
            .zip(1..)
        {
            let ty = table.field_with_name(name)?.data_type();
            let parts: Vec<_> = batches.iter().map(|batch| &**batch.column(place)).collect();
            let strict = CastOptions {
                safe: false,
                ..Default::default()
            };
            keys.push(match parts.is_empty() {
                true => new_empty_array(ty),
                false => cast_with_options(&concat(&parts)?, ty, &strict)?,
            });
        }
        let values = keys.split_off(1 + self.keys.len());
        let converter = RowConverter::new(
            keys.iter()
                .map(|key| SortField::new(key.data_type().clone()))
                .collect(),
        )?;
        let rows = converter.convert_columns(&keys)?;
        reservation.try_grow(2 * rows.size() + count * ENTRY_BYTES)?;
        let places = rows.iter().map(|row| row.data().into()).zip(0..).collect();
        let index = Arc::new(Index { converter, places });
        let look_up = |values| {
            let signature = Signature::variadic_any(Volatility::Stable);
            let function = ScalarUDF::from(LookUp {
                index: index.clone(),
                values,
                signature,
            });
            function.call(
                [lit(true)]
                    .into_iter()
                    .chain(self.keys.iter().map(ident))
                    .collect(),
            )
        };
        let assignments = self.assigned.clone().map(|names| {
            let values = values.into_iter().map(|values| look_up(Some(values)));
            names.into_iter().zip(values).collect()
        });
        Ok((assignments, look_up(None)))
    }
}

#[derive(Debug)]
struct Index {
    converter: RowConverter,
    /// For each key, a match that has it.
    places: HashMap<Box<[u8]>, u64>,
}

/// Gives a key's new value, or without `values` whether it has matched.
#[derive(Debug)]
struct LookUp {
    index: Arc<Index>,
    values: Option<ArrayRef>,
    signature: Signature,
}

impl PartialEq for LookUp {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for LookUp {}

impl Hash for LookUp {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}

impl ScalarUDFImpl for LookUp {
    fn name(&self) -> &str {
        "matched_row"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok((self.values.as_ref()).map_or(DataType::Boolean, |values| values.data_type().clone()))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let keys = call.args.iter().map(|key| key.to_array(call.number_rows));
        let rows = self
            .index
            .converter
            .convert_columns(&keys.collect::<Result<Vec<_>>>()?)?;
        let places: UInt64Array = (rows.iter())
            .map(|row| self.index.places.get(row.data()).copied())
            .collect();
        Ok(ColumnarValue::Array(match &self.values {
            Some(values) => take(values, &places, None)?,
            None => Arc::new(is_not_null(&places)?),
        }))
    }
}
