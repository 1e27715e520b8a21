//! Perturbs the terms of float sums, to show how far the order of addition could move an answer that is made from
//! them. Where terms cancel, that is far more than a share of the sum itself.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::functions::expr_fn::{abs, least};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, lit};
use manylane_functions::float::Statistic;
use manylane_sql::keeping_names;

use super::has;

/// The term of `expr`, if that is a `sum` or an `avg` of floats.
fn term_of<'a>(expr: &'a mut Expr, schema: &DFSchema) -> Option<&'a mut Expr> {
    let (name, arguments) = match expr {
        Expr::AggregateFunction(call) => (call.func.name(), &mut call.params.args),
        Expr::WindowFunction(call) => (call.fun.name(), &mut call.params.args),
        _ => return None,
    };
    let term = arguments
        .first_mut()
        .filter(|_| matches!(name, "sum" | "avg"))?;
    (term.get_type(schema).ok()? == DataType::Float64).then_some(term)
}

/// `plan`, with each term of a float `sum` or `avg` raised by this `share` of its size.
pub(super) fn perturb(plan: &LogicalPlan, share: f64) -> Result<LogicalPlan> {
    let perturb_node = |node: LogicalPlan| {
        let (LogicalPlan::Aggregate(_) | LogicalPlan::Window(_)) = node else {
            return Ok(Transformed::no(node));
        };
        let schema = merge_schema(&node.inputs());
        let perturb_call = |mut expr: Expr| {
            if let Some(term) = term_of(&mut expr, &schema) {
                // An infinity must not be taken from itself.
                let step = least(vec![abs(term.clone()), lit(f64::MAX)]) * lit(share);
                *term = term.clone() + step;
            }
            Ok(Transformed::yes(expr))
        };
        keeping_names(node, |expr| expr.transform_up(perturb_call))
    };
    plan.clone()
        .transform_up_with_subqueries(perturb_node)
        .data()
}

/// Whether `plan` adds floats anywhere.
pub(super) fn adds_floats(plan: &LogicalPlan) -> bool {
    has(plan, |node| {
        let (LogicalPlan::Aggregate(_) | LogicalPlan::Window(_)) = node else {
            return false;
        };
        let schema = merge_schema(&node.inputs());
        has_expr(node, |expr| match expr {
            Expr::AggregateFunction(call) if Statistic::of(&call.func).is_some() => true,
            Expr::AggregateFunction(_) | Expr::WindowFunction(_) => {
                term_of(&mut expr.clone(), &schema).is_some()
            }
            _ => false,
        })
    })
}

/// Whether `plan` asks if two floats are equal above a sum, which then hangs on its last bit. A perturbation moves both
/// alike, and so does not show it.
pub(super) fn matches_sums(plan: &LogicalPlan) -> bool {
    has(plan, |node| {
        let schema = merge_schema(&node.inputs());
        let is_float = |expr: &Expr| {
            expr.as_literal().is_none() && expr.get_type(&schema).is_ok_and(|ty| ty.is_floating())
        };
        let has_float_key = match node {
            LogicalPlan::Join(join) => join.on.iter().any(|(key, _)| is_float(key)),
            LogicalPlan::Aggregate(aggregate) => aggregate.group_expr.iter().any(is_float),
            _ => false,
        };
        let compares = |expr: &Expr| match expr {
            Expr::BinaryExpr(test) => {
                use Operator::{Eq, GtEq, LtEq, NotEq};
                matches!(test.op, Eq | NotEq | LtEq | GtEq)
                    && is_float(&test.left)
                    && is_float(&test.right)
            }
            _ => false,
        };
        has_float_key && node.inputs().into_iter().any(adds_floats)
            || has_expr(node, compares) && adds_floats(node)
    })
}

fn has_expr(node: &LogicalPlan, test: impl Fn(&Expr) -> bool) -> bool {
    (node.expressions().iter()).any(|expr| matches!(expr.exists(|part| Ok(test(part))), Ok(true)))
}
