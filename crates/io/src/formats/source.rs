//! Puts the readers of this module under DataFusion's scan of files.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileOpenFuture, FileOpener, FileScanConfig, FileSource,
};
use datafusion::datasource::projection::{ProjectionOpener, SplitProjection};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::object_store::ObjectStore;
use datafusion::object_store::path::Path;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_plan::apply_expression_roots;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use manylane_common::ExprRef;
use manylane_common::scan::cannot_read;

use super::csv::CsvSchema;
use super::csv::inference::FormatHints;
use super::input::InputFile;
use super::json::JsonSchema;
use super::{FileKind, InferredSchema, ipc};

#[derive(Clone)]
pub(crate) struct ReaderSource {
    pub(super) kind: FileKind,
    schema: TableSchema,
    projection: SplitProjection,
    pub(super) files: Arc<HashMap<Path, (InputFile, Arc<InferredSchema>)>>,
    pub(super) hints: FormatHints,
    batch_rows: usize,
    metrics: ExecutionPlanMetricsSet,
}

impl ReaderSource {
    pub(crate) fn new(
        kind: FileKind,
        schema: TableSchema,
        files: Vec<(InputFile, Arc<InferredSchema>)>,
    ) -> Self {
        let hints = CsvSchema::hints(&InferredSchema::of_csv(&files));
        let files = files
            .into_iter()
            .map(|file| (file.0.meta.location.clone(), file));
        Self {
            kind,
            projection: SplitProjection::unprojected(&schema),
            schema,
            files: Arc::new(files.collect()),
            hints,
            batch_rows: 1,
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }
}

struct ReaderOpener(ReaderSource, SchemaRef);

impl FileOpener for ReaderOpener {
    fn open(&self, file: PartitionedFile) -> Result<FileOpenFuture> {
        let (input, inferred) = self.0.files[file.path()].clone();
        let (schema, hints, batch_rows) = (self.1.clone(), self.0.hints, self.0.batch_rows);
        let name = input.name.clone();
        let with_path = move |error| cannot_read(error, &name);
        let batches = async move {
            match &*inferred {
                InferredSchema::Csv(inferred) => {
                    CsvSchema::read(inferred, &input, schema, hints, batch_rows).await
                }
                InferredSchema::Json(inferred) => {
                    JsonSchema::read(inferred, &input, schema, batch_rows).await
                }
                InferredSchema::Typed(_) => ipc::read(&input.pinned(), schema).await,
                InferredSchema::Empty => Ok(futures::stream::empty().boxed()),
            }
        };
        Ok(futures::future::ok(batches.try_flatten_stream().map_err(with_path).boxed()).boxed())
    }
}

impl FileSource for ReaderSource {
    fn create_file_opener(
        &self,
        _: Arc<dyn ObjectStore>,
        _: &FileScanConfig,
        _: usize,
    ) -> Result<Arc<dyn FileOpener>> {
        let columns = self.schema.file_schema();
        let wanted = Arc::new(columns.project(&self.projection.file_indices)?);
        ProjectionOpener::try_new(
            self.projection.clone(),
            Arc::new(ReaderOpener(self.clone(), wanted)),
            columns,
        )
    }

    fn table_schema(&self) -> &TableSchema {
        &self.schema
    }

    fn with_batch_size(&self, batch_rows: usize) -> Arc<dyn FileSource> {
        Arc::new(Self {
            batch_rows,
            ..self.clone()
        })
    }

    fn projection(&self) -> Option<&ProjectionExprs> {
        Some(&self.projection.source)
    }

    fn try_pushdown_projection(
        &self,
        projection: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn FileSource>>> {
        let merged = self.projection.source.try_merge(projection)?;
        let projection = SplitProjection::new(self.schema.file_schema(), &merged);
        Ok(Some(Arc::new(Self {
            projection,
            ..self.clone()
        })))
    }

    fn metrics(&self) -> &ExecutionPlanMetricsSet {
        &self.metrics
    }

    fn file_type(&self) -> &str {
        self.kind.name()
    }

    /// A file is one stream, whose chunks all threads decode.
    fn supports_repartitioning(&self) -> bool {
        false
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&ExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        apply_expression_roots(self.projection.source.iter(), f)
    }
}
