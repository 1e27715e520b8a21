//! Connection sessions, which the public API calls *guests* of a [`Host`].
//!
//! Each shares its host's catalog, functions and memory pool, and has settings of its own. The engine, not the server,
//! enforces its [`Access`], since only the plan tells which files a statement uses.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::source_as_provider;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::logical_expr::{DdlStatement, LogicalPlan, ScalarUDF, SetVariable, Statement};
use datafusion::prelude::SessionContext;
use manylane_common::lock;
use manylane_common::memory::quota::MemoryQuota;
use manylane_common::options::parse_size;
use manylane_io::{
    Access, AccessError, CONFINED_SCHEME, ConfinedStore, listing_table, literal_url,
};
use manylane_sql::{PARTITIONS_SETTING, user_functions};
use url::Url;

use super::Session;

type FunctionChange<'a> = &'a dyn Fn(&mut SessionState) -> Result<()>;

/// The settings that a connection may set to anything. One that ends in a dot is a prefix.
const FREE_SETTINGS: [&str; 8] = [
    "manylane.device",
    "manylane.keep_on_gpu",
    "manylane.machine_code",
    "datafusion.catalog.default_schema",
    "datafusion.execution.time_zone",
    "datafusion.sql_parser.parse_float_as_decimal",
    "datafusion.explain.",
    "datafusion.optimizer.",
];

/// Those that it may only lower.
const LIMITS: [&str; 3] = [
    PARTITIONS_SETTING,
    "datafusion.execution.batch_size",
    "manylane.gpu_memory",
];

/// Makes a session for each connection of a server. See [`Session::host`].
#[derive(Clone, Debug)]
pub struct Host {
    session: Session,
    store: Arc<ConfinedStore>,
    /// The functions that users have defined. Each change makes a new list.
    functions: Arc<Mutex<Arc<[Arc<ScalarUDF>]>>>,
}

/// What a connection's session has that others do not.
#[derive(Debug)]
pub(super) struct ConnectionSession {
    host: Host,
    /// The list that its state has.
    functions: Mutex<Arc<[Arc<ScalarUDF>]>>,
    refuses_writes: AtomicBool,
}

impl Session {
    /// What makes sessions with this one's tables, functions, memory and present settings. Tables and functions that
    /// one of them makes are there for all. Settings and prepared statements are its own.
    ///
    /// A table or a view that this session has made can be read by all, even if its files cannot.
    pub fn host(&self, access: Access) -> Result<Host> {
        let (store, url) = (
            Arc::new(ConfinedStore::new(access)),
            Url::parse(&format!("{CONFINED_SCHEME}://")),
        );
        self.context.register_object_store(
            &url.map_err(|error| internal_datafusion_err!("{error}"))?,
            store.clone(),
        );
        Ok(Host {
            session: self.clone(),
            store,
            functions: Arc::new(Mutex::new(
                user_functions::all(&self.context.state()).into(),
            )),
        })
    }

    /// Makes a session from [`Host::guest`] read-only, or lets it write again if its [`Access`] allows that.
    pub fn refuse_writes(&self, refuses: bool) {
        self.connection
            .iter()
            .for_each(|connection| connection.refuses_writes.store(refuses, Ordering::Relaxed));
    }
}

impl Host {
    /// A session for a new connection, whose warnings go where its host's do.
    pub fn guest(&self) -> Result<Session> {
        let state = self.session.context.state();
        let mut runtime = RuntimeEnvBuilder::from_runtime_env(state.runtime_env());
        if let Some(limit) = self.store.access.memory_limit() {
            runtime = runtime.with_memory_pool(Arc::new(MemoryQuota::new(
                state.runtime_env().memory_pool.clone(),
                limit,
            )));
        }
        let state =
            SessionStateBuilder::new_from_existing(state).with_runtime_env(runtime.build_arc()?);
        let context = SessionContext::new_with_state(state.build());
        let connection = ConnectionSession {
            host: self.clone(),
            functions: Mutex::new(user_functions::all(&context.state()).into()),
            refuses_writes: false.into(),
        };
        Ok(Session {
            files: self
                .session
                .files
                .for_connection(&context, self.store.clone()),
            initial: context.copied_config().options().clone(),
            running: Arc::default(),
            prepared: Arc::default(),
            connection: Some(Arc::new(connection)),
            context,
        })
    }
}

impl ConnectionSession {
    fn access(&self) -> &Access {
        &self.host.store.access
    }

    fn check_write(&self) -> Result<()> {
        match self.access().is_read_only() || self.refuses_writes.load(Ordering::Relaxed) {
            true => Err(AccessError::ReadOnly.into()),
            false => Ok(()),
        }
    }

    /// Brings the functions in `state` up to date, and shares what any `change` then does to them.
    pub(super) fn with_functions(
        &self,
        state: &mut SessionState,
        change: Option<FunctionChange<'_>>,
    ) -> Result<()> {
        let (mut shared, mut own) = (lock(&self.host.functions), lock(&self.functions));
        if !Arc::ptr_eq(&shared, &own) {
            own.iter()
                .try_for_each(|old| state.deregister_udf(old.name()).map(drop))?;
            shared
                .iter()
                .try_for_each(|new| state.register_udf(new.clone()).map(drop))?;
            *own = shared.clone();
        }
        if let Some(change) = change {
            self.check_write()?;
            change(state)?;
            *shared = user_functions::all(state).into();
            *own = shared.clone();
        }
        Ok(())
    }

