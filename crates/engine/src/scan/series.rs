//! An integer series as a kernel's source: no memory is read, and each partition takes a range.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::functions_table::generate_series::GenericSeriesState;
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::SchedulingType;
use datafusion::physical_plan::memory::LazyMemoryExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use manylane_common::batch::record_batch;
use manylane_common::{ExprRef, Plan};
use serde::{Deserialize, Serialize};

/// The fewest rows that are worth a partition, and the rows that an aggregate takes in one run.
pub(crate) const RUN_ROWS: u64 = 1 << 16;

/// `generate_series` or `range` over integers.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Series {
    start: i64,
    step: i64,
    /// How many values it has.
    pub rows: u64,
}

impl Series {
    /// The series that `plan` generates, if it is one.
    pub fn of(plan: &Plan) -> Option<Self> {
        let [generator] = plan
            .downcast_ref::<LazyMemoryExec>()?
            .generators()
            .as_slice()
        else {
            return None;
        };
        let generator = generator.read();
        let series = generator
            .as_any()
            .downcast_ref::<GenericSeriesState<i64>>()?;
        let (start, step) = (*series.start(), *series.step());
        let distance = (i128::from(*series.end()) - i128::from(start)) * i128::from(step.signum());
        let span = distance - i128::from(!series.include_end());
        let rows = span.checked_div_euclid(i128::from(step).abs())? + 1;
        let rows = u64::try_from(rows.max(0)).ok()?;
        Some(Self { start, step, rows })
    }

    /// Its rows, counted from its start, in at most `partitions` even ranges.
    pub fn split(self, partitions: usize) -> Vec<Range<u64>> {
        let partitions = (self.rows / RUN_ROWS).clamp(1, partitions as u64);
        let bound =
            |index| (u128::from(self.rows) * u128::from(index) / u128::from(partitions)) as u64;
        (0..partitions)
            .map(|index| bound(index)..bound(index + 1))
            .collect()
    }

    /// A plan with a partition for each of `ranges`, in place of one with these `properties`.
    pub fn plan(self, ranges: Vec<Range<u64>>, properties: &PlanProperties) -> Plan {
        let properties = (properties.clone())
            .with_partitioning(Partitioning::UnknownPartitioning(ranges.len()))
            .with_scheduling_type(SchedulingType::Cooperative);
        Arc::new(SeriesExec {
            start: self.start,
            step: self.step,
            ranges: ranges.into(),
            properties: Arc::new(properties),
        })
    }
}

/// Gives a [`Series`]. A [`FusedExec`](crate::FusedExec) directly above computes the values in its kernel;
/// any other operator gets ordinary batches.
#[derive(Clone, Debug)]
pub struct SeriesExec {
    start: i64,
    step: i64,
    ranges: Arc<[Range<u64>]>,
    properties: Arc<PlanProperties>,
}

impl SeriesExec {
    /// How many values all its partitions have.
    pub fn rows(&self) -> u64 {
        self.ranges.iter().map(|rows| rows.end - rows.start).sum()
    }

    /// The start and the step, and the number of values up to the last that any partition has.
    pub(crate) fn extent(&self) -> (i64, i64, u64) {
        let ends = self.ranges.iter().map(|rows| rows.end);
        (self.start, self.step, ends.max().unwrap_or(0))
    }

    /// The same values in partitions of at most `rows`.
    pub(crate) fn in_morsels(&self, rows: u64) -> Plan {
        let cut = |mut range| std::iter::from_fn(move || take(&mut range, rows));
        let series = Series {
            start: self.start,
            step: self.step,
            rows: self.rows(),
        };
        series.plan(
            self.ranges.iter().cloned().flat_map(cut).collect(),
            &self.properties,
        )
    }

    /// The rows of `partition`, counted from the start of the series.
    pub(crate) fn range(&self, partition: usize) -> Range<u64> {
        self.ranges[partition].clone()
    }

    pub(crate) fn batch(&self, rows: Range<u64>) -> Result<RecordBatch> {
        let (schema, len): (SchemaRef, _) = (self.schema(), (rows.end - rows.start) as usize);
        let value = |row| self.start.wrapping_add(self.step.wrapping_mul(row as i64));
        let values: ArrayRef = Arc::new(Int64Array::from_iter_values(rows.map(value)));
        record_batch(&schema, vec![values; schema.fields().len()], len)
    }
}

/// Removes up to `most` rows from the front of `rows`, and returns them.
pub(crate) fn take(rows: &mut Range<u64>, most: u64) -> Option<Range<u64>> {
    let taken = rows.start..rows.end.min(rows.start.saturating_add(most));
    rows.start = taken.end;
    (!taken.is_empty()).then_some(taken)
}

impl DisplayAs for SeriesExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, step, rows, partitions) =
            (self.start, self.step, self.rows(), self.ranges.len());
        match format {
            DisplayFormatType::TreeRender => writeln!(f, "start={start}\nstep={step}\nrows={rows}"),
            _ => write!(
                f,
                "SeriesExec: start={start}, step={step}, rows={rows}, partitions={partitions}"
            ),
        }
    }
}

impl ExecutionPlan for SeriesExec {
    fn name(&self) -> &str {
        "SeriesExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _children: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (series, mut rows) = (self.clone(), self.range(partition));
        let batch_rows = context.session_config().batch_size() as u64;
        let batches = std::iter::from_fn(move || Some(series.batch(take(&mut rows, batch_rows)?)));
        let stream = RecordBatchStreamAdapter::new(self.schema(), futures::stream::iter(batches));
        Ok(make_cooperative(Box::pin(stream)))
    }
}
