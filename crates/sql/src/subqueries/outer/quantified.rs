//! `EXISTS`, `IN`, `ANY` and `ALL`.
//!
//! `IN` is `= ANY`, and `ALL` is the negation of `ANY` with the opposite operator. `x op ANY (S)` is true if a row
//! compares so. Otherwise it is unknown if `S` has a NULL, or if `x` is NULL and `S` has a row. DataFusion's marks have
//! two values and its null-aware join takes no correlation, so that second question gets a join or an aggregate of
//! its own.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, Result, internal_err, plan_datafusion_err, plan_err};
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::logical_expr::expr::SetQuantifier;
use datafusion::logical_expr::utils::{conjunction, merge_schema};
use datafusion::logical_expr::{
    BinaryExpr, Distinct, Expr, ExprSchemable, JoinType, LogicalPlan, Operator, cast, lit, not,
};

use super::scalar::{Row, is_row};
use super::{Need, Outer, Side, guarded};
use crate::subqueries::materialized::materialize;
use crate::subqueries::plans::{self, binary, choose, is_true, named, outputs, unknown};
use crate::subqueries::properties::{is_repeatable, keeps_first_row, may_fail};
use crate::subqueries::references::is_correlated;

/// Whether `rows` has a row, or one that `comparison` holds for; or the negation of that.
struct Test<'a> {
    rows: &'a LogicalPlan,
    comparison: Option<(&'a Expr, Operator)>,
    is_negated: bool,
}

impl<'a> Test<'a> {
    fn of(expr: &'a Expr) -> Result<Option<Self>> {
        let (rows, comparison, is_negated) = match expr {
            Expr::Not(operand) => {
                let negate = |test: Self| Self {
                    is_negated: !test.is_negated,
                    ..test
                };
                return Ok(Self::of(operand)?.map(negate));
            }
            Expr::Exists(test) => (&test.subquery, None, test.negated),
            Expr::InSubquery(test) => (
                &test.subquery,
                Some((&*test.expr, Operator::Eq)),
                test.negated,
            ),
            Expr::SetComparison(test) => {
                let is_all = test.quantifier == SetQuantifier::All;
                let op = if is_all {
                    test.op.negate()
                } else {
                    Some(test.op)
                };
                let op = op
                    .filter(|op| is_order(*op) || *op == Operator::Eq)
                    .ok_or_else(|| {
                        plan_datafusion_err!(
                            "ANY and ALL of a subquery take =, <>, <, <=, > or >=, not {}",
                            test.op
                        )
                    })?;
                (&test.subquery, Some((&*test.expr, op)), is_all)
            }
            _ => return Ok(None),
        };
        let rows = &*rows.subquery;
        if comparison.is_some() && rows.schema().fields().len() != 1 {
            return plan_err!("the subquery of IN, ANY or ALL must have one column");
        }
        Ok(Some(Self {
            rows,
            comparison,
            is_negated,
        }))
    }
}

/// Whether the least and the greatest row decide `op`.
fn is_order(op: Operator) -> bool {
    use Operator as O;
    matches!(op, O::NotEq | O::Lt | O::LtEq | O::Gt | O::GtEq)
}

/// A plan that has a row just if `plan` has.
fn without_output(plan: &LogicalPlan) -> &LogicalPlan {
    use LogicalPlan as P;
    match plan {
        P::Projection(_) | P::SubqueryAlias(_) | P::Sort(_) | P::Distinct(Distinct::All(_)) => {
            without_output(plan.inputs()[0])
        }
        _ if keeps_first_row(plan) => without_output(plan.inputs()[0]),
        _ => plan,
    }
}

/// `value op ANY (rows)`, where `rows` has one column.
struct Comparison {
    value: Expr,
    op: Operator,
    rows: LogicalPlan,
}

