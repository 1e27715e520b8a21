//! Compares intervals by their length, and times of different types exactly.
//!
//! DataFusion would compare an interval's months, then its days, then the rest. It would also cast a date, text or any
//! timestamp beside one of nanoseconds to nanoseconds, which end in 2262. Here a literal takes the type of its column
//! where it can, and otherwise both sides become their [keys](TimeFunction::Key). The optimizer then turns the
//! comparison of a key with a constant into a range of the column.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr::{Between, ScalarFunction};
use datafusion::logical_expr::{
    Case, Expr, LogicalPlanBuilder, Operator, Subquery, binary_expr, cast, lit,
};
use manylane_functions::time::{
    INTERVAL, TimeFunction, UTC, Zone, cast_scalar, exact_scalar, is_dated, is_instant,
    is_interval, scalar_nanos,
};

use super::nested::refuse_nested;
use super::types::{common_time, common_timestamp, converted, type_of};

/// The functions that give one of their arguments, or all of them.
const CHOICES: [&str; 6] = [
    "coalesce",
    "nvl",
    "make_array",
    "greatest",
    "least",
    "nullif",
];

pub(super) fn key(expr: Expr) -> Expr {
    TimeFunction::Key.call(vec![expr])
}

fn is_constant(expr: &Expr) -> bool {
    let varies = |expr: &Expr| {
        use Expr as E;
        Ok(matches!(
            expr,
            E::Column(_) | E::OuterReferenceColumn(..) | E::ScalarSubquery(_) | E::Placeholder(_)
        ))
    };
    matches!(expr.exists(varies), Ok(false))
}

/// Whether values of these `types` are intervals that Arrow would compare wrongly.
fn need_keys(types: &[DataType]) -> bool {
    let is_one_duration =
        matches!(types[0], DataType::Duration(_)) && types.iter().all(|ty| *ty == types[0]);
    types.iter().any(is_interval)
        && types
            .iter()
            .all(|ty| is_interval(ty) || ty.is_string() || ty.is_null())
        && !is_one_duration
}

/// Rewrites two expressions over different inputs so that they can be compared, and returns whether they needed it.
pub(super) fn unify_sides(sides: [&mut Expr; 2], schemas: [&DFSchema; 2]) -> bool {
    let types = [0, 1].map(|side| type_of(sides[side], schemas[side]));
    let common = common_timestamp(&types);
    if common.is_none() && !need_keys(&types) {
        return false;
    }
    for (expr, ty) in sides.into_iter().zip(&types) {
        let operand = converted(
            std::mem::take(expr),
            ty,
            common.as_ref().unwrap_or(&INTERVAL),
        );
        *expr = if common.is_some() {
            operand
        } else {
            key(operand)
        };
    }
    true
}

/// The comparisons within one node of a plan.
pub(super) struct Comparer<'a> {
    pub schema: &'a DFSchema,
    pub zone: Zone,
    /// Whether the plan may be run in another zone. Only text is then read in this one.
    pub is_stored: bool,
}

