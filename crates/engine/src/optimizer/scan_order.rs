//! Keeps a scan's rows in the order of its input, as people expect of a file, with every core busy.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::future::BoxFuture;
use manylane_common::Plan;

use crate::operators::{self, usage_of};
use crate::pipeline::FusedExec;
use crate::plan::estimated_rows;
use crate::scan::adapter::{BatchForm, EncodingExec};
use crate::scan::in_order::InOrderExec;
use crate::scan::morsels::{morsel_rows, split};
use crate::scan::parquet::is_own_scan;
use crate::scan::series::SeriesExec;
use crate::settings::Settings;
use crate::table::scan::TableScan;
use crate::vector::project::VectorProjectionExec;

/// `plan`, taking a scan's partitions in turn wherever DataFusion would take them as they come.
fn keep_scan_order(plan: Plan) -> Result<Plan> {
    if is_scan(&plan) && plan.output_partitioning().partition_count() > 1 {
        return Ok(Arc::new(InOrderExec::new(plan)));
    }
    let replace =
        |node: Plan| Ok(merge_in_order(&node).map_or(Transformed::no(node), Transformed::yes));
    plan.transform_up(replace).data()
}

/// `plan` as one partition, taking partitions in turn wherever they would be taken as they come. It must not
/// repartition, since a partition that waits could then hold up the others.
pub fn all_in_order(plan: Plan) -> Result<Plan> {
    let plan: Plan = match plan.output_partitioning().partition_count() {
        1 => plan,
        _ => Arc::new(CoalescePartitionsExec::new(plan)),
    };
    let replace = |node: Plan| {
        Ok(node
            .downcast_ref()
            .map(in_order)
            .map_or(Transformed::no(node), Transformed::yes))
    };
    plan.transform_up(replace).data()
}

/// `node` with the partitions in turn, if it takes those of a scan as they come.
pub(crate) fn merge_in_order(node: &Plan) -> Option<Plan> {
    let merge = node.downcast_ref::<CoalescePartitionsExec>();
    merge.filter(|merge| is_scan(merge.input())).map(in_order)
}

pub(crate) fn in_order(merge: &CoalescePartitionsExec) -> Plan {
    let ordered = Arc::new(InOrderExec::new(merge.input().clone()));
    match merge.fetch() {
        Some(fetch) => Arc::new(GlobalLimitExec::new(ordered, 0, Some(fetch))),
        None => ordered,
    }
}

/// The input of `plan`, if each of its partitions takes that of the input and no other.
fn step_input(plan: &Plan) -> Option<&Plan> {
    let is_step = plan
        .downcast_ref::<FusedExec>()
        .is_some_and(|fused| !fused.reduces())
        || plan.is::<ProjectionExec>()
        || plan.is::<VectorProjectionExec>()
        || plan.is::<FilterExec>()
        || plan.is::<LocalLimitExec>()
        || plan.is::<CooperativeExec>()
        || plan.is::<ScalarSubqueryExec>();
    is_step.then(|| plan.children()[0])
}

/// `plan` and the steps below it, down to their source.
fn steps(plan: &Plan) -> Vec<&Plan> {
    std::iter::successors(Some(plan), |plan| step_input(plan)).collect()
}

/// Whether each partition of `plan` reads its own range of a source that ends, and nothing else.
fn is_scan(plan: &Plan) -> bool {
    steps(plan).pop().is_some_and(|source| {
        (source.is::<DataSourceExec>() || source.is::<SeriesExec>())
            && !source.boundedness().is_unbounded()
    })
}

/// A scan with its source in morsels, if that is large and the steps give the same rows then.
async fn in_morsels(plan: &Plan, threads: usize) -> Result<Option<Plan>> {
    /// A smaller `LIMIT` is met within the first partition.
    const MIN_FETCH: usize = 1 << 20;
    // Only above several partitions is there a limit on all of them together.
    let has_partitions = plan.output_partitioning().partition_count() > 1;
    let can_repeat = |step: &&Plan| {
        step.fetch()
            .is_none_or(|fetch| has_partitions && fetch >= MIN_FETCH)
            && step.downcast_ref().is_none_or(FusedExec::is_row_by_row)
    };
    let mut steps = steps(plan);
    let is_fit = is_scan(plan)
        && steps.iter().all(can_repeat)
        && (has_partitions || steps.len() > 1 || is_own_scan(plan));
    let Some(source) = steps.pop().filter(|_| is_fit) else {
        return Ok(None);
    };
    let split = match TableScan::of(source) {
        Some(table) => (estimated_rows(source).and_then(|rows| morsel_rows(rows, threads)))
            .map(|rows| table.in_morsels(rows)),
        None => split(source, threads).await?,
    };
    let rebuild = |input: Plan, step: &Plan| with_first_child(step, input);
    split
        .map(|source| steps.into_iter().rev().try_fold(source, rebuild))
        .transpose()
}

