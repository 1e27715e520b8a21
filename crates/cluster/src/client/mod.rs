//! A session whose queries on files run on a cluster.
//!
//! Everything before the physical plan is the session's own, so the dialect, functions, views and the listing of
//! files are as on one machine. So are tables in memory: they stay in this process.
//!
//! | Module | Job |
//! |---|---|
//! | `sources` | Which parts of a query are for the cluster, and the rows of the others |
//! | `physical_plan`, `semi_join` | The physical plan that is sent |
//! | `exec`, `job` | Sends it, and fetches its rows |
//! | `reports`, `explain` | What the executors did |

mod exec;
mod explain;
mod job;
mod physical_plan;
mod reports;
mod semi_join;
mod sources;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session as PlanningSession;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{LogicalPlan, WriteOp};
use manylane::Session;
use manylane::cluster::{self as engine, Here, Parts};

use crate::common::Plan;
use crate::operators::PartsExec;
use crate::scheduler_client::{Address, SchedulerClient};
use crate::settings::{self, ClusterSettings};
use crate::upstream::private_connection_pool::ConnectionPool;
use exec::ClusterExec;
use reports::StatementReports;

/// `session`, with its queries on files going to the cluster of `scheduler`.
pub fn attach(session: Session, scheduler: &Address, partitions: Option<usize>) -> Result<Session> {
    let shared = session.context().state_ref();
    let mut state = shared.write();
    let planner = ClusterPlanner {
        local: state.query_planner().clone(),
        remote: ClusterConnections {
            scheduler: SchedulerClient::new(scheduler),
            connections: Arc::default(),
        },
    };
    *state = SessionStateBuilder::new_from_existing(engine::without_sharing(state.clone()))
        .with_session_id(state.session_id().to_owned())
        .with_query_planner(Arc::new(planner))
        .build();
    *state.config_mut() = settings::with_ballista(state.config().clone())
        .with_option_extension(ClusterSettings { partitions });
    drop(state);
    Ok(engine::settled(session))
}

/// The connections to a cluster's processes.
#[derive(Clone, Debug)]
struct ClusterConnections {
    scheduler: SchedulerClient,
    connections: Arc<ConnectionPool>,
}

#[derive(Debug)]
struct ClusterPlanner {
    /// The session's own.
    local: Arc<dyn QueryPlanner + Send + Sync>,
    remote: ClusterConnections,
}

/// The query that `statement` is, or whose rows it stores.
fn query_of(statement: &LogicalPlan) -> Option<&LogicalPlan> {
    match statement {
        LogicalPlan::Explain(explain) => query_of(&explain.plan),
        LogicalPlan::Analyze(analyze) => query_of(&analyze.input),
        LogicalPlan::Copy(copy) => Some(&copy.input),
        LogicalPlan::Dml(change) => {
            matches!(change.op, WriteOp::Insert(_)).then_some(&change.input)
        }
        LogicalPlan::Ddl(_) | LogicalPlan::Statement(_) | LogicalPlan::DescribeTable(_) => None,
        query => Some(query),
    }
}

#[async_trait]
impl QueryPlanner for ClusterPlanner {
    async fn create_physical_plan(
        &self,
        statement: &LogicalPlan,
        session: &dyn PlanningSession,
    ) -> Result<Plan> {
        let rest = engine::materialize(statement, session).await?;
        let statement = rest.as_ref().unwrap_or(statement);
        let stays = session.config().get_extension::<Here>().is_some();
        let query =
            query_of(statement).filter(|query| !stays && sources::shared_bytes(query).is_some());
        let Some(query) = query else {
            return self.local.create_physical_plan(statement, session).await;
        };
        let state = session.as_any().downcast_ref::<SessionState>();
        let mut state = state
            .ok_or_else(|| internal_datafusion_err!("a session has a state"))?
            .clone();
        // A subquery comes through here again, and adds to its statement's reports.
        let known = state.config().get_extension::<StatementReports>();
        let statement_reports = known.unwrap_or_else(|| {
            Arc::new(StatementReports::new(matches!(
                statement,
                LogicalPlan::Analyze(_)
            )))
        });
        state.config_mut().set_extension(statement_reports.clone());
        match statement {
            LogicalPlan::Explain(explain) => {
                let (plan, state) =
                    physical_plan::plan(query, &state, &self.remote.scheduler).await?;
                explain::stages(explain, &plan, &state)
            }
            LogicalPlan::Analyze(analyze) => {
                let plan = self
                    .plan(&analyze.input, query, &state, &statement_reports)
                    .await?;
                explain::analysis(analyze, plan, &state, &statement_reports).await
            }
            _ => {
                self.plan(statement, query, &state, &statement_reports)
                    .await
            }
        }
    }
}

impl ClusterPlanner {
    /// The plan of `statement`, whose `query` reads something that is for the cluster.
    async fn plan(
        &self,
        statement: &LogicalPlan,
        query: &LogicalPlan,
        state: &SessionState,
        statement_reports: &Arc<StatementReports>,
    ) -> Result<Plan> {
        let with_query = |query| match statement {
            LogicalPlan::Copy(_) | LogicalPlan::Dml(_) => {
                statement.with_new_exprs(statement.expressions(), vec![query])
            }
            _ => Ok(query),
        };
        let query = sources::evaluate_subqueries(query.clone(), state).await?;
        if sources::shared_bytes(&query).is_none() {
            return self
                .local
                .create_physical_plan(&with_query(query)?, state)
                .await;
        }
        let query = sources::inline_local_rows(query, state).await?;
        let (plan, sent) = physical_plan::plan(&query, state, &self.remote.scheduler).await?;
        let exec = |plan, parts| {
            ClusterExec::new(
                &plan,
                sent.config(),
                self.remote.clone(),
                statement_reports.clone(),
                parts,
            )
        };
        match (statement, state.config().get_extension::<Parts>()) {
            (LogicalPlan::Copy(copy), Some(parts)) => {
                let plan = Arc::new(PartsExec::new(plan, parts.writer(copy).await?));
                Ok(Arc::new(exec(plan, Some(parts))?))
            }
            (LogicalPlan::Copy(_) | LogicalPlan::Dml(_), _) => {
                let rows = sources::scan_of(Arc::new(exec(plan, None)?), query.schema())?;
                self.local
                    .create_physical_plan(&with_query(rows)?, state)
                    .await
            }
            _ => Ok(Arc::new(exec(plan, None)?)),
        }
    }
}
