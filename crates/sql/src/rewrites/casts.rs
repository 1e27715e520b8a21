//! Moves a cast from a column to the constant that it is compared with, where that is exact.
//!
//! DataFusion 55 does so whenever the constant fits the column's type. `price::DECIMAL(9, 1) = 4.2` then misses 4.21
//! (<https://github.com/apache/datafusion/issues/22142>), and a timestamp loses its zone or its fraction.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{
    Cast, Expr, LogicalPlan, Operator, TableProviderFilterPushDown, TryCast, binary_expr, lit, when,
};
use datafusion::logical_expr_common::casts::try_cast_literal_to_type;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use super::Rewritten;
use crate::rewrite::{data_type, input_schema, keeping_names};

pub(super) fn is_comparison(op: Operator) -> bool {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    matches!(
        op,
        Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom
    )
}

/// The digits that an integer or a decimal may have before its point, and those after it.
fn digits(ty: &DataType) -> Option<(i16, i16)> {
    use DataType as T;
    Some(match ty {
        T::Int8 | T::UInt8 => (3, 0),
        T::Int16 | T::UInt16 => (5, 0),
        T::Int32 | T::UInt32 => (10, 0),
        T::Int64 => (19, 0),
        T::UInt64 => (20, 0),
        T::Decimal32(all, scale) | T::Decimal64(all, scale) | T::Decimal128(all, scale)
            if *scale >= 0 =>
        {
            (i16::from(*all) - i16::from(*scale), i16::from(*scale))
        }
        _ => return None,
    })
}

/// Whether a cast keeps every value, and so their order.
pub(super) fn is_lossless(from: &DataType, to: &DataType) -> bool {
    use DataType as T;
    match (from, to) {
        _ if from == to || from.is_string() && to.is_string() => true,
        (T::Dictionary(_, from), to) => is_lossless(from, to),
        (from, T::Dictionary(_, to)) => is_lossless(from, to),
        (T::Date32, T::Date64) | (T::FixedSizeBinary(_), T::Binary) => true,
        (T::Timestamp(a, Some(_)), T::Timestamp(b, Some(_))) => a == b,
        _ if from.is_integer() && to.is_integer() => {
            (from.is_unsigned_integer() || to.is_signed_integer())
                && from.primitive_width() < to.primitive_width()
        }
        _ => (digits(from).zip(digits(to)))
            .is_some_and(|(from, wide)| to.is_decimal() && from.0 <= wide.0 && from.1 <= wide.1),
    }
}

/// The operand of a cast, its type, and the type that it is given.
fn parts<'a>(expr: &'a Expr, schema: &DFSchema) -> Option<(&'a Expr, DataType, &'a DataType)> {
    let (Expr::Cast(Cast { expr, field }) | Expr::TryCast(TryCast { expr, field })) = expr else {
        return None;
    };
    Some((expr, data_type(expr, schema).ok()?, field.data_type()))
}

/// If the cast gives a timestamp a finer unit and no other change, how many of the new units make an old one.
fn refinement(from: &DataType, to: &DataType) -> Option<i64> {
    let (DataType::Timestamp(old, old_zone), DataType::Timestamp(new, new_zone)) = (from, to)
    else {
        return None;
    };
    let per_second = |unit: &TimeUnit| match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    };
    // Arrow reads a timestamp without a zone as the new zone's wall clock.
    let is_utc = |zone: &str| matches!(zone, "UTC" | "+00:00");
    let keeps_count = old_zone.is_some() || new_zone.as_deref().is_none_or(is_utc);
    Some(per_second(new) / per_second(old)).filter(|&ratio| keeps_count && ratio > 0)
}

/// Whether `expr` is a cast that [`unwrap`] removes from any comparison, although not from any list.
pub(super) fn is_finer_timestamp(expr: &Expr, schema: &DFSchema) -> bool {
    let is_finer = |(_, from, to)| refinement(&from, to).is_some();
    matches!(expr, Expr::Cast(_))
        && !expr.is_volatile()
        && parts(expr, schema).is_some_and(is_finer)
}

/// The one value of type `from` that a cast to the type of `value` makes `value`.
fn preimage(value: &ScalarValue, from: &DataType, is_try: bool) -> Option<ScalarValue> {
    let to = value.data_type();
    let is_rescaled = |(from, to): ((_, i16), (_, i16))| from.1 <= to.1;
    // Coercion caps a decimal's precision, and the cast then fails for a value that compares as it should.
    let is_capped = matches!(
        to,
        DataType::Decimal32(9, _) | DataType::Decimal64(18, _) | DataType::Decimal128(38, _)
    );
    let is_coerced = !is_try && is_capped && digits(from).zip(digits(&to)).is_some_and(is_rescaled);
    if is_lossless(from, &to) || is_coerced {
        return try_cast_literal_to_type(value, from);
    }
    refinement(from, &to).filter(|_| !is_try)?;
    let own = try_cast_literal_to_type(value, from)?;
    (try_cast_literal_to_type(&own, &to)? == *value).then_some(own)
}

