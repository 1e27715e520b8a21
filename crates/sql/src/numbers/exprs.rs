//! Settles the types of an expression's numbers, from its leaves up.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, Result};
use datafusion::logical_expr::expr::{InSubquery, SetComparison};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, Subquery, binary_expr};
use manylane_functions::number::Checked;
use manylane_functions::number::decimal::{Digits, MAX_DIGITS, MAX_LONG_DIGITS, is_long};

use super::literal::exact;
use super::numerics::is_numeric;
use super::operand::{Operand, Purpose, WEAK, common_type, unify};
use super::plans::{Scope, Settled, Settler};

/// A product with more decimals than this, which might not fit 128 bits, gets 256.
pub(super) const MAX_PRODUCT_SCALE: u8 = 22;

/// The children of an expression, taken out of it in DataFusion's order.
fn take_children(expr: Expr) -> Result<(Expr, Vec<Expr>)> {
    let mut children = Vec::new();
    let shell = expr.map_children(|child| {
        children.push(child);
        Ok(Transformed::yes(Expr::default()))
    })?;
    Ok((shell.data, children))
}

pub(super) fn with_children(shell: Expr, children: impl IntoIterator<Item = Expr>) -> Result<Expr> {
    let mut children = children.into_iter();
    let next = |_| Ok(Transformed::yes(children.next().unwrap_or_default()));
    Ok(shell.map_children(next)?.data)
}

impl Settler {
    pub(super) fn expr(&mut self, expr: Expr, scope: &Scope) -> Result<Operand> {
        if let Some(exact) = exact(&expr) {
            return Ok(exact);
        }
        let (shell, children) = match expr {
            Expr::Column(column) => {
                let is_weak = scope.is_weak(&column);
                return Ok(Operand::new(Expr::Column(column), is_weak));
            }
            Expr::OuterReferenceColumn(..) => return Ok(self.outer_column(expr)),
            Expr::Cast(cast) if cast.field.name() == WEAK => {
                return Ok(Operand::new(self.expr(*cast.expr, scope)?.expr, true));
            }
            Expr::AggregateFunction(call) if call.func.name() == "grouping" => {
                return self.grouping(Expr::AggregateFunction(call), scope);
            }
            expr => take_children(expr)?,
        };
        let mut operands = Vec::with_capacity(children.len());
        for child in children {
            operands.push(self.expr(child, scope)?);
        }
        match shell {
            Expr::ScalarSubquery(_)
            | Expr::Exists(_)
            | Expr::InSubquery(_)
            | Expr::SetComparison(_) => self.with_subquery(shell, operands.pop(), scope),
            Expr::BinaryExpr(BinaryExpr {
                op: Operator::Divide,
                ..
            }) if self.keeps_fraction(&operands, scope) => {
                let double = |own: Operand| own.convert(&DataType::Float64, &scope.schema);
                Ok(Operand::new(
                    with_children(shell, operands.into_iter().map(double))?,
                    false,
                ))
            }
            shell => settle(shell, operands, &scope.schema),
        }
    }

    /// Whether `operands` are integers whose quotient is none.
    fn keeps_fraction(&self, operands: &[Operand], scope: &Scope) -> bool {
        operands.iter().all(|own| {
            own.number_type(&scope.schema)
                .is_some_and(|ty| ty.is_integer())
        }) && operands
            .iter()
            .any(|own| is_numeric(&own.expr, scope, &self.numeric_subqueries))
    }

    /// The arguments of `grouping` must stay equal to the keys that they name, which keep their names.
    fn grouping(&mut self, call: Expr, scope: &Scope) -> Result<Operand> {
        let call = call.map_children(|key| {
            let name = NamePreserver::new_for_projection().save(&key);
            Ok(Transformed::yes(
                name.restore(self.expr(key, scope)?.into_column().expr),
            ))
        })?;
        Ok(Operand::new(call.data, false))
    }

    /// A subquery keeps its own copy of the type of an outer column.
    pub(super) fn outer_column(&self, expr: Expr) -> Operand {
        let Expr::OuterReferenceColumn(field, column) = expr else {
            return Operand::new(expr, false);
        };
        let mut found = self.outer.iter().rev().filter_map(|scope| {
            let ty = scope.schema.qualified_field_from_column(&column).ok()?.1;
            Some((ty.data_type().clone(), scope.is_weak(&column)))
        });
        let (field, is_weak) = match found.next().filter(|(ty, _)| ty.is_numeric()) {
            Some((ty, is_weak)) => (Arc::new((*field).clone().with_data_type(ty)), is_weak),
            None => (field, false),
        };
        Operand::new(Expr::OuterReferenceColumn(field, column), is_weak)
    }

