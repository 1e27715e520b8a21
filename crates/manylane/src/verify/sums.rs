//! Perturbs the terms of float sums, to show how far rounding could move an answer that is made from
//! them. Where terms cancel, that is far more than a share of the sum itself.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::functions::math::expr_fn::abs;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, lit};
use manylane_sql::keeping_names;

use super::compare::RELATIVE_TOLERANCE;

/// `plan`, with each term of a whole table's float `sum` or `avg` raised by the tolerance.
pub(super) fn perturb(plan: &LogicalPlan) -> Result<LogicalPlan> {
    let perturb_node = |node: LogicalPlan| {
        let schema = match &node {
            LogicalPlan::Aggregate(whole) if whole.group_expr.is_empty() => {
                whole.input.schema().clone()
            }
            _ => return Ok(Transformed::no(node)),
        };
        let perturb_call = |mut expr: Expr| {
            if let Expr::AggregateFunction(call) = &mut expr
                && let ("sum" | "avg", [term]) = (call.func.name(), &mut call.params.args[..])
                && term.get_type(&schema)? == DataType::Float64
            {
                *term = term.clone() + abs(term.clone()) * lit(RELATIVE_TOLERANCE);
            }
            Ok(Transformed::yes(expr))
        };
        keeping_names(node, |expr| expr.transform_up(perturb_call))
    };
    plan.clone()
        .transform_up_with_subqueries(perturb_node)
        .data()
}
