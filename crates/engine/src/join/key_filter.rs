//! [`KeyFilter`]: what a join tells the inputs that lead to it of one of its keys, once it has been built.
//!
//! The join drops the other rows anyway. So a scan applies the filter only where that pays.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::{Accumulator, Operator};
use datafusion::physical_expr::conjunction;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, DynamicFilterPhysicalExpr, lit};
use manylane_common::encoding::decode;
use manylane_common::types::is_text;
use manylane_common::{ExprRef, lock};

use super::key_set::{InKeySetExpr, KeySet, is_integral};
use crate::batch::encoded;

/// A set is made only if some scan has so many rows for each key. With fewer, it costs more than it can save.
const ROWS_PER_KEY: usize = 4;

/// Rows in memory are copied to filter them, which pays if at most one in so many is kept.
const ROWS_PER_KEPT: usize = 4;

/// A filter that has not paid is left out of twice as many batches each time, up to so many.
const MAX_PAUSE: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct KeyFilter {
    /// The key's place among the join's.
    pub key: usize,
    /// The rows of the largest input that it reaches.
    most_rows: AtomicUsize,
    /// The part of each Parquet scan's predicate, with its column and the type of that.
    scans: Mutex<Vec<(Arc<DynamicFilterPhysicalExpr>, ExprRef, DataType)>>,
    published: Mutex<Option<PublishedKeys>>,
}

#[derive(Clone, Debug, Default)]
struct PublishedKeys {
    bounds: Vec<(Operator, ScalarValue)>,
    set: Option<Arc<KeySet>>,
}

impl PublishedKeys {
    fn predicate(&self, column: &ExprRef, ty: &DataType) -> ExprRef {
        // A bound that a narrower integer cannot hold is left to the set.
        let bounds = self.bounds.iter().filter_map(|(op, bound)| {
            Some(Arc::new(BinaryExpr::new(
                column.clone(),
                *op,
                lit(bound.cast_to(ty).ok()?),
            )) as ExprRef)
        });
        let set = (self.set.clone()).map(|set| {
            Arc::new(InKeySetExpr {
                value: column.clone(),
                set,
            }) as ExprRef
        });
        conjunction(bounds.chain(set))
    }
}

impl KeyFilter {
    pub(crate) fn new(key: usize) -> Arc<Self> {
        Arc::new(Self {
            key,
            ..Self::default()
        })
    }

    /// Whether keys of this type make a filter. DataFusion orders NaN and zeros by their signs.
    pub(crate) fn takes(ty: &DataType) -> bool {
        is_integral(ty) || ty.is_string() || ty.is_integer() || ty.is_decimal()
    }

    /// Notes that it reaches an input of so many `rows`.
    pub(crate) fn reach(&self, rows: f64) {
        self.most_rows
            .fetch_max((rows as usize).max(1), Ordering::Relaxed);
    }

    /// A condition on `column` for a scan's predicate, which is true until the keys are known.
    pub(crate) fn condition(&self, column: ExprRef, ty: DataType) -> ExprRef {
        let condition = Arc::new(DynamicFilterPhysicalExpr::new(
            vec![column.clone()],
            lit(true),
        ));
        lock(&self.scans).push((condition.clone(), column, ty));
        condition
    }

    pub(super) fn publish(&self, keys: &ArrayRef) -> Result<()> {
        let (ty, most_rows) = (keys.data_type(), self.most_rows.load(Ordering::Relaxed));
        if most_rows == 0 || keys.len() > most_rows {
            return self.set(None);
        }
        let mut published = PublishedKeys::default();
        let bounds: [(Box<dyn Accumulator>, _); 2] = [
            (Box::new(MinAccumulator::try_new(ty)?), Operator::GtEq),
            (Box::new(MaxAccumulator::try_new(ty)?), Operator::LtEq),
        ];
        for (mut bound, op) in bounds {
            bound.update_batch(std::slice::from_ref(keys))?;
            published.bounds.push((op, bound.evaluate()?));
        }
        if (is_integral(ty) || is_text(ty)) && keys.len() <= most_rows / ROWS_PER_KEY {
            published.set = Some(Arc::new(KeySet::new(keys)?));
        }
        self.set(Some(published))
    }

