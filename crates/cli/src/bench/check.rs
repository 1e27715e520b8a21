//! Compares two answers in bounded memory, by default whatever the order of their rows.
//!
//! Rows fall into buckets by a hash of all that must match exactly. Floats may differ in their last
//! bits and so cannot be hashed: each bucket compares sums of them instead.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::row::{RowConverter, SortField};

/// How far floats may differ, relative to their size. `--verify` allows the same.
pub const TOLERANCE_F64: f64 = 1e-9;
/// The same, where any step of the query holds a `REAL`.
pub const TOLERANCE_F32: f64 = 1e-5;
/// Added to each float's size, so that a value that cancels to about zero has some tolerance too.
const LEAST_SIZE: f64 = 1e-3;

const BUCKETS: u64 = 1 << 14;

/// What is remembered of an answer.
#[derive(Clone, Debug, Default)]
pub struct Digest {
    /// Whether each row's position must match too.
    is_ordered: bool,
    rows: u64,
    buckets: BTreeMap<u64, Bucket>,
}

#[derive(Clone, Debug, Default)]
struct Bucket {
    /// The wrapping sum of its rows' hashes.
    exact: u64,
    /// For each column of floats, the sum of its values and that of their products with the next
    /// column's. The second finds errors that cancel, and values that have moved to another row.
    sums: Vec<[Sum; 2]>,
}

/// A compensated sum, whose error does not grow with the number of terms.
#[derive(Clone, Copy, Debug, Default)]
struct Sum {
    total: f64,
    lost: f64,
    size: f64,
}

impl Digest {
    pub fn new(is_ordered: bool) -> Self {
        Self {
            is_ordered,
            ..Self::default()
        }
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<(), ArrowError> {
        let (floats, others): (Vec<ArrayRef>, Vec<ArrayRef>) =
            (batch.columns().iter().cloned()).partition(|column| column.data_type().is_floating());
        let widen = |column: &ArrayRef| {
            cast(column, &DataType::Float64).map(|wide| wide.as_primitive::<Float64Type>().clone())
        };
        let floats: Vec<Float64Array> = floats.iter().map(widen).collect::<Result<_, _>>()?;
        let fields = (others.iter()).map(|column| SortField::new(column.data_type().clone()));
        let encoded = match others.is_empty() {
            true => None,
            false => Some(RowConverter::new(fields.collect())?.convert_columns(&others)?),
        };
        let mut values = vec![0.0; floats.len()];
        for row in 0..batch.num_rows() {
            let mut hasher = DefaultHasher::new();
            (self.is_ordered.then_some(self.rows + row as u64)).hash(&mut hasher);
            (encoded.as_ref().map(|encoded| encoded.row(row))).hash(&mut hasher);
            for (column, value) in floats.iter().zip(&mut values) {
                let kind;
                (kind, *value) = split(column, row);
                kind.hash(&mut hasher);
            }
            self.add_row(hasher.finish(), &values);
        }
        self.rows += batch.num_rows() as u64;
        Ok(())
    }

    fn add_row(&mut self, hash: u64, values: &[f64]) {
        let bucket = self.buckets.entry(hash % BUCKETS).or_default();
        bucket.exact = bucket.exact.wrapping_add(hash);
        bucket.sums.resize(values.len(), Default::default());
        // From 1 to 2. It ties the floats to their row's keys among the others of the bucket.
        let weight = 1.0 + (hash >> 32) as f64 / 2f64.powi(32);
        let size = |value: f64| value.abs() + LEAST_SIZE;
        let pairs = values.iter().zip(values.iter().cycle().skip(1));
        for ([plain, product], (&value, &next)) in bucket.sums.iter_mut().zip(pairs) {
            plain.add(weight * value, weight * size(value));
            product.add(value * next, 2.0 * size(value) * size(next));
        }
    }

    /// How this answer differs from `expected`, if it does.
    pub fn difference(&self, expected: &Self, tolerance: f64) -> Option<String> {
        let exact = |(&index, bucket): (&u64, &Bucket)| (index, bucket.exact);
        if self.rows != expected.rows {
            return expected.difference_in_count(self.rows);
        }
        if !(self.buckets.iter().map(exact)).eq(expected.buckets.iter().map(exact)) {
            return Some("its values differ from unfused DataFusion's".to_owned());
        }
        let is_close = (self.sums().zip(expected.sums()))
            .all(|(ours, theirs)| ours.is_close(theirs, tolerance));
        (!is_close).then(|| {
            format!(
                "its floats differ from unfused DataFusion's by more than {tolerance:e} of their size"
            )
        })
    }

    /// How an answer of which only the number of `rows` is known differs from this one.
    pub fn difference_in_count(&self, rows: u64) -> Option<String> {
        (rows != self.rows).then(|| {
            format!(
                "it has {rows} rows, and unfused DataFusion's has {}",
                self.rows
            )
        })
    }

    fn sums(&self) -> impl Iterator<Item = &Sum> {
        (self.buckets.values()).flat_map(|bucket| bucket.sums.iter().flatten())
    }
}

/// What must match exactly about a float, and the part of it that may be summed.
fn split(column: &Float64Array, row: usize) -> (u8, f64) {
    match column.value(row) {
        _ if column.is_null(row) => (0, 0.0),
        f64::INFINITY => (1, 0.0),
        f64::NEG_INFINITY => (2, 0.0),
        value if value.is_nan() => (3, 0.0),
        // Products of larger values would overflow. This is continuous, and keeps their order.
        value if value.abs() > 1e100 => (
            4,
            (1e100 * (1.0 + (value.abs() / 1e100).ln())).copysign(value),
        ),
        value => (4, value),
    }
}

impl Sum {
    fn add(&mut self, term: f64, size: f64) {
        let term = term - self.lost;
        let total = self.total + term;
        self.lost = (total - self.total) - term;
        self.total = total;
        self.size += size;
    }

    fn is_close(&self, other: &Self, tolerance: f64) -> bool {
        (self.total - other.total).abs() <= tolerance * self.size.min(other.size)
    }
}
