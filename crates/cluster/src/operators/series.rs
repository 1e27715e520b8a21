//! An integer series that is partitioned among tasks.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_datafusion_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
};
use manylane::cluster::Series;

use super::only_child;
use crate::common::Plan;

/// Ballista can give a task its own partitions only of files and of rows in memory. So each partition's range is
/// written down as rows in memory, its two bounds, and a task generates the ranges that it is left with.
#[derive(Debug)]
pub struct PartitionedSeriesExec {
    pub series: Series,
    bounds: Plan,
    properties: Arc<PlanProperties>,
}

impl PartitionedSeriesExec {
    /// In at most so many `partitions`.
    pub fn split(series: Series, schema: SchemaRef, partitions: usize) -> Result<Self> {
        let columns = Arc::new(Schema::new(vec![Field::new(
            "bound",
            DataType::UInt64,
            false,
        )]));
        let part = |rows: Range<u64>| {
            let bounds = Arc::new(UInt64Array::from(vec![rows.start, rows.end]));
            Ok(vec![RecordBatch::try_new(columns.clone(), vec![bounds])?])
        };
        let parts = series
            .split(partitions)
            .into_iter()
            .map(part)
            .collect::<Result<Vec<_>>>()?;
        Ok(Self::new(
            series,
            schema,
            MemorySourceConfig::try_new_exec(&parts, columns, None)?,
        ))
    }

    pub fn new(series: Series, schema: SchemaRef, bounds: Plan) -> Self {
        let properties = PlanProperties::clone(bounds.properties());
        Self {
            series,
            bounds,
            properties: Arc::new(properties.with_eq_properties(EquivalenceProperties::new(schema))),
        }
    }

    /// The generator of its ranges.
    pub(super) fn expand(&self) -> Result<Plan> {
        let source = self.bounds.downcast_ref().map(DataSourceExec::data_source);
        let parts = source.and_then(|source| source.downcast_ref::<MemorySourceConfig>());
        let range = |part: &Vec<RecordBatch>| match **part
            .first()?
            .column(0)
            .as_primitive::<UInt64Type>()
            .values()
        {
            [start, end] => Some(start..end),
            _ => None,
        };
        let ranges = parts.and_then(|parts| parts.partitions().iter().map(range).collect());
        let ranges =
            ranges.ok_or_else(|| internal_datafusion_err!("a series has lost its ranges"))?;
        Ok(self.series.plan(ranges, &self.properties))
    }
}

impl DisplayAs for PartitionedSeriesExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PartitionedSeriesExec: rows={}", self.series.rows)
    }
}

impl ExecutionPlan for PartitionedSeriesExec {
    fn name(&self) -> &str {
        "PartitionedSeriesExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.bounds]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self::new(
            self.series,
            self.schema(),
            only_child(children)?,
        )))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.expand()?.execute(partition, context)
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let rows = Precision::Inexact(self.series.rows as usize);
        Ok(Arc::new(
            Statistics::new_unknown(&self.schema()).with_num_rows(rows),
        ))
    }
}