    fn set(&self, keys: Option<PublishedKeys>) -> Result<()> {
        for (condition, column, ty) in &*lock(&self.scans) {
            condition.update(
                keys.as_ref()
                    .map_or(lit(true), |keys| keys.predicate(column, ty)),
            )?;
        }
        *lock(&self.published) = keys;
        Ok(())
    }

    /// The rows of `values` that every input lets pass, unless that is all.
    pub(crate) fn passes(&self, values: &ArrayRef) -> Result<Option<BooleanBuffer>> {
        let Some(keys) = lock(&self.published).clone() else {
            return Ok(None);
        };
        let values = match values.data_type() {
            ty if is_text(ty) => decode(values, &DataType::Utf8View)?,
            // So that it has every bound that a scan has had.
            ty if ty.is_signed_integer() => decode(values, &DataType::Int64)?,
            _ => values.clone(),
        };
        let predicate = keys.predicate(
            &(Arc::new(Column::new("", 0)) as ExprRef),
            values.data_type(),
        );
        let truths = predicate.evaluate(&encoded::batch(vec![values.clone()], values.len())?)?;
        let (truths, nulls) = truths
            .into_array(values.len())?
            .as_boolean()
            .clone()
            .into_parts();
        // Only a set or a bound drops NULL, and a scan may have had one of those where this has neither.
        let nulls = [nulls, values.logical_nulls()].into_iter().flatten();
        Ok(Some(
            nulls.fold(truths, |truths, nulls| &truths & nulls.inner()),
        ))
    }
}

/// A filter on a column of some operator's rows.
#[derive(Clone, Debug)]
pub(crate) struct ColumnFilter {
    pub filter: Arc<KeyFilter>,
    pub column: usize,
}

/// Spaces out the tries of a test that does not pay.
#[derive(Clone, Debug, Default)]
pub(crate) struct Backoff {
    /// The batches that it was last left out of, and those of them that are still to come.
    pause: usize,
    paused_for: usize,
}

impl Backoff {
    /// Whether the test is to be left out of this batch.
    pub(crate) fn sits_out(&mut self) -> bool {
        let sits_out = self.paused_for > 0;
        self.paused_for -= usize::from(sits_out);
        sits_out
    }

    pub(crate) fn has_paid(&mut self, has_paid: bool) {
        self.pause = if has_paid {
            0
        } else {
            (2 * self.pause).clamp(1, MAX_PAUSE)
        };
        self.paused_for = self.pause;
    }
}

/// Applies filters to the batches of one partition of a source that cannot, such as a table in memory.
#[derive(Default)]
pub(crate) struct BatchFilter(Vec<(ColumnFilter, Backoff)>);

impl BatchFilter {
    pub(crate) fn new(filters: &[ColumnFilter]) -> Self {
        Self(
            filters
                .iter()
                .map(|it| (it.clone(), Backoff::default()))
                .collect(),
        )
    }

    pub(crate) fn apply(&mut self, mut batch: RecordBatch) -> Result<RecordBatch> {
        for (ColumnFilter { filter, column }, backoff) in &mut self.0 {
            let set = lock(&filter.published)
                .as_ref()
                .and_then(|keys| keys.set.clone());
            let Some(set) = set.filter(|_| !backoff.sits_out()) else {
                continue;
            };
            let values = batch.column(*column);
            let passes = set.contains(values)?;
            let passes =
                (values.logical_nulls()).map_or(passes.clone(), |nulls| &passes & nulls.inner());
            let pays = passes.count_set_bits() <= batch.num_rows() / ROWS_PER_KEPT;
            backoff.has_paid(pays);
            if pays {
                batch = filter_record_batch(&batch, &BooleanArray::new(passes, None))?;
            }
        }
        Ok(batch)
    }
}

/// The filters of a pipeline.
#[derive(Debug, Default)]
pub(crate) struct PipelineFilters {
    /// Those that it applies to its input.
    pub input: Vec<ColumnFilter>,
    pub joins: Vec<JoinFilters>,
}

/// Those of one of its joins.
#[derive(Clone, Debug, Default)]
pub(crate) struct JoinFilters {
    pub published: Vec<Arc<KeyFilter>>,
    /// Those that it applies to its build side.
    pub applied: Vec<ColumnFilter>,
    /// Whether its build side is read after those of the joins that do not wait, for their filters.
    pub waits: bool,
}
