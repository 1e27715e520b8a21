//! Splits a query into what executors can read for themselves, and what the client must work out for them.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{
    DFSchemaRef, Result, ScalarValue, exec_err, internal_datafusion_err, plan_err,
};
use datafusion::datasource::empty::EmptyTable;

use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::functions_table::generate_series::GenerateSeriesTable;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Subquery, TableType, lit};
use datafusion::physical_plan::execute_stream;
use datafusion::physical_plan::memory::LazyMemoryExec;
use futures::TryStreamExt;
use manylane::cluster::{self as engine, Series};

use crate::common::Plan;
use crate::operators::{compact, to_ipc};
use crate::settings::MAX_INLINED_BYTES;

/// A shorter series is done sooner than a job is under way.
const LEAST_SERIES_ROWS: u64 = 1_000_000;

/// The size of the files that `plan` reads, if it reads anything that is for the cluster.
pub fn shared_bytes(plan: &LogicalPlan) -> Option<u64> {
    let mut total = None;
    let add = |node: &LogicalPlan| {
        if let LogicalPlan::TableScan(scan) = node
            && let Some(bytes) = source_as_provider(&scan.source)
                .ok()
                .and_then(|table| bytes_of(&*table))
        {
            *total.get_or_insert(0) += bytes;
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(add).ok().and(total)
}

fn bytes_of(table: &dyn TableProvider) -> Option<u64> {
    let is_long_series = || {
        let generator = table
            .downcast_ref::<GenerateSeriesTable>()?
            .as_generator(1)
            .ok()?;
        let plan: Plan = Arc::new(LazyMemoryExec::try_new(table.schema(), vec![generator]).ok()?);
        Some(Series::of(&plan)?.rows >= LEAST_SERIES_ROWS)
    };
    let is_shared = || engine::listing_table(&*table).is_some() || is_long_series() == Some(true);
    engine::shared_bytes(table).or_else(|| is_shared().then_some(0))
}

/// Starts `plan`, in this process or on the cluster as its planner decides.
async fn start(plan: &LogicalPlan, state: &SessionState) -> Result<SendableRecordBatchStream> {
    execute_stream(engine::physical_plan(state, plan).await?, state.task_ctx())
}

/// `query` with the value of each subquery that gives one for all rows.
///
/// DataFusion hands such a value on in memory. Ballista would make it a join, which takes two rows without an error
/// and prunes no file.
pub async fn evaluate_subqueries(query: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    let mut subqueries: Vec<Subquery> = Vec::new();
    query.apply(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|part| {
                if let Expr::ScalarSubquery(subquery) = part
                    && subquery.outer_ref_columns.is_empty()
                    && !subqueries.contains(subquery)
                {
                    subqueries.push(subquery.clone());
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    if subqueries.is_empty() {
        return Ok(query);
    }
    let values = subqueries
        .iter()
        .map(|subquery| value_of(&subquery.subquery, state));
    let values = futures::future::try_join_all(values).await?;
    let answer = |part: Expr| {
        let place = match &part {
            Expr::ScalarSubquery(subquery) => subqueries.iter().position(|known| known == subquery),
            _ => None,
        };
        Ok(place.map_or(Transformed::no(part), |place| {
            Transformed::yes(lit(values[place].clone()))
        }))
    };
    Ok(query
        .transform_up(|node| engine::keeping_names(node, |expr| expr.transform_up(answer)))?
        .data)
}

async fn value_of(subquery: &LogicalPlan, state: &SessionState) -> Result<ScalarValue> {
    let (mut rows, mut value) = (start(subquery, state).await?, None);
    while let Some(batch) = rows.try_next().await? {
        match (batch.num_rows(), &value) {
            (0, _) => {}
            (1, None) => value = Some(ScalarValue::try_from_array(batch.column(0), 0)?),
            _ => return exec_err!("Scalar subquery returned more than one row"),
        }
    }
    value.map_or_else(
        || ScalarValue::try_from(subquery.schema().field(0).data_type()),
        Ok,
    )
}

/// `query` with the rows of each part that reads nothing for the cluster, such as a table in memory.
pub async fn inline_local_rows(query: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    let mut parts = Vec::new();
    query.apply(|node| match (shared_bytes(node), node) {
        (None, _) => {
            parts.push(node.clone());
            Ok(TreeNodeRecursion::Jump)
        }
        (_, LogicalPlan::RecursiveQuery(_)) => plan_err!(
            "a recursive query cannot read files on a cluster, since its steps are not known beforehand; put the \
             rows that it needs in a table first, with CREATE TABLE ... AS"
        ),
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    let (mut bytes_left, mut scans) = (MAX_INLINED_BYTES, Vec::new());
    for part in parts {
        let (mut rows, mut batches) = (start(&part, state).await?, Vec::new());
        while let Some(batch) = rows.try_next().await? {
            let batch = compact(&batch)?;
            let Some(left) = bytes_left.checked_sub(to_ipc(&batch)?.len()) else {
                return plan_err!(
                    "tables in memory are this client's, and a query can take at most {} MB of their rows to the \
                     cluster; COPY them to shared files, and read those",
                    MAX_INLINED_BYTES >> 20
                );
            };
            bytes_left = left;
            batches.push(batch);
        }
        scans.push(scan_of(
            MemorySourceConfig::try_new_exec(&[batches], rows.schema(), None)?,
            part.schema(),
        )?);
    }
    let mut scans = scans.into_iter();
    let replace = |node: LogicalPlan| match shared_bytes(&node) {
        Some(_) => Ok(Transformed::no(node)),
        None => {
            let scan = scans
                .next()
                .ok_or_else(|| internal_datafusion_err!("a part has no rows"))?;
            Ok(Transformed::new(scan, true, TreeNodeRecursion::Jump))
        }
    };
    Ok(query.transform_down(replace)?.data)
}

/// A leaf with these `columns`, which `plan` will run in the place of. It is not to be optimised.
pub fn scan_of(plan: Plan, columns: &DFSchemaRef) -> Result<LogicalPlan> {
    let nothing = provider_as_source(Arc::new(EmptyTable::new(Arc::new(Schema::empty()))));
    let mut leaf = LogicalPlanBuilder::scan("rows", nothing, None)?.build()?;
    if let LogicalPlan::TableScan(scan) = &mut leaf {
        // Their names need not differ, as those of a table must.
        (scan.source, scan.projected_schema) = (
            provider_as_source(Arc::new(PlanProvider(plan))),
            columns.clone(),
        );
    }
    Ok(leaf)
}

#[derive(Debug)]
struct PlanProvider(Plan);

#[async_trait]
impl TableProvider for PlanProvider {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        Ok(self.0.clone())
    }
}
