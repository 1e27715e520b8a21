//! Helpers for physical plans and their expressions.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue, Statistics, internal_err};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, Literal, NotExpr,
};
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use manylane_common::{ExprRef, Plan};
use manylane_lower::is_leaf;

/// Whether `expr` is a float literal, and not NaN.
pub(crate) fn is_number(expr: &ExprRef) -> bool {
    match expr.downcast_ref().map(Literal::value) {
        Some(ScalarValue::Float32(Some(value))) => !value.is_nan(),
        Some(ScalarValue::Float64(Some(value))) => !value.is_nan(),
        _ => false,
    }
}

/// Whether `expr` evaluates all children but its first on some rows only.
pub(crate) fn is_lazy(expr: &ExprRef) -> bool {
    let binary = expr.downcast_ref::<BinaryExpr>();
    let call = expr.downcast_ref::<ScalarFunctionExpr>();
    expr.is::<CaseExpr>()
        || expr.is::<InListExpr>()
        || binary.is_some_and(|binary| matches!(binary.op(), Operator::And | Operator::Or))
        || call.is_some_and(|call| call.fun().short_circuits())
}

/// Whether `expr` only compares, tests and widens flat values.
pub(crate) fn cannot_fail(expr: &ExprRef, schema: &Schema) -> bool {
    use Operator as O;
    let might_fail = |expr: &ExprRef| {
        let harmless = match expr.downcast_ref::<BinaryExpr>().map(BinaryExpr::op) {
            Some(O::Eq | O::NotEq | O::Lt | O::LtEq | O::Gt | O::GtEq | O::And | O::Or) => true,
            Some(O::IsDistinctFrom | O::IsNotDistinctFrom) => true,
            _ if expr.is::<InListExpr>() || expr.is::<NotExpr>() => true,
            _ if let Some(cast) = expr.downcast_ref::<CastExpr>() => {
                cast.is_bigger_cast(&cast.expr().data_type(schema)?)
            }
            _ => is_leaf(expr) || expr.is::<IsNullExpr>() || expr.is::<IsNotNullExpr>(),
        };
        Ok(!harmless || expr.data_type(schema)?.is_nested())
    };
    matches!(expr.exists(might_fail), Ok(false))
}

/// `expr` with what `replace` gives for each of its columns.
pub(crate) fn map_columns(expr: &ExprRef, replace: impl Fn(&Column) -> ExprRef) -> ExprRef {
    let mapped = expr.clone().transform_up(|part| {
        Ok(part
            .downcast_ref()
            .map(&replace)
            .map_or(Transformed::no(part.clone()), Transformed::yes))
    });
    mapped
        .expect("an expression takes any children of the same types")
        .data
}

/// The functions of `node`, if it is one of DataFusion's windows.
pub(crate) fn window_functions(node: &Plan) -> Option<&[Arc<dyn WindowExpr>]> {
    let bounded = node.downcast_ref().map(BoundedWindowAggExec::window_expr);
    bounded.or_else(|| node.downcast_ref().map(WindowAggExec::window_expr))
}

/// Whether an aggregate over a window has a `FILTER`. DataFusion shows that only in its text.
pub(crate) fn has_filter(call: &dyn WindowExpr) -> bool {
    !format!("{call:?}").ends_with(" filter: None }")
}

pub(crate) fn estimated_rows(plan: &Plan) -> Option<usize> {
    let statistics = StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new());
    statistics.ok()?.num_rows.get_value().copied()
}

pub(crate) fn only_child(children: Vec<Plan>) -> Result<Plan> {
    match <[Plan; 1]>::try_from(children) {
        Ok([child]) => Ok(child),
        Err(_) => internal_err!("this operator has one input"),
    }
}

/// The statistics of all rows of an input, in a `schema` that starts with so many of its `columns`.
pub(crate) fn kept_statistics(input: &Statistics, schema: &Schema, columns: usize) -> Statistics {
    let mut statistics = Statistics::new_unknown(schema).with_num_rows(input.num_rows);
    statistics.column_statistics[..columns].clone_from_slice(&input.column_statistics[..columns]);
    statistics
}

/// `step`, reading from `input` instead.
pub fn with_input(step: &Plan, input: Plan) -> Result<Plan> {
    let mut children: Vec<Plan> = step.children().into_iter().cloned().collect();
    children.pop();
    children.push(input);
    replace_children_if_necessary(step.clone(), children)
}

/// As a step, a join has all partitions of its build side merged. The pipeline reads them itself.
pub(crate) fn merged(build: Plan) -> Plan {
    Arc::new(CoalescePartitionsExec::new(build))
}

/// What a join that is a step builds on.
pub(crate) fn build_input(join: &HashJoinExec) -> &Plan {
    join.left().children()[0]
}
