//! What is known of the rows of one scan: its statistics, its sample, and which sampled rows pass its filters.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, downcast_primitive_array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::ArrowNativeType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{ScalarValue, Statistics};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use manylane_common::batch::record_batch;
use manylane_common::{ExprRef, Plan};
use manylane_lower::{Fallibility, fallibility, is_derived};

use crate::optimizer::isolate::obstacle;
use crate::plan::map_columns;
use crate::sample::ColumnSample;
use crate::scan::parquet::sample::ParquetSampler;
use crate::scan::series::Series;
use crate::table::scan::TableScan;

/// The rows of a source that says nothing of them.
const UNKNOWN_ROWS: f64 = 1000.0;

/// With more passing rows of a sample, a filter is taken to have little to do with a column.
const MAX_COUNTED_ROWS: usize = 1024;

/// The integers, dates or timestamps from one to another, with both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Span {
    pub least: f64,
    pub greatest: f64,
}

impl Span {
    pub(super) fn len(self) -> f64 {
        (self.greatest - self.least + 1.0).max(0.0)
    }

    pub(super) fn intersect(self, other: Self) -> Self {
        Self {
            least: self.least.max(other.least),
            greatest: self.greatest.min(other.greatest),
        }
    }
}

/// The integer that stands for `value`, if its type is counted in whole steps.
pub(super) fn steps(value: &ScalarValue) -> Option<f64> {
    use ScalarValue as S;
    Some(match *value {
        S::Int8(value) => value?.into(),
        S::Int16(value) => value?.into(),
        S::Int32(value) | S::Date32(value) => value?.into(),
        S::UInt8(value) => value?.into(),
        S::UInt16(value) => value?.into(),
        S::UInt32(value) => value?.into(),
        S::UInt64(value) => value? as f64,
        S::Int64(value) | S::TimestampSecond(value, _) | S::TimestampMillisecond(value, _) => {
            value? as f64
        }
        S::TimestampMicrosecond(value, _) | S::TimestampNanosecond(value, _) => value? as f64,
        _ => return None,
    })
}

/// Those of `values` in `rows`, where they are integers.
fn integers(values: &dyn Array, rows: impl Iterator<Item = usize>) -> Vec<Option<i64>> {
    downcast_primitive_array!(
        values => rows.map(|row| values.value(row).to_i64().filter(|_| values.is_valid(row))).collect(),
        _ => rows.map(|_| None).collect()
    )
}

/// A leaf of a plan.
pub(super) struct BaseTable {
    scan: Plan,
    pub rows: f64,
    statistics: Arc<Statistics>,
    sampler: OnceCell<Option<ParquetSampler>>,
    samples: Vec<OnceCell<Option<Arc<ColumnSample>>>>,
}

impl BaseTable {
    pub(super) fn new(scan: &Plan) -> Self {
        // DataFusion has no statistics for a series.
        let series_rows = Series::of(scan).map(|series| series.rows as f64);
        let statistics = StatisticsContext::new().compute(scan.as_ref(), &StatisticsArgs::new());
        let statistics =
            statistics.unwrap_or_else(|_| Arc::new(Statistics::new_unknown(&scan.schema())));
        Self {
            scan: scan.clone(),
            rows: (statistics.num_rows.get_value())
                .map_or(series_rows.unwrap_or(UNKNOWN_ROWS), |&rows| rows as f64),
            statistics,
            sampler: OnceCell::new(),
            samples: vec![OnceCell::new(); scan.schema().fields().len()],
        }
    }

    fn sample(&self, column: usize) -> Option<&ColumnSample> {
        let take = || match TableScan::of(&self.scan) {
            Some(table) => table.sample(column),
            None => (self
                .sampler
                .get_or_init(|| ParquetSampler::of(&self.scan))
                .as_ref())?
            .column(column),
        };
        self.samples[column].get_or_init(take).as_deref()
    }

    pub(super) fn span(&self, column: usize) -> Option<Span> {
        let known = self.statistics.column_statistics.get(column)?;
        Some(Span {
            least: steps(known.min_value.get_value()?)?,
            greatest: steps(known.max_value.get_value()?)?,
        })
    }

    pub(super) fn null_share(&self, column: usize) -> f64 {
        let nulls = (self.statistics.column_statistics.get(column))
            .and_then(|it| it.null_count.get_value());
        nulls.map_or(0.0, |&nulls| (nulls as f64 / self.rows.max(1.0)).min(1.0))
    }

    /// The distinct combinations of `columns`. A column of which nothing is known is taken for a key.
    pub(super) fn distinct(&self, columns: &[usize]) -> f64 {
        let bound = |&column: &usize| {
            let stated = (self.statistics.column_statistics.get(column))
                .and_then(|it| it.distinct_count.get_value());
            let stated = stated.map(|&count| count as f64);
            (stated.or(self.span(column).map(Span::len))).unwrap_or(self.rows)
        };
        let most = match columns {
            [only] => bound(only),
            _ => columns.iter().map(|&one| self.distinct(&[one])).product(),
        };
        let samples: Option<Vec<_>> = columns.iter().map(|&column| self.sample(column)).collect();
        let counted = samples.map_or(most, |all| ColumnSample::distinct(&all, self.rows));
        counted.min(most).min(self.rows).max(1.0)
    }

