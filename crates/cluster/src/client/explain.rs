//! `EXPLAIN` and `EXPLAIN ANALYZE` of a query on the cluster, stage by stage.

use std::collections::BTreeSet;
use std::sync::Arc;

use ballista_core::error::BallistaError;
use ballista_scheduler::planner::{DefaultDistributedPlanner, DistributedPlanner};
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::common::format::ExplainFormat;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Analyze, Explain};
use datafusion::physical_plan::{ExecutionPlanProperties, displayable, execute_stream};
use futures::TryStreamExt;

use super::reports::{RowsByExecutor, StatementReports, rows_by_executor};
use crate::common::Plan;
use crate::operators;
use crate::report::TaskReport;
use crate::upstream::reoptimised_stages::wrap_stages;

type ExplainRows = Vec<(String, String)>;

fn check(format: &ExplainFormat) -> Result<()> {
    match format {
        ExplainFormat::Indent => Ok(()),
        _ => plan_err!("on a cluster, EXPLAIN has only the format indent"),
    }
}

/// The stages of `plan`, fused as an executor with this process's devices would fuse them.
pub fn stages(explain: &Explain, plan: &Plan, state: &SessionState) -> Result<Plan> {
    check(&explain.explain_format)?;
    let (mut rows, mut reasons) = (
        vec![(
            "logical_plan".to_owned(),
            explain.plan.display_indent().to_string(),
        )],
        Vec::new(),
    );
    let stages = DefaultDistributedPlanner::new().plan_query_stages(
        &"".into(),
        wrap_stages(plan)?,
        state.config_options(),
    );
    for stage in stages.map_err(BallistaError::into_datafusion)? {
        let plan = operators::make_runnable(stage.children()[0].clone(), state)?;
        let (id, partitions) = (
            stage.stage_id(),
            plan.output_partitioning().partition_count(),
        );
        let output = stage
            .shuffle_output_partitioning()
            .map(|keys| format!(", shuffled by {keys}"));
        let text = format!(
            "partitions={partitions}{}\n{}",
            output.unwrap_or_default(),
            displayable(&*plan).indent(explain.verbose)
        );
        rows.push((format!("stage {id}"), text));
        reasons.extend(
            operators::reasons(&plan, state.config_options())
                .iter()
                .map(|why| format!("stage {id}: {why}")),
        );
    }
    rows.extend((!reasons.is_empty()).then(|| ("fusion".to_owned(), reasons.join("\n"))));
    table(rows, &explain.schema)
}

/// Runs `plan`, and gives what the executors did for it and for its subqueries.
pub async fn analysis(
    analyze: &Analyze,
    plan: Plan,
    state: &SessionState,
    statement_reports: &StatementReports,
) -> Result<Plan> {
    check(&analyze.format)?;
    let mut output = execute_stream(plan, state.task_ctx())?;
    while output.try_next().await?.is_some() {}
    let (jobs, mut rows, mut reasons) = (statement_reports.jobs(), ExplainRows::new(), Vec::new());
    for (place, job) in jobs.iter().enumerate() {
        for tasks in job.chunk_by(|a, b| a.stage == b.stage) {
            let title = match jobs.len() {
                1 => format!("stage {}", tasks[0].stage),
                _ => format!("job {}, stage {}", place + 1, tasks[0].stage),
            };
            let whys = BTreeSet::from_iter(tasks.iter().flat_map(|task| &task.reasons));
            reasons.extend(whys.iter().map(|why| format!("{title}: {why}")));
            rows.push((title, describe(tasks, analyze.verbose)));
        }
    }
    rows.extend((!reasons.is_empty()).then(|| ("fusion".to_owned(), reasons.join("\n"))));
    rows.push((
        "executors".to_owned(),
        lines(&statement_reports.rows_by_executor()),
    ));
    table(rows, &analyze.schema)
}

/// One stage, with the plan of its first task, or of `all`.
fn describe(tasks: &[TaskReport], all: bool) -> String {
    let sum = |count: fn(&TaskReport) -> u64| tasks.iter().map(count).sum::<u64>();
    let mut text = format!(
        "tasks={}, shuffle_rows={}, shuffle_bytes={}\n{}",
        tasks.len(),
        sum(|task| task.written_rows),
        sum(|task| task.written_bytes),
        lines(&rows_by_executor(tasks))
    );
    for task in tasks.iter().take(if all { usize::MAX } else { 1 }) {
        text += &format!("\na task on {}:\n{}", task.executor, task.plan.trim_end());
    }
    text
}

fn lines(rows_by_executor: &RowsByExecutor) -> String {
    let lines = rows_by_executor.iter().map(|(executor, devices)| {
        let rows = devices
            .iter()
            .map(|(device, rows)| format!("rows_{}={rows}", device.replace(':', "")));
        match devices.is_empty() {
            true => format!("{executor}: no kernel ran"),
            false => format!("{executor}: {}", Vec::from_iter(rows).join(", ")),
        }
    });
    Vec::from_iter(lines).join("\n")
}

fn table(rows: ExplainRows, columns: &DFSchema) -> Result<Plan> {
    let (titles, texts): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    let arrays = [titles, texts].map(|column| Arc::new(StringArray::from(column)) as ArrayRef);
    let batch = RecordBatch::try_new(columns.inner().clone(), arrays.into())?;
    Ok(MemorySourceConfig::try_new_exec(
        &[vec![batch]],
        columns.inner().clone(),
        None,
    )?)
}
