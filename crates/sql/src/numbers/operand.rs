//! An expression that may be a weak decimal, its conversions, and the type that several have in common.
//!
//! DataFusion would cast a float that meets a decimal to `DECIMAL(30, 15)`, and an unsigned `BIGINT` that meets a signed
//! integer to a decimal.

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::binary::binary_numeric_coercion;
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, Operator, binary_expr, cast, lit};
use manylane_functions::number::decimal::{Digits, MAX_DIGITS, is_long};

use super::literal::{decimal_of, nearest_double, quoted};
use crate::rewrite::data_type;

/// A decimal of so many digits comes back from a `DOUBLE` as it was.
const DOUBLE_DIGITS: u8 = 15;

/// The name of the field of a cast that widens an integer, and that the query did not ask for.
pub(super) const IMPLICIT: &str = "implicit";

/// The name of the field of the cast that makes a `DOUBLE` of a view's weak column. A reader of the view takes it off.
pub(super) const WEAK: &str = "weak";

#[derive(Clone, Debug)]
pub(super) struct Operand {
    pub expr: Expr,
    /// Whether it is a decimal that owes its fraction only to literals.
    pub is_weak: bool,
    /// Whether it is a literal with more digits than a `DOUBLE` has. It is a real decimal, but a function gets a `DOUBLE`.
    pub is_long: bool,
}

impl Operand {
    pub fn new(expr: Expr, is_weak: bool) -> Self {
        Self {
            expr,
            is_weak,
            is_long: false,
        }
    }

    /// Its type, if it is a number or a NULL without a type.
    pub fn number_type(&self, schema: &DFSchema) -> Option<DataType> {
        let ty = match data_type(&self.expr, schema).ok()? {
            DataType::Dictionary(_, values) => *values,
            ty => ty,
        };
        let is_null = ty.is_null() && !matches!(self.expr, Expr::Placeholder(_));
        (is_null || ty.is_floating() || Digits::of(&ty).is_some()).then_some(ty)
    }

    /// An integer literal has only the digits that were written.
    pub fn digits(&self, ty: &DataType) -> Option<Digits> {
        match self.expr {
            Expr::Literal(ScalarValue::Int64(Some(n)), _) => {
                Digits::of(&decimal_of(&n.to_string())?.data_type())
            }
            _ => Digits::of(ty),
        }
    }

    pub fn is_natural_literal(&self) -> bool {
        matches!(self.expr, Expr::Literal(ScalarValue::Int64(Some(0..)), _))
    }

    /// As a column of a plan. A long literal might not come back from a column of decimals as the same `DOUBLE`.
    pub fn into_column(self) -> Self {
        let bare = match &self.expr {
            Expr::Alias(alias) => &alias.expr,
            expr => expr,
        };
        let precision = |value: &ScalarValue| Some(Digits::of(&value.data_type())?.precision());
        match bare.as_literal().and_then(precision) > Some(DOUBLE_DIGITS) {
            true if self.is_weak => Self::new(self.plain(), false),
            _ => Self::new(self.expr, self.is_weak),
        }
    }

    /// For a reader that knows nothing of weak decimals.
    pub fn plain(self) -> Expr {
        match self.is_weak || self.is_long {
            true => weak_to_double(self.expr),
            false => self.expr,
        }
    }

    /// As a value of the type `to`.
    pub fn convert(self, to: &DataType, schema: &DFSchema) -> Expr {
        match self.expr {
            _ if self.is_weak && *to == DataType::Float64 => self.plain(),
            expr if data_type(&expr, schema).is_ok_and(|ty| ty == *to) => expr,
            Expr::Literal(ScalarValue::Decimal128(Some(digits), _, scale), None)
                if *to == DataType::Float64 =>
            {
                cast(lit(nearest_double(digits, scale)), to.clone())
            }
            // A literal `DOUBLE` would be taken for a weak decimal in the next analysis.
            Expr::Literal(value, None)
                if !to.is_floating()
                    && !value.data_type().is_decimal()
                    && !value.data_type().is_floating()
                    && let Ok(value) = value.cast_to(to) =>
            {
                lit(value)
            }
            expr if *to == DataType::Int64 => {
                let field = Field::new(IMPLICIT, to.clone(), true).into();
                Expr::Cast(Cast {
                    expr: Box::new(expr),
                    field,
                })
            }
            expr => cast(expr, to.clone()),
        }
    }
}

fn weak_to_double(expr: Expr) -> Expr {
    match expr {
        Expr::Literal(ScalarValue::Decimal128(Some(digits), _, scale), _) => {
            lit(nearest_double(digits, scale))
        }
        Expr::Alias(mut alias) => {
            *alias.expr = weak_to_double(*alias.expr);
            Expr::Alias(alias)
        }
        Expr::Case(mut case) => {
            let arms = case.when_then_expr.iter_mut().map(|(_, then)| then);
            for arm in arms.chain(&mut case.else_expr) {
                **arm = cast(weak_to_double(std::mem::take(arm)), DataType::Float64);
            }
            Expr::Case(case)
        }
        expr => match scaled(&expr) {
            Some((double, 0)) => double,
            Some((digits, scale @ ..=22)) => digits / power_of_ten(scale),
            _ => cast(expr, DataType::Float64),
        },
    }
}

fn power_of_ten(power: i32) -> Expr {
    cast(lit(10_f64.powi(power)), DataType::Float64)
}

