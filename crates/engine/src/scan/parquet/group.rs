//! The batches of one row group, by late materialisation.
//!
//! Each test's columns are decoded for the rows that the tests before it have kept, and the other columns last. Picking rows
//! costs more for each than decoding all does. So the rows are narrowed only once the tests together keep few enough.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array, new_null_array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::utils::collect_columns;
use manylane_common::ExprRef;
use manylane_common::batch::record_batch;
use manylane_common::encoding::decode;
use manylane_common::types::is_text;

use super::columns::GroupColumns;
use super::file::{OpenFile, Output};
use super::filter::ScanFilter;
use super::pruning::GroupRows;
use crate::batch::encoded;

/// Rows are narrowed to at most one in so many: of numbers or by a slow test, and otherwise.
const ROWS_PER_NUMBER: usize = 6;
const ROWS_PER_STRING: usize = 2;

pub(super) struct GroupReader {
    rows: GroupRows,
    /// All that `rows` had at first.
    ranges: Vec<Range<usize>>,
    columns: GroupColumns,
    has_started: bool,
}

/// A batch that is being decoded.
struct PartialBatch {
    rows: Range<usize>,
    /// Counted from the start of `rows`. Absent while all are.
    kept: Option<UInt32Array>,
    /// The columns that have been decoded, for the kept rows.
    arrays: Vec<Option<ArrayRef>>,
}

impl PartialBatch {
    fn len(&self) -> usize {
        self.kept.as_ref().map_or(self.rows.len(), UInt32Array::len)
    }

    async fn decode(&mut self, column: usize, columns: &mut GroupColumns) -> Result<ArrayRef> {
        let array = match self.arrays[column].take() {
            Some(array) => array,
            None => {
                columns
                    .read(column, self.rows.clone(), self.kept.as_ref())
                    .await?
            }
        };
        Ok(self.arrays[column].insert(array).clone())
    }

    fn narrow(&mut self, passes: &BooleanBuffer, count: usize) -> Result<()> {
        let mut places = Vec::with_capacity(count);
        places.extend(passes.set_indices_u32());
        let places = UInt32Array::from(places);
        for array in self.arrays.iter_mut().flatten() {
            *array = take(array, &places, None)?;
        }
        self.kept = Some(match &self.kept {
            Some(kept) => places.unary(|place| kept.value(place as usize)),
            None => places,
        });
        Ok(())
    }
}

impl GroupReader {
    pub(super) fn new(rows: GroupRows) -> Self {
        Self {
            ranges: rows.ranges.iter().cloned().collect(),
            columns: GroupColumns::new(rows.file.clone(), rows.group),
            rows,
            has_started: false,
        }
    }

    pub(super) fn file(&self) -> &Arc<OpenFile> {
        &self.rows.file
    }

    /// What passes of the next rows, up to `most_rows` of them. That may be none.
    pub(super) async fn next(
        &mut self,
        filter: &mut ScanFilter,
        most_rows: usize,
    ) -> Result<Option<RecordBatch>> {
        let file = self.file().clone();
        let is_first = !std::mem::replace(&mut self.has_started, true);
        let rows = self.rows.take_range(most_rows);
        let Some(rows) = rows.filter(|_| !(is_first && self.rows.are_ruled_out())) else {
            return Ok(None);
        };
        let row_bytes = |column| {
            let chunk = self
                .columns
                .place(column)
                .map(|it| (it.chunk().uncompressed_size(), it.chunk().num_values()));
            chunk.map_or(1e9, |(len_bytes, rows)| {
                len_bytes as f64 / rows.max(1) as f64
            })
        };
        filter.update(&file, row_bytes)?;
        let tested = filter.tests.iter().flat_map(|test| test.columns.clone());
        self.columns.open(tested.collect(), &self.ranges).await?;
        if is_first && self.dictionaries_reject_all(filter)? {
            file.metrics
                .pushdown_rows_pruned
                .add(rows.len() + self.rows.len());
            return Ok(None);
        }
        let mut batch = PartialBatch {
            rows,
            kept: None,
            arrays: vec![None; file.columns.len()],
        };
        self.apply(filter, &mut batch).await?;
        file.metrics
            .pushdown_rows_pruned
            .add(batch.rows.len() - batch.len());
        if batch.len() == 0 {
            return encoded::batch(Vec::new(), 0).map(Some);
        }
        self.columns
            .open((0..file.columns.len()).collect(), &self.ranges)
            .await?;
        let mut arrays = Vec::new();
        for column in 0..file.columns.len() {
            arrays.push(batch.decode(column, &mut self.columns).await?);
        }
        let outputs =
            file.outputs.iter().zip(file.scan.schema.fields()).map(
                |(output, field)| match output {
                    Output::Read(column) => Ok(arrays[*column].clone()),
                    Output::Computed(expr) => decode(
                        &compute(expr, &file.read_schema, &arrays, batch.len())?,
                        field.data_type(),
                    ),
                },
            );
        encoded::batch(outputs.collect::<Result<_>>()?, batch.len()).map(Some)
    }

