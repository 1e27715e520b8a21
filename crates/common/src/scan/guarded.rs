//! Wraps one of DataFusion's readers of files, so that a failure is an error with the name of its file.

use std::sync::Arc;
use std::{fmt, io};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::error::ArrowError;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result};
use datafusion::config::ConfigOptions;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileOpener, FileScanConfig, FileSource, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use datafusion::parquet::errors::ParquetError;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::filter_pushdown::FilterPushdownPropagation;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::{DisplayFormatType, SortOrderPushdownResult};
use datafusion_datasource::morsel::{Morsel, MorselPlan, MorselPlanner, Morselizer};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::{FileRows, cannot_read, check_version, contain, contain_future};
use crate::{ExprRef, Plan};

type Source = Arc<dyn FileSource>;

/// An extension of a scan's file: what messages call it.
#[derive(Clone, Debug)]
pub struct FileName(pub String);

/// Appends so many bytes from this place of an open file, to a vector that has room for them. It may block.
pub type ReadAt = Arc<dyn Fn(u64, usize, &mut Vec<u8>) -> io::Result<()> + Send + Sync>;

/// The files of a scan, for a reader that takes a page at a time.
pub trait DiskFiles: Send + Sync {
    /// Absent if `file` is not on a disk. Reads fail once it is no longer as it was listed.
    fn open(&self, file: &ObjectMeta) -> BoxFuture<'static, Result<Option<ReadAt>>>;
}

/// A reader whose errors name their file, and whose panics are errors.
#[derive(Clone)]
pub struct GuardedSource {
    inner: Source,
    disk: Option<Arc<dyn DiskFiles>>,
    wanted_order: Option<PhysicalSortExpr>,
}

impl GuardedSource {
    /// Guards `source`.
    pub fn around(source: Source, disk: Option<Arc<dyn DiskFiles>>) -> Source {
        Arc::new(Self {
            inner: source,
            disk,
            wanted_order: None,
        })
    }

    fn with(&self, inner: Source) -> Source {
        Arc::new(Self {
            inner,
            ..self.clone()
        })
    }

    /// Present if the footers have been checked, so that manylane's decoders may read the files.
    pub fn disk(&self) -> Option<&Arc<dyn DiskFiles>> {
        self.disk.as_ref()
    }

    /// The first key of a sort above that would like its first rows early, and does not rely on that.
    pub fn wanted_order(&self) -> Option<&PhysicalSortExpr> {
        self.wanted_order.as_ref()
    }
}

/// The scan that `plan` is, if it reads files.
pub fn file_scan(plan: &Plan) -> Option<&FileScanConfig> {
    (plan.downcast_ref::<DataSourceExec>()?.data_source()).downcast_ref()
}

/// The reader of `scan`, without its guard if it has one.
pub fn unguarded(scan: &FileScanConfig) -> &Source {
    let guarded = scan.file_source.downcast_ref::<GuardedSource>();
    guarded.map_or(&scan.file_source, |guarded| &guarded.inner)
}

/// The reader of `scan`, if it reads Parquet.
pub fn parquet_source(scan: &FileScanConfig) -> Option<&ParquetSource> {
    unguarded(scan).downcast_ref()
}

/// Gives `scan` another reader, under the guard of its last.
pub fn set_source(scan: &mut FileScanConfig, source: Source) {
    let guard = scan.file_source.downcast_ref::<GuardedSource>();
    scan.file_source = guard.map_or(source.clone(), |guard| guard.with(source));
}

impl FileSource for GuardedSource {
    fn create_file_opener(
        &self,
        store: Arc<dyn ObjectStore>,
        scan: &FileScanConfig,
        partition: usize,
    ) -> Result<Arc<dyn FileOpener>> {
        self.inner.create_file_opener(store, scan, partition)
    }

    fn create_morselizer(
        &self,
        store: Arc<dyn ObjectStore>,
        scan: &FileScanConfig,
        partition: usize,
    ) -> Result<Box<dyn Morselizer>> {
        Ok(Box::new(GuardedMorselizer {
            inner: self
                .inner
                .create_morselizer(store.clone(), scan, partition)?,
            store: (!self.inner.is::<ParquetSource>()).then_some(store),
        }))
    }

    fn table_schema(&self) -> &TableSchema {
        self.inner.table_schema()
    }

    fn with_batch_size(&self, rows: usize) -> Source {
        self.with(self.inner.with_batch_size(rows))
    }

    fn filter(&self) -> Option<ExprRef> {
        self.inner.filter()
    }

    fn projection(&self) -> Option<&ProjectionExprs> {
        self.inner.projection()
    }

    fn metrics(&self) -> &ExecutionPlanMetricsSet {
        self.inner.metrics()
    }

    fn file_type(&self) -> &str {
        self.inner.file_type()
    }

    fn fmt_extra(&self, style: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt_extra(style, f)
    }

    fn supports_repartitioning(&self) -> bool {
        self.inner.supports_repartitioning()
    }

    fn repartitioned(
        &self,
        partitions: usize,
        min_bytes: usize,
        order: Option<LexOrdering>,
        scan: &FileScanConfig,
    ) -> Result<Option<FileScanConfig>> {
        self.inner.repartitioned(partitions, min_bytes, order, scan)
    }