    /// Takes the plan out of `subquery`, and settles it.
    fn subquery(&mut self, subquery: &mut Subquery, scope: &Scope) -> Result<Settled> {
        self.outer.push(scope.clone());
        let settled = self.plan(Arc::unwrap_or_clone(std::mem::take(&mut subquery.subquery)));
        self.retype_outer_columns(subquery);
        self.outer.pop();
        settled
    }

    fn with_subquery(
        &mut self,
        mut shell: Expr,
        operand: Option<Operand>,
        scope: &Scope,
    ) -> Result<Operand> {
        let is_scalar = matches!(shell, Expr::ScalarSubquery(_));
        let subquery = match &mut shell {
            Expr::ScalarSubquery(subquery)
            | Expr::InSubquery(InSubquery { subquery, .. })
            | Expr::SetComparison(SetComparison { subquery, .. }) => subquery,
            Expr::Exists(exists) => &mut exists.subquery,
            _ => return Ok(Operand::new(shell, false)),
        };
        let settled = self.subquery(subquery, scope)?;
        let columns = settled.columns();
        let Some(operand) = operand else {
            let is_marked = settled.flags().contains(&true);
            subquery.subquery = Arc::new(settled.plan);
            self.numeric_subqueries
                .extend(is_marked.then(|| subquery.subquery.clone()));
            let is_weak = is_scalar && columns.iter().any(|column| column.is_weak);
            return Ok(Operand::new(shell, is_weak));
        };
        let common = || {
            let [column] = &columns[..] else { return None };
            let theirs = column.number_type(settled.plan.schema())?;
            let both = [
                (&operand, operand.number_type(&scope.schema)?),
                (column, theirs),
            ];
            common_type(&both, Purpose::Comparison)
        };
        let (expr, plan) = match common() {
            Some((ty, _)) => (
                operand.convert(&ty, &scope.schema),
                settled.convert(&[Some(ty)])?,
            ),
            None => (operand.plain(), settled.plain()?),
        };
        subquery.subquery = Arc::new(plan);
        Ok(Operand::new(with_children(shell, [expr])?, false))
    }
}

impl Scope {
    fn is_weak(&self, column: &Column) -> bool {
        let field = || self.schema.qualified_field_from_column(column);
        self.is_marked(column) && field().is_ok_and(|(_, field)| field.data_type().is_decimal())
    }

    pub(super) fn is_marked(&self, column: &Column) -> bool {
        let found = || self.schema.qualified_field_from_column(column);
        !self.marked.is_empty() && found().is_ok_and(|found| self.marked.contains(&found.into()))
    }
}

/// The node `shell`, with `operands` for its children.
fn settle(shell: Expr, mut operands: Vec<Operand>, schema: &DFSchema) -> Result<Operand> {
    use Operator as O;
    let as_they_are = |operands: Vec<Operand>| operands.into_iter().map(|own| own.expr).collect();
    let (children, is_weak): (Vec<Expr>, bool) = match &shell {
        Expr::BinaryExpr(BinaryExpr { op, .. }) => match op {
            O::Plus | O::Minus | O::Multiply | O::Divide | O::Modulo => {
                let (b, a) = (operands.remove(1), operands.remove(0));
                return Ok(arithmetic(a, *op, b, schema));
            }
            O::Eq | O::NotEq | O::Lt | O::LtEq | O::Gt | O::GtEq => compared(operands, schema),
            O::IsDistinctFrom | O::IsNotDistinctFrom => compared(operands, schema),
            O::BitwiseShiftLeft | O::BitwiseShiftRight => {
                let (count, bits) = (operands.remove(1), operands.remove(0));
                return Ok(Operand::new(shift(bits, *op, count, schema), false));
            }
            O::BitwiseAnd | O::BitwiseOr | O::BitwiseXor
                if operands
                    .iter()
                    .any(|own| own.number_type(schema) == Some(DataType::UInt64)) =>
            {
                unify(operands, Purpose::Choice, schema)
            }
            O::StringConcat => (as_they_are(operands), false),
            _ => (operands.into_iter().map(Operand::plain).collect(), false),
        },
        Expr::Between(_) | Expr::InList(_) => compared(operands, schema),
        Expr::Case(case) => choose(case.expr.is_some(), operands, schema),
        Expr::Negative(_) if operands[0].number_type(schema) == Some(DataType::UInt64) => {
            let signed = operands.remove(0).convert(&DataType::Int64, schema);
            (vec![signed], false)
        }
        Expr::Alias(_) | Expr::Negative(_) => {
            let is_weak = operands[0].is_weak;
            (as_they_are(operands), is_weak)
        }
        Expr::Cast(cast) if takes_decimal(cast.field.data_type()) => (as_they_are(operands), false),
        Expr::TryCast(cast) if takes_decimal(cast.field.data_type()) => {
            (as_they_are(operands), false)
        }
        Expr::ScalarFunction(_) | Expr::AggregateFunction(_) | Expr::WindowFunction(_) => {
            return super::calls::settle(shell, operands, schema);
        }
        _ => (operands.into_iter().map(Operand::plain).collect(), false),
    };
    Ok(Operand::new(with_children(shell, children)?, is_weak))
}