impl Outer<'_> {
    /// The value of `expr`, which is a subquery and no scalar one.
    pub(super) fn test(&mut self, expr: &Expr, guard: Option<&Expr>, need: Need) -> Result<Expr> {
        let Some(test) = Test::of(expr)? else {
            return internal_err!("{expr} is no subquery");
        };
        let need = if test.is_negated {
            need.negated()
        } else {
            need
        };
        let found = match test.comparison {
            None => self.exists(without_output(test.rows), guard)?,
            Some((value, op)) => {
                let comparison = self.comparison(value, op, test.rows, guard, need)?;
                self.any(&comparison, guard, need)?
            }
        };
        Ok(if test.is_negated { not(found) } else { found })
    }

    /// Applies `condition` by a semi or anti join, if it has the form for one.
    pub(super) fn filter_by_join(&mut self, condition: &Expr) -> Result<bool> {
        let Some(test) = Test::of(condition)? else {
            return Ok(false);
        };
        let (kind, need) = match test.is_negated {
            true => (JoinType::LeftAnti, Need::Falsity),
            false => (JoinType::LeftSemi, Need::Truth),
        };
        match test.comparison {
            None => {
                let rows = without_output(test.rows);
                if is_row(rows) || !is_correlated(rows) {
                    return Ok(false);
                }
                let side = self.rows(rows, None)?;
                if !self.is_joined_by_rows(&side) {
                    return Ok(false);
                }
                self.join(side, kind)?;
            }
            Some((value, Operator::Eq)) if !is_row(test.rows) => {
                let comparison = self.comparison(value, Operator::Eq, test.rows, None, need)?;
                let side = self.matches(&comparison, None)?;
                let can_be_unknown = self.can_be_unknown(&comparison, &side)?;
                self.join(side, kind)?;
                if test.is_negated && can_be_unknown {
                    let is_unknown = self.has_unknown(&comparison, None)?;
                    self.update(|plan| plans::filter(plan, vec![not(is_unknown)]))?;
                }
            }
            Some(_) => return Ok(false),
        }
        Ok(true)
    }

    fn rows(&mut self, rows: &LogicalPlan, guard: Option<&Expr>) -> Result<Side> {
        self.side(rows, guard, |flattener| {
            flattener.narrowed(flattener.flatten(rows)?)
        })
    }

    /// Whether a condition of `side` reads its rows.
    fn is_joined_by_rows(&self, side: &Side) -> bool {
        let mut columns = side.conditions.iter().flat_map(Expr::column_refs);
        columns.any(|column| side.plan.schema().has_column(column))
    }

    fn exists(&mut self, rows: &LogicalPlan, guard: Option<&Expr>) -> Result<Expr> {
        if is_row(rows) {
            let exists = self.row(rows, guard)?.exists;
            return Ok(exists.map_or(lit(true), |exists| is_true(self.shielded(exists, guard))));
        }
        let side = self.rows(rows, guard)?;
        self.mark(side)
    }

    /// Whether the outer row has a match in `side`.
    fn mark(&mut self, side: Side) -> Result<Expr> {
        if self.is_joined_by_rows(&side) {
            let mark = Column::new(Some(side.alias.as_str()), "mark");
            self.join(side, JoinType::LeftMark)?;
            return Ok(Expr::Column(mark));
        }
        let rows = self.summarize(plans::limit(side.plan, 1), vec![count(lit(1_i64))], None)?;
        let has_row = rows[0].clone().gt(lit(0_i64));
        Ok(match conjunction(side.conditions) {
            Some(passes) => has_row.and(is_true(passes)),
            None => has_row,
        })
    }

    /// Gives the operands the forms in which they compare as in any other comparison.
    fn comparison(
        &mut self,
        value: &Expr,
        op: Operator,
        rows: &LogicalPlan,
        guard: Option<&Expr>,
        need: Need,
    ) -> Result<Comparison> {
        let (rewriter, names) = (self.rewriter, &self.rewriter.names);
        let mut value = self.rewrite(value.clone(), guard, Need::Value)?;
        if may_fail(&value, self.plan.schema()) {
            value = guarded(guard, value);
        }
        if value.is_volatile() || value.contains_scalar_subquery() || !value.any_column_refs() {
            // A join's key must read its side, and every use must see one value.
            let column = names.next("value");
            self.update(|plan| plans::extend(plan, vec![named(value, &column)]))?;
            value = Expr::Column(column);
        }
        let column = names.next("member");
        let rows = plans::project(rows.clone(), vec![named(outputs(rows).remove(0), &column)])?;
        let schema = merge_schema(&[&self.plan, &rows]);
        let mut member = Expr::Column(column.clone());
        let plain_type = match member.get_type(&schema)? {
            DataType::Null => Some(DataType::Boolean),
            DataType::Dictionary(_, values) => Some(*values),
            _ => None,
        };
        if let Some(ty) = plain_type {
            (value, member) = (cast(value, ty.clone()), cast(member, ty));
        }
        let mut corrected = binary(value.clone(), op, member.clone());
        for rule in &rewriter.rule.expr_rules {
            corrected = rule(corrected, &schema, rewriter.config)?.data;
        }
        if let Expr::BinaryExpr(BinaryExpr {
            left,
            op: own,
            right,
        }) = corrected
            && own == op
        {
            (value, member) = (*left, *right);
        }
        let mut rows = match member.try_as_col() {
            Some(_) => rows,
            None => plans::project(rows, vec![named(member, &column)])?,
        };
        // Matches and NULLs are then sought in two evaluations.
        if need != Need::Truth
            && op == Operator::Eq
            && rows.schema().field(0).is_nullable()
            && !is_correlated(&rows)
            && !is_repeatable(&rows)
        {
            rows = materialize(rows)?;
        }
        Ok(Comparison { value, op, rows })
    }

    fn any(&mut self, comparison: &Comparison, guard: Option<&Expr>, need: Need) -> Result<Expr> {
        let Comparison { value, op, rows } = comparison;
        if is_row(rows) {
            let Row { mut values, exists } = self.row(rows, guard)?;
            let holds = binary(value.clone(), *op, values.remove(0));
            let holds = match exists {
                Some(exists) => choose(exists, holds, Some(lit(false))),
                None => holds,
            };
            return Ok(self.shielded(holds, guard));
        }
        let (found, is_unknown) = if is_order(*op) && self.can_summarize(rows) {
            self.by_extremes(comparison, guard)?
        } else {
            let side = self.matches(comparison, guard)?;
            let can_be_unknown = self.can_be_unknown(comparison, &side)?;
            let found = self.mark(side)?;
            if need == Need::Truth || !can_be_unknown {
                return Ok(found);
            }
            (found, self.has_unknown(comparison, guard)?)
        };
        Ok(match need {
            Need::Truth => found,
            Need::Falsity => found.or(is_unknown),
            Need::Value => found.or(is_unknown.and(unknown())),
        })
    }

    /// Whether an aggregate of `rows` needs no more of the outer query than they do.
    fn can_summarize(&self, rows: &LogicalPlan) -> bool {
        let flattener = self.flattener(rows, self.base.clone(), false);
        flattener
            .flatten(rows)
            .is_ok_and(|flat| flat.has_only_keys())
    }

    /// The rows for which the comparison is true.
    fn matches(&mut self, comparison: &Comparison, guard: Option<&Expr>) -> Result<Side> {
        let Comparison { value, op, rows } = comparison;
        let mut side = self.side(rows, guard, |flattener| flattener.flatten(rows))?;
        side.conditions
            .insert(0, binary(value.clone(), *op, side.values[0].clone()));
        Ok(side)
    }

    fn can_be_unknown(&self, comparison: &Comparison, side: &Side) -> Result<bool> {
        Ok(comparison.value.nullable(self.plan.schema())?
            || side.values[0].nullable(side.plan.schema())?)
    }

    /// Whether the comparison is unknown for some row.
    fn has_unknown(&mut self, comparison: &Comparison, guard: Option<&Expr>) -> Result<Expr> {
        let Comparison { value, rows, .. } = comparison;
        if self.can_summarize(rows) {
            let summary = self.summarize(rows.clone(), vec![self.null_rank(rows)], guard)?;
            return Ok(is_unknown_by_rank(value, &summary[0]));
        }
        let mut side = self.side(rows, guard, |flattener| flattener.flatten(rows))?;
        side.conditions
            .push(value.clone().is_null().or(side.values[0].clone().is_null()));
        self.mark(side)
    }

    /// An aggregate that is 2 if `rows` has a NULL, 1 if it has only other values, and NULL if it is empty.
    fn null_rank(&self, rows: &LogicalPlan) -> Expr {
        let is_null = outputs(rows).remove(0).is_null();
        self.rewriter
            .rule
            .max
            .call(vec![choose(is_null, lit(2_i32), Some(lit(1_i32)))])
    }

    /// Whether the comparison is true for some row, and whether it is unknown for some.
    fn by_extremes(
        &mut self,
        comparison: &Comparison,
        guard: Option<&Expr>,
    ) -> Result<(Expr, Expr)> {
        let (Comparison { value, op, rows }, rule) = (comparison, self.rewriter.rule);
        let extremes = match op {
            Operator::Lt | Operator::LtEq => vec![&rule.max],
            Operator::Gt | Operator::GtEq => vec![&rule.min],
            _ => vec![&rule.min, &rule.max],
        };
        let mut calls: Vec<_> = extremes
            .iter()
            .map(|extreme| extreme.call(outputs(rows)))
            .collect();
        calls.push(self.null_rank(rows));
        let mut summary = self.summarize(rows.clone(), calls, guard)?;
        let rank = summary.pop().expect("the rank is there");
        let tests = summary
            .into_iter()
            .map(|extreme| binary(value.clone(), *op, extreme));
        let found = tests.reduce(Expr::or).expect("there is an extreme");
        Ok((is_true(found), is_unknown_by_rank(value, &rank)))
    }
}

fn is_unknown_by_rank(value: &Expr, rank: &Expr) -> Expr {
    let enough = choose(value.clone().is_null(), lit(1_i32), Some(lit(2_i32)));
    is_true(rank.clone().gt_eq(enough))
}
