//! The functions that must know every operator of the engine, so that the operators need not know each other.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::projection::ProjectionExec;
use futures::StreamExt;
use manylane_common::Plan;
use manylane_common::batch::Batches;
use manylane_common::task::ahead;
use manylane_placement::Placement;

use crate::metrics::Usage;
use crate::pipeline::{FusedExec, stream};
use crate::scan::adapter::EncodingExec;
use crate::scan::in_order::InOrderExec;
use crate::scan::parquet::open_parquet;
use crate::sort::FusedSortExec;
use crate::table::scan::TableScan;
use crate::topk::grouped::GroupTopKExec;
use crate::vector::device_metrics_of;
use crate::window::FusedWindowExec;

/// What the devices have done for `node`, if it is an operator that uses any.
pub fn usage_of(node: &Plan) -> Option<Usage> {
    let fused = node
        .downcast_ref::<FusedExec>()
        .map(|fused| &fused.device_metrics);
    let sort = || {
        node.downcast_ref::<FusedSortExec>()
            .map(|sort| &sort.device_metrics)
    };
    let window = || {
        node.downcast_ref::<FusedWindowExec>()
            .map(|window| &window.device_metrics)
    };
    fused
        .or_else(sort)
        .or_else(window)
        .or_else(|| device_metrics_of(node))
        .map(|device_metrics| device_metrics.total())
}

/// The placement of some pipeline or window in `plan`.
pub(crate) fn placement_in(plan: &Plan) -> Option<&Placement> {
    let window = plan.downcast_ref::<FusedWindowExec>();
    (window.map(|window| &window.placement))
        .or_else(|| plan.downcast_ref().map(FusedExec::placement))
        .or_else(|| plan.children().into_iter().find_map(placement_in))
}

/// A partition of `plan`, in compact forms if it has any.
pub fn open(plan: &Plan, partition: usize, context: &Arc<TaskContext>) -> Result<Batches> {
    if let Some(table) = TableScan::of(plan) {
        let batches = futures::stream::iter(table.stored(partition));
        let yielding = |batch| async {
            tokio::task::consume_budget().await;
            batch
        };
        Ok(batches.then(yielding).boxed())
    } else if let Some(batches) = open_parquet(plan, partition, None, context) {
        Ok(batches)
    } else if let Some(fused) = plan.downcast_ref::<FusedExec>() {
        Ok(stream::open(fused, partition, context.clone(), true))
    } else if let Some(sort) = plan.downcast_ref::<FusedSortExec>() {
        Ok(sort.open(partition, context))
    } else if let Some(window) = plan.downcast_ref::<FusedWindowExec>() {
        window.open(partition, context)
    } else if let Some(top) = plan.downcast_ref::<GroupTopKExec>() {
        top.open(partition, context)
    } else if let Some(merge) = plan.downcast_ref::<InOrderExec>() {
        Ok(merge.open(open, context))
    } else if let Some(adapter) = plan.downcast_ref::<EncodingExec>() {
        open(&adapter.input, partition, context)
    } else if let Some(columns) = chosen_columns(plan) {
        let batches = open(plan.children()[0], partition, context)?;
        Ok((batches.map(move |batch| Ok(batch?.project(&columns)?))).boxed())
    } else {
        Ok(plan.execute(partition, context.clone())?.boxed())
    }
}

/// The same, and also through a merge of partitions as they come.
pub(crate) fn open_merged(
    plan: &Plan,
    partition: usize,
    context: &Arc<TaskContext>,
) -> Result<Batches> {
    let merge = plan.downcast_ref::<CoalescePartitionsExec>();
    let Some(input) = merge
        .filter(|_| plan.fetch().is_none())
        .map(|it| it.input())
    else {
        return open(plan, partition, context);
    };
    let start = |partition| Ok(ahead(open(input, partition, context)?, 1));
    let all = (0..input.properties().partitioning.partition_count()).map(start);
    Ok(futures::stream::select_all(all.collect::<Result<Vec<_>>>()?).boxed())
}

/// The input's columns that `plan` gives, if it is a projection of nothing else.
fn chosen_columns(plan: &Plan) -> Option<Vec<usize>> {
    let items = plan.downcast_ref::<ProjectionExec>()?.expr().iter();
    items
        .map(|item| item.expr.downcast_ref().map(Column::index))
        .collect()
}
