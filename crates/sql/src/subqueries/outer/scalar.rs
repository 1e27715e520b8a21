//! Scalar subqueries, and others that have one row.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, plan_err};
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, JoinType, LogicalPlan, lit};

use super::{Outer, guarded, narrow};
use crate::subqueries::flatten::with_empty_value;
use crate::subqueries::plans::{self, outputs, replace_columns, subquery};
use crate::subqueries::properties::{
    has_at_most_one_row, has_invalid_inputs, has_one_row, is_repeatable, keeps_first_row,
};
use crate::subqueries::references::{any_expr, has_subquery, is_correlated, seen_from_outside};
use crate::subqueries::single_row::single_row;

/// The only row that a subquery can have, as expressions on the outer row.
pub(super) struct Row {
    /// They are valid only if the row exists.
    pub values: Vec<Expr>,
    /// Whether it does, unless it always does. This is never NULL.
    pub exists: Option<Expr>,
}

/// Whether `plan` computes and filters just one row: that of an aggregate without groups, or of no table.
pub(super) fn is_row(plan: &LogicalPlan) -> bool {
    use LogicalPlan as P;
    // An expression is copied to wherever its column is read.
    let can_copy = |expr: &Expr| !has_subquery(expr) && !expr.is_volatile();
    match plan {
        P::Aggregate(_) | P::EmptyRelation(_) => has_one_row(plan),
        P::Projection(_) | P::Filter(_) | P::SubqueryAlias(_) | P::Subquery(_) | P::Sort(_) => {
            !any_expr(plan, |expr| !can_copy(expr)) && is_row(plan.inputs()[0])
        }
        _ => keeps_first_row(plan) && is_row(plan.inputs()[0]),
    }
}

impl Outer<'_> {
    /// The row of `plan`, which [`is_row`]. Its expressions are evaluated after the join, so an outer row without a
    /// match needs no domain to get its count of 0.
    pub(super) fn row(&mut self, plan: &LogicalPlan, guard: Option<&Expr>) -> Result<Row> {
        let (values, exists) = match plan {
            LogicalPlan::Aggregate(node) => (self.aggregate(node, guard)?, None),
            LogicalPlan::EmptyRelation(_) => (Vec::new(), None),
            _ => {
                let input = plan.inputs()[0];
                let Row { values, exists } = self.row(input, guard)?;
                let place = |expr: &Expr| {
                    let expr = replace_columns(
                        expr.clone().unalias(),
                        &input.schema().columns(),
                        &values,
                    )?;
                    seen_from_outside(expr, self.plan.schema())
                };
                match plan {
                    LogicalPlan::Projection(node) => {
                        (node.expr.iter().map(place).collect::<Result<_>>()?, exists)
                    }
                    LogicalPlan::Filter(node) => {
                        let passes = plans::is_true(place(&node.predicate)?);
                        (values, narrow(exists.as_ref(), passes))
                    }
                    _ => (values, exists),
                }
            }
        };
        Ok(Row { values, exists })
    }

    /// `value`, evaluated on just the outer rows that `guard` lets through.
    pub(super) fn shielded(&self, value: Expr, guard: Option<&Expr>) -> Expr {
        match has_invalid_inputs(&value, self.plan.schema()) {
            // The call also keeps the optimizer from moving a condition on it below the join.
            true => single_row(guarded(guard, value), lit(1_i64)),
            false => value,
        }
    }

    /// The values of an aggregate without groups.
    fn aggregate(&mut self, node: &Aggregate, guard: Option<&Expr>) -> Result<Vec<Expr>> {
        let plan = LogicalPlan::Aggregate(node.clone());
        if self.runs_scalars()
            && !is_correlated(&plan)
            && (node.aggr_expr.len() == 1 || is_repeatable(&node.input))
        {
            let input = self.rewriter.rewrite(plan)?.data;
            let value = |column| {
                Ok(Expr::ScalarSubquery(subquery(plans::project(
                    input.clone(),
                    vec![column],
                )?)))
            };
            return outputs(&input).into_iter().map(value).collect();
        }
        let side = self.side(&plan, guard, |flattener| flattener.groups(node))?;
        let values = side.values.clone();
        self.join(side, JoinType::Left)?;
        (node.aggr_expr.iter().zip(values))
            .map(|(call, value)| with_empty_value(call, value, self.plan.schema()))
            .collect()
    }

    /// The values of `calls`, which are aggregates, over each outer row's rows of `plan`.
    pub(super) fn summarize(
        &mut self,
        plan: LogicalPlan,
        calls: Vec<Expr>,
        guard: Option<&Expr>,
    ) -> Result<Vec<Expr>> {
        let (calls, _) = self.rewriter.names.assign("value", calls);
        self.aggregate(&Aggregate::try_new(plan.into(), Vec::new(), calls)?, guard)
    }

    pub(super) fn scalar(&mut self, plan: &LogicalPlan, guard: Option<&Expr>) -> Result<Expr> {
        let [value] = &outputs(plan)[..] else {
            return plan_err!(
                "a scalar subquery must have one column, not {}",
                plan.schema().fields().len()
            );
        };
        if self.runs_scalars() && !is_correlated(plan) {
            return self.uncorrelated(plan, guard);
        }
        if is_row(plan) {
            let Row { mut values, exists } = self.row(plan, guard)?;
            return Ok(self.shielded(guarded(exists.as_ref(), values.remove(0)), guard));
        }
        if has_at_most_one_row(plan) {
            let side = self.side(plan, guard, |flattener| flattener.flatten(plan))?;
            let value = side.values[0].clone();
            self.join(side, JoinType::Left)?;
            return Ok(value);
        }
        // Any aggregate gives the value of a single row, and `min` has a kernel.
        let ty = value.get_type(plan.schema())?;
        let any = match ty.is_numeric()
            || ty.is_string()
            || matches!(ty, DataType::Date32 | DataType::Timestamp(..))
        {
            true => self.rewriter.rule.min.call(vec![value.clone()]),
            false => first_value_udaf().call(vec![value.clone()]),
        };
        let summary = self.summarize(plan.clone(), vec![any, count(lit(1_i64))], guard)?;
        Ok(single_row(
            summary[0].clone(),
            guarded(guard, summary[1].clone()),
        ))
    }

    /// DataFusion runs such a subquery before the plan, and fails there if it has a second row.
    fn uncorrelated(&mut self, plan: &LogicalPlan, guard: Option<&Expr>) -> Result<Expr> {
        let mut plan = self.rewriter.rewrite(plan.clone())?.data;
        let column = plan.schema().columns().remove(0);
        let cannot_fail = has_at_most_one_row(&plan);
        // DataFusion takes the nullability of the optimised column for the subquery's, which is NULL without a row.
        if !has_one_row(&plan) {
            let padded = plans::join(plans::one_row(), plan, JoinType::Left, Vec::new())?;
            plan = plans::project(padded, vec![Expr::Column(column)])?;
        }
        if guard.is_none() || cannot_fail {
            return Ok(Expr::ScalarSubquery(subquery(plan)));
        }
        let rows = self.summarize(plans::limit(plan.clone(), 2), vec![count(lit(1_i64))], None)?;
        let first = Expr::ScalarSubquery(subquery(plans::limit(plan, 1)));
        Ok(single_row(first, guarded(guard, rows[0].clone())))
    }
}
