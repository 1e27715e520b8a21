//! Keeps a scan's rows in the order of its input, as people expect of a file, with every core busy.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use manylane_common::Plan;

use crate::pipeline::FusedExec;
use crate::scan::in_order::InOrderExec;
use crate::scan::series::SeriesExec;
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

/// Without the merge that [`physical_plan`] puts on top, for a caller that takes the partitions in turn itself.
pub fn without_ordered_merge(plan: Plan) -> Plan {
    let merge = plan.downcast_ref::<InOrderExec>();
    merge.map(|merge| merge.input.clone()).unwrap_or(plan)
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

/// Whether each partition of `plan` reads its own range of a source that ends, and nothing else.
fn is_scan(mut plan: &Plan) -> bool {
    while plan
        .downcast_ref::<FusedExec>()
        .is_some_and(|fused| !fused.reduces())
        || plan.is::<ProjectionExec>()
        || plan.is::<VectorProjectionExec>()
        || plan.is::<FilterExec>()
        || plan.is::<LocalLimitExec>()
        || plan.is::<CooperativeExec>()
        || plan.is::<ScalarSubqueryExec>()
    {
        plan = plan.children()[0];
    }
    (plan.is::<DataSourceExec>() || plan.is::<SeriesExec>()) && !plan.boundedness().is_unbounded()
}

/// The physical plan of a logical plan that has been optimised.
pub async fn physical_plan(state: &SessionState, plan: &LogicalPlan) -> Result<Plan> {
    keep_scan_order(unordered_plan(state, plan).await?)
}

/// The same, for a caller that sees to the order of the partitions itself.
pub async fn unordered_plan(state: &SessionState, plan: &LogicalPlan) -> Result<Plan> {
    state
        .query_planner()
        .create_physical_plan(plan, state)
        .await
}
