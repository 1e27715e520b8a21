//! What DataFusion 55 drops from a window without a word when it sends one: `IGNORE NULLS`, and `FILTER`.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{Expr, LogicalPlan, when};
use datafusion::physical_expr::window::StandardWindowExpr;
use datafusion_proto::protobuf::PhysicalPlanNode;
use datafusion_proto::protobuf::physical_plan_node::PhysicalPlanType;
use manylane::cluster as engine;

use crate::Plan;
use crate::operators::window_functions;

/// The starts of the names of aggregates to which a row is as good as absent if its first argument is NULL.
const SKIPPING_NULLS: [&str; 15] = [
    "approx_",
    "avg",
    "bit_",
    "bool_",
    "corr",
    "count",
    "covar",
    "max",
    "median",
    "min",
    "percentile_",
    "regr_",
    "stddev",
    "sum",
    "var",
];

/// Puts `IGNORE NULLS` into `node`, which was made of `plan`. The message has a field for it, which is read.
pub fn restore_ignore_nulls(plan: &Plan, node: &mut PhysicalPlanNode) {
    let Some(PhysicalPlanType::Window(window)) = &mut node.physical_plan_type else {
        return;
    };
    for (function, sent) in window_functions(plan)
        .into_iter()
        .flatten()
        .zip(&mut window.window_expr)
    {
        if let Some(standard) = function.as_any().downcast_ref::<StandardWindowExpr>() {
            // Only this shows it.
            sent.ignore_nulls = !format!("{:?}", standard.get_standard_func_expr())
                .ends_with(" ignore_nulls: false }");
        }
    }
}

/// `query` with each window's `FILTER` as a `CASE` around its argument.
pub fn without_filters(query: LogicalPlan) -> Result<LogicalPlan> {
    let fold = |expr: Expr| {
        let Expr::WindowFunction(mut call) = expr else {
            return Ok(Transformed::no(expr));
        };
        let Some(filter) = call.params.filter.take() else {
            return Ok(Transformed::no(Expr::WindowFunction(call)));
        };
        let name = call.fun.name().to_owned();
        match call.params.args.first_mut() {
            Some(argument) if SKIPPING_NULLS.iter().any(|start| name.starts_with(start)) => {
                *argument = when(*filter, argument.clone()).end()?;
                Ok(Transformed::yes(Expr::WindowFunction(call)))
            }
            _ => plan_err!(
                "on a cluster, {name} cannot have a FILTER in a window; put a CASE in its argument"
            ),
        }
    };
    let fold_all = |node: LogicalPlan| match node {
        LogicalPlan::Window(_) => engine::keeping_names(node, |expr| expr.transform_up(fold)),
        _ => Ok(Transformed::no(node)),
    };
    Ok(query.transform_up(fold_all)?.data)
}
