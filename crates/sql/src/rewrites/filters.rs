//! Lets DataFusion push a condition down only where it still holds for the same rows.
//!
//! Version 55 pushes one past a volatile group key (<https://github.com/apache/datafusion/issues/25415>) and below a
//! total, which then gives its row. It matches columns by their printed names. Given several conditions, it takes
//! `1 = x AND x = 1` for a contradiction, and moves `a / b > 1` ahead of `b > 0`. So it is given one at a time.
//!
//! A condition that passes a projection takes in a copy of each expression that it reads. Through a chain of
//! projections it would grow exponentially, so it stops once it is large.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{BinaryExpr, Expr, Filter, Join, LogicalPlan, Operator, Projection};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::effects::{can_fail, matches_pattern};
use super::logic::distinct;
use super::{Rewritten, filter_chains};
use crate::subqueries::Materialized;

/// A condition takes in no more copies once its operands nest so deeply.
const MAX_DEPTH: usize = 4;

/// It takes in no more than so many copies, unless they have no more than so many operations in all.
const MAX_COPIES: usize = 4;
const MAX_COPIED_OPERATIONS: usize = 64;

pub(super) fn push_down(
    rule: &dyn OptimizerRule,
    mut node: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Rewritten {
    match &node {
        LogicalPlan::Filter(_) => {
            if let Some(chain) = filter_chains::sink(&node)? {
                return Ok(Transformed::yes(chain));
            }
        }
        LogicalPlan::Join(join) if is_open(join) => return rule.rewrite(node, config),
        _ => return Ok(Transformed::no(node)),
    }
    let mut conditions = Vec::new();
    while let LogicalPlan::Filter(filter) = node {
        conditions.splice(..0, split_conjunction_owned(filter.predicate));
        node = Arc::unwrap_or_clone(filter.input);
    }
    let (schema, mut conditions) = (node.schema().clone(), tighten(distinct(conditions)));
    // A condition that cannot fail may go ahead of any other.
    conditions.sort_by_cached_key(|part| can_fail(part, &schema) || matches_pattern(part));
    let mut order = match &node {
        LogicalPlan::Join(join) => join
            .filter
            .clone()
            .map_or(Vec::new(), split_conjunction_owned),
        _ => Vec::new(),
    };
    let mut kept = Vec::new();
    for condition in conditions {
        if !may_pass(&condition, &node) {
            kept.push(condition);
            continue;
        }
        // From a join's keys DataFusion infers a condition on the other side, for rows that this one would never see.
        let mut keys = Vec::new();
        if let LogicalPlan::Join(join) = &mut node {
            order.push(condition.clone());
            if can_fail(&condition, &schema) {
                keys = std::mem::take(&mut join.on);
            }
        }
        node = rule.rewrite(filter(condition, node), config)?.data;
        if let LogicalPlan::Filter(filter) = node {
            kept.push(filter.predicate);
            node = Arc::unwrap_or_clone(filter.input);
        }
        if let LogicalPlan::Join(join) = &mut node {
            join.on.append(&mut keys);
        }
    }
    if let LogicalPlan::Join(join) = &mut node
        && let Some(condition) = join.filter.take()
    {
        let mut parts = split_conjunction_owned(condition);
        parts.sort_by_cached_key(|part| order.iter().position(|written| written == part));
        join.filter = conjunction(parts);
    }
    Ok(Transformed::yes(match conjunction(kept) {
        Some(condition) => filter(condition, node),
        None => node,
    }))
}

/// `conditions`, with only the tightest of those that bound one column by an integer or a date in the same way.
fn tighten(conditions: Vec<Expr>) -> Vec<Expr> {
    let (mut kept, mut bounds) = (Vec::new(), HashMap::new());
    for condition in conditions {
        if let Expr::BinaryExpr(BinaryExpr { left, op, right }) = &condition
            && let (Expr::Column(column), Some(bound)) = (&**left, right.as_literal())
            && let ty = bound.data_type()
            && (ty.is_integer() || ty == DataType::Date32)
            && !bound.is_null()
            && matches!(
                op,
                Operator::Gt | Operator::GtEq | Operator::Lt | Operator::LtEq
            )
        {
            let first = (kept.len(), bound.clone());
            let (place, known) = bounds.entry((column.clone(), *op, ty)).or_insert(first);
            if *place < kept.len() {
                if (*bound > *known) == matches!(op, Operator::Gt | Operator::GtEq) {
                    *known = bound.clone();
                    kept[*place] = condition;
                }
                continue;
            }
        }
        kept.push(condition);
    }
    kept
}

fn filter(condition: Expr, input: LogicalPlan) -> LogicalPlan {
    LogicalPlan::Filter(Filter::new(condition, Arc::new(input)))
}

/// Whether the condition of `join` may be evaluated on its sides. For `NOT IN`, that would hide a NULL.
fn is_open(join: &Join) -> bool {
    (join.filter.as_ref()).is_none_or(|condition| !join.null_aware && !condition.is_volatile())
}

/// Whether two columns print alike, as `t.a` and the column that `t.a::TEXT` gives do.
pub(super) fn has_namesakes(schema: &DFSchema) -> bool {
    let mut seen = HashSet::new();
    !schema
        .field_names()
        .into_iter()
        .all(|name| seen.insert(name))
}

/// Whether DataFusion may be asked to move `condition` below `node`.
fn may_pass(condition: &Expr, node: &LogicalPlan) -> bool {
    match node {
        LogicalPlan::TableScan(_) | LogicalPlan::Sort(_) | LogicalPlan::Repartition(_) => true,
        LogicalPlan::Projection(projection) if would_swell(condition, projection) => false,
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => {
            !has_namesakes(node.schema())
        }
        // Below the other nodes, it would be evaluated for other rows.
        _ if condition.is_volatile() => false,
        _ if Materialized::of(node).is_some() => false,
        LogicalPlan::Join(join) => is_open(join),
        LogicalPlan::Aggregate(aggregate) => {
            let is_steady = |key: &Expr| !key.is_volatile() && !matches!(key, Expr::GroupingSet(_));
            !aggregate.group_expr.is_empty()
                && aggregate.group_expr.iter().all(is_steady)
                && !has_namesakes(node.schema())
        }
        _ => true,
    }
}

/// The nodes of `expr` that compute something.
fn operations(expr: &Expr) -> usize {
    let mut count = 0;
    let _ = expr.apply(|node| {
        let is_plain = matches!(node, Expr::Column(_) | Expr::Literal(..) | Expr::Alias(_));
        count += usize::from(!is_plain);
        Ok(TreeNodeRecursion::Continue)
    });
    count
}

/// Whether `expr` nests at least `depth` operations, apart from the logic that connects its tests.
fn reaches(expr: &Expr, depth: usize) -> bool {
    let mut pending = vec![(expr, depth)];
    while let Some((expr, left)) = pending.pop() {
        let is_logic = matches!(expr, Expr::BinaryExpr(binary) if binary.op.is_logic_operator());
        if left == 0 {
            return true;
        }
        let _ = expr.apply_children(|child| {
            pending.push((child, left - usize::from(!is_logic)));
            Ok(TreeNodeRecursion::Continue)
        });
    }
    false
}

/// Whether `condition` would grow too large below `projection`.
fn would_swell(condition: &Expr, projection: &Projection) -> bool {
    let (mut copies, mut copied) = (0, 0);
    for (column, count) in condition.column_refs_counts() {
        let index = projection.schema.maybe_index_of_column(column);
        let own = index.map_or(0, |index| operations(&projection.expr[index]));
        (copies, copied) = (copies + count * own.min(1), copied + count * own);
    }
    copies > MAX_COPIES && copied > MAX_COPIED_OPERATIONS
        || copies > 0 && reaches(condition, MAX_DEPTH)
}
