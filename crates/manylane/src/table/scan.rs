//! Reads a table in memory: as it is stored for a kernel, and decoded for any other operator.

use std::collections::BTreeSet;
use std::fmt;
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

use crate::Plan;
use crate::encoding::decode;
use crate::exec::record_batch;
use crate::lower::Expr;

#[derive(Clone, Debug)]
pub(crate) struct TableScan {
    schema: SchemaRef,
    /// Runs of about equal rows, so that every core has a share and the runs keep the order.
    partitions: Arc<[Vec<RecordBatch>]>,
    statistics: Arc<Statistics>,
    fetch: Option<usize>,
}

impl TableScan {
    pub(super) fn new(
        batches: &[RecordBatch],
        schema: &SchemaRef,
        columns: &[usize],
        column_statistics: Vec<ColumnStatistics>,
        partitions: usize,
    ) -> Result<Self> {
        let schema = Arc::new(schema.project(columns)?);
        let total: usize = batches.iter().map(RecordBatch::num_rows).sum();
        let mut partitions = vec![Vec::new(); partitions.min(batches.len()).max(1)];
        let (share, mut passed) = (total.div_ceil(partitions.len()), 0);
        for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
            partitions[passed / share].push(batch.project(columns)?);
            passed += batch.num_rows();
        }
        Ok(Self {
            statistics: Arc::new(Statistics {
                num_rows: Precision::Exact(total),
                // A build side costs by its rows, which DataFusion goes by if it has no size.
                total_byte_size: Precision::Absent,
                column_statistics,
            }),
            schema,
            partitions: partitions.into(),
            fetch: None,
        })
    }

    pub(crate) fn of(plan: &Plan) -> Option<&Self> {
        plan.downcast_ref::<DataSourceExec>()?
            .data_source()
            .downcast_ref()
    }

    /// The batches of `partition`, in their compact forms.
    pub(crate) fn stored(&self, partition: usize) -> impl Iterator<Item = RecordBatch> + use<> {
        let (partitions, mut left) = (self.partitions.clone(), self.fetch.unwrap_or(usize::MAX));
        (0..partitions[partition].len()).map_while(move |index| {
            let batch = &partitions[partition][index];
            let rows = batch.num_rows().min(left);
            left -= rows;
            (rows > 0).then(|| {
                if left > 0 {
                    batch.clone()
                } else {
                    batch.slice(0, rows)
                }
            })
        })
    }

    /// The columns that are stored as dictionaries, at least at first.
    pub(crate) fn dictionaries(&self) -> BTreeSet<usize> {
        let first = self.partitions[0]
            .first()
            .map_or(&[][..], RecordBatch::columns);
        (0..first.len())
            .filter(|&index| first[index].as_any_dictionary_opt().is_some())
            .collect()
    }
}

/// A stored batch in the types of `schema`.
pub(crate) fn decoded(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(schema.fields());
    let columns = columns.map(|(column, field)| decode(column, field.data_type()));
    record_batch(schema, columns.collect::<Result<_>>()?, batch.num_rows())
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
            .map(move |batch| decoded(&batch, &schema));
        let stream =
            RecordBatchStreamAdapter::new(self.schema.clone(), futures::stream::iter(batches));
        Ok(make_cooperative(Box::pin(stream)))
    }

    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.schema.fields().iter().map(|field| field.name());
        let (partitions, columns) = (self.partitions.len(), crate::join(names, ", "));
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
            let rows = self.partitions[partition].iter().map(RecordBatch::num_rows);
            statistics = statistics
                .to_inexact()
                .with_num_rows(Precision::Exact(rows.sum()));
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
        _f: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
