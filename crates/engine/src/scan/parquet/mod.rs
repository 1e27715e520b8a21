//! Runs a scan of Parquet that DataFusion has planned, with [our own decoders](manylane_parquet::read).
//!
//! Its batches are [encoded](manylane_common::encoding): strings as codes into the file's own dictionaries, and decimals as
//! the integers that it stores. The scan's predicate is only a hint, since the filter above applies it again. So the scan
//! drops the rows that it is cheap to drop, before it decodes their other columns.
//!
//! | Module | Job |
//! |---|---|
//! | `file` | Fits the scan's expressions to one file |
//! | `pruning` | The rows that statistics, Bloom filters and the page index leave |
//! | `queue` | A partition's row groups, which the others may steal |
//! | `group`, `filter`, `condition` | The batches of one row group, with the filter's columns first |
//! | `columns` | The bytes and the decoder of each column |
//! | `sample` | Some rows of a column, for the planner |

mod columns;
mod condition;
pub(super) mod file;
mod filter;
mod group;
pub(super) mod pruning;
mod queue;
pub(crate) mod sample;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::physical_plan::parquet::ParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{FileSource, ParquetSource};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use futures::StreamExt;
use manylane_common::batch::Batches;
use manylane_common::scan::{
    DiskFiles, GuardedSource, contain_future, file_scan, name_error, parquet_source,
};
use manylane_common::{ExprRef, Plan};

use filter::ScanFilter;
use group::GroupReader;
use queue::Queue;
pub(crate) use queue::SharedQueues;

/// What all files of a scan have in common.
#[derive(Clone)]
pub(super) struct ParquetScan {
    source: ParquetSource,
    factory: Arc<dyn ParquetFileReaderFactory>,
    disk: Arc<dyn DiskFiles>,
    schema: SchemaRef,
    /// The key of a top-k above, by which the row groups are best read.
    best_first: Option<PhysicalSortExpr>,
    batch_rows: usize,
    metrics: ExecutionPlanMetricsSet,
}

impl ParquetScan {
    /// Absent unless `plan` scans Parquet, and needs nothing that only DataFusion's reader does.
    pub(super) fn of(plan: &Plan) -> Option<Self> {
        let scan = file_scan(plan)?;
        let guard = scan.file_source.downcast_ref::<GuardedSource>()?;
        let source = parquet_source(scan)?;
        let options = source.table_parquet_options();
        // DataFusion reads only the wanted fields of a struct.
        let takes_field = |expr: &ExprRef| {
            let call = expr.downcast_ref::<ScalarFunctionExpr>();
            Ok(call.is_some_and(|call| call.name() == "get_field"))
        };
        let mut items = source.projection()?.iter();
        let is_usual = !options.global.pushdown_filters
            && options.global.coerce_int96_tz.is_none()
            && options.crypto == Default::default()
            && scan.expr_adapter_factory.is_none()
            && source.table_schema().virtual_columns().is_empty()
            && items.all(|item| matches!(item.expr.exists(takes_field), Ok(false)));
        let keeps_order = scan.preserve_order || !scan.output_ordering.is_empty();
        is_usual.then_some(Self {
            factory: source.parquet_file_reader_factory()?.clone(),
            disk: guard.disk()?.clone(),
            schema: plan.schema(),
            best_first: guard.wanted_order().filter(|_| !keeps_order).cloned(),
            batch_rows: 1,
            metrics: source.metrics().clone(),
            source: source.clone(),
        })
    }

    /// The same rows in the order of their files, for a look at how many there are that leaves no metrics.
    pub(super) fn for_estimates(self) -> Self {
        Self {
            best_first: None,
            metrics: Default::default(),
            ..self
        }
    }
}

/// Whether [`open_parquet`] reads `plan`.
pub(crate) fn is_own_scan(plan: &Plan) -> bool {
    ParquetScan::of(plan).is_some()
}

/// A partition of `plan` in encoded batches, if that is a usual scan of Parquet. With `shared` queues, it goes on to
/// steal the row groups of other partitions.
pub(crate) fn open_parquet(
    plan: &Plan,
    partition: usize,
    shared: Option<&Arc<SharedQueues>>,
    context: &Arc<TaskContext>,
) -> Option<Batches> {
    let config = file_scan(plan)?;
    let scan = Arc::new(ParquetScan {
        batch_rows: (config.batch_size).unwrap_or_else(|| context.session_config().batch_size()),
        ..ParquetScan::of(plan)?
    });
    let files = config.file_groups.get(partition)?.files().to_vec();
    let shared = shared.filter(|_| config.limit.is_none() && config.output_partitioning.is_none());
    let reader = PartitionReader {
        metrics: BaselineMetrics::new(&scan.metrics, partition),
        queue: Queue::new(scan.source.reorder_files(files), shared, context),
        scan,
        partition,
        group: None,
        filter: ScanFilter::default(),
        rows_left: config.limit.unwrap_or(usize::MAX),
    };
    let next = |mut reader: Box<PartitionReader>| async {
        Ok(reader.next().await?.map(|batch| (batch, reader)))
    };
    Some(futures::stream::try_unfold(Box::new(reader), next).boxed())
}

struct PartitionReader {
    scan: Arc<ParquetScan>,
    partition: usize,
    queue: Queue,
    group: Option<GroupReader>,
    filter: ScanFilter,
    rows_left: usize,
    metrics: BaselineMetrics,
}

impl PartitionReader {
    async fn next(&mut self) -> Result<Option<RecordBatch>> {
        while self.rows_left > 0 {
            // Nothing else waits here if the file is on a disk, and a query can be cancelled only where something does.
            tokio::task::consume_budget().await;
            let Some(group) = &mut self.group else {
                match self.queue.next(&self.scan, self.partition).await? {
                    Some(rows) => self.group = Some(GroupReader::new(rows)),
                    None => break,
                }
                continue;
            };
            let (most_rows, _timer) = (
                self.scan.batch_rows.min(self.rows_left),
                self.metrics.elapsed_compute().timer(),
            );
            let batch = contain_future(group.next(&mut self.filter, most_rows)).await;
            match batch.map_err(|error| name_error(error, &group.file().listed))? {
                Some(batch) if batch.num_rows() == 0 => {}
                Some(batch) => {
                    self.rows_left -= batch.num_rows();
                    self.metrics.output_rows().add(batch.num_rows());
                    return Ok(Some(batch));
                }
                None => {
                    self.group = None;
                    tokio::task::yield_now().await;
                }
            }
        }
        Ok(None)
    }
}
