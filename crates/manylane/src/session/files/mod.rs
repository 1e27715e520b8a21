//! `FROM 'trips.parquet'` and `FROM read_csv(...)`: files by name.
//!
//! | Module | Job |
//! |---|---|
//! | `request` | The options of `read_csv` and its like |
//! | `listing`, `keys` | The files that a name stands for, and their `key=value` folders |
//! | `table`, `surveys` | Those files as a table, and what is remembered of them |
//! | `disk`, `confined`, `remote`, `spool` | Where their bytes come from |
//! | `blame` | Names a Parquet file in an error |

mod blame;
mod confined;
mod disk;
mod keys;
mod listing;
mod remote;
mod request;
mod spool;
mod surveys;
mod table;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{
    CatalogProviderList, DynamicFileCatalog, TableProvider, UrlTableFactory,
};
use datafusion::common::{DataFusionError, Result, plan_datafusion_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::SessionState;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser;
use datafusion::sql::planner::object_name_to_table_reference;
use datafusion::sql::sqlparser::ast::{
    self, Ident, ObjectName, ObjectNamePart, TableAlias, TableFactor, TableObject, VisitorMut,
};
use url::Url;

use super::dialect::visit;
use crate::formats::Format;
use crate::join;
pub(crate) use blame::blame;
pub(super) use confined::{Confined, SCHEME};
pub(super) use keys::NULL_KEY;
pub(super) use remote::Stores;
use request::{Request, kind_read_by};
pub(super) use surveys::Surveys;
use table::FileTable;
pub(crate) use table::shared_bytes;

tokio::task_local! {
    /// The files of the statement that is being planned, by the names that it now has for them.
    static OPENED: RefCell<HashMap<String, Arc<dyn TableProvider>>>;
}

/// Whether `name` can stand for files. Any other is only ever a table's.
pub(crate) fn is_path(name: &str) -> bool {
    name.contains(['.', '/', '\\', '*'])
}

pub(super) struct Files {
    /// The catalog belongs to the state, so a strong reference would keep both alive for ever.
    state: Box<dyn Fn() -> Option<SessionState> + Send + Sync>,
    pub surveys: Arc<Surveys>,
    spool: spool::Spool,
    /// The catalog without the files.
    tables: Arc<dyn CatalogProviderList>,
    /// For a guest, all that it may read.
    confined: Option<Arc<Confined>>,
}

impl Files {
    /// Makes `context` look for a file where it has no table of that name.
    pub(super) fn enable(context: &SessionContext) -> Arc<Self> {
        let local = ObjectStoreUrl::local_filesystem();
        context.register_object_store(local.as_ref(), Arc::new(disk::Disk::default()));
        Self::over(
            context,
            context.state().catalog_list().clone(),
            Arc::default(),
            None,
        )
    }

    /// The same for a guest of this one's session.
    pub(super) fn for_guest(&self, context: &SessionContext, confined: Arc<Confined>) -> Arc<Self> {
        Self::over(
            context,
            self.tables.clone(),
            self.surveys.clone(),
            Some(confined),
        )
    }

    fn over(
        context: &SessionContext,
        tables: Arc<dyn CatalogProviderList>,
        surveys: Arc<Surveys>,
        confined: Option<Arc<Confined>>,
    ) -> Arc<Self> {
        let state = context.state_weak_ref();
        let files = Arc::new(Self {
            state: Box::new(move || Some(state.upgrade()?.read().clone())),
            surveys,
            spool: spool::Spool::default(),
            tables: tables.clone(),
            confined,
        });
        context.register_catalog_list(Arc::new(DynamicFileCatalog::new(tables, files.clone())));
        files
    }

    /// A file, a folder or a glob as a table.
    pub(super) async fn open(
        &self,
        path: &str,
        state: &SessionState,
    ) -> Result<Arc<dyn TableProvider>> {
        Ok(Arc::new(
            FileTable::open(Request::of_path(path), self, state).await?,
        ))
    }

    /// Runs `planning`, within which [`open_all`](Self::open_all) may be called.
    pub(super) async fn scope<T>(planning: impl Future<Output = T>) -> T {
        OPENED.scope(RefCell::default(), planning).await
    }

    /// Opens the files that `statement` reads, and makes it name them as tables. Returns the columns of
    /// those and of its other tables.
    pub(super) async fn open_all(
        &self,
        statement: &mut parser::Statement,
        state: &SessionState,
    ) -> Result<HashMap<ObjectName, SchemaRef>> {
        let mut finder = Finder {
            state,
            is_renaming: false,
            taken: HashSet::new(),
            tables: Vec::new(),
        };
        for is_renaming in [false, true] {
            finder.is_renaming = is_renaming;
            if let ControlFlow::Break(error) = visit(statement, &mut finder) {
                return Err(error);
            }
        }
        let (tables, mut columns) = (finder.tables, HashMap::new());
        for (name, request) in tables {
            if columns.contains_key(&name) {
                continue;
            }
            let is_folded = state.config_options().sql_parser.enable_ident_normalization;
            let reference = object_name_to_table_reference(name.clone(), is_folded)?;
            let table = match (request, state.schema_for_ref(reference.clone())) {
                (Some(request), _) => {
                    let table: Arc<dyn TableProvider> =
                        Arc::new(FileTable::open(request, self, state).await?);
                    OPENED.with(|opened| {
                        opened
                            .borrow_mut()
                            .insert(reference.table().to_owned(), table.clone())
                    });
                    Some(table)
                }
                (None, Ok(schema)) => schema.table(reference.table()).await?,
                (None, Err(_)) => None,
            };
            columns.extend(table.map(|table| (name, table.schema())));
        }
        Ok(columns)
    }
}

/// Goes through a statement twice: for the names that it gives to tables, and then to name its files.
struct Finder<'a> {
    state: &'a SessionState,
    is_renaming: bool,
    taken: HashSet<String>,
    tables: Vec<(ObjectName, Option<Request>)>,
}

