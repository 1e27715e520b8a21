//! Reads a table in memory: as it is stored for a kernel, and decoded for any other operator.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{ColumnStatistics, Result, Statistics};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::SchedulingType;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayFormatType, Partitioning};
use manylane_common::encoding::decoded;
use manylane_common::{ExprRef, Plan, join};

use super::cursor::Cursor;
use super::segment::{Segment, Snapshot};
use crate::sample::ColumnSample;

/// The data source of a [`MemoryTable`](crate::MemoryTable) or of [`Pieces`](crate::Pieces).
#[derive(Clone, Debug)]
pub struct TableScan {
    schema: SchemaRef,
    /// The first segment, which leads to the others.
    first: Segment,
    /// Runs of batches with about equal rows, so that every core has a share and the runs keep the order.
    partitions: Arc<[Range<usize>]>,
    statistics: Arc<Statistics>,
    fetch: Option<usize>,
}

impl TableScan {
    pub(super) fn new(
        (rows, was_read): (&Arc<Snapshot>, bool),
        schema: &SchemaRef,
        columns: &[usize],
        column_statistics: Vec<ColumnStatistics>,
        partitions: usize,
    ) -> Result<Self> {
        let (batches, total) = (&rows.batches, rows.len());
        let mut partitions = vec![0..0; partitions.min(batches.len()).max(1)];
        let (share, mut passed) = (total.div_ceil(partitions.len()), 0);
        for (index, batch) in batches.iter().enumerate() {
            let run = &mut partitions[passed / share];
            *run = index - run.len()..index + 1;
            passed += batch.num_rows();
        }
        Ok(Self {
            statistics: Arc::new(Statistics {
                num_rows: Precision::Exact(total),
                // A build side costs by its rows, which DataFusion goes by if it has no size.
                total_byte_size: Precision::Absent,
                column_statistics,
            }),
            schema: Arc::new(schema.project(columns)?),
            first: Segment {
                rows: rows.clone(),
                columns: columns.into(),
                index: 0,
                was_read,
            },
            partitions: partitions.into(),
            fetch: None,
        })
    }

    /// The source of `plan`, if that scans a table in memory.
    pub fn of(plan: &Plan) -> Option<&Self> {
        plan.downcast_ref::<DataSourceExec>()?
            .data_source()
            .downcast_ref()
    }

    /// The batches of `partition`, with their columns in compact forms.
    pub fn stored(&self, partition: usize) -> Cursor {
        Cursor::new(
            self.first.clone(),
            self.partitions[partition].clone(),
            self.fetch,
        )
    }

    /// The same rows in partitions of about `rows`.
    pub(crate) fn in_morsels(&self, rows: usize) -> Plan {
        let (mut partitions, mut held) = (Vec::<Range<usize>>::new(), 0);
        for (index, batch) in self.first.rows.batches.iter().enumerate() {
            match partitions.last_mut().filter(|_| held < rows) {
                Some(last) => last.end = index + 1,
                None => {
                    partitions.push(index..index + 1);
                    held = 0;
                }
            }
            held += batch.num_rows();
        }
        let partitions = partitions.into();
        DataSourceExec::from_data_source(Self {
            partitions,
            ..self.clone()
        })
    }

    fn segment(&self, index: usize) -> Segment {
        Segment {
            index,
            ..self.first.clone()
        }
    }

    fn rows_in(&self, batches: Range<usize>) -> usize {
        let batches = self.first.rows.batches[batches].iter();
        batches.map(RecordBatch::num_rows).sum()
    }

    /// Every segment, taking one from each partition in turn. So whatever part of them fits on a GPU
    /// helps all partitions alike.
    pub(crate) fn segments(&self) -> Vec<Segment> {
        let count = self.first.rows.spans.len();
        let mut order: Vec<usize> = (0..count).collect();
        order.sort_by_key(|index| index % count.div_ceil(self.partitions.len()));
        order.into_iter().map(|index| self.segment(index)).collect()
    }

    /// The sample of one of its columns, unless the table is empty.
    pub(crate) fn sample(&self, column: usize) -> Option<Arc<ColumnSample>> {
        let (rows, ty) = (&self.first.rows, self.schema.field(column).data_type());
        rows.samples
            .column(&rows.batches, self.first.columns[column], ty)
            .ok()
    }

    /// The columns that are stored as dictionaries, at least at first.
    pub(crate) fn dictionaries(&self) -> BTreeSet<usize> {
        let (first, columns) = (self.first.rows.batches.first(), &self.first.columns);
        let is_dictionary = |&index: &usize| {
            first.is_some_and(|first| {
                first
                    .column(columns[index])
                    .as_any_dictionary_opt()
                    .is_some()
            })
        };
        (0..columns.len()).filter(is_dictionary).collect()
    }
}

impl DataSource for TableScan {
    fn open(
        &self,
        partition: usize,
        _context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let schema = self.schema.clone();
        let batches = self
            .stored(partition)
            .map(move |batch| decoded(&batch?, &schema));
        let stream =
            RecordBatchStreamAdapter::new(self.schema.clone(), futures::stream::iter(batches));
        Ok(make_cooperative(Box::pin(stream)))
    }

    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.schema.fields().iter().map(|field| field.name());
        let (partitions, columns) = (self.partitions.len(), join(names, ", "));
        write!(
            f,
            "format=memory, partitions={partitions}, projection=[{columns}]"
        )?;
        self.fetch
            .map_or(Ok(()), |fetch| write!(f, ", fetch={fetch}"))
    }

    fn output_partitioning(&self) -> Partitioning {
        Partitioning::UnknownPartitioning(self.partitions.len())
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        EquivalenceProperties::new(self.schema.clone())
    }

    fn scheduling_type(&self) -> SchedulingType {
        SchedulingType::Cooperative
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        let mut statistics = Statistics::clone(&self.statistics);
        if let Some(partition) = partition.filter(|_| self.partitions.len() > 1) {
            let rows = self.rows_in(self.partitions[partition].clone());
            statistics = statistics
                .to_inexact()
                .with_num_rows(Precision::Exact(rows));
        }
        Ok(Arc::new(match self.fetch {
            Some(_) => statistics.to_inexact(),
            None => statistics,
        }))
    }

    fn with_fetch(&self, fetch: Option<usize>) -> Option<Arc<dyn DataSource>> {
        Some(Arc::new(Self {
            fetch,
            ..self.clone()
        }))
    }

    fn fetch(&self) -> Option<usize> {
        self.fetch
    }

    fn try_swapping_with_projection(
        &self,
        _: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn DataSource>>> {
        Ok(None)
    }

    fn apply_expressions(
        &self,
        _f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
