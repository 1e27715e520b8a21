//! Computes the parts of a statement that must be known before the rest gets its physical plan: the subqueries in `LIMIT`
//! and `OFFSET`, and rows that several readers must agree on if [`share`](crate::share) has not taken them.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{MemTable, Session};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err};
use datafusion::datasource::empty::EmptyTable;
use datafusion::datasource::provider_as_source;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::physical_plan::execute_stream;
use futures::TryStreamExt;
use manylane_common::Plan;
use manylane_engine::physical_plan;
use manylane_sql::Materialized;
use manylane_sql::sharing::ShareSubplans;

use crate::share::plan_shared;

/// Has the planner of `state` do so.
pub(crate) fn install(state: &mut SessionState) {
    let rules = [&[Arc::new(ShareSubplans) as _], state.optimizers()].concat();
    *state = SessionStateBuilder::new_from_existing(state.clone())
        .with_optimizer_rules(rules)
        .with_session_id(state.session_id().to_owned())
        .with_query_planner(Arc::new(Materializer(state.query_planner().clone())))
        .build();
}

#[derive(Debug)]
struct Materializer(Arc<dyn QueryPlanner + Send + Sync>);

#[async_trait]
impl QueryPlanner for Materializer {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        let rest = match plan_shared(plan, state_of(session)?).await? {
            Some(rest) => Some(rest),
            None => materialize(plan, session).await?,
        };
        let plan = rest.as_ref().unwrap_or(plan);
        self.0.create_physical_plan(plan, session).await
    }
}

/// The optimised `plan` with the results of those parts in their places, if it has any. `EXPLAIN` runs none of them.
pub(crate) async fn materialize(
    plan: &LogicalPlan,
    session: &dyn Session,
) -> Result<Option<LogicalPlan>> {
    if first_part(plan)?.is_none() {
        return Ok(None);
    }
    let mut plan = plan.clone();
    if let LogicalPlan::Explain(_) = plan {
        let inline = |node: LogicalPlan| {
            Ok(match Materialized::of(&node) {
                Some(shared) => Transformed::yes((*shared.input).clone()),
                None => Transformed::no(node),
            })
        };
        let inlined = plan.transform_up_with_subqueries(inline)?;
        return Ok(inlined.transformed.then_some(inlined.data));
    }
    let state = state_of(session)?;
    let reservation = MemoryConsumer::new("the rows of a CTE or subquery that is read twice")
        .register(&state.runtime_env().memory_pool);
    while let Some(part) = first_part(&plan)? {
        plan = match part {
            Part::Rows(shared) => {
                let rows = run(&shared.input, state, &reservation).await?;
                with_rows(plan, shared.id, rows)?
            }
            Part::Count(count) => {
                let query = LogicalPlanBuilder::empty(true).project([count.clone()])?;
                let (_, rows) = run(&query.build()?, state, &reservation).await?;
                let row = (rows.first()).ok_or_else(|| internal_datafusion_err!("no count"))?;
                with_count(plan, &count, ScalarValue::try_from_array(row.column(0), 0)?)?
            }
        };
    }
    Ok(Some(plan))
}

fn state_of(session: &dyn Session) -> Result<&SessionState> {
    (session.as_any().downcast_ref())
        .ok_or_else(|| internal_datafusion_err!("a session has a state"))
}

enum Part {
    Rows(Materialized),
    Count(Expr),
}

/// A part that has no other within it.
fn first_part(plan: &LogicalPlan) -> Result<Option<Part>> {
    let mut last = None;
    // Each node is visited before those within it.
    plan.apply_with_subqueries(|node| {
        if let Some(shared) = Materialized::of(node) {
            last = Some(Part::Rows(shared.clone()));
        } else if let LogicalPlan::Limit(limit) = node {
            for count in limit.skip.iter().chain(&limit.fetch) {
                if count.exists(|part| Ok(matches!(part, Expr::ScalarSubquery(_))))? {
                    last = Some(Part::Count((**count).clone()));
                }
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(last)
}

type Rows = (SchemaRef, Vec<RecordBatch>);

async fn run(
    query: &LogicalPlan,
    state: &SessionState,
    reservation: &MemoryReservation,
) -> Result<Rows> {
    let plan = physical_plan(state, query).await?;
    let mut stream = execute_stream(plan.clone(), state.task_ctx())?;
    let mut batches = Vec::new();
    while let Some(batch) = stream.try_next().await? {
        for column in batch.columns() {
            reservation.try_grow(column.to_data().get_slice_memory_size()?)?;
        }
        batches.extend((batch.num_rows() > 0).then_some(batch));
    }
    Ok((plan.schema(), batches))
}

fn with_rows(plan: LogicalPlan, id: u64, (schema, batches): Rows) -> Result<LogicalPlan> {
    let table = provider_as_source(Arc::new(MemTable::try_new(schema, vec![batches])?));
    let replace = |node: LogicalPlan| {
        if Materialized::of(&node).is_none_or(|shared| shared.id != id) {
            return Ok(Transformed::no(node));
        }
        // The columns may be of several tables, and have the same names.
        let nothing = provider_as_source(Arc::new(EmptyTable::new(Arc::new(Schema::empty()))));
        let mut leaf = LogicalPlanBuilder::scan("materialized", nothing, None)?.build()?;
        if let LogicalPlan::TableScan(scan) = &mut leaf {
            (scan.source, scan.projected_schema) = (table.clone(), node.schema().clone());
        }
        Ok(Transformed::yes(leaf))
    };
    Ok(plan.transform_down_with_subqueries(replace)?.data)
}

fn with_count(plan: LogicalPlan, count: &Expr, value: ScalarValue) -> Result<LogicalPlan> {
    let replace = |node: LogicalPlan| match node {
        LogicalPlan::Limit(_) => node.map_expressions(|own| {
            Ok(match own == *count {
                true => Transformed::yes(lit(value.clone())),
                false => Transformed::no(own),
            })
        }),
        node => Ok(Transformed::no(node)),
    };
    Ok(plan.transform_down_with_subqueries(replace)?.data)
}