    fn try_pushdown_filters(
        &self,
        filters: Vec<ExprRef>,
        config: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Source>> {
        let mut pushed = self.inner.try_pushdown_filters(filters, config)?;
        pushed.updated_node = pushed.updated_node.map(|inner| self.with(inner));
        Ok(pushed)
    }

    fn try_pushdown_sort(
        &self,
        order: &[PhysicalSortExpr],
        properties: &EquivalenceProperties,
    ) -> Result<SortOrderPushdownResult<Source>> {
        let pushed = self.inner.try_pushdown_sort(order, properties)?;
        let is_hint = matches!(pushed, SortOrderPushdownResult::Inexact { .. });
        let guard = Self {
            wanted_order: order.first().filter(|_| is_hint).cloned(),
            ..self.clone()
        };
        Ok(pushed.map(|inner| guard.with(inner)))
    }

    fn reorder_files(&self, files: Vec<PartitionedFile>) -> Vec<PartitionedFile> {
        self.inner.reorder_files(files)
    }

    fn try_pushdown_projection(&self, projection: &ProjectionExprs) -> Result<Option<Source>> {
        Ok((self.inner.try_pushdown_projection(projection)?).map(|inner| self.with(inner)))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.inner.apply_expressions(f)
    }
}

#[derive(Debug)]
struct GuardedMorselizer {
    inner: Box<dyn Morselizer>,
    /// Absent for Parquet, whose reader checks the version at each read.
    store: Option<Arc<dyn ObjectStore>>,
}

impl Morselizer for GuardedMorselizer {
    fn plan_file(&self, mut file: PartitionedFile) -> Result<Box<dyn MorselPlanner>> {
        let guard = Arc::new(FileGuard {
            listed: file.clone(),
            store: self.store.clone(),
        });
        if let Some(access) = file.extensions.get::<FileRows>().map(FileRows::access_plan) {
            file = file.with_extension(access);
        }
        Ok(guard.planner(self.inner.plan_file(file)?))
    }
}

#[derive(Debug)]
struct FileGuard {
    listed: PartitionedFile,
    store: Option<Arc<dyn ObjectStore>>,
}

impl FileGuard {
    fn planner(self: &Arc<Self>, inner: Box<dyn MorselPlanner>) -> Box<dyn MorselPlanner> {
        Box::new(Guarded(inner, self.clone()))
    }

    fn name(&self, error: DataFusionError) -> DataFusionError {
        name_error(error, &self.listed)
    }

    async fn check_unchanged(&self) -> Result<()> {
        match &self.store {
            Some(store) => check_version(
                &self.listed.object_meta,
                &store.head(self.listed.path()).await?,
            ),
            None => Ok(()),
        }
    }
}

/// `error` with the name of `file`, unless it comes from one of the query's expressions, which a scan may compute.
pub fn name_error(error: DataFusionError, file: &PartitionedFile) -> DataFusionError {
    const OTHER_UNIT: &str = "its timestamps do not fit the unit of the other files, which read_parquet has int96_unit for";
    use {ArrowError as A, DataFusionError as E};
    let error = match error {
        E::ParquetError(cause) => match *cause {
            ParquetError::External(cause) => match cause.downcast::<E>() {
                Ok(own) => *own,
                Err(cause) => ParquetError::External(cause).into(),
            },
            cause => cause.into(),
        },
        E::ArrowError(cause, _)
            if !matches!(
                *cause,
                A::DivideByZero
                    | A::ArithmeticOverflow(_)
                    | A::CastError(_)
                    | A::ComputeError(_)
                    | A::ExternalError(_)
            ) =>
        {
            E::ArrowError(cause, None)
        }
        E::IoError(_) | E::ObjectStore(_) => error,
        // Other files of the table have nanoseconds.
        _ if error.message().contains("Cannot cast Timestamp") => error.context(OTHER_UNIT),
        _ => return error,
    };
    match file.extensions.get::<FileName>() {
        Some(name) => cannot_read(error, &name.0),
        None => cannot_read(error, file.path()),
    }
}

#[derive(Debug)]
struct Guarded<T>(T, Arc<FileGuard>);

impl MorselPlanner for Guarded<Box<dyn MorselPlanner>> {
    fn plan(self: Box<Self>) -> Result<Option<MorselPlan>> {
        let Self(inner, guard) = *self;
        let Some(mut plan) = contain(|| inner.plan()).map_err(|error| guard.name(error))? else {
            return Ok(None);
        };
        let morsels = plan.take_morsels().into_iter();
        let morsels = morsels.map(|morsel| Box::new(Guarded(morsel, guard.clone())) as _);
        let planners = plan.take_ready_planners().into_iter();
        let mut guarded = MorselPlan::new()
            .with_morsels(morsels.collect())
            .with_planners(planners.map(|planner| guard.planner(planner)).collect());
        if let Some(pending) = plan.take_pending_planner() {
            guarded.set_pending_planner(async move {
                let planner = contain_future(pending).await;
                Ok(guard.planner(planner.map_err(|error| guard.name(error))?))
            });
        }
        Ok(Some(guarded))
    }
}

impl Morsel for Guarded<Box<dyn Morsel>> {
    fn into_stream(self: Box<Self>) -> BoxStream<'static, Result<RecordBatch>> {
        let Self(inner, guard) = *self;
        let next = |(mut batches, guard): (BoxStream<'static, _>, Arc<FileGuard>)| async move {
            let batch = match contain_future(batches.try_next()).await {
                Ok(None) => guard.check_unchanged().await.map(|()| None),
                batch => batch,
            };
            let batch = batch.map_err(|error| guard.name(error))?;
            Ok(batch.map(|batch| (batch, (batches, guard))))
        };
        futures::stream::try_unfold((inner.into_stream(), guard), next).boxed()
    }
}
