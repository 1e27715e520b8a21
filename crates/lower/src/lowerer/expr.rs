//! Lowers columns, literals, operators, `CASE` and `IN`.
//!
//! Each function takes a `mask`: the rows on which DataFusion would evaluate the expression. Only
//! those rows may fail. `CASE` is predicated: every arm is computed and a select picks one, so lanes
//! never diverge.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{
    BinaryExpr, CaseExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr,
    Literal, NegativeExpr, NotExpr, TryCastExpr, lit,
};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_expr::{HigherOrderFunctionExpr, PhysicalExpr, ScalarFunctionExpr};
use manylane_common::ExprRef;
use manylane_common::encoding::decimals::bits_of;
use manylane_kernel::{BinaryOp, Bind, CompareOp, Scalar, Type, UnaryOp, Value};

use super::decimal::{NARROW_BITS, digits};
use super::text::is_derived;
use super::time::interval;
use super::{ColumnSlot, Lowerer, SqlValue};
use crate::leaf::value_of;
use crate::not_fused::{Lowered, NotFused};
use crate::types::{kernel_scalar, kernel_type, value_type};

/// The longest `IN` list that becomes a chain of comparisons. DataFusion hashes longer ones.
const MAX_IN_ITEMS: usize = 64;

/// The value of `expr`, if it is a literal other than NULL.
pub(super) fn literal(expr: &ExprRef) -> Option<Scalar> {
    let value = expr.downcast_ref::<Literal>()?.value();
    kernel_scalar(value)
        .ok()
        .filter(|_| !value.is_null() && digits(&value.data_type()).is_none())
}

impl Lowerer {
    /// Lowers the child of a node, or the root of a step's expression.
    pub(super) fn operand(&mut self, expr: &ExprRef, mask: Value) -> Lowered<SqlValue> {
        let a = self.operand_or_half(expr, mask)?;
        kernel_type(&a.ty).map(|_| a)
    }

    /// The same, for a reader that takes [16-bit floats](super::half) too.
    pub(super) fn operand_or_half(&mut self, expr: &ExprRef, mask: Value) -> Lowered<SqlValue> {
        if let Some(ScalarValue::Float16(half)) = expr.downcast_ref().map(Literal::value) {
            let wide = self.argument(&lit(ScalarValue::Float32(half.map(f32::from))))?;
            Ok(SqlValue {
                ty: DataType::Float16,
                ..wide
            })
        } else if expr.is::<Literal>() || expr.is::<ScalarSubqueryExpr>() {
            self.argument(expr)
        } else if self.shallow {
            let ty = expr.data_type(&self.schema)?;
            let value = self.b.column(value_type(&ty)?);
            Ok(SqlValue::new(value, self.always, ty))
        } else if let Some(slot) = self.slot(expr) {
            match slot.clone() {
                ColumnSlot::Source(source) => {
                    self.check_fallibility(&source, mask)?;
                    self.read(&source)
                }
                ColumnSlot::Literal(value) => self.operand_or_half(&lit(value), mask),
                ColumnSlot::Computed(operand) => Ok(operand),
            }
        } else if is_derived(expr, &self.schema) {
            let source = self.derive(expr)?;
            self.check_fallibility(&source, mask)?;
            self.read(&source)
        } else {
            self.node(expr, mask)
        }
    }

    /// What `expr` stands for, if it is a column.
    pub(super) fn slot(&self, expr: &ExprRef) -> Option<&ColumnSlot> {
        self.slots.get(expr.downcast_ref::<Column>()?.index())
    }

    /// Lowers `expr` as a constant rather than an argument, if it is a literal for which `pays` holds:
    /// one that allows strength reduction, such as an integer divisor or the exponent 2.
    pub(super) fn constant_if(
        &mut self,
        expr: &ExprRef,
        mask: Value,
        pays: impl Fn(Scalar) -> bool,
    ) -> Lowered<SqlValue> {
        match literal(expr).filter(|&value| pays(value)) {
            Some(value) => {
                let ty = expr.data_type(&self.schema)?;
                Ok(SqlValue::new(self.b.constant(value), self.always, ty))
            }
            None => self.operand(expr, mask),
        }
    }

