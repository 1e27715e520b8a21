//! A query that has been planned, to be run any number of times.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{Column, Result, internal_datafusion_err, internal_err, plan_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast};
use datafusion::physical_plan::execute_stream;
use datafusion::sql::parser;
use datafusion::sql::sqlparser::ast::Value;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use manylane_common::memory::hold_all;
use manylane_common::task::ahead;
use manylane_engine::physical_plan;
use manylane_sql::{Statement, statements};

use super::Session;
use super::execution::Execution;

/// The batches that a stream computes before they are asked for.
const BATCHES_AHEAD: usize = 4;

/// What [`Session::query`] gives. It keeps the tables, functions and settings that the session had then, and reads
/// their rows afresh for each run.
#[derive(Clone, Debug)]
pub struct Query {
    session: Session,
    unoptimised: Arc<LogicalPlan>,
    pub(crate) optimised: Arc<LogicalPlan>,
    pub(crate) state: Arc<SessionState>,
}

impl Query {
    pub(super) fn new(session: &Session, plan: LogicalPlan, state: SessionState) -> Result<Self> {
        Ok(Self {
            session: session.clone(),
            optimised: Arc::new(state.optimize(&plan)?),
            unoptimised: Arc::new(plan),
            state: Arc::new(state),
        })
    }

    /// The rows that `execution` gives, held in memory.
    pub(super) async fn of_rows(session: &Session, execution: Execution) -> Result<Self> {
        let plan = match execution.schema().cloned() {
            Some(schema) => {
                let rows = MemTable::try_new(schema, vec![execution.try_collect().await?])?;
                LogicalPlanBuilder::scan("result", provider_as_source(Arc::new(rows)), None)?
            }
            None => LogicalPlanBuilder::empty(false),
        };
        let plan = Arc::new(plan.build()?);
        Ok(Self {
            session: session.clone(),
            unoptimised: plan.clone(),
            optimised: plan,
            state: Arc::new(session.context.state()),
        })
    }

    /// The columns of the result. A statement such as `COPY` has none.
    pub fn schema(&self) -> &SchemaRef {
        self.optimised.schema().inner()
    }

    /// The same query with a `LIMIT`.
    pub fn limit(&self, rows: usize) -> Result<Self> {
        let plan = LogicalPlanBuilder::from(self.unoptimised.clone()).limit(0, Some(rows))?;
        Self::new(
            &self.session,
            plan.build()?,
            SessionState::clone(&self.state),
        )
    }

    /// The same query with these `columns` cast to `ty`.
    pub(crate) fn cast(&self, columns: &[usize], ty: &DataType) -> Result<Self> {
        let item = |(index, column): (usize, Column)| match columns.contains(&index) {
            true => cast(Expr::Column(column.clone()), ty.clone())
                .alias_qualified(column.relation, column.name),
            false => Expr::Column(column),
        };
        let items = self
            .unoptimised
            .schema()
            .columns()
            .into_iter()
            .enumerate()
            .map(item);
        let plan = LogicalPlanBuilder::from(self.unoptimised.clone()).project(items)?;
        Self::new(
            &self.session,
            plan.build()?,
            SessionState::clone(&self.state),
        )
    }

    /// Runs it to its end.
    pub fn collect(&self) -> BoxFuture<'_, Result<(SchemaRef, Vec<RecordBatch>)>> {
        Box::pin(async move {
            let plan = physical_plan(&self.state, &self.optimised).await?;
            let pool = &self.state.runtime_env().memory_pool;
            let reservation = Arc::new(MemoryConsumer::new("the result").register(pool));
            let batches = hold_all(&plan, &self.state.task_ctx(), &reservation).await;
            Ok((plan.schema(), batches?))
        })
    }

    /// Starts it on the current runtime, where it keeps a few batches ahead. Any thread may poll the rows, and
    /// dropping them cancels it.
    pub fn stream(
        &self,
    ) -> BoxFuture<'_, Result<(SchemaRef, BoxStream<'static, Result<RecordBatch>>)>> {
        Box::pin(async move {
            let plan = physical_plan(&self.state, &self.optimised).await?;
            let (schema, rows) = (
                plan.schema(),
                execute_stream(plan.clone(), self.state.task_ctx())?,
            );
            let rows = rows.boxed();
            Ok((schema, ahead(rows, BATCHES_AHEAD)))
        })
    }

    /// Starts `EXPLAIN` of it, or `EXPLAIN ANALYZE`.
    pub fn explain(&self, analyzes: bool) -> BoxFuture<'_, Result<Execution>> {
        Box::pin(async move {
            let statement = self.within(match analyzes {
                true => "EXPLAIN ANALYZE SELECT 1",
                false => "EXPLAIN SELECT 1",
            })?;
            self.session.execute(statement).await
        })
    }

    /// Writes it to a file, as `COPY` does.
    pub fn write_parquet<'a>(
        &'a self,
        target: &'a str,
        compression: &'a str,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if self.schema().fields().is_empty() {
                return plan_err!("the statement has no result to write");
            }
            let mut statement = self.within("COPY (SELECT 1) TO '' (FORMAT parquet)")?;
            let parser::Statement::CopyTo(copy) = &mut statement.tree else {
                return internal_err!("that was no COPY");
            };
            copy.target = target.to_owned();
            let compression = Value::SingleQuotedString(compression.to_owned());
            copy.options.push(("compression".to_owned(), compression));
            self.session.execute(statement).await.map(drop)
        })
    }

    /// The statement `sql`, with this query in the place of its own.
    fn within(&self, sql: &str) -> Result<Statement> {
        let statement = statements(sql).next();
        let statement = statement.ok_or_else(|| internal_datafusion_err!("no statement"))??;
        Ok(Statement {
            input: Some(self.unoptimised.clone()),
            ..statement
        })
    }
}
