//! Points in memory, as the columns that kernels read.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{
    Array, AsArray, BooleanBufferBuilder, Float64Array, Int16Array, Int32Array, Int64Array,
    RecordBatch,
};
use datafusion::arrow::buffer::{NullBuffer, ScalarBuffer};
use datafusion::arrow::datatypes::{
    DataType, Field, Float64Type, Int16Type, Int32Type, Int64Type, Schema, SchemaRef,
};
use manylane::Piece;

use crate::Value;
use crate::point::PointRow;

/// The engine's own size of a batch.
pub(crate) const BATCH_ROWS: usize = 32_768;

/// `rest` is NULL for a float; see [`Value::split`].
pub(crate) static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
    Arc::new(Schema::new(vec![
        Field::new("series", DataType::Int32, false),
        Field::new("time", DataType::Int64, false),
        Field::new("value", DataType::Float64, false),
        Field::new("rest", DataType::Int16, true),
    ]))
});

/// The rests that nearly all batches share.
static ZEROS: LazyLock<ScalarBuffer<i16>> = LazyLock::new(|| vec![0; BATCH_ROWS].into());

/// Columns that can grow.
#[derive(Clone, Debug, Default)]
pub(crate) struct PointColumns {
    pub series: Vec<i32>,
    pub times: Vec<i64>,
    values: Vec<f64>,
    /// With [`FLOAT`] for NULL.
    rests: Vec<i16>,
}

const FLOAT: i16 = i16::MIN;

impl PointColumns {
    pub fn with_capacity(rows: usize) -> Self {
        Self {
            series: Vec::with_capacity(rows),
            times: Vec::with_capacity(rows),
            values: Vec::with_capacity(rows),
            rests: Vec::with_capacity(rows),
        }
    }

    pub fn len(&self) -> usize {
        self.series.len()
    }

    pub fn push(&mut self, row: PointRow) {
        let (value, rest) = row.value.split();
        self.series.push(row.series);
        self.times.push(row.time);
        self.values.push(value);
        self.rests.push(rest.unwrap_or(FLOAT));
    }

    pub fn extend(&mut self, from: &PointsView<'_>, rows: Range<usize>) {
        self.series.extend_from_slice(&from.series[rows.clone()]);
        self.times.extend_from_slice(&from.times[rows.clone()]);
        self.values.extend_from_slice(&from.values[rows.clone()]);
        self.rests
            .extend(rows.map(|row| from.rest(row).unwrap_or(FLOAT)));
    }

    pub fn finish(mut self) -> RecordBatch {
        let (len, mut are_integers) = (self.len(), BooleanBufferBuilder::new(self.len()));
        for rest in &mut self.rests {
            are_integers.append(*rest != FLOAT);
            *rest = if *rest == FLOAT { 0 } else { *rest };
        }
        let nulls =
            Some(NullBuffer::new(are_integers.finish())).filter(|nulls| nulls.null_count() > 0);
        let rests = match len <= BATCH_ROWS && self.rests.iter().all(|&rest| rest == 0) {
            true => ZEROS.slice(0, len),
            false => self.rests.into(),
        };
        let columns = vec![
            Arc::new(Int32Array::from(self.series)) as _,
            Arc::new(Int64Array::from(self.times)) as _,
            Arc::new(Float64Array::from(self.values)) as _,
            Arc::new(Int16Array::new(rests, nulls)) as _,
        ];
        RecordBatch::try_new(SCHEMA.clone(), columns)
            .expect("the columns are those of the schema, and equally long")
    }
}

/// The columns of a batch of [`SCHEMA`].
pub(crate) struct PointsView<'a> {
    pub series: &'a [i32],
    pub times: &'a [i64],
    values: &'a [f64],
    rests: &'a Int16Array,
}

impl<'a> PointsView<'a> {
    pub fn of(batch: &'a RecordBatch) -> Self {
        Self {
            series: batch.column(0).as_primitive::<Int32Type>().values(),
            times: batch.column(1).as_primitive::<Int64Type>().values(),
            values: batch.column(2).as_primitive::<Float64Type>().values(),
            rests: batch.column(3).as_primitive::<Int16Type>(),
        }
    }

    fn rest(&self, row: usize) -> Option<i16> {
        self.rests.is_valid(row).then(|| self.rests.value(row))
    }

    pub fn rows(self) -> impl Iterator<Item = PointRow> {
        (0..self.series.len()).map(move |row| PointRow {
            series: self.series[row],
            time: self.times[row],
            value: Value::join(self.values[row], self.rest(row)),
        })
    }
}

/// `rows` in batches of [`SCHEMA`].
pub(crate) fn batches(rows: &[PointRow]) -> Vec<RecordBatch> {
    let batch = |rows: &[PointRow]| {
        let mut columns = PointColumns::with_capacity(rows.len());
        rows.iter().for_each(|&row| columns.push(row));
        columns.finish()
    };
    rows.chunks(BATCH_ROWS).map(batch).collect()
}

/// Points that never change, with what a scan must know to pass them by.
#[derive(Debug)]
pub(crate) struct PointBlock {
    pub piece: Piece,
    pub len: usize,
    /// The earliest time and the latest.
    pub times: [i64; 2],
    pub order: Option<BlockOrder>,
}

/// How a sealed block is sorted: by metric, series and time.
#[derive(Debug)]
pub(crate) struct BlockOrder {
    /// The first and the last.
    pub metrics: [Arc<str>; 2],
    /// For each batch, its series and the end of each one's rows.
    pub runs: Vec<Vec<(i32, u32)>>,
}

impl PointBlock {
    /// It has `metrics` if it is sorted.
    pub fn new(batches: Vec<RecordBatch>, metrics: Option<[Arc<str>; 2]>) -> Self {
        let piece = Piece::new(batches);
        let views = || piece.batches().iter().map(PointsView::of);
        let runs = |view: PointsView<'_>| {
            let runs = view.series.chunk_by(i32::eq).scan(0, |end, run| {
                *end += run.len() as u32;
                Some((run[0], *end))
            });
            runs.collect()
        };
        let widen = |[first, last]: [i64; 2], &time: &i64| [first.min(time), last.max(time)];
        Self {
            len: views().map(|view| view.series.len()).sum(),
            times: views()
                .flat_map(|view| view.times)
                .fold([i64::MAX, i64::MIN], widen),
            order: metrics.map(|metrics| BlockOrder {
                metrics,
                runs: views().map(runs).collect(),
            }),
            piece,
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = PointRow> {
        self.piece
            .batches()
            .iter()
            .flat_map(|batch| PointsView::of(batch).rows())
    }

    pub fn len_bytes(&self) -> usize {
        let runs = self
            .order
            .iter()
            .flat_map(|order| &order.runs)
            .map(|runs| size_of_val(&runs[..]));
        let columns = self.piece.batches().iter().map(|batch| {
            let is_shared = PointsView::of(batch).rests.values().as_ptr() == ZEROS.as_ptr();
            batch.get_array_memory_size() - usize::from(is_shared) * ZEROS.inner().capacity()
        });
        runs.chain(columns).sum()
    }
}