fn with_first_child(node: &Plan, child: Plan) -> Result<Plan> {
    let mut children: Vec<Plan> = node.children().into_iter().cloned().collect();
    children[0] = child;
    replace_children_if_necessary(node.clone(), children)
}

/// The input of `node` if it merges the sorted partitions of a series, and otherwise `node`. Their order comes from that of
/// the series, so one after another they are in order too.
fn below_merge_of_series(node: &Plan) -> &Plan {
    let merge = (node.downcast_ref::<SortPreservingMergeExec>()).filter(|_| node.fetch().is_none());
    let is_of_series = |input: &&Plan| {
        steps(input)
            .pop()
            .is_some_and(|source| source.is::<SeriesExec>())
    };
    merge
        .map(|merge| merge.input())
        .filter(is_of_series)
        .unwrap_or(node)
}

/// `node` with morsels below each ordered merge, and below the result if it `is_result`.
fn with_morsels(node: Plan, is_result: bool, threads: usize) -> BoxFuture<'static, Result<Plan>> {
    Box::pin(async move {
        let scan = node.downcast_ref::<InOrderExec>().map(|merge| &merge.input);
        if let Some(scan) = scan.or(is_result.then(|| below_merge_of_series(&node)))
            && let Some(morsels) = in_morsels(scan, threads).await?
        {
            return Ok(Arc::new(InOrderExec::of_morsels(morsels)) as Plan);
        }
        let gives_result = node.is::<DataSinkExec>() || node.is::<AnalyzeExec>();
        let mut children: Vec<Plan> = node.children().into_iter().cloned().collect();
        for child in &mut children {
            let is_result = gives_result && child.output_partitioning().partition_count() == 1;
            *child = with_morsels(child.clone(), is_result, threads).await?;
        }
        replace_children_if_necessary(node, children)
    })
}

/// `plan`, with our decoders for the scans of Parquet that DataFusion's operators or the caller would start.
fn with_own_decoders(plan: Plan) -> Result<Plan> {
    let decoded = |input: Plan| match is_own_scan(&input) {
        true => Arc::new(EncodingExec {
            input,
            open_input: operators::open,
            form: BatchForm::Decoded,
        }),
        false => input,
    };
    let replace = |node: Plan| {
        let opens_input = usage_of(&node).is_some() && !node.is::<VectorProjectionExec>();
        let mut children: Vec<Plan> = node.children().into_iter().cloned().collect();
        for child in children.iter_mut().skip(opens_input.into()) {
            *child = decoded(child.clone());
        }
        let replaced = replace_children_if_necessary(node.clone(), children)?;
        Ok(Transformed::new_transformed(
            replaced.clone(),
            !Arc::ptr_eq(&replaced, &node),
        ))
    };
    plan.transform_up(replace).data().map(decoded)
}

/// `plan`, in which each sink that `takes_encoded` batches gets them.
pub fn with_encoded_input(plan: Plan, takes_encoded: fn(&dyn DataSink) -> bool) -> Result<Plan> {
    let replace = |node: Plan| {
        let Some(exec) = node
            .downcast_ref::<DataSinkExec>()
            .filter(|it| takes_encoded(it.sink()))
        else {
            return Ok(Transformed::no(node));
        };
        let input = EncodingExec {
            input: exec.input().clone(),
            open_input: operators::open_merged,
            form: BatchForm::Encoded,
        };
        with_first_child(&node, Arc::new(input)).map(Transformed::yes)
    };
    plan.transform_down(replace).data()
}

/// The physical plan of a logical plan that has been optimised.
pub async fn physical_plan(state: &SessionState, plan: &LogicalPlan) -> Result<Plan> {
    let plan = keep_scan_order(unordered_plan(state, plan).await?)?;
    finish(
        with_morsels(plan, true, state.config().target_partitions()).await?,
        state,
    )
}

/// The same, for a caller that runs all partitions at once, and puts their rows one after another.
pub async fn partitioned_plan(state: &SessionState, plan: &LogicalPlan) -> Result<Plan> {
    finish(unordered_plan(state, plan).await?, state)
}

fn finish(plan: Plan, state: &SessionState) -> Result<Plan> {
    match Settings::active(state.config_options()) {
        Some(_) => with_own_decoders(plan),
        None => Ok(plan),
    }
}

/// The plan as the optimiser leaves it, for a caller that takes it apart.
pub async fn unordered_plan(state: &SessionState, plan: &LogicalPlan) -> Result<Plan> {
    state
        .query_planner()
        .create_physical_plan(plan, state)
        .await
}