    fn dictionaries_reject_all(&mut self, filter: &mut ScanFilter) -> Result<bool> {
        // Only for the cheapest column, since the tests before another may leave no rows to unpack its dictionary for.
        let cheapest = filter.tests.first().map(|test| test.columns[0]);
        for test in
            (filter.tests.iter_mut()).filter(|it| it.is_lookup && Some(it.columns[0]) == cheapest)
        {
            if let Some(entries) = self.columns.whole_dictionary(test.columns[0])?
                && test.rejects_all(&entries)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn apply(&mut self, filter: &mut ScanFilter, batch: &mut PartialBatch) -> Result<()> {
        let fields = self.rows.file.read_schema.fields().clone();
        let has_strings = fields
            .iter()
            .any(|it| is_text(it.data_type()) || it.data_type().is_nested());
        // The rows that pass the tests since the last narrowing, and those tests that have dropped some.
        let (mut passing, mut unpaid) = (None::<BooleanBuffer>, Vec::<usize>::new());
        let mut count = batch.len();
        for index in 0..filter.tests.len() {
            let test = &mut filter.tests[index];
            if count == 0 || test.backoff.sits_out() {
                continue;
            }
            for &column in &test.columns {
                batch.decode(column, &mut self.columns).await?;
            }
            let own = test.condition.passes(batch.len(), &|column| {
                batch.arrays[column].clone().expect("it is decoded")
            })?;
            test.passing_share =
                (test.passing_share + own.count_set_bits() as f64 / own.len() as f64) / 2.0;
            let passes = passing
                .take()
                .map_or(own.clone(), |earlier| &earlier & &own);
            let before = std::mem::replace(&mut count, passes.count_set_bits());
            match count <= before - before / 8 {
                true => unpaid.push(index),
                false => test.backoff.has_paid(false),
            }
            let rows_per_kept = if has_strings && !test.is_slow {
                ROWS_PER_STRING
            } else {
                ROWS_PER_NUMBER
            };
            if count <= batch.len() / rows_per_kept {
                batch.narrow(&passes, count)?;
                unpaid
                    .drain(..)
                    .for_each(|index| filter.tests[index].backoff.has_paid(true));
            } else {
                passing = Some(passes);
            }
        }
        unpaid
            .into_iter()
            .for_each(|index| filter.tests[index].backoff.has_paid(false));
        Ok(())
    }
}

/// `expr` on `arrays`, which stand for the columns of `schema`. Only those that it reads are decoded.
fn compute(expr: &ExprRef, schema: &Schema, arrays: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
    let mut columns = vec![new_null_array(&DataType::Null, rows); arrays.len()];
    for index in collect_columns(expr).iter().map(|column| column.index()) {
        columns[index] = decode(&arrays[index], schema.field(index).data_type())?;
    }
    let fields = schema.fields().iter().zip(&columns).map(|(field, column)| {
        match field.data_type() == column.data_type() {
            true => field.clone(),
            false => Arc::new(
                field
                    .as_ref()
                    .clone()
                    .with_data_type(DataType::Null)
                    .with_nullable(true),
            ),
        }
    });
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    expr.evaluate(&record_batch(&schema, columns, rows)?)?
        .into_array(rows)
}
