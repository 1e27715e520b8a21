//! Finds the steps of a query whose result may depend on the order in which rows arrive.
//!
//! Such a step is still settled if its keys tell all different rows apart, and a query can find that out.

use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::functions_aggregate::count::count_all;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{
    Distinct, Expr, LogicalPlan, LogicalPlanBuilder, SortExpr, WindowFrameUnits, ident, lit,
};

use super::limit::order_of;

/// The aggregates to which the order of their rows makes no difference but rounding, by the start of their names.
const ORDERLESS: &str = "count sum avg min max bool_ bit_ median percentile_ quantile_ var stddev corr covar \
    regr_ approx_distinct grouping";

/// The window functions that give all peers one value.
const RANKS: [&str; 4] = ["rank", "dense_rank", "percent_rank", "cume_dist"];

/// A step that may take the rows of `input` in any order if they have the same `keys`.
pub(super) struct OrderedStep<'a> {
    /// What a message calls it.
    pub name: &'static str,
    input: &'a LogicalPlan,
    keys: Vec<Expr>,
}

impl OrderedStep<'_> {
    /// A query that has a row if two different rows tie.
    pub(super) fn search_for_ties(&self) -> Result<LogicalPlan> {
        let name = |index| format!("key_{index}");
        let keys = self.keys.iter().enumerate();
        let keys = keys.map(|(index, key)| key.clone().unalias().alias(name(index)));
        LogicalPlanBuilder::from(self.input.clone())
            .distinct()?
            .project(keys.chain([lit(1).alias("one")]))?
            .aggregate(
                (0..self.keys.len()).map(name).map(ident),
                [count_all().unalias().alias("rows")],
            )?
            .filter(ident("rows").gt(lit(1_i64)))?
            .limit(0, Some(1))?
            .build()
    }
}

/// Calls `visit` with each such step of `plan`.
pub(super) fn for_each_step(
    plan: &LogicalPlan,
    mut visit: impl FnMut(OrderedStep<'_>),
) -> Result<()> {
    let search = |node: &LogicalPlan| {
        steps_of(node)?.into_iter().for_each(&mut visit);
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(search).map(drop)
}

fn steps_of(node: &LogicalPlan) -> Result<Vec<OrderedStep<'_>>> {
    let mut steps = Vec::new();
    let mut add = |name, input, groups: &[Expr], order: &[SortExpr]| {
        let keys = groups.iter().chain(order.iter().map(|key| &key.expr));
        let keys = keys.cloned().collect();
        steps.push(OrderedStep { name, input, keys });
    };
    match node {
        LogicalPlan::Limit(limit) => match order_of(&limit.input) {
            Some(sort) => add("a LIMIT", &*sort.input, &[], &sort.expr),
            None => add("a LIMIT", &limit.input, &[], &[]),
        },
        LogicalPlan::Sort(sort) if sort.fetch.is_some() => {
            add("a LIMIT", &sort.input, &[], &sort.expr);
        }
        LogicalPlan::Distinct(Distinct::On(first)) => {
            let order = first.sort_expr.as_deref().unwrap_or_default();
            add("DISTINCT ON", &first.input, &first.on_expr, order);
        }
        LogicalPlan::Window(_) | LogicalPlan::Aggregate(_) => {
            let groups: Vec<Expr> = match node {
                // The set with the fewest keys has the most ties.
                LogicalPlan::Aggregate(aggregate)
                    if grouping_set_to_exprlist(&aggregate.group_expr)?
                        .into_iter()
                        .eq(&aggregate.group_expr) =>
                {
                    aggregate.group_expr.clone()
                }
                _ => Vec::new(),
            };
            let input = node.inputs()[0];
            node.apply_expressions(|expr| {
                expr.apply(|expr| {
                    match expr {
                        Expr::AggregateFunction(call) if !is_orderless(call.func.name()) => {
                            add("an aggregate", input, &groups, &call.params.order_by);
                        }
                        Expr::WindowFunction(call) if tells_peers_apart(call) => {
                            let params = &call.params;
                            add("a window", input, &params.partition_by, &params.order_by);
                        }
                        _ => {}
                    }
                    Ok(TreeNodeRecursion::Continue)
                })
            })?;
        }
        _ => {}
    }
    Ok(steps)
}

fn is_orderless(name: &str) -> bool {
    (ORDERLESS.split_whitespace()).any(|start| name.starts_with(start))
}

fn tells_peers_apart(call: &WindowFunction) -> bool {
    let (name, frame) = (call.fun.name(), &call.params.window_frame);
    let takes_whole_peers = frame.units != WindowFrameUnits::Rows
        || frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
    !(RANKS.contains(&name) || is_orderless(name) && takes_whole_peers)
}