fn takes_decimal(target: &DataType) -> bool {
    Digits::of(target).is_some() || target.is_string()
}

fn compared(operands: Vec<Operand>, schema: &DFSchema) -> (Vec<Expr>, bool) {
    (unify(operands, Purpose::Comparison, schema).0, false)
}

/// A shift keeps the type of what is shifted, where DataFusion would widen that to the count's.
/// As in PostgreSQL, it is done in at least 32 bits.
fn shift(bits: Operand, op: Operator, count: Operand, schema: &DFSchema) -> Expr {
    let integer = |own: &Operand| own.number_type(schema).filter(DataType::is_integer);
    let (Some(ty), Some(_)) = (integer(&bits), integer(&count)) else {
        return binary_expr(bits.plain(), op, count.plain());
    };
    let wide = if ty.primitive_width() < Some(4) {
        &DataType::Int32
    } else {
        &ty
    };
    let shifted = binary_expr(bits.convert(wide, schema), op, count.convert(wide, schema));
    Operand::new(shifted, false).convert(&ty, schema)
}

/// The children of a `CASE`: any base, each `WHEN` and its `THEN`, and any `ELSE`.
fn choose(has_base: bool, operands: Vec<Operand>, schema: &DFSchema) -> (Vec<Expr>, bool) {
    let (len, first) = (operands.len(), usize::from(has_base));
    let is_result = |at: usize| at >= first && ((at - first) % 2 == 1 || at + 1 == len);
    let (mut tests, mut results) = (Vec::new(), Vec::new());
    for (at, operand) in operands.into_iter().enumerate() {
        if is_result(at) {
            &mut results
        } else {
            &mut tests
        }
        .push(operand);
    }
    let tests = match has_base {
        true => compared(tests, schema).0,
        false => tests.into_iter().map(Operand::plain).collect(),
    };
    let (results, is_weak) = unify(results, Purpose::Choice, schema);
    let (mut tests, mut results) = (tests.into_iter(), results.into_iter());
    let next = |at| {
        if is_result(at) {
            &mut results
        } else {
            &mut tests
        }
        .next()
    };
    ((0..len).filter_map(next).collect(), is_weak)
}

fn arithmetic(a: Operand, op: Operator, b: Operand, schema: &DFSchema) -> Operand {
    use DataType as T;
    let plain = |a: Operand, b: Operand| Operand::new(binary_expr(a.plain(), op, b.plain()), false);
    let both_as = |a: Operand, b: Operand, ty: T| {
        let (a, b) = (a.convert(&ty, schema), b.convert(&ty, schema));
        Operand::new(binary_expr(a, op, b), false)
    };
    let (Some(x), Some(y)) = (a.number_type(schema), b.number_type(schema)) else {
        return plain(a, b);
    };
    if x.is_integer() && y.is_integer() && [&x, &y].contains(&&T::UInt64) {
        // Ranks and lengths are unsigned in DataFusion, and their differences may be negative.
        let is_natural =
            |own: &Operand, ty: &T| ty.is_unsigned_integer() || own.is_natural_literal();
        let stays_unsigned = op != Operator::Minus && is_natural(&a, &x) && is_natural(&b, &y);
        return both_as(a, b, if stays_unsigned { T::UInt64 } else { T::Int64 });
    }
    if !(x.is_decimal() || y.is_decimal()) || x.is_null() || y.is_null() {
        return plain(a, b);
    }
    let (Some(left), Some(right)) = (a.digits(&x), b.digits(&y)) else {
        return both_as(a, b, T::Float64);
    };
    let digits = left.after(op, right);
    let is_weak = (a.is_weak || x.is_integer()) && (b.is_weak || y.is_integer());
    let may_overflow = digits.precision() > MAX_DIGITS;
    if is_weak && (op == Operator::Divide || may_overflow) || digits.scale > MAX_LONG_DIGITS {
        return both_as(a, b, T::Float64);
    }
    let needs_room = op != Operator::Divide && may_overflow && digits.scale > MAX_PRODUCT_SCALE;
    let is_long = is_long(&x) || is_long(&y) || needs_room;
    let a = a.convert(&left.data_type(is_long), schema);
    let b = b.convert(&right.data_type(is_long), schema);
    match op {
        Operator::Divide => Operand::new(Checked(op).call(a, b), false),
        _ => Operand::new(binary_expr(a, op, b), is_weak),
    }
}