impl Comparer<'_> {
    /// `expr` as a literal of the type `ty`, if it is a literal or a cast of one, and `ty` has its very value.
    fn exactly(&self, expr: &Expr, ty: &DataType) -> Option<Expr> {
        let value = match expr {
            Expr::Cast(cast) if cast.expr.as_literal()?.data_type().is_string() => cast_scalar(
                cast.expr.as_literal()?,
                cast.field.data_type(),
                self.zone,
                false,
            )
            .ok()?,
            _ => expr.as_literal()?.clone(),
        };
        let from = value.data_type();
        if from.is_string() {
            // In a coarser unit it would be rounded.
            let fine = common_timestamp(&[ty.clone(), from]).unwrap_or(ty.clone());
            let value = cast_scalar(&value, &fine, self.zone, false).ok()?;
            return exact_scalar(scalar_nanos(&value)?, ty).map(lit);
        }
        let time = match (is_instant(&from), is_instant(ty), scalar_nanos(&value)?) {
            (false, true, _) | (true, false, _) if self.is_stored => return None,
            (false, true, local) => self.zone.instant(local),
            (true, false, _) if self.zone != Zone::UTC => return None,
            (_, _, time) => time,
        };
        exact_scalar(time, ty).filter(|_| is_dated(&from)).map(lit)
    }

    /// Rewrites `operands` so that they can be compared with each other, and returns whether they needed it.
    pub(super) fn unify(&self, operands: &mut [&mut Expr]) -> Result<bool> {
        let mut types: Vec<_> = operands
            .iter()
            .map(|expr| type_of(expr, self.schema))
            .collect();
        types.iter().try_for_each(refuse_nested)?;
        if !types.iter().any(DataType::is_temporal) {
            return Ok(false);
        }
        if need_keys(&types) {
            for (expr, ty) in operands.iter_mut().zip(&types) {
                let operand = std::mem::take(*expr);
                **expr = key(if is_interval(ty) {
                    operand
                } else {
                    cast(operand, INTERVAL)
                });
            }
            return Ok(true);
        }
        if common_timestamp(&types).is_none() {
            return Ok(false);
        }
        let mut columns = (0..types.len()).filter(|&place| !is_constant(operands[place]));
        let column = columns
            .next()
            .filter(|&place| columns.next().is_none() && is_dated(&types[place]));
        if let Some(ty) = column.map(|place| types[place].clone()) {
            for (expr, own) in operands.iter_mut().zip(&mut types) {
                if let Some(literal) = self.exactly(expr, &ty) {
                    (**expr, *own) = (literal, ty.clone());
                }
            }
        }
        let Some(common) = common_timestamp(&types) else {
            return Ok(true);
        };
        let zone = is_instant(&common).then(|| UTC.into());
        // A constant that was made finer might overflow, and a column that was would hide from its statistics.
        let has_keys = column.is_some() || operands.iter().all(|expr| is_constant(expr));
        for (expr, ty) in operands.iter_mut().zip(&types) {
            let to = match ty {
                _ if !has_keys => common.clone(),
                _ if is_dated(ty) && is_instant(ty) == zone.is_some() => ty.clone(),
                DataType::Timestamp(unit, _) => DataType::Timestamp(*unit, zone.clone()),
                _ => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
            };
            let operand = converted(std::mem::take(*expr), ty, &to);
            **expr = if has_keys { key(operand) } else { operand };
        }
        Ok(true)
    }

    /// The same for `expr` and the one column of `subquery`.
    fn unify_with_rows(&self, expr: &mut Expr, subquery: &mut Subquery) -> Result<bool> {
        let schema = subquery.subquery.schema();
        let [column] = &schema.columns()[..] else {
            return Ok(false);
        };
        refuse_nested(schema.field(0).data_type())?;
        let mut item = Expr::Column(column.clone());
        if !unify_sides([expr, &mut item], [self.schema, schema]) {
            return Ok(false);
        }
        let item = item.alias("__compared");
        subquery.subquery = Arc::new(
            LogicalPlanBuilder::from(subquery.subquery.clone())
                .project([item])?
                .build()?,
        );
        Ok(true)
    }

    /// Gives the alternatives of a `CASE` or of a function such as `coalesce` one type.
    fn unify_results(&self, results: &mut [&mut Expr]) -> bool {
        let types: Vec<_> = results
            .iter()
            .map(|expr| type_of(expr, self.schema))
            .collect();
        let Some(common) = common_time(&types) else {
            return false;
        };
        for (expr, ty) in results.iter_mut().zip(&types) {
            **expr = converted(std::mem::take(*expr), ty, &common);
        }
        true
    }

    fn between(&self, between: Between) -> Result<Transformed<Expr>> {
        let types =
            [&between.expr, &between.low, &between.high].map(|expr| type_of(expr, self.schema));
        refuse_nested(&types[0])?;
        if !need_keys(&types) && common_timestamp(&types).is_none() {
            return Ok(Transformed::no(Expr::Between(between)));
        }
        let compare = |op, mut bound: Expr| {
            let mut subject = (*between.expr).clone();
            self.unify(&mut [&mut subject, &mut bound])?;
            Result::<_>::Ok(binary_expr(subject, op, bound))
        };
        Ok(Transformed::yes(match between.negated {
            true => compare(Operator::Lt, *between.low)?.or(compare(Operator::Gt, *between.high)?),
            false => {
                compare(Operator::GtEq, *between.low)?.and(compare(Operator::LtEq, *between.high)?)
            }
        }))
    }

    /// `coalesce`, `greatest` and their like.
    fn choice(&self, mut call: ScalarFunction) -> Transformed<Expr> {
        let has_changed = self.unify_results(&mut call.args.iter_mut().collect::<Vec<_>>());
        let types: Vec<_> = call
            .args
            .iter()
            .map(|expr| type_of(expr, self.schema))
            .collect();
        if matches!(call.name(), "coalesce" | "nvl" | "make_array") || !need_keys(&types) {
            return Transformed::new_transformed(Expr::ScalarFunction(call), has_changed);
        }
        let values = call.args.into_iter().zip(&types);
        let values: Vec<_> = values
            .map(|(expr, ty)| converted(expr, ty, &INTERVAL))
            .collect();
        let keys: Vec<_> = values.iter().cloned().map(key).collect();
        // The function chooses among the keys, and the first value that has its choice is the result.
        let candidates = if call.func.name() == "nullif" {
            1
        } else {
            values.len()
        };
        let arms = keys.iter().cloned().zip(values).take(candidates);
        let arms = arms
            .map(|(key, value)| (Box::new(key), Box::new(value)))
            .collect();
        Transformed::yes(Expr::Case(Case::new(
            Some(Box::new(call.func.call(keys))),
            arms,
            None,
        )))
    }

    /// Rewrites one node of an expression, if it compares or chooses among times.
    pub(super) fn rewrite(&self, mut expr: Expr) -> Result<Transformed<Expr>> {
        use Operator as O;
        let has_changed = match &mut expr {
            Expr::BinaryExpr(binary) => {
                let orders = matches!(binary.op, O::Lt | O::LtEq | O::Gt | O::GtEq);
                let equates = matches!(
                    binary.op,
                    O::Eq | O::NotEq | O::IsDistinctFrom | O::IsNotDistinctFrom
                );
                (orders || equates) && self.unify(&mut [&mut *binary.left, &mut *binary.right])?
            }
            Expr::InList(list) => self.unify(
                &mut [&mut *list.expr]
                    .into_iter()
                    .chain(&mut list.list)
                    .collect::<Vec<_>>(),
            )?,
            Expr::InSubquery(test) => self.unify_with_rows(&mut test.expr, &mut test.subquery)?,
            Expr::SetComparison(test) => {
                self.unify_with_rows(&mut test.expr, &mut test.subquery)?
            }
            Expr::Case(case) => {
                let arms = case.when_then_expr.iter_mut();
                let (mut tests, mut results): (Vec<_>, Vec<_>) =
                    arms.map(|(when, then)| (&mut **when, &mut **then)).unzip();
                results.extend(case.else_expr.as_deref_mut());
                let has_subject = case.expr.is_some();
                tests.extend(case.expr.as_deref_mut());
                self.unify_results(&mut results) | (has_subject && self.unify(&mut tests)?)
            }
            _ => {
                return Ok(match expr {
                    Expr::Between(between) => self.between(between)?,
                    Expr::ScalarFunction(call)
                        if CHOICES.contains(&call.name()) && !call.args.is_empty() =>
                    {
                        self.choice(call)
                    }
                    expr => Transformed::no(expr),
                });
            }
        };
        Ok(Transformed::new_transformed(expr, has_changed))
    }
}
