//! Makes operators and casts give the right value or an error, once their types have been coerced.
//!
//! An operator that cannot fail on its operands' types stays DataFusion's own, which its optimiser understands.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, ScalarUDF, cast, lit};
use manylane_common::types::is_text;
use manylane_functions::number::decimal::{Digits, is_long};
use manylane_functions::number::{Checked, Narrowing};

use super::exponent::without_exponent;
use crate::rewrite::data_type;

pub(super) fn check(expr: Expr, schema: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
    let ty = |expr: &Expr| data_type(expr, schema).unwrap_or(DataType::Null);
    Ok(match expr {
        Expr::BinaryExpr(binary) if may_fail(&binary, schema) => {
            Transformed::yes(Checked(binary.op).call(*binary.left, *binary.right))
        }
        // DataFusion's simplifier would also take `-n` for a bitwise NOT, and make 0 of `n & -n`
        // (<https://github.com/apache/datafusion/issues/24665>).
        Expr::Negative(n) if ty(&n).is_signed_integer() => {
            let zero = lit(ScalarValue::new_zero(&ty(&n))?);
            Transformed::yes(Checked(Operator::Minus).call(zero, *n))
        }
        Expr::Cast(mut cast) => {
            let (from, to) = (ty(&cast.expr), cast.field.data_type());
            let rounded = before_cast(std::mem::take(&mut cast.expr), &from, to, Narrowing::Real);
            rounded.update_data(|rounded| {
                *cast.expr = rounded;
                Expr::Cast(cast)
            })
        }
        Expr::TryCast(mut cast) => {
            let (from, to) = (ty(&cast.expr), cast.field.data_type());
            let rounded = before_cast(
                std::mem::take(&mut cast.expr),
                &from,
                to,
                Narrowing::TryReal,
            );
            rounded.update_data(|rounded| {
                *cast.expr = rounded;
                Expr::TryCast(cast)
            })
        }
        expr => Transformed::no(expr),
    })
}

/// `expr`, in a form of which Arrow's cast gives the right value.
fn before_cast(expr: Expr, from: &DataType, to: &DataType, real: Narrowing) -> Transformed<Expr> {
    Transformed::yes(match (from, Digits::of(from)) {
        (DataType::Dictionary(_, values), _) if values.is_numeric() && to.is_numeric() => {
            before_cast(cast(expr, (**values).clone()), values, to, real).data
        }
        (DataType::Float64, _) if *to == DataType::Float32 => real.udf().call(vec![expr]),
        (DataType::Float16, _) if to.is_integer() => Narrowing::Whole
            .udf()
            .call(vec![cast(expr, DataType::Float32)]),
        _ if from.is_floating() && to.is_integer() && !is_call(&expr, &Narrowing::Whole.udf()) => {
            Narrowing::Whole.udf().call(vec![expr])
        }
        _ if is_text(from) && to.is_decimal() && !is_call(&expr, &without_exponent()) => {
            without_exponent().call(vec![expr])
        }
        // A cast to fewer decimals rounds, and one to an integer does not.
        (_, Some(Digits { whole, scale: 1.. })) if to.is_integer() => {
            let whole = whole + 1;
            cast(expr, Digits { whole, scale: 0 }.data_type(is_long(from)))
        }
        _ => return Transformed::no(expr),
    })
}

fn is_call(expr: &Expr, function: &ScalarUDF) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if *call.func == *function)
}

fn may_fail(BinaryExpr { left, op, right }: &BinaryExpr, schema: &DFSchema) -> bool {
    use Operator as O;
    if !matches!(op, O::Plus | O::Minus | O::Multiply | O::Divide) {
        return false;
    }
    let (Ok(a), Ok(b)) = (data_type(left, schema), data_type(right, schema)) else {
        return false;
    };
    match (Digits::of(&a), Digits::of(&b)) {
        (Some(x), Some(y)) if a.is_decimal() && b.is_decimal() => {
            let digits = x.after(*op, y);
            let has_room = Digits::of(&digits.data_type(is_long(&a))) == Some(digits);
            *op == O::Divide || !has_room
        }
        _ if a != b => false,
        _ if a.is_integer() => {
            let (x, y) = (bits(left, schema), bits(right, schema));
            let needed = if *op == O::Multiply { x + y } else { x.max(y) } + 1;
            *op != O::Divide && (a.is_unsigned_integer() || needed >= type_bits(&a))
        }
        _ => a.is_floating() && *op == O::Divide && !is_nonzero_literal(right),
    }
}

fn type_bits(ty: &DataType) -> u32 {
    let width = ty.primitive_width().filter(|_| ty.is_integer());
    width.map_or(u64::BITS, |bytes| 8 * bytes as u32)
}

/// An integer `expr` is at most two to this power in size.
fn bits(expr: &Expr, schema: &DFSchema) -> u32 {
    match expr {
        Expr::Literal(ScalarValue::Int64(Some(n)), _) => {
            u64::BITS - n.unsigned_abs().leading_zeros()
        }
        Expr::Cast(cast) => bits(&cast.expr, schema),
        _ => data_type(expr, schema).map_or(u64::BITS, |ty| type_bits(&ty)),
    }
}

fn is_nonzero_literal(expr: &Expr) -> bool {
    match expr {
        Expr::Literal(ScalarValue::Float64(Some(x)), _) => *x != 0.0,
        Expr::Literal(ScalarValue::Int64(Some(n)), _) => *n != 0,
        Expr::Cast(cast) => {
            *cast.field.data_type() == DataType::Float64 && is_nonzero_literal(&cast.expr)
        }
        _ => false,
    }
}
