//! An external table is DataFusion's `ListingTable`, which takes all that a store lists. Here it is shown a store that lists
//! what `FROM 'folder'` would read: no part of a `COPY` that is under way, and no folder of a table format.

use std::fmt;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::{Constraints, DataFusionError, Result, internal_datafusion_err};
use datafusion::datasource::listing::{ListingTable, ListingTableUrl};
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{CreateExternalTable, Expr, TableProviderFilterPushDown, TableType};
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt};
use manylane_common::options::Warnings;
use manylane_common::scan::cannot_read;
use manylane_common::{Plan, lock};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result as StoreResult,
};
use url::Url;

use crate::files::listing::current;

/// DataFusion's table, if `table` is an external one.
pub fn listing_table(table: &dyn TableProvider) -> Option<&ListingTable> {
    let external = table.downcast_ref::<ExternalTable>();
    external
        .map_or(table, |external| &*external.0)
        .downcast_ref()
}

/// Has `state` make its external tables so.
pub(crate) fn register(state: &mut SessionState) {
    for factory in state.table_factories_mut().values_mut() {
        *factory = Arc::new(ExternalFactory(factory.clone()));
    }
}

/// The result of `work` in a copy of `state` whose stores list so.
async fn with_listing<T, F>(state: &dyn Session, work: impl FnOnce(SessionState) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let state = (state.as_any().downcast_ref::<SessionState>())
        .ok_or_else(|| internal_datafusion_err!("an external table needs a whole session"))?;
    let registry = ListingRegistry {
        inner: state.runtime_env().object_store_registry.clone(),
        warnings: Warnings::of(state.config_options()),
        failure: Arc::default(),
    };
    let runtime = RuntimeEnvBuilder::from_runtime_env(state.runtime_env())
        .with_object_store_registry(Arc::new(registry.clone()));
    let state = SessionStateBuilder::new_from_existing(state.clone())
        .with_runtime_env(runtime.build_arc()?);
    let done = work(state.build()).await;
    let failure = lock(&registry.failure).take();
    failure.map_or(done, Err)
}

#[derive(Debug)]
struct ExternalFactory(Arc<dyn TableProviderFactory>);

#[async_trait]
impl TableProviderFactory for ExternalFactory {
    async fn create(
        &self,
        state: &dyn Session,
        command: &CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>> {
        let create = |state| async move { self.0.create(&state, command).await };
        let table = with_listing(state, create).await?;
        Ok(match table.is::<ListingTable>() {
            true => Arc::new(ExternalTable(table)),
            false => table,
        })
    }
}

#[derive(Debug)]
struct ExternalTable(Arc<dyn TableProvider>);

#[async_trait]
impl TableProvider for ExternalTable {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn constraints(&self) -> Option<&Constraints> {
        self.0.constraints()
    }

    fn table_type(&self) -> TableType {
        self.0.table_type()
    }

    fn get_table_definition(&self) -> Option<&str> {
        self.0.get_table_definition()
    }

    fn get_column_default(&self, column: &str) -> Option<&Expr> {
        self.0.get_column_default(column)
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        self.0.supports_filters_pushdown(filters)
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let scan = |state| async move { self.0.scan(&state, projection, filters, limit).await };
        with_listing(state, scan).await
    }

    async fn insert_into(&self, state: &dyn Session, rows: Plan, how: InsertOp) -> Result<Plan> {
        self.0.insert_into(state, rows, how).await
    }
}

#[derive(Clone, Debug)]
struct ListingRegistry {
    inner: Arc<dyn ObjectStoreRegistry>,
    warnings: Warnings,
    /// Why a listing has failed, which a store's error would blur.
    failure: Arc<Mutex<Option<DataFusionError>>>,
}

impl ObjectStoreRegistry for ListingRegistry {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.inner.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        Ok(Arc::new(ListingStore {
            inner: self.inner.get_store(url)?,
            url: url.clone(),
            registry: self.clone(),
        }))
    }
}

#[derive(Clone, Debug)]
struct ListingStore {
    inner: Arc<dyn ObjectStore>,
    url: Url,
    registry: ListingRegistry,
}

impl ListingStore {
    async fn files(self, folder: Path) -> Vec<ObjectMeta> {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.clear().extend(folder.parts()).push("");
        }
        let name = url
            .to_file_path()
            .map_or(url.to_string(), |path| path.display().to_string());
        let files = async {
            let url = ListingTableUrl::try_new(url, None)?;
            current(&url, &name, &self.inner, &self.registry.warnings).await
        };
        files.await.unwrap_or_else(|error| {
            *lock(&self.registry.failure) = Some(cannot_read(error, name));
            Vec::new()
        })
    }
}

impl fmt::Display for ListingStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for ListingStore {
    fn list(&self, folder: Option<&Path>) -> BoxStream<'static, StoreResult<ObjectMeta>> {
        let files = self.clone().files(folder.cloned().unwrap_or_default());
        let files = async { Ok(futures::stream::iter(files.await).map(Ok)) };
        files.try_flatten_stream().boxed()
    }

    async fn list_with_delimiter(&self, folder: Option<&Path>) -> StoreResult<ListResult> {
        self.inner.list_with_delimiter(folder).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> StoreResult<GetResult> {
        self.inner.get_opts(path, options).await
    }

    async fn put_opts(
        &self,
        path: &Path,
        data: PutPayload,
        options: PutOptions,
    ) -> StoreResult<PutResult> {
        self.inner.put_opts(path, data, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> StoreResult<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, StoreResult<Path>>,
    ) -> BoxStream<'static, StoreResult<Path>> {
        self.inner.delete_stream(paths)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> StoreResult<()> {
        self.inner.copy_opts(from, to, options).await
    }
}