    /// Whether `expr` is not NULL. A column of any type can say.
    pub(super) fn validity(&mut self, expr: &ExprRef, mask: Value) -> Lowered<Value> {
        if let Some(literal) = expr.downcast_ref::<Literal>() {
            return Ok(self.truth(!literal.value().is_null()));
        }
        if self.shallow && !expr.is::<ScalarSubqueryExpr>() {
            return Ok(self.always);
        }
        let source = match self.slot(expr) {
            Some(ColumnSlot::Literal(value)) => return Ok(self.truth(!value.is_null())),
            Some(ColumnSlot::Source(source)) => source.clone(),
            _ if is_derived(expr, &self.schema) => self.derive(expr)?,
            _ => return Ok(self.operand_or_half(expr, mask)?.valid),
        };
        self.check_fallibility(&source, mask)?;
        Ok(self.read_validity(&source))
    }

    fn truth(&self, holds: bool) -> Value {
        if holds { self.always } else { self.never }
    }

    /// Literals are arguments, so that queries which differ only in them share a compiled kernel.
    pub(super) fn argument(&mut self, expr: &ExprRef) -> Lowered<SqlValue> {
        if let Some((_, operand)) = self.bound.iter().find(|(known, _)| known == expr) {
            return Ok(operand.clone());
        }
        let ty = expr.data_type(&self.schema)?;
        kernel_type(&ty)?;
        let (scalar, valid) = match expr.downcast_ref::<Literal>().map(Literal::value) {
            Some(null) if null.is_null() => return self.null(&ty),
            Some(ScalarValue::Boolean(Some(value))) => {
                return Ok(SqlValue::boolean(self.truth(*value), self.always));
            }
            Some(value) => (value.clone(), self.always),
            None => {
                let value = match self.variant.is_running {
                    true => value_of(expr)?,
                    false => ScalarValue::try_from(&ty)?,
                };
                let valid = Bind::argument(self, (!value.is_null()).into());
                (value, valid)
            }
        };
        let mut operand = SqlValue::new(Bind::argument(self, kernel_scalar(&scalar)?), valid, ty);
        if let Some(n) = literal(expr).filter(|value| value.ty().is_integer()) {
            self.bounds.insert(operand.value, (n.as_int(), n.as_int()));
        }
        if let ScalarValue::Decimal128(digits, ..) = scalar {
            // A dry run must allow for any value of a subquery.
            let digits = digits.unwrap_or(if self.variant.is_dry_run {
                i128::MAX
            } else {
                0
            });
            operand.bits = bits_of(digits);
            if operand.bits > NARROW_BITS {
                operand.high = Some(Bind::argument(self, ((digits >> 64) as i64).into()));
            }
        }
        self.bound.push((expr.clone(), operand.clone()));
        Ok(operand)
    }

    fn null(&mut self, ty: &DataType) -> Lowered<SqlValue> {
        let value = self.b.constant(Scalar::from_bits(kernel_type(ty)?, 0));
        Ok(SqlValue::new(value, self.never, ty.clone()))
    }