/// `cast op value` without the cast. `value` is not NULL.
pub(super) fn unwrap(
    cast: &Expr,
    op: Operator,
    value: &ScalarValue,
    schema: &DFSchema,
) -> Option<Expr> {
    let (operand, from, to) = parts(cast, schema)?;
    if value.data_type() != *to {
        return None;
    }
    if let Some(own) = preimage(value, &from, matches!(cast, Expr::TryCast(_))) {
        return Some(binary_expr(operand.clone(), op, lit(own)));
    }
    // The constant lies between two of the column's values.
    let ratio = refinement(&from, to).filter(|_| is_finer_timestamp(cast, schema))?;
    let ScalarValue::Int64(Some(count)) = value.cast_to(&DataType::Int64).ok()? else {
        return None;
    };
    let next = try_cast_literal_to_type(&(count.div_euclid(ratio) + 1).into(), &from)?;
    within(operand.clone(), op, next.clone(), next)
}

/// `list` without the cast of its operand.
pub(super) fn unwrap_list(list: &InList, schema: &DFSchema) -> Option<InList> {
    let (operand, from, to) = parts(&list.expr, schema)?;
    let is_try = matches!(*list.expr, Expr::TryCast(_));
    let own = |item: &Expr| {
        let value = item.as_literal().filter(|value| value.data_type() == *to)?;
        preimage(value, &from, is_try).map(lit)
    };
    let items = list.list.iter().map(own).collect::<Option<_>>()?;
    Some(InList::new(Box::new(operand.clone()), items, list.negated))
}

/// `f(x) op c`, for an `f` that never falls and gives `c` from `start` up to, but not including, `end`.
pub(super) fn within(x: Expr, op: Operator, start: ScalarValue, end: ScalarValue) -> Option<Expr> {
    let inside = x
        .clone()
        .gt_eq(lit(start.clone()))
        .and(x.clone().lt(lit(end.clone())));
    Some(match op {
        Operator::Lt => x.lt(lit(start)),
        Operator::LtEq => x.lt(lit(end)),
        Operator::Gt => x.gt_eq(lit(end)),
        Operator::GtEq => x.gt_eq(lit(start)),
        Operator::Eq => inside,
        Operator::NotEq => !inside,
        Operator::IsNotDistinctFrom => inside.is_true(),
        Operator::IsDistinctFrom => inside.is_not_true(),
        _ => return None,
    })
}

/// A Parquet scan simplifies its filters and projections again, with the same fault. So in a plan with a scan that takes
/// filters, each cast that changes values is put into a `CASE`, where the scan does not look. So is a cast in any filter that
/// does not keep the order of values, on which DataFusion's estimate of the filter's rows fails.
#[derive(Debug)]
pub(super) struct HideInexactCasts;

impl OptimizerRule for HideInexactCasts {
    fn name(&self) -> &str {
        "manylane_hide_inexact_casts"
    }

    fn rewrite(&self, plan: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
        let search = plan.apply_with_subqueries(|node| {
            let LogicalPlan::TableScan(scan) = node else {
                return Ok(TreeNodeRecursion::Continue);
            };
            let support = scan.source.supports_filters_pushdown(&[&lit(true)]);
            Ok(match support.as_deref() {
                Ok([TableProviderFilterPushDown::Unsupported]) => TreeNodeRecursion::Continue,
                _ => TreeNodeRecursion::Stop,
            })
        })?;
        let has_scan = search == TreeNodeRecursion::Stop;
        plan.transform_up_with_subqueries(|node| {
            let is_filter = matches!(node, LogicalPlan::Filter(_));
            if !(has_scan || is_filter) {
                return Ok(Transformed::no(node));
            }
            let schema = input_schema(&node)?;
            let hide = |expr: Expr| match parts(&expr, &schema) {
                Some((operand, from, to))
                    if has_scan && is_inexact(&expr, &from, to)
                        || is_filter && loses_order(operand, &from, to) =>
                {
                    // Without an `ELSE`, it could be NULL for all that DataFusion knows.
                    let unused = lit(ScalarValue::new_default(to)?);
                    Ok(Transformed::yes(when(lit(true), expr).otherwise(unused)?))
                }
                _ => Ok(Transformed::no(expr)),
            };
            keeping_names(node, |expr| expr.transform_up(hide))
        })
    }
}

/// Whether a number becomes a boolean, or text that has just been made becomes something else.
fn loses_order(operand: &Expr, from: &DataType, to: &DataType) -> bool {
    *to == DataType::Boolean && from.is_numeric()
        || matches!(operand, Expr::Cast(_)) && from.is_string() && to.is_primitive()
}

fn is_inexact(cast: &Expr, from: &DataType, to: &DataType) -> bool {
    let is_try = matches!(cast, Expr::TryCast(_));
    let is_counted = |ty: &DataType| digits(ty).is_some() || ty.is_temporal();
    match (from, to, digits(from).zip(digits(to))) {
        _ if is_lossless(from, to) => false,
        (_, _, Some((from, to))) => is_try || from.1 > to.1,
        // DataFusion keeps the cast to a coarser unit.
        (DataType::Timestamp(old, _), DataType::Timestamp(new, _), _) => {
            old <= new && (is_try || refinement(from, to).is_none())
        }
        _ => is_counted(from) && is_counted(to) && from.is_temporal() != to.is_temporal(),
    }
}