    /// Refuses a `COPY` to a place that the connection may not write, before any file is staged.
    pub(super) fn admit_copy(&self, target: &str) -> Result<()> {
        self.check_write()?;
        let checked = self
            .access()
            .check_target(target)
            .map_err(DataFusionError::from);
        checked.map_err(|error| error.context(format!("cannot write '{target}'")))
    }

    /// Refuses a plan that the connection may not run, and ties an external table to the allowed folders.
    pub(super) fn admit(&self, plan: &mut LogicalPlan, initial: &ConfigOptions) -> Result<()> {
        if let LogicalPlan::Ddl(DdlStatement::CreateExternalTable(table)) = plan {
            self.check_write()?;
            if table.options.keys().any(|key| !key.starts_with("format.")) || table.unbounded {
                return Err(AccessError::Forbidden(
                    "an external table can have options only of its format, and must end"
                        .to_owned(),
                )
                .into());
            }
            for location in &mut table.locations {
                if let Some(real) = self.access().check(location)? {
                    if !real.exists() && location.contains(['*', '?', '[']) {
                        let why = "a client's external table cannot have a pattern; use CREATE VIEW ... AS FROM";
                        return Err(AccessError::Forbidden(format!("{why} '{location}'")).into());
                    }
                    let url = literal_url(&real, real.is_dir() || location.ends_with('/'))?;
                    *location = url.as_str().replacen("file", CONFINED_SCHEME, 1);
                }
            }
            return Ok(());
        }
        self.check(plan, initial)
    }

    pub(super) fn check(&self, plan: &LogicalPlan, initial: &ConfigOptions) -> Result<()> {
        let check = |node: &LogicalPlan| {
            match node {
                LogicalPlan::Statement(Statement::SetVariable(set)) => check_setting(set, initial)?,
                LogicalPlan::Statement(Statement::ResetVariable(reset)) => {
                    return Err(locked_setting(&reset.variable));
                }
                LogicalPlan::Ddl(DdlStatement::DropCatalogSchema(drop))
                    if ["public", "pg_catalog"].contains(&drop.name.schema_name()) =>
                {
                    return Err(AccessError::Forbidden(format!(
                        "the schema {} is the server's",
                        drop.name
                    ))
                    .into());
                }
                LogicalPlan::Ddl(DdlStatement::CreateExternalTable(_)) => {
                    return Err(AccessError::Forbidden(
                        "CREATE EXTERNAL TABLE must be a statement of its own".to_owned(),
                    )
                    .into());
                }
                LogicalPlan::Ddl(DdlStatement::CreateCatalog(_)) => {
                    return Err(AccessError::Forbidden(
                        "the server has one database; use CREATE SCHEMA".to_owned(),
                    )
                    .into());
                }
                LogicalPlan::Ddl(_) | LogicalPlan::Copy(_) => self.check_write()?,
                LogicalPlan::Dml(change) => {
                    self.check_write()?;
                    let table = source_as_provider(&change.target)?;
                    for url in listing_table(&*table)
                        .into_iter()
                        .flat_map(ListingTable::table_paths)
                    {
                        match url.get_url().to_file_path() {
                            Ok(path) if url.scheme() == "file" => {
                                self.access().check_target(&path.to_string_lossy())?
                            }
                            _ if url.scheme() == CONFINED_SCHEME => {}
                            _ => self.access().check_target(url.as_str())?,
                        }
                    }
                }
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        };
        plan.apply_with_subqueries(check).map(drop)
    }
}

fn locked_setting(key: &str) -> DataFusionError {
    AccessError::Forbidden(format!("{key} is the server's to set")).into()
}

fn check_setting(
    SetVariable { variable, value }: &SetVariable,
    initial: &ConfigOptions,
) -> Result<()> {
    if FREE_SETTINGS
        .iter()
        .any(|free| variable == free || free.ends_with('.') && variable.starts_with(free))
    {
        return Ok(());
    }
    let entry = initial
        .entries()
        .into_iter()
        .find(|entry| entry.key == *variable);
    let Some(limit) = entry.map(|entry| entry.value.unwrap_or_default()) else {
        // DataFusion words the error for a name that is no setting.
        return if variable.starts_with("datafusion.runtime.") {
            Err(locked_setting(variable))
        } else {
            Ok(())
        };
    };
    let number = |text: &str| {
        text.parse()
            .ok()
            .or_else(|| parse_size(text).ok())
            .filter(|&number: &usize| number > 0)
    };
    match (number(value), number(&limit)) {
        _ if *value == limit => Ok(()),
        (Some(asked), Some(most)) if LIMITS.contains(&&**variable) && asked <= most => Ok(()),
        (_, Some(_)) if LIMITS.contains(&&**variable) => Err(AccessError::Forbidden(format!(
            "{variable} can be at most the server's, which is {limit}"
        ))
        .into()),
        _ => Err(locked_setting(variable)),
    }
}