    /// Lowers an expression that is no leaf.
    pub(super) fn node(&mut self, expr: &ExprRef, mask: Value) -> Lowered<SqlValue> {
        if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            self.binary(binary, mask)
        } else if let Some(call) = expr.downcast_ref::<ScalarFunctionExpr>() {
            match self.number_function(call, mask)? {
                Some(number) => Ok(number),
                None => self.function(call, mask),
            }
        } else if let Some(case) = expr.downcast_ref::<CaseExpr>() {
            self.case(case, &expr.data_type(&self.schema)?, mask)
        } else if let Some(list) = expr.downcast_ref::<InListExpr>() {
            self.in_list(list, mask)
        } else {
            self.unary(expr, mask)
        }
    }

    fn unary(&mut self, expr: &ExprRef, mask: Value) -> Lowered<SqlValue> {
        if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            self.cast(
                cast.expr(),
                cast.cast_type(),
                cast.cast_options().safe,
                mask,
            )
        } else if let Some(cast) = expr.downcast_ref::<TryCastExpr>() {
            self.cast(cast.expr(), cast.cast_type(), true, mask)
        } else if let Some(test) = expr.downcast_ref::<IsNotNullExpr>() {
            Ok(SqlValue::boolean(
                self.validity(test.arg(), mask)?,
                self.always,
            ))
        } else if let Some(test) = expr.downcast_ref::<IsNullExpr>() {
            let valid = self.validity(test.arg(), mask)?;
            Ok(SqlValue::boolean(self.not(valid), self.always))
        } else if let Some(not) = expr.downcast_ref::<NotExpr>() {
            let a = self.condition(not.arg(), mask)?;
            Ok(a.with_value(self.not(a.value)))
        } else if let Some(negative) = expr.downcast_ref::<NegativeExpr>() {
            let a = self.operand_or_half(negative.arg(), mask)?;
            match a.ty.is_signed_integer() || a.ty.is_floating() {
                true => Ok(a.with_value(self.b.unary(UnaryOp::Neg, a.value))),
                false if digits(&a.ty).is_some() => Ok(self.decimal_sign(&a, false, mask)),
                false => Err(NotFused::no_form(format_args!("negating {}", a.ty))),
            }
        } else if expr.is::<LikeExpr>() {
            Err(NotFused::no_form("LIKE on what is not a column of strings"))
        } else if let Some(call) = expr.downcast_ref::<HigherOrderFunctionExpr>() {
            Err(NotFused::no_form(format_args!(
                "the function {}",
                call.name()
            )))
        } else {
            Err(NotFused::no_form(expr))
        }
    }

    /// Lowers an expression that must be a boolean.
    pub(super) fn condition(&mut self, expr: &ExprRef, mask: Value) -> Lowered<SqlValue> {
        match self.operand(expr, mask)? {
            a if a.ty == DataType::Boolean => Ok(a),
            a => Err(NotFused::no_form(format_args!(
                "a condition of the type {}",
                a.ty
            ))),
        }
    }

    fn binary(&mut self, expr: &BinaryExpr, mask: Value) -> Lowered<SqlValue> {
        let op = *expr.op();
        if matches!(op, Operator::And | Operator::Or) {
            return self.connective(expr, mask);
        }
        match (op, interval(expr.left()), interval(expr.right())) {
            (Operator::Plus, Some(parts), None) => {
                let a = self.operand(expr.right(), mask)?;
                return self.add_interval(&a, parts, mask);
            }
            (Operator::Plus | Operator::Minus, None, Some(parts)) => {
                let a = self.operand(expr.left(), mask)?;
                let sign = if op == Operator::Minus { -1 } else { 1 };
                return self.add_interval(&a, parts.map(|part| sign * part), mask);
            }
            _ => {}
        }
        let a = self.operand_or_half(expr.left(), mask)?;
        let divides = matches!(op, Operator::Divide | Operator::Modulo) && a.ty.is_integer();
        let b = match divides {
            true => self.constant_if(expr.right(), mask, |b| b.ty().is_integer()),
            false => self.operand_or_half(expr.right(), mask),
        }?;
        let result = match (a.ty == b.ty).then(|| self.comparison(op, &a, &b)) {
            Some(Some(compared)) => Some(compared),
            _ if digits(&a.ty).is_some() => {
                self.decimal_arithmetic(op, [&a, &b], expr.data_type(&self.schema)?, mask)
            }
            _ if matches!(a.ty, DataType::Timestamp(..)) => {
                self.duration_arithmetic(op, [&a, &b], expr.data_type(&self.schema)?, mask)
            }
            Some(None) => self
                .arithmetic(expr, &a, &b, mask)
                .map(|result| self.round_half(result)),
            None => None,
        };
        result.ok_or_else(|| NotFused::no_form(format_args!("{} {op} {}", a.ty, b.ty)))
    }

    /// `AND` and `OR`. Where the left side decides, the right side cannot fail.
    fn connective(&mut self, expr: &BinaryExpr, mask: Value) -> Lowered<SqlValue> {
        let is_and = *expr.op() == Operator::And;
        let decides = if is_and {
            Self::is_false
        } else {
            Self::is_true
        };
        let a = self.condition(expr.left(), mask)?;
        let a_decides = decides(self, &a);
        let undecided = self.and_not(mask, a_decides);
        let b = self.condition(expr.right(), undecided)?;
        let b_decides = decides(self, &b);
        let decided = self.or(a_decides, b_decides);
        let both_valid = self.and(a.valid, b.valid);
        let value = if is_and {
            self.and(a.value, b.value)
        } else {
            self.or(a.value, b.value)
        };
        Ok(SqlValue::boolean(value, self.or(both_valid, decided)))
    }

    fn comparison(&mut self, op: Operator, a: &SqlValue, b: &SqlValue) -> Option<SqlValue> {
        use Operator as O;
        let value = match op {
            O::Eq | O::NotEq | O::IsDistinctFrom | O::IsNotDistinctFrom => {
                self.compare(CompareOp::Eq, a, b)
            }
            O::Lt => self.compare(CompareOp::Lt, a, b),
            O::LtEq => self.compare(CompareOp::Le, a, b),
            O::Gt => self.compare(CompareOp::Lt, b, a),
            O::GtEq => self.compare(CompareOp::Le, b, a),
            _ => return None,
        };
        let mut result = SqlValue::boolean(value, self.and(a.valid, b.valid));
        if matches!(op, O::IsDistinctFrom | O::IsNotDistinctFrom) {
            let (equal, any_valid) = (self.is_true(&result), self.or(a.valid, b.valid));
            let both_null = self.not(any_valid);
            result = SqlValue::boolean(self.or(equal, both_null), self.always);
        }
        if matches!(op, O::NotEq | O::IsDistinctFrom) {
            result.value = self.not(result.value);
        }
        Some(result)
    }

    fn arithmetic(
        &mut self,
        expr: &BinaryExpr,
        a: &SqlValue,
        b: &SqlValue,
        mask: Value,
    ) -> Option<SqlValue> {
        let op = match expr.op() {
            Operator::Plus => BinaryOp::Add,
            Operator::Minus => BinaryOp::Sub,
            Operator::Multiply => BinaryOp::Mul,
            Operator::Divide => BinaryOp::Div,
            Operator::Modulo => BinaryOp::Rem,
            Operator::BitwiseAnd => BinaryOp::And,
            Operator::BitwiseOr => BinaryOp::Or,
            Operator::BitwiseXor => BinaryOp::Xor,
            Operator::BitwiseShiftLeft => BinaryOp::Shl,
            Operator::BitwiseShiftRight => BinaryOp::Shr,
            _ => return None,
        };
        let (ty, valid) = (self.b.ty(a.value), self.and(a.valid, b.valid));
        if a.ty == DataType::Date32 && op == BinaryOp::Sub {
            let [a, b] = [a, b].map(|date| self.b.convert(date.value, Type::I64));
            return Some(SqlValue::new(
                self.b.binary(op, a, b),
                valid,
                DataType::Int64,
            ));
        }
        // This operator wraps, so it is left only where it cannot overflow. An expression tells only through equality
        // whether it would fail instead.
        let wraps = *expr == expr.clone().with_fail_on_overflow(false);
        if !(a.ty.is_numeric() && op.accepts(ty) && wraps) {
            return None;
        }
        if ty.is_integer() && matches!(op, BinaryOp::Div | BinaryOp::Rem) {
            let mut undefined = self.b.compare_with(CompareOp::Eq, b.value, 0);
            if op == BinaryOp::Div && ty.is_signed() {
                let least = self.b.compare_with(CompareOp::Eq, a.value, ty.range().0);
                let minus_one = self.b.compare_with(CompareOp::Eq, b.value, -1);
                let overflows = self.and(least, minus_one);
                undefined = self.or(undefined, overflows);
            }
            self.fail(mask, valid, undefined);
        }
        let value = match ty.is_integer() {
            true => self.bounded(op, a.value, b.value).0,
            false => self.b.binary(op, a.value, b.value),
        };
        Some(SqlValue::new(value, valid, a.ty.clone()))
    }

    /// Lowers an expression that must have the type `ty`, or be the literal NULL.
    pub(super) fn typed(
        &mut self,
        expr: &ExprRef,
        ty: &DataType,
        mask: Value,
    ) -> Lowered<SqlValue> {
        if expr
            .downcast_ref::<Literal>()
            .is_some_and(|literal| literal.value().is_null())
        {
            return self.null(ty);
        }
        match self.operand(expr, mask)? {
            a if a.ty == *ty => Ok(a),
            a => Err(NotFused::no_form(format_args!("mixing {} with {ty}", a.ty))),
        }
    }

    fn case(&mut self, case: &CaseExpr, ty: &DataType, mask: Value) -> Lowered<SqlValue> {
        let mut result = self.null(ty)?;
        let base = case
            .expr()
            .map(|base| self.operand(base, mask))
            .transpose()?;
        let mut remaining = mask;
        let mut arms = Vec::new();
        for (when, then) in case.when_then_expr() {
            let condition = match &base {
                None => self.typed(when, &DataType::Boolean, remaining)?,
                Some(base) => {
                    let compared = self.and(remaining, base.valid);
                    let when = self.typed(when, &base.ty, compared)?;
                    let equal = self.compare(CompareOp::Eq, base, &when);
                    SqlValue::boolean(equal, self.and(base.valid, when.valid))
                }
            };
            let holds = self.is_true(&condition);
            let taken = self.and(remaining, holds);
            arms.push((holds, self.typed(then, ty, taken)?));
            remaining = self.and_not(remaining, holds);
        }
        if let Some(otherwise) = case.else_expr() {
            result = self.typed(otherwise, ty, remaining)?;
        }
        for (holds, then) in arms.into_iter().rev() {
            // COALESCE arrives as `WHEN x IS NOT NULL THEN x`, and that arm is never NULL.
            let valid = if then.valid == holds {
                self.always
            } else {
                then.valid
            };
            let arms = [then.value, result.value];
            result = self.choose(holds, &SqlValue { valid, ..then }, &result);
            self.note_choice(result.value, arms[0], arms[1]);
        }
        Ok(result)
    }

    fn in_list(&mut self, list: &InListExpr, mask: Value) -> Lowered<SqlValue> {
        if !(1..=MAX_IN_ITEMS).contains(&list.len()) {
            let limit = format!("kernels take IN lists of 1 to {MAX_IN_ITEMS} items");
            return Err(NotFused(format!("{limit}, and this has {}", list.len())));
        }
        let a = self.operand(list.expr(), mask)?;
        let (mut found, mut all_valid) = (self.never, self.always);
        for item in list.list() {
            // DataFusion may stop at the first item that matches.
            let unmatched = self.and_not(mask, found);
            let searching = self.and(unmatched, a.valid);
            let item = self.typed(item, &a.ty, searching)?;
            let equal = self.compare(CompareOp::Eq, &a, &item);
            let equal = self.and(equal, item.valid);
            found = self.or(found, equal);
            all_valid = self.and(all_valid, item.valid);
        }
        let known = self.or(found, all_valid);
        let value = if list.negated() {
            self.not(found)
        } else {
            found
        };
        Ok(SqlValue::boolean(value, self.and(a.valid, known)))
    }
}
