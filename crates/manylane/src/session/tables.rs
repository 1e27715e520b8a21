//! `CREATE TABLE ... AS`, which replaces a table only once the new one is whole.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::MemTable;
use datafusion::logical_expr::CreateMemoryTable;
use datafusion::physical_plan::collect_partitioned;
use datafusion::prelude::SessionContext;

use super::files;
use crate::Plan;

/// Creates the table. Returns the plan that filled it, unless it was there already.
pub(super) async fn create(
    context: &SessionContext,
    table: CreateMemoryTable,
) -> Result<Option<Plan>> {
    let CreateMemoryTable {
        name,
        input,
        if_not_exists,
        or_replace,
        ..
    } = table;
    match (
        context.table_exist(name.clone())?,
        if_not_exists,
        or_replace,
    ) {
        (_, true, true) => return plan_err!("choose either OR REPLACE or IF NOT EXISTS"),
        (true, true, _) => return Ok(None),
        (true, _, false) => {
            return plan_err!("the table {name} exists already; use CREATE OR REPLACE TABLE");
        }
        _ => {}
    }
    let mut names = HashSet::new();
    if let Some(field) = input
        .schema()
        .fields()
        .iter()
        .find(|field| !names.insert(field.name()))
    {
        return plan_err!("two columns are named {}; rename one with AS", field.name());
    }
    let state = context.state();
    let query = state.optimize(&input)?;
    let plan = state
        .query_planner()
        .create_physical_plan(&query, &state)
        .await?;
    let rows = collect_partitioned(plan.clone(), state.task_ctx()).await;
    let rows = rows.map_err(|error| files::blame(error, &plan))?;
    let partitions = spread(
        rows.into_iter().flatten().collect(),
        state.config().target_partitions(),
    );
    let provider = MemTable::try_new(query.schema().inner().clone(), partitions)?
        .with_constraints(table.constraints)
        .with_column_defaults(table.column_defaults.into_iter().collect());
    context.deregister_table(name.clone())?;
    context.register_table(name, Arc::new(provider))?;
    Ok(Some(plan))
}

/// Cuts `batches` into at most `count` runs of about equal rows, so that every core has a share and
/// the runs, one after another, keep the order.
fn spread(batches: Vec<RecordBatch>, count: usize) -> Vec<Vec<RecordBatch>> {
    let total: usize = batches.iter().map(RecordBatch::num_rows).sum();
    let mut partitions = vec![Vec::new(); count.min(batches.len()).max(1)];
    let (share, mut passed) = (total.div_ceil(partitions.len()), 0);
    for batch in batches.into_iter().filter(|batch| batch.num_rows() > 0) {
        let place = passed / share;
        passed += batch.num_rows();
        partitions[place].push(batch);
    }
    partitions
}