    pub(super) fn is_clustered(&self, column: usize) -> bool {
        self.sample(column)
            .is_some_and(|it| it.is_clustered(self.rows))
    }

    /// The rows of the sample for which `condition` holds. `origin` gives the table's column for each of its own.
    /// A function that has no kernel form may be a user's, and is not called.
    pub(super) fn test(
        &self,
        condition: &ExprRef,
        origin: impl Fn(usize) -> usize,
    ) -> Option<BooleanBuffer> {
        let read = Vec::from_iter(collect_columns(condition).iter().map(Column::index));
        let columns = Vec::from_iter(read.iter().map(|&own| origin(own)));
        let condition = map_columns(condition, |own| {
            let place = read.iter().position(|&it| it == own.index()).unwrap_or(0);
            Arc::new(Column::new(own.name(), place))
        });
        let schema = Arc::new(self.scan.schema().project(&columns).ok()?);
        let may_be_foreign = |part: &ExprRef| {
            Ok(is_derived(part, &schema) && fallibility(part, &schema) == Fallibility::Fails)
        };
        if is_volatile(&condition)
            || condition.exists(may_be_foreign).unwrap_or(true)
            || obstacle(&condition, &schema).is_some()
        {
            return None;
        }
        let arrays = columns
            .iter()
            .map(|&it| Some(self.sample(it)?.values.clone()));
        let arrays: Vec<_> = arrays.collect::<Option<_>>()?;
        let rows = arrays.first()?.len();
        let truths = condition.evaluate(&record_batch(&schema, arrays, rows).ok()?);
        let truths = truths.ok()?.into_array(rows).ok()?;
        let truths = truths.as_boolean_opt()?;
        Some((truths.nulls()).map_or(truths.values().clone(), |nulls| {
            truths.values() & nulls.inner()
        }))
    }
}

/// The rows of a table that its filters leave.
pub(super) struct FilteredTable {
    pub base: Rc<BaseTable>,
    pub rows: f64,
    /// The sampled rows that pass as many of the filters as leave any. Absent while all do.
    pub passing: Option<BooleanBuffer>,
    /// Whether a filter has left no row of the sample, so that nothing says where the rows lie.
    pub is_unseen: bool,
}

impl FilteredTable {
    pub(super) fn distinct(&self, columns: &[usize]) -> f64 {
        let (all, kept) = (
            self.base.distinct(columns),
            self.rows / self.base.rows.max(1.0),
        );
        // As if the filter had nothing to do with the columns.
        let mut distinct = -all * ((self.base.rows / all) * (-kept.min(1.0)).ln_1p()).exp_m1();
        let samples: Option<Vec<_>> = columns.iter().map(|&it| self.base.sample(it)).collect();
        if let Some((passing, samples)) = self.passing.as_ref().zip(samples)
            && passing.count_set_bits() <= MAX_COUNTED_ROWS
        {
            distinct = distinct.min(ColumnSample::distinct_among(
                &samples,
                passing.set_indices(),
                self.rows,
            ));
        }
        distinct.min(self.rows).max(1.0)
    }

    /// Its rows whose `column` lies within `span`, if the sample has any.
    pub(super) fn within(&self, column: usize, span: Span) -> Option<Self> {
        let values = &self.base.sample(column)?.values;
        let is_within = |it: Option<i64>| {
            it.is_some_and(|it| (span.least..=span.greatest).contains(&(it as f64)))
        };
        let within =
            BooleanBuffer::from_iter(integers(values, 0..values.len()).into_iter().map(is_within));
        let passing = self
            .passing
            .as_ref()
            .map_or(within.clone(), |it| it & &within);
        let rows = self.base.rows * passing.count_set_bits() as f64 / passing.len() as f64;
        (rows > 0.0).then(|| Self {
            base: self.base.clone(),
            rows,
            passing: Some(passing),
            is_unseen: false,
        })
    }

    /// The values that `column` still has.
    pub(super) fn span(&self, column: usize) -> Option<Span> {
        let all = self.base.span(column)?;
        let Some((passing, sample)) = self
            .passing
            .as_ref()
            .and_then(|it| Some((it, self.base.sample(column)?)))
        else {
            return Some(all);
        };
        let count = passing.count_set_bits();
        if count > MAX_COUNTED_ROWS || self.base.is_clustered(column) {
            return Some(all);
        }
        let numbers = Vec::from_iter(
            integers(&sample.values, passing.set_indices())
                .into_iter()
                .flatten(),
        );
        let seen = numbers.iter().min().zip(numbers.iter().max());
        Some(seen.map_or(all, |(&least, &greatest)| {
            // The ends lie about one gap beyond those of a sample.
            let gap = (greatest as f64 - least as f64) / (count - 1).max(1) as f64;
            let (least, greatest) = (least as f64 - gap.floor(), greatest as f64 + gap.floor());
            all.intersect(Span { least, greatest })
        }))
    }
}
