//! A session whose queries on files run on a cluster.
//!
//! Everything before the physical plan is the session's own, so the dialect, functions, views and the listing of
//! files are as on one machine. So are tables in memory: they stay in this process.
//!
//! | Module | Job |
//! |---|---|
//! | `sources` | Which parts of a query are for the cluster, and the rows of the others |
//! | `shape`, `sieve` | The physical plan that is sent |
//! | `exec`, `job` | Sends it, and fetches its rows |
//! | `journal`, `explain` | What the executors did |

mod exec;
mod explain;
mod job;
mod journal;
mod shape;
mod sieve;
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

use crate::Plan;
use crate::connections::Connections;
use crate::link::{Address, Link};
use crate::operators::PartsExec;
use crate::settings::{self, ClusterSettings};
use exec::ClusterExec;
use journal::Journal;

/// `session`, with its queries on files going to the cluster of `scheduler`.
pub fn attach(session: Session, scheduler: &Address, partitions: Option<usize>) -> Result<Session> {
    let shared = session.context().state_ref();
    let mut state = shared.write();
    let planner = Planner {
        here: state.query_planner().clone(),
        remote: Remote {
            link: Link::new(scheduler),
            connections: Arc::default(),
        },
    };
    *state = SessionStateBuilder::new_from_existing(state.clone())
        .with_session_id(state.session_id().to_owned())
        .with_query_planner(Arc::new(planner))
        .build();
    *state.config_mut() = settings::with_ballista(state.config().clone())
        .with_option_extension(ClusterSettings { partitions });
    drop(state);
    Ok(engine::settled(session))
}

/// The ways to a cluster's processes.
#[derive(Clone, Debug)]
struct Remote {
    link: Link,
    connections: Arc<Connections>,
}

#[derive(Debug)]
struct Planner {
    /// The session's own.
    here: Arc<dyn QueryPlanner + Send + Sync>,
    remote: Remote,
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
impl QueryPlanner for Planner {
    async fn create_physical_plan(
        &self,
        statement: &LogicalPlan,
        session: &dyn PlanningSession,
    ) -> Result<Plan> {
        let stays = session.config().get_extension::<Here>().is_some();
        let query =
            query_of(statement).filter(|query| !stays && sources::shared_bytes(query).is_some());
        let Some(query) = query else {
            return self.here.create_physical_plan(statement, session).await;
        };
        let state = session.as_any().downcast_ref::<SessionState>();
        let mut state = state
            .ok_or_else(|| internal_datafusion_err!("a session has a state"))?
            .clone();
        // A subquery comes through here again, and adds to its statement's journal.
        let known = state.config().get_extension::<Journal>();
        let journal = known.unwrap_or_else(|| {
            Arc::new(Journal::new(matches!(statement, LogicalPlan::Analyze(_))))
        });
        state.config_mut().set_extension(journal.clone());
        match statement {
            LogicalPlan::Explain(explain) => {
                let (plan, state) = shape::plan(query, &state, &self.remote.link).await?;
                explain::stages(explain, &plan, &state)
            }
            LogicalPlan::Analyze(analyze) => {
                let plan = self.plan(&analyze.input, query, &state, &journal).await?;
                explain::analysis(analyze, plan, &state, &journal).await
            }
            _ => self.plan(statement, query, &state, &journal).await,
        }
    }
}

impl Planner {
    /// The plan of `statement`, whose `query` reads something that is for the cluster.
    async fn plan(
        &self,
        statement: &LogicalPlan,
        query: &LogicalPlan,
        state: &SessionState,
        journal: &Arc<Journal>,
    ) -> Result<Plan> {
        let with_query = |query| match statement {
            LogicalPlan::Copy(_) | LogicalPlan::Dml(_) => {
                statement.with_new_exprs(statement.expressions(), vec![query])
            }
            _ => Ok(query),
        };
        let query = sources::answer_subqueries(query.clone(), state).await?;
        if sources::shared_bytes(&query).is_none() {
            return self
                .here
                .create_physical_plan(&with_query(query)?, state)
                .await;
        }
        let query = sources::carry_own_rows(query, state).await?;
        let (plan, sent) = shape::plan(&query, state, &self.remote.link).await?;
        let exec = |plan, parts| {
            ClusterExec::new(
                &plan,
                sent.config(),
                self.remote.clone(),
                journal.clone(),
                parts,
            )
        };
        match (statement, state.config().get_extension::<Parts>()) {
            (LogicalPlan::Copy(copy), Some(parts)) => {
                let plan = Arc::new(PartsExec::new(plan, parts.writer(copy)?));
                Ok(Arc::new(exec(plan, Some(parts))?))
            }
            (LogicalPlan::Copy(_) | LogicalPlan::Dml(_), _) => {
                let rows = sources::scan_of(Arc::new(exec(plan, None)?), query.schema())?;
                self.here
                    .create_physical_plan(&with_query(rows)?, state)
                    .await
            }
            _ => Ok(Arc::new(exec(plan, None)?)),
        }
    }
}
