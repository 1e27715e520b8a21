//! Finds the integers that are a `numeric` in PostgreSQL, and so keep their fraction when they are divided: sums of
//! `BIGINT`s, and parts of times.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan};

use super::operand::IMPLICIT;
use super::plans::Scope;

/// The functions that give one of their arguments, or a number of its type.
const PASSING: &str = "abs coalesce nvl nullif least greatest round sum min max first_value last_value nth_value lag lead";

/// The operands from which `expr` takes its type.
fn sources(expr: &Expr) -> Vec<&Expr> {
    let passes = |name| PASSING.split(' ').any(|own| own == name);
    match expr {
        Expr::Alias(alias) => vec![&alias.expr],
        Expr::Negative(operand) => vec![operand],
        Expr::BinaryExpr(binary) if binary.op.is_numerical_operators() => {
            vec![&binary.left, &binary.right]
        }
        Expr::Case(case) => {
            let arms = case.when_then_expr.iter().map(|(_, then)| then);
            arms.chain(&case.else_expr).map(AsRef::as_ref).collect()
        }
        Expr::ScalarFunction(call) if passes(call.name()) => call.args.iter().collect(),
        Expr::AggregateFunction(call) if passes(call.func.name()) => {
            call.params.args.iter().take(1).collect()
        }
        Expr::WindowFunction(call) if passes(call.fun.name()) => {
            call.params.args.iter().take(1).collect()
        }
        _ => Vec::new(),
    }
}

/// Whether an integer `expr` has 64 bits in PostgreSQL too, where a small literal has 32.
fn is_bigint(expr: &Expr, input: &LogicalPlan) -> bool {
    let is_sum = matches!(expr, Expr::AggregateFunction(call) if call.func.name() == "sum");
    let literal = match expr {
        Expr::Literal(ScalarValue::Int64(Some(n)), _) => Some(*n),
        _ => None,
    };
    match (literal, sources(expr)) {
        (Some(n), _) => i32::try_from(n).is_err(),
        (_, sources) if !(sources.is_empty() || is_sum) => {
            sources.iter().any(|own| is_bigint(own, input))
        }
        _ => match expr {
            // Such a cast may have been put in to give the arms of a `CASE` one type.
            Expr::Cast(cast) if cast.field.name() == IMPLICIT => is_bigint(&cast.expr, input),
            Expr::ScalarSubquery(own) => has_bigints(&own.subquery, 0),
            Expr::Column(column)
                if let Some(place) = input.schema().maybe_index_of_column(column) =>
            {
                has_bigints(input, place)
            }
            _ => matches!(
                expr.get_type(input.schema()),
                Ok(DataType::Int64 | DataType::UInt64)
            ),
        },
    }
}

/// The same for the column of `plan` at `place`.
fn has_bigints(plan: &LogicalPlan, place: usize) -> bool {
    use LogicalPlan as P;
    let (table, field) = plan.schema().qualified_field(place);
    let column = Column::from((table, field));
    let passes_on = |input: &&LogicalPlan| input.schema().has_column(&column);
    match plan {
        _ if !matches!(field.data_type(), DataType::Int64 | DataType::UInt64) => false,
        P::Projection(node) => is_bigint(&node.expr[place], &node.input),
        P::Values(node) => (node.values.iter()).any(|row| is_bigint(&row[place], &P::default())),
        P::SubqueryAlias(_) | P::Union(_) => {
            (plan.inputs().iter()).any(|input| has_bigints(input, place))
        }
        P::RecursiveQuery(_) => true,
        _ => match plan.inputs().into_iter().find(passes_on) {
            Some(input) => is_bigint(&Expr::Column(column.clone()), input),
            None => {
                let mut calls = plan.expressions().into_iter();
                let own = calls.find(|own| own.qualified_name().1 == column.name);
                own.zip(plan.inputs().first())
                    .is_none_or(|(own, input)| is_bigint(&own, input))
            }
        },
    }
}

/// Whether `expr`, if it is an integer, is such a one. So are the values of `subqueries`.
pub(super) fn is_numeric(expr: &Expr, scope: &Scope, subqueries: &[Arc<LogicalPlan>]) -> bool {
    let (name, sources) = match expr {
        Expr::Column(column) => return scope.is_marked(column),
        Expr::ScalarSubquery(own) => {
            return subqueries
                .iter()
                .any(|plan| Arc::ptr_eq(plan, &own.subquery));
        }
        Expr::Cast(cast) if cast.field.name() == IMPLICIT => ("", vec![&*cast.expr]),
        Expr::ScalarFunction(call) => (call.name(), sources(expr)),
        Expr::AggregateFunction(call) => (call.func.name(), sources(expr)),
        Expr::WindowFunction(call) => (call.fun.name(), sources(expr)),
        _ => ("", sources(expr)),
    };
    let adds_bigints = |term: &Expr| {
        name == "sum" && (scope.input.as_ref()).is_some_and(|input| is_bigint(term, input))
    };
    ["date_part", "extract"].contains(&name)
        || (sources.iter()).any(|own| adds_bigints(own) || is_numeric(own, scope, subqueries))
}
