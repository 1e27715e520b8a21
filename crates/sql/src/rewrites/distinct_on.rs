//! Plans `DISTINCT ON` as an aggregate whose columns have names of their own.
//!
//! DataFusion 55 names them for their expressions, and so refuses a result that comes twice. It panics on a repeated
//! sort key.

use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, internal_datafusion_err};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::expr_rewriter::normalize_col;
use datafusion::logical_expr::{
    Aggregate, DistinctOn, Expr, LogicalPlan, LogicalPlanBuilder, SortExpr,
};
use datafusion::optimizer::OptimizerConfig;

use super::Rewritten;

/// `keys`, without those that an earlier one has made needless.
pub(super) fn distinct_keys(keys: &[SortExpr]) -> Vec<SortExpr> {
    let bare: Vec<_> = (keys
        .iter()
        .map(|key| key.expr.clone().unalias_nested().data))
    .collect();
    let is_new = |&(place, key): &(usize, &SortExpr)| {
        key.expr.is_volatile() || !bare[..place].contains(&bare[place])
    };
    keys.iter()
        .enumerate()
        .filter(is_new)
        .map(|(_, key)| key.clone())
        .collect()
}

pub(super) fn replace(node: DistinctOn, config: &dyn OptimizerConfig) -> Rewritten {
    let registry = config.function_registry();
    let first = registry
        .ok_or_else(|| internal_datafusion_err!("DISTINCT ON needs the function first_value"))?;
    let first = first.udaf("first_value")?;
    let order = node.sort_expr.unwrap_or_default();
    let column = |kind: &str, place: usize| Column::new_unqualified(format!("__{kind}_{place}"));
    let (mut keys, mut sorted, mut values, mut results) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (place, key) in node.on_expr.into_iter().enumerate() {
        let name = column("key", place);
        sorted.extend(
            order
                .get(place)
                .map(|own| own.with_expr(Expr::Column(name.clone()))),
        );
        keys.push(normalize_col(key.unalias(), &node.input)?.alias(name.name));
    }
    let order = distinct_keys(&order);
    for (place, (value, result)) in node
        .select_expr
        .into_iter()
        .zip(node.schema.columns())
        .enumerate()
    {
        let call = AggregateFunction::new_udf(
            first.clone(),
            vec![value.unalias()],
            false,
            None,
            order.clone(),
            None,
        );
        let name = column("first", place);
        values.push(normalize_col(Expr::AggregateFunction(call), &node.input)?.alias(&name.name));
        results.push(Expr::Column(name).alias_qualified(result.relation, result.name));
    }
    let mut plan = LogicalPlanBuilder::from(LogicalPlan::Aggregate(Aggregate::try_new(
        node.input, keys, values,
    )?));
    if !sorted.is_empty() {
        plan = plan.sort(sorted)?;
    }
    Ok(Transformed::yes(plan.project(results)?.build()?))
}
