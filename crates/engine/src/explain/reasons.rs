//! Says why each operator of a finished plan was left to DataFusion.

use std::cell::LazyCell;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use manylane_common::{ExprRef, Plan};
use manylane_lower::is_leaf;
use manylane_placement::Placement;

use crate::operators::usage_of;
use crate::optimizer::isolate::obstacle;
use crate::optimizer::refusal;
use crate::pipeline::FusedExec;
use crate::topk::grouped::GroupTopKExec;
use crate::upstream::unfused::as_written;
use crate::vector::project::VectorProjectionExec;

/// Operators that move rows or merge the groups of kernels, so that there is nothing to fuse.
const PLUMBING: [&str; 22] = [
    "AnalyzeExec",
    "BufferExec",
    "CoalesceBatchesExec",
    "CoalescePartitionsExec",
    "CollectJoinKeysExec",
    "CooperativeExec",
    "DataSinkExec",
    "DecodeExec",
    "ExplainNotesExec",
    "GlobalLimitExec",
    "GroupingSetsExec",
    "InOrderExec",
    "InterleaveExec",
    "JoinKeysExec",
    "KeepEncodedExec",
    "LocalLimitExec",
    "MergeGroupsExec",
    "PiecesExec",
    "RepartitionExec",
    "ScalarSubqueryExec",
    "SharedScanExec",
    "UnionExec",
];

/// The most characters of an expression that a reason quotes.
const MAX_QUOTED_CHARS: usize = 80;

/// Whether `node` is an operator that DataFusion spends its own time in, reading included.
pub fn is_unfused(node: &Plan) -> bool {
    usage_of(node).is_none() && !node.is::<GroupTopKExec>() && !PLUMBING.contains(&node.name())
}

/// The `not fused:` lines for `node`.
pub fn unfused_reasons(node: &Plan, placement: &Placement) -> Vec<String> {
    if let Some(vectors) = node.downcast_ref::<VectorProjectionExec>() {
        let line = |expr| {
            format!(
                "VectorProjectionExec: {}: not fused: DataFusion computes it beside the vectors",
                quote(expr)
            )
        };
        return vectors.hosted().into_iter().map(line).collect();
    }
    if !is_unfused(node) {
        return Vec::new();
    }
    let (name, node) = (node.name(), &as_written(node));
    let whole = LazyCell::new(|| match refusal(node, placement) {
        Some(why) => why.0,
        None => "DataFusion placed it after the pipelines were formed".to_owned(),
    });
    let Some((exprs, schema)) = computed(node) else {
        let aggregate = node.downcast_ref::<AggregateExec>();
        let why = match aggregate.map(|a| (a.mode(), a.group_expr().is_true_no_grouping())) {
            Some((AggregateMode::Final, true)) => {
                "it merges one row from each partition".to_owned()
            }
            _ if node.is::<SortExec>() && follows_top(node) => {
                "it orders the rows that a kernel has kept".to_owned()
            }
            Some(_) if below(node).is::<GroupTopKExec>() => {
                "it picks from the rows that a top-k of each group has kept".to_owned()
            }
            _ if node.is::<SortPreservingMergeExec>() => {
                "it merges the sorted rows of all partitions".to_owned()
            }
            _ if node.children().is_empty() => return Vec::new(),
            _ => whole.clone(),
        };
        return vec![format!("{name}: not fused: {why}")];
    };
    let lines = exprs.iter().map(|expr| {
        let why = obstacle(expr, &schema).map_or_else(|| whole.clone(), |why| why.0);
        format!("{name}: {}: not fused: {why}", quote(expr))
    });
    lines.collect()
}

fn follows_top(node: &Plan) -> bool {
    below(node)
        .downcast_ref()
        .is_some_and(FusedExec::ends_in_top)
}

/// The first operator under `node` that does more than move rows.
fn below(mut node: &Plan) -> &Plan {
    while let [input] = node.children()[..] {
        node = input;
        if !PLUMBING.contains(&node.name()) {
            break;
        }
    }
    node
}

/// The expressions of a filter, a projection or a scan that took one over, with what they read.
fn computed(node: &Plan) -> Option<(Vec<ExprRef>, SchemaRef)> {
    if let Some(filter) = node.downcast_ref::<FilterExec>() {
        let conjuncts = split_conjunction(filter.predicate()).into_iter().cloned();
        return Some((conjuncts.collect(), filter.input().schema()));
    }
    let (items, schema) = match node.downcast_ref::<ProjectionExec>() {
        Some(projection) => (projection.expr(), projection.input().schema()),
        None => {
            let source = node.downcast_ref::<DataSourceExec>()?.data_source();
            let files = source.downcast_ref::<FileScanConfig>()?.file_source();
            (
                files.projection()?.as_ref(),
                files.table_schema().table_schema().clone(),
            )
        }
    };
    let exprs = items.iter().map(|item| item.expr.clone());
    Some((exprs.filter(|expr| !is_leaf(expr)).collect(), schema))
}

fn quote(expr: &ExprRef) -> String {
    let text = expr.to_string();
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
