//! The statement layer that the program, the server, Python and the cluster share.
//!
//! Public methods return boxed futures. The body of an `async fn` is compiled again in every crate that awaits it, and
//! here that would be most of DataFusion's planning.
//!
//! | Module | Job |
//! |---|---|
//! | `file_references`, `read_call` | The files that a statement names, and the options of `read_csv` and its like |
//! | `tables` | `CREATE TABLE ... AS`, a caller's own tables, and the default schema |
//! | `views` | `CREATE VIEW` with subqueries |
//! | `summarize` | `SUMMARIZE` |
//! | `verified` | Stores the rows that verification has checked |
//! | `connection` | For a server: sessions that share a catalog, and their access control |
//! | `prepared` | `PREPARE` and `EXECUTE` |
//! | `signature` | The types of a prepared statement's parameters and columns |
//! | `query`, `execution`, `progress` | A planned query, a running statement, and how far it has come |

pub(crate) mod connection;
pub(crate) mod execution;
mod file_references;
mod prepared;
pub(crate) mod progress;
pub(crate) mod query;
mod read_call;
pub(crate) mod signature;
mod summarize;
mod tables;
mod verified;
mod views;

use std::borrow::Cow;
use std::sync::{Arc, Mutex, Weak};

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::UInt64Type;
use datafusion::catalog::{MemoryCatalogProviderList, TableProvider};
use datafusion::common::{Result, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{DdlStatement, LogicalPlan, Statement as PlanStatement};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::{SQLOptions, SessionConfig, SessionContext};
use datafusion::sql::parser;
use datafusion::sql::sqlparser::ast;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use manylane_common::memory::pool::LimitedPool;
use manylane_common::{Plan, lock};
use manylane_engine::{Options, Settings, physical_plan, with_encoded_input};
use manylane_io::{CopyJob, FileCatalog, StoreRegistry, disk_manager, register_formats};
use manylane_sql::{
    Parameters, ReportKind, Statement, bind_names, copy_within, describe, expand_row_tests,
    expand_vector_tables, intervals_as_durations, into_time_zone, plan_statement,
    register_functions, rewrite_syntax, settle_numbers, settle_view_times, statements,
    translate_setting, user_functions,
};

use crate::accelerate::accelerate;
use crate::upstream::stale_views::Catalog;
use crate::verify::Verified;
use crate::{vector, verify};
use connection::ConnectionSession;
use execution::Execution;
use file_references::open_all;
use prepared::PreparedStatements;
use progress::Progress;
use query::Query;
use tables::DefaultSchema;

/// Four times DataFusion's default. Planning walks every batch of a table in memory, and on Zen 5
/// `disc` takes 15% less time than with 8,192 rows, and `vecadd` 20%. Larger batches gain no more.
const BATCH_ROWS: usize = 32_768;

/// Tables, settings and manylane's dialect: what the `manylane` program runs statements in.
///
/// ```
/// use futures::TryStreamExt;
///
/// # #[tokio::main]
/// # async fn main() -> datafusion::error::Result<()> {
/// let session = manylane::Session::new(manylane::Options::default())?;
/// let mut execution = session.sql("SELECT sum(value^2) FROM generate_series(1, 1000)").await?;
/// while let Some(batch) = execution.try_next().await? {
///     println!("{batch:?}");
/// }
/// assert_eq!(execution.usage().rows.values().sum::<u64>(), 1000);
/// # Ok(())
/// # }
/// ```
///
/// DataFusion recurses over expressions. To take statements up to [`MAX_NESTING`](crate::MAX_NESTING), give the calling
/// thread and the runtime's threads [`STACK_BYTES`](crate::STACK_BYTES).
#[derive(Clone)]
pub struct Session {
    context: SessionContext,
    /// The settings that `RESET` goes back to.
    initial: Arc<ConfigOptions>,
    files: Arc<FileCatalog>,
    /// The plan of the latest statement, once it has one.
    running: Arc<Mutex<Option<Weak<dyn ExecutionPlan>>>>,
    prepared: Arc<PreparedStatements>,
    connection: Option<Arc<ConnectionSession>>,
}

impl Session {
    /// A session without tables.
    pub fn new(options: Options) -> Result<Self> {
        let config = SessionConfig::new()
            .with_information_schema(true)
            .with_batch_size(BATCH_ROWS)
            .set_str("datafusion.sql_parser.dialect", "postgresql")
            // As most writers have it. DataFusion's zstd takes a tenth longer to convert a CSV file.
            .set_str("datafusion.execution.parquet.compression", "snappy")
            // Each partition must keep to its own range of the files, for the order of the rows.
            .set_bool(
                "datafusion.execution.enable_file_stream_work_stealing",
                false,
            );
        // A remembered listing would hide the files that arrive later.
        let runtime = RuntimeEnvBuilder::new()
            .with_object_list_cache_limit(0)
            .with_object_store_registry(Arc::new(StoreRegistry::default()))
            .with_disk_manager_builder(disk_manager())
            .with_memory_pool(Arc::new(LimitedPool::default()))
            .build_arc()?;
        let context = accelerate(SessionContext::new_with_config_rt(config, runtime), options)?;
        register_functions(&context)?;
        vector::register(&context)?;
        if let Some(catalog) = context.catalog("datafusion") {
            catalog.register_schema("public", Arc::new(DefaultSchema::default()))?;
        }
        register_formats(&mut context.state_ref().write())?;
        let files = FileCatalog::enable(&context);
        let initial = context.copied_config().options().clone();
        Ok(Self {
            context,
            initial,
            files,
            running: Arc::default(),
            prepared: Arc::default(),
            connection: None,
        })
    }

    /// This session, whose settings as they now are become those that `RESET` goes back to.
    pub(crate) fn with_reset_point(self) -> Self {
        let initial = self.context.copied_config().options().clone();
        Self { initial, ..self }
    }

    /// The DataFusion context underneath, to register tables and functions with.
    pub fn context(&self) -> &SessionContext {
        &self.context
    }

    /// Runs the statements of `script` in turn, and returns the last one's rows.
    pub fn sql<'a>(&'a self, script: &'a str) -> BoxFuture<'a, Result<Execution>> {
        Box::pin(async move {
            let mut last: Option<Execution> = None;
            for statement in statements(script) {
                if let Some(mut earlier) = last {
                    while earlier.try_next().await?.is_some() {}
                }
                last = Some(self.execute(statement?).await?);
            }
            last.map_or_else(|| plan_err!("there is no statement to run"), Ok)
        })
    }

    /// Gives the statements of `script` their `parameters`, runs all but the last, and returns that one.
    pub fn lead_up<'a>(
        &'a self,
        script: &'a str,
        parameters: Parameters,
    ) -> BoxFuture<'a, Result<Statement>> {
        Box::pin(async move {
            let mut statements = statements(script).collect::<Result<Vec<_>>>()?;
            parameters.bind(&mut statements)?;
            let Some(last) = statements.pop() else {
                return plan_err!("there is no statement to run");
            };
            for statement in statements {
                let mut rows = self.execute(statement).await?;
                while rows.try_next().await?.is_some() {}
            }
            Ok(last)
        })
    }

    /// Starts `statement`. One that has no result has ended when this returns.
    pub fn execute(&self, statement: Statement) -> BoxFuture<'_, Result<Execution>> {
        Box::pin(FileCatalog::snapshot(self.start(statement, false)))
    }

    /// Starts a query in DataFusion's own SQL that reads `tables` and no others. No other statement sees them.
    pub fn sql_on<'a>(
        &'a self,
        sql: &'a str,
        tables: &'a [(&'a str, Arc<dyn TableProvider>)],
    ) -> BoxFuture<'a, Result<Execution>> {
        Box::pin(async move {
            let state = self.current_state()?;
            let mut config = state
                .config()
                .clone()
                .with_create_default_catalog_and_schema(true);
            config.options_mut().sql_parser = Default::default();
            let isolated = SessionStateBuilder::new_from_existing(state.clone())
                .with_config(config)
                .with_catalog_list(Arc::new(MemoryCatalogProviderList::new()))
                .build();
            for (name, table) in tables {
                isolated
                    .schema_for_ref(*name)?
                    .register_table((*name).to_owned(), table.clone())?;
            }
            let plan = isolated.create_logical_plan(sql).await?;
            SQLOptions::new()
                .with_allow_ddl(false)
                .with_allow_dml(false)
                .with_allow_statements(false)
                .verify_plan(&plan)?;
            self.run(plan, &state, false, None).await
        })
    }

    /// Like [`execute`](Self::execute), but first runs the statement's query without kernels
    /// too, and fails if the answers differ by more than an [`Agreement`](crate::Agreement) allows.
    /// Both answers are held in memory.
    pub fn verify(&self, statement: Statement) -> BoxFuture<'_, Result<Execution>> {
        Box::pin(FileCatalog::snapshot(self.start(statement, true)))
    }

    /// Plans a query without running it. Any other statement has ended when this returns, and its rows are kept.
    pub fn query(&self, statement: Statement) -> BoxFuture<'_, Result<Query>> {
        Box::pin(async move {
            let is_query = matches!(&statement.tree, parser::Statement::Statement(tree) if matches!(**tree, ast::Statement::Query(_)));
            if !is_query || statement.report.is_some() {
                return Query::of_rows(self, self.execute(statement).await?).await;
            }
            let state = self.current_state()?;
            match self.plan(statement.tree, &state).await? {
                // `SELECT ... INTO`
                mut plan @ LogicalPlan::Ddl(_) => {
                    self.connection
                        .iter()
                        .try_for_each(|connection| connection.admit(&mut plan, &self.initial))?;
                    Query::of_rows(self, self.run(plan, &state, false, None).await?).await
                }
                plan => Query::new(self, plan, state),
            }
        })
    }

    /// How far the statement that was started last has come. Another thread may ask while it runs.
    pub fn progress(&self) -> Progress {
        let running = lock(&self.running).as_ref().and_then(Weak::upgrade);
        match running {
            Some(plan) => Progress::of_plan(&plan),
            None => Progress::of_inference(self.files.inference_progress()),
        }
    }

    async fn start(&self, statement: Statement, verifies: bool) -> Result<Execution> {
        let Statement {
            mut tree,
            report,
            input,
        } = statement;
        *lock(&self.running) = None;
        self.files.inference_progress().reset();
        if let parser::Statement::Statement(statement) = &tree {
            let change = |change: &dyn Fn(&mut SessionState) -> Result<()>| {
                let shared = self.context.state_ref();
                match &self.connection {
                    Some(connection) => {
                        connection.with_functions(&mut shared.write(), Some(change))
                    }
                    None => change(&mut shared.write()),
                }
                .map(|()| Execution::finished(None, None).having_written(Some(0)))
            };
            match &**statement {
                ast::Statement::CreateFunction(create) => {
                    return change(&|state| user_functions::create(create.clone(), state));
                }
                ast::Statement::DropFunction(drop) => {
                    return change(&|state| user_functions::remove(drop, state));
                }
                _ => {}
            }
        }
        let state = self.current_state()?;
        if let Some((connection, copy)) = self.connection.as_ref().zip(copy_within(&mut tree)) {
            connection.admit_copy(&copy.target)?;
        }
        let declares_types = matches!(&tree, parser::Statement::Statement(tree)
            if matches!(&**tree, ast::Statement::Prepare { data_types, .. } if !data_types.is_empty()));
        let mut job = copy_within(&mut tree).map(CopyJob::take).transpose()?;
        let mut plan = self.plan(tree, &state).await?;
        match (&mut plan, input) {
            (LogicalPlan::Copy(copy), Some(input)) => copy.input = input,
            (LogicalPlan::Explain(explain), Some(input)) => explain.plan = input,
            (LogicalPlan::Analyze(analyze), Some(input)) => analyze.input = input,
            _ => {}
        }
        match (&mut plan, &mut job) {
            (LogicalPlan::Statement(PlanStatement::Prepare(prepare)), _) => {
                self.prepared.add(prepare, declares_types, &state)?;
            }
            (LogicalPlan::Statement(PlanStatement::Execute(execute)), _) => {
                self.prepared.check(execute)?;
            }
            (LogicalPlan::Statement(PlanStatement::Deallocate(gone)), _) => {
                self.prepared.remove(&gone.name);
            }
            (LogicalPlan::Statement(statement), _) => translate_setting(statement, &self.initial)?,
            (plan, Some(job)) => job.stage(plan, &state).await?,
            _ => {}
        }
        if let LogicalPlan::Copy(copy) = &mut plan {
            intervals_as_durations(copy)?;
        }
        self.connection
            .iter()
            .try_for_each(|connection| connection.admit(&mut plan, &self.initial))?;
        let verifies = verifies && Settings::active(state.config_options()).is_some();
        match (report, job) {
            (Some(report), _) => self.report(report, plan, &state).await,
            (_, Some(job)) => self.copy(job, plan, &state, verifies).await,
            _ => self.run(plan, &state, verifies, None).await,
        }
    }

    /// With the functions that other connections have defined.
    fn current_state(&self) -> Result<SessionState> {
        if let Some(connection) = &self.connection {
            connection.with_functions(&mut self.context.state_ref().write(), None)?;
        }
        Ok(self.context.state())
    }

    async fn plan(&self, mut tree: parser::Statement, state: &SessionState) -> Result<LogicalPlan> {
        let mut state = Cow::Borrowed(state);
        if expand_vector_tables(&mut tree, &state) {
            // The order of their tables' rows matters.
            let options = state.to_mut().config_mut().options_mut();
            options.sql_parser.enable_subquery_sort_elimination = false;
        }
        let planning = async {
            let tables = open_all(&self.files, &mut tree, &state).await?;
            if state.config_options().sql_parser.enable_ident_normalization {
                bind_names(&mut tree, &tables)?;
            }
            rewrite_syntax(&mut tree, &state)?;
            let plan = expand_row_tests(plan_statement(tree, &state).await?)?;
            let plan = settle_numbers(plan)?;
            let plan = settle_view_times(plan, state.config_options())?;
            into_time_zone(plan, state.config_options())
        };
        FileCatalog::scope(planning).await
    }

    async fn report(
        &self,
        report: ReportKind,
        query: LogicalPlan,
        state: &SessionState,
    ) -> Result<Execution> {
        let (batch, plan) = match report {
            ReportKind::Describe => (describe::describe(query.schema())?, None),
            ReportKind::Summarize => self.summarize(query, state).await?,
        };
        Ok(Execution::of_rows(batch.schema(), vec![batch], plan, None))
    }

    /// Under `EXPLAIN`, a `COPY` has a result too.
    async fn copy(
        &self,
        job: CopyJob,
        plan: LogicalPlan,
        state: &SessionState,
        verifies: bool,
    ) -> Result<Execution> {
        let write = async {
            let mut execution = self.run(plan, state, verifies, Some(&job)).await?;
            let batches: Vec<_> = (&mut execution).try_collect().await?;
            execution.rows = futures::stream::iter(batches).map(Ok).boxed();
            Ok(execution)
        };
        let execution = job.write(write).await?;
        job.publish(&self.files, state).await?;
        Ok(execution)
    }

    async fn run(
        &self,
        plan: LogicalPlan,
        state: &SessionState,
        verifies: bool,
        job: Option<&CopyJob>,
    ) -> Result<Execution> {
        if verifies && stored_query(&plan).is_some() {
            return Box::pin(self.store_verified(plan, state, job)).await;
        }
        let watch = |plan: &Plan| *lock(&self.running) = Some(Arc::downgrade(plan));
        if let LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table)) = plan {
            let (plan, rows) = tables::create(&self.context, table, watch).await?.unzip();
            return Ok(Execution::finished(plan, None).having_written(rows));
        }
        if let LogicalPlan::Ddl(DdlStatement::CreateView(view)) = &plan
            && views::create(&self.context, view)?
        {
            return Ok(Execution::finished(None, None).having_written(Some(0)));
        }
        let is_definition = matches!(plan, LogicalPlan::Ddl(_));
        let is_prepared = matches!(plan, LogicalPlan::Statement(PlanStatement::Execute(_)));
        let (mut state, mut plan) = self.context.execute_logical_plan(plan).await?.into_parts();
        if is_prepared {
            let catalog = Catalog::new(&**state.catalog_list(), &state.config_options().catalog);
            plan = catalog.rebind_prepared(plan)?;
        }
        if let Some(parts) = job.and_then(CopyJob::parts) {
            state.config_mut().set_extension(parts);
        }
        if let Some(connection) = self.connection.as_ref().filter(|_| is_prepared) {
            connection.check(&plan, &self.initial)?;
        }
        // A prepared statement shows only now what it is.
        if verifies && stored_query(&plan).is_some() {
            return Box::pin(self.store_verified(plan, &state, job)).await;
        }
        let analyzed = if let LogicalPlan::Analyze(analyze) = &plan {
            &analyze.input
        } else {
            &plan
        };
        let written_rows = (is_definition || stored_query(analyzed).is_some()).then_some(0);
        let has_result = stored_query(&plan).is_none() && !plan.schema().fields().is_empty();
        let explains = matches!(plan, LogicalPlan::Explain(_) | LogicalPlan::Analyze(_));
        if verifies && has_result && !explains {
            let Verified {
                plan,
                batches,
                agreement,
            } = verify::run(&state, &plan).await?;
            return Ok(Execution::of_rows(
                plan.schema(),
                batches,
                Some(plan),
                Some(agreement),
            ));
        }
        let plan = state.optimize(&plan)?;
        let mut plan = physical_plan(&state, &plan).await?;
        if let Some(job) = job {
            plan = with_encoded_input(job.replace_sink(plan)?, manylane_io::takes_encoded)?;
        }
        watch(&plan);
        let mut execution = Execution {
            schema: has_result.then(|| plan.schema()),
            rows: execute_stream(plan.clone(), state.task_ctx())?.boxed(),
            plan: Some(plan),
            agreement: None,
            written_rows,
        };
        if !has_result {
            let batches: Vec<_> = (&mut execution).try_collect().await?;
            let counts = batches
                .iter()
                .flat_map(|batch| batch.columns().first()?.as_primitive_opt::<UInt64Type>());
            let rows = written_rows.map(|_| counts.flatten().flatten().sum());
            return Ok(Execution::finished(execution.plan, None).having_written(rows));
        }
        Ok(execution)
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session")
            .field("id", &self.context.session_id())
            .finish()
    }
}

/// The query whose rows `plan` puts in a table or a file.
fn stored_query(plan: &LogicalPlan) -> Option<&LogicalPlan> {
    match plan {
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table)) => Some(&table.input),
        LogicalPlan::Copy(copy) => Some(&copy.input),
        LogicalPlan::Dml(change) => Some(&change.input),
        _ => None,
    }
}
