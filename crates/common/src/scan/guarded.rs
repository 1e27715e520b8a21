//! Wraps one of DataFusion's readers of files, so that a failure is an error with the name of its file.

use std::fmt;
use std::sync::Arc;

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
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::{cannot_read, check_version, contain, contain_future};
use crate::{ExprRef, Plan};

type Source = Arc<dyn FileSource>;

/// An extension of a scan's file: what messages call it.
#[derive(Clone, Debug)]
pub struct FileName(pub String);

/// A reader whose errors name their file, and whose panics are errors.
pub struct GuardedSource(Source);

impl GuardedSource {
    /// Guards `source`.
    pub fn around(source: Source) -> Source {
        Arc::new(Self(source))
    }
}

/// The scan that `plan` is, if it reads files.
pub fn file_scan(plan: &Plan) -> Option<&FileScanConfig> {
    (plan.downcast_ref::<DataSourceExec>()?.data_source()).downcast_ref()
}

/// The reader of `scan`, without its guard if it has one.
pub fn unguarded(scan: &FileScanConfig) -> &Source {
    let guarded = scan.file_source.downcast_ref::<GuardedSource>();
    guarded.map_or(&scan.file_source, |guarded| &guarded.0)
}

/// The reader of `scan`, if it reads Parquet.
pub fn parquet_source(scan: &FileScanConfig) -> Option<&ParquetSource> {
    unguarded(scan).downcast_ref()
}

/// Gives `scan` another reader, under the guard of its last.
pub fn set_source(scan: &mut FileScanConfig, source: Source) {
    scan.file_source = match scan.file_source.is::<GuardedSource>() {
        true => GuardedSource::around(source),
        false => source,
    };
}

impl FileSource for GuardedSource {
    fn create_file_opener(
        &self,
        store: Arc<dyn ObjectStore>,
        scan: &FileScanConfig,
        partition: usize,
    ) -> Result<Arc<dyn FileOpener>> {
        self.0.create_file_opener(store, scan, partition)
    }

    fn create_morselizer(
        &self,
        store: Arc<dyn ObjectStore>,
        scan: &FileScanConfig,
        partition: usize,
    ) -> Result<Box<dyn Morselizer>> {
        Ok(Box::new(GuardedMorselizer {
            inner: self.0.create_morselizer(store.clone(), scan, partition)?,
            store: (!self.0.is::<ParquetSource>()).then_some(store),
        }))
    }

    fn table_schema(&self) -> &TableSchema {
        self.0.table_schema()
    }

    fn with_batch_size(&self, rows: usize) -> Source {
        Self::around(self.0.with_batch_size(rows))
    }

    fn filter(&self) -> Option<ExprRef> {
        self.0.filter()
    }

    fn projection(&self) -> Option<&ProjectionExprs> {
        self.0.projection()
    }

    fn metrics(&self) -> &ExecutionPlanMetricsSet {
        self.0.metrics()
    }

    fn file_type(&self) -> &str {
        self.0.file_type()
    }

    fn fmt_extra(&self, style: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt_extra(style, f)
    }

    fn supports_repartitioning(&self) -> bool {
        self.0.supports_repartitioning()
    }

    fn repartitioned(
        &self,
        partitions: usize,
        min_bytes: usize,
        order: Option<LexOrdering>,
        scan: &FileScanConfig,
    ) -> Result<Option<FileScanConfig>> {
        self.0.repartitioned(partitions, min_bytes, order, scan)
    }

    fn try_pushdown_filters(
        &self,
        filters: Vec<ExprRef>,
        config: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Source>> {
        let mut pushed = self.0.try_pushdown_filters(filters, config)?;
        pushed.updated_node = pushed.updated_node.map(Self::around);
        Ok(pushed)
    }

    fn try_pushdown_sort(
        &self,
        order: &[PhysicalSortExpr],
        properties: &EquivalenceProperties,
    ) -> Result<SortOrderPushdownResult<Source>> {
        Ok((self.0.try_pushdown_sort(order, properties)?).map(Self::around))
    }

    fn reorder_files(&self, files: Vec<PartitionedFile>) -> Vec<PartitionedFile> {
        self.0.reorder_files(files)
    }

    fn try_pushdown_projection(&self, projection: &ProjectionExprs) -> Result<Option<Source>> {
        Ok((self.0.try_pushdown_projection(projection)?).map(Self::around))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.0.apply_expressions(f)
    }
}

#[derive(Debug)]
struct GuardedMorselizer {
    inner: Box<dyn Morselizer>,
    /// Absent for Parquet, whose reader checks the version at each read.
    store: Option<Arc<dyn ObjectStore>>,
}

impl Morselizer for GuardedMorselizer {
    fn plan_file(&self, file: PartitionedFile) -> Result<Box<dyn MorselPlanner>> {
        let name = file.extensions.get::<FileName>();
        let guard = Arc::new(FileGuard {
            name: name.map_or_else(|| file.path().to_string(), |name| name.0.clone()),
            listed: file.object_meta.clone(),
            store: self.store.clone(),
        });
        Ok(guard.planner(self.inner.plan_file(file)?))
    }
}

#[derive(Debug)]
struct FileGuard {
    name: String,
    listed: ObjectMeta,
    store: Option<Arc<dyn ObjectStore>>,
}

impl FileGuard {
    fn planner(self: &Arc<Self>, inner: Box<dyn MorselPlanner>) -> Box<dyn MorselPlanner> {
        Box::new(Guarded(inner, self.clone()))
    }

    /// `error` with the file's name, unless it comes from one of the query's expressions, which a scan may compute.
    fn name(&self, error: DataFusionError) -> DataFusionError {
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
_ if error.message().contains("Cannot cast Timestamp") => error.context("its timestamps do not fit the unit of the other files, which read_parquet has int96_unit for"),
            _ => return error,
        };
        cannot_read(error, &self.name)
    }

    async fn check_unchanged(&self) -> Result<()> {
        match &self.store {
            Some(store) => check_version(&self.listed, &store.head(&self.listed.location).await?),
            None => Ok(()),
        }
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
