//! Helpers for physical plans and their expressions.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::{Result, ScalarValue, Statistics, internal_err};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, CaseExpr, InListExpr, Literal};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use manylane_common::{ExprRef, Plan};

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