/// Sums and products of integers and literals as a `DOUBLE` of their digits, and their scale. That is exact up to 2⁵³,
/// and several times faster than 128-bit decimals.
fn scaled(expr: &Expr) -> Option<(Expr, i32)> {
    let double = |expr| cast(expr, DataType::Float64);
    Some(match expr {
        &Expr::Literal(ScalarValue::Decimal128(Some(digits), precision, scale), _) => {
            match precision {
                ..=9 => (double(lit(digits as f64)), scale.into()),
                _ => (double(lit(nearest_double(digits, scale))), 0),
            }
        }
        Expr::Cast(widened) => match &*widened.expr {
            literal @ Expr::Literal(..) => (double(weak_to_double(literal.clone())), 0),
            inner => (double(inner.clone()), 0),
        },
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let ((a, a_scale), (b, b_scale)) = (scaled(left)?, scaled(right)?);
            let scale = a_scale.max(b_scale);
            let align = |digits: Expr, own| match scale - own {
                0 => digits,
                power => digits * power_of_ten(power),
            };
            match op {
                Operator::Multiply => (a * b, a_scale + b_scale),
                Operator::Plus | Operator::Minus => (
                    binary_expr(align(a, a_scale), *op, align(b, b_scale)),
                    scale,
                ),
                _ => return None,
            }
        }
        _ => return None,
    })
}

/// What operands are brought together for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Comparison,
    /// Any of them may be the result, as in a `CASE` or a `UNION`.
    Choice,
}

/// The type in which numbers meet, and whether it is weak. `None` leaves them to DataFusion.
pub(super) fn common_type(
    operands: &[(&Operand, DataType)],
    purpose: Purpose,
) -> Option<(DataType, bool)> {
    let numbers = || operands.iter().filter(|(_, ty)| !ty.is_null());
    let any = |test: fn(&DataType) -> bool| numbers().any(|(_, ty)| test(ty));
    if !any(DataType::is_decimal) {
        let mut types = numbers().map(|(_, ty)| ty.clone());
        let first = types.next().filter(|_| purpose == Purpose::Choice)?;
        let ty = types.try_fold(first, |a, b| match binary_numeric_coercion(&a, &b)? {
            ty if ty.is_decimal() => Some(DataType::Int64),
            ty => Some(ty),
        })?;
        let is_unsigned = any(|ty| *ty == DataType::UInt64)
            && numbers().all(|(own, ty)| ty.is_unsigned_integer() || own.is_natural_literal());
        return Some((if is_unsigned { DataType::UInt64 } else { ty }, false));
    }
    let double = Some((DataType::Float64, false));
    if any(DataType::is_floating) {
        return double;
    }
    let digits = numbers().filter_map(|(own, ty)| own.digits(ty));
    let digits = digits.reduce(Digits::union)?;
    let decimals = || numbers().filter(|(_, ty)| ty.is_decimal());
    if decimals().any(|(own, _)| !own.is_weak) {
        // Beside so many decimals a `BIGINT` would not fit, and beside a few more a long decimal might not.
        let is_column = |own: &Operand| own.expr.as_literal().is_none();
        let scales = decimals()
            .filter(|(own, _)| is_column(own))
            .filter_map(|(_, ty)| Digits::of(ty));
        let least_scale = scales.map(|own| own.scale).min().unwrap_or(digits.scale);
        let needs_room = digits.precision() > MAX_DIGITS
            && (digits.scale > 19 || digits.scale > least_scale + 6);
        let is_long = any(is_long) || needs_room && purpose == Purpose::Comparison;
        return Some((digits.data_type(is_long), false));
    }
    let is_literal = |own: &Operand| own.expr.as_literal().is_some();
    let short = decimals().filter_map(|(own, ty)| {
        Digits::of(ty).filter(|digits| is_literal(own) || digits.precision() <= DOUBLE_DIGITS)
    });
    let short = short.reduce(Digits::union).map_or(0, Digits::precision);
    let suits_double = match purpose {
        // Integers compare with such literals as well in floats, which is faster.
        Purpose::Comparison => short <= DOUBLE_DIGITS && decimals().all(|(own, _)| is_literal(own)),
        Purpose::Choice => short > DOUBLE_DIGITS,
    };
    match suits_double || digits.precision() > MAX_DIGITS {
        true => double,
        false => Some((digits.data_type(false), true)),
    }
}

/// `operands`, with each quoted number read as it is written if they have a decimal. DataFusion would round it to that.
fn with_quoted_numbers(operands: Vec<Operand>, schema: &DFSchema) -> Vec<Operand> {
    let is_decimal = |own: &Operand| own.number_type(schema).is_some_and(|ty| ty.is_decimal());
    if !operands.iter().any(|own| quoted(&own.expr).is_some()) || !operands.iter().any(is_decimal) {
        return operands;
    }
    let number =
        |own: &Operand| quoted(&own.expr).or_else(|| own.number_type(schema).map(|_| own.clone()));
    let numbers: Option<Vec<_>> = operands.iter().map(number).collect();
    numbers.unwrap_or(operands)
}

/// `operands` in the type that they have in common, and whether that is weak.
pub(super) fn unify(
    operands: Vec<Operand>,
    purpose: Purpose,
    schema: &DFSchema,
) -> (Vec<Expr>, bool) {
    let operands = with_quoted_numbers(operands, schema);
    let typed = (operands.iter()).map(|own| Some((own, own.number_type(schema)?)));
    let common = typed.collect::<Option<Vec<_>>>();
    let common = common.and_then(|typed| common_type(&typed, purpose));
    let convert = |own: Operand| match &common {
        Some((ty, _)) => own.convert(ty, schema),
        None => own.plain(),
    };
    let exprs = operands.into_iter().map(convert).collect();
    (exprs, common.is_some_and(|(_, is_weak)| is_weak))
}
