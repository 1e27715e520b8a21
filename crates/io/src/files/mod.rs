//! `FROM 'trips.parquet'` and `FROM read_csv(...)`: files by name.
//!
//! | Module | Job |
//! |---|---|
//! | `request` | The options of `read_csv` and its like |
//! | `listing`, `partition_keys` | The files that a name stands for, and their `key=value` folders |
//! | `spool` | Local copies of pipes, and of downloads that allow no ranges |
//! | `table`, `schema_cache` | Those files as a table, and their inferred schemas |

pub(crate) mod listing;
pub(crate) mod partition_keys;
pub(crate) mod request;
pub(crate) mod schema_cache;
mod spool;
pub(crate) mod table;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use datafusion::catalog::{
    CatalogProviderList, DynamicFileCatalog, TableProvider, UrlTableFactory,
};
use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::prelude::SessionContext;
use manylane_common::names::is_path;

use crate::formats::InferenceProgress;
use crate::stores::confined::ConfinedStore;
use crate::stores::local::LocalStore;
use request::ReadRequest;
use schema_cache::SchemaCache;
use spool::Spool;
use table::FileTable;

tokio::task_local! {
    /// The files of the statement that is being planned, by the names that it now has for them.
    static OPENED: RefCell<HashMap<String, Arc<dyn TableProvider>>>;
    /// A number that only the running statement has.
    static STATEMENT: u64;
}

/// Resolves the name of a table that does not exist as a file, a folder or a glob.
pub struct FileCatalog {
    /// The catalog belongs to the state, so a strong reference would keep both alive for ever.
    state: Box<dyn Fn() -> Option<SessionState> + Send + Sync>,
    pub(crate) schemas: Arc<SchemaCache>,
    spool: Spool,
    /// The catalog without the files.
    tables: Arc<dyn CatalogProviderList>,
    /// For a connection, all that it may read.
    confined: Option<Arc<ConfinedStore>>,
}

impl FileCatalog {
    /// Makes `context` look for a file where it has no table of that name.
    pub fn enable(context: &SessionContext) -> Arc<Self> {
        let local = ObjectStoreUrl::local_filesystem();
        context.register_object_store(local.as_ref(), Arc::new(LocalStore::default()));
        let tables = context.state().catalog_list().clone();
        Self::over(context, tables, Arc::default(), None)
    }

    /// The same for a connection's `context`, which shares this catalog's tables and schema cache, and reads local
    /// files
    /// through `confined`.
    pub fn for_connection(
        &self,
        context: &SessionContext,
        confined: Arc<ConfinedStore>,
    ) -> Arc<Self> {
        Self::over(
            context,
            self.tables.clone(),
            self.schemas.clone(),
            Some(confined),
        )
    }

    fn over(
        context: &SessionContext,
        tables: Arc<dyn CatalogProviderList>,
        schemas: Arc<SchemaCache>,
        confined: Option<Arc<ConfinedStore>>,
    ) -> Arc<Self> {
        let state = context.state_weak_ref();
        let files = Arc::new(Self {
            state: Box::new(move || Some(state.upgrade()?.read().clone())),
            schemas,
            spool: Spool::default(),
            tables: tables.clone(),
            confined,
        });
        context.register_catalog_list(Arc::new(DynamicFileCatalog::new(tables, files.clone())));
        files
    }

    /// How far the schema inference of the running statement has come.
    pub fn inference_progress(&self) -> &InferenceProgress {
        &self.schemas.progress
    }

    /// A file, a folder or a glob as a table.
    pub async fn open(&self, path: &str, state: &SessionState) -> Result<Arc<dyn TableProvider>> {
        Ok(Arc::new(
            FileTable::open(ReadRequest::of_path(path), self, state).await?,
        ))
    }

    /// Opens `request`, and has the statement that is being planned find it by `name`.
    pub async fn open_as(
        &self,
        name: &str,
        request: ReadRequest,
        state: &SessionState,
    ) -> Result<Arc<dyn TableProvider>> {
        let table: Arc<dyn TableProvider> = Arc::new(FileTable::open(request, self, state).await?);
        OPENED.with(|opened| opened.borrow_mut().insert(name.to_owned(), table.clone()));
        Ok(table)
    }

    /// Runs `planning`, within which [`open_as`](Self::open_as) may be called.
    pub async fn scope<T>(planning: impl Future<Output = T>) -> T {
        OPENED.scope(RefCell::default(), planning).await
    }

    /// Runs `statement`, whose scans read their files as it first found them. Any other scan lists its files afresh.
    pub async fn snapshot<T>(statement: impl Future<Output = T>) -> T {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        STATEMENT.scope(number, statement).await
    }
}

impl std::fmt::Debug for FileCatalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("FileCatalog")
    }
}

#[async_trait]
impl UrlTableFactory for FileCatalog {
    async fn try_new(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if let Ok(Some(table)) = OPENED.try_with(|opened| opened.borrow().get(name).cloned()) {
            return Ok(Some(table));
        }
        let Some(state) = is_path(name).then(&self.state).flatten() else {
            return Ok(None);
        };
        self.open(name, &state).await.map(Some)
    }
}