impl VisitorMut for Finder<'_> {
    type Break = DataFusionError;

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<Self::Break> {
        if let ast::Statement::Insert(insert) = statement
            && let TableObject::TableName(name) = &insert.table
        {
            self.tables.push((name.clone(), None));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Self::Break> {
        let (name, alias, args) = match factor {
            // DataFusion would give every row.
            TableFactor::Table {
                sample: Some(_), ..
            }
            | TableFactor::Derived {
                sample: Some(_), ..
            } => {
                return ControlFlow::Break(plan_datafusion_err!(
                    "there is no TABLESAMPLE; for a tenth of the rows, write WHERE hash(key) % 10 = 0"
                ));
            }
            TableFactor::Table {
                name, alias, args, ..
            } => (name, alias, args),
            TableFactor::Derived {
                alias: Some(alias), ..
            } => {
                self.taken.insert(alias.name.value.to_lowercase());
                return ControlFlow::Continue(());
            }
            _ => return ControlFlow::Continue(()),
        };
        let Some(ObjectNamePart::Identifier(last)) = name.0.last() else {
            return ControlFlow::Continue(());
        };
        let is_file = last.quote_style == Some('\'') && args.is_none();
        if !self.is_renaming {
            let own = alias
                .as_ref()
                .map(|alias| &alias.name)
                .or((!is_file).then_some(last));
            self.taken.extend(own.map(|name| name.value.to_lowercase()));
            return ControlFlow::Continue(());
        }
        let (request, text) = match (&*args, kind_read_by(&last.value)) {
            (Some(call), Some(kind)) => match Request::of_call(kind, &call.args, self.state) {
                Ok(request) => (request, format!("{last}({})", join(&call.args, ", "))),
                Err(error) => return ControlFlow::Break(error),
            },
            (Some(_), None) => return ControlFlow::Continue(()),
            // The catalog is not told of quotes, so the folder `'trips'` must look like a path.
            _ if is_file && (!is_path(&last.value) || last.value.starts_with('~')) => {
                (Request::of_path(&last.value), format!("./{}", last.value))
            }
            _ if is_file => (Request::of_path(&last.value), last.value.clone()),
            _ => {
                self.tables.push((name.clone(), None));
                return ControlFlow::Continue(());
            }
        };
        alias.get_or_insert_with(|| {
            let path = request.paths[0].split('?').next().unwrap_or_default();
            let mut parts = path.rsplit('/').map(|part| Format::of(part).stem);
            let stem =
                parts.find(|stem| stem.starts_with(char::is_alphanumeric) && !stem.contains('*'));
            let stem = stem.unwrap_or("files").to_lowercase();
            let mut names =
                std::iter::once(stem.clone()).chain((1..).map(|n| format!("{stem}_{n}")));
            let name = names
                .find(|name| self.taken.insert(name.clone()))
                .unwrap_or_default();
            TableAlias {
                explicit: true,
                name: Ident::with_quote('"', name),
                columns: Vec::new(),
                at: None,
            }
        });
        (*name, *args) = (Ident::with_quote('\'', text).into(), None);
        self.tables.push((name.clone(), Some(request)));
        ControlFlow::Continue(())
    }
}

impl std::fmt::Debug for Files {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Files")
    }
}

#[async_trait]
impl UrlTableFactory for Files {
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

/// The URL of `path`, in which no character is a wildcard.
pub(super) fn literal_url(path: &Path, is_folder: bool) -> Result<ListingTableUrl> {
    let path = std::path::absolute(path)?;
    let url = match is_folder {
        true => Url::from_directory_path(&path),
        false => Url::from_file_path(&path),
    };
    ListingTableUrl::parse(url.map_err(|()| plan_datafusion_err!("{path:?} has no URL"))?)
}
