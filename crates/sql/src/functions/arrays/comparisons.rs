//! `ANY` and `ALL` over an array, the order of arrays, and `@>`, `<@` and `&&`.
//!
//! A comparison with a NULL element is unknown for `ANY` and `ALL`, and false for containment. In the order of whole
//! arrays, NULL is above all other elements.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int8Array};
use datafusion::arrow::compute::interleave;
use datafusion::arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue, exec_err};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::binary::comparison_coercion;
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, ScalarFunctionArgs, binary_expr, lit, when,
};
use manylane_functions::text::{HostFunction, Nulls};

use super::lists::{Argument, Lists, comparable, comparator, element_type, row_count};
use crate::corrections::Corrections;
use crate::functions::calls::{Shared, decoded};
use crate::functions::literal_text;
use crate::rewrite::data_type;

/// The names of the functions that `value operator ANY (array)` and `ALL` become, with the arguments in that order.
pub(crate) const ANY: &str = "compare_any";
pub(crate) const ALL: &str = "compare_all";

pub(super) fn install(corrections: &mut Corrections) {
    let usage = "a value, an operator, an array of such values";
    let quantifiers = [
        HostFunction::new(ANY, usage, quantified_types, |call| quantified(&call, true))
            .simplified_by(|arguments| as_in_list(arguments, "=", false)),
        HostFunction::new(ALL, usage, quantified_types, |call| {
            quantified(&call, false)
        })
        .simplified_by(|arguments| as_in_list(arguments, "<>", true)),
    ];
    (corrections.functions).extend(quantifiers.map(|one| one.with_nulls(Nulls::Anywhere).build()));
    let unlisted = [&CONTAINS, &OVERLAPS, &COMPARE, &EXTREME];
    (corrections.unlisted).extend(unlisted.map(|function| Arc::clone(function)));
    corrections.expr_rules.push(order_arrays);
}

fn common_type(left: &DataType, right: &DataType) -> Option<DataType> {
    match (decoded(left), decoded(right)) {
        (a, b) if a == b => Some(a.clone()),
        (a, b) if a.is_numeric() && b.is_numeric() && (a.is_floating() || b.is_floating()) => {
            Some(DataType::Float64)
        }
        (a, b) => comparison_coercion(a, b),
    }
}

fn quantified_types(types: &[DataType]) -> Option<(Vec<DataType>, DataType)> {
    let [value, operator, array] = types else {
        return None;
    };
    let common = match element_type(array) {
        Some(element) => common_type(value, element)?,
        // The numbers in the text are not rounded to the value's scale.
        None if array.is_string()
            && let DataType::Decimal128(precision, scale @ 0..) = *decoded(value) =>
        {
            let room = DECIMAL128_MAX_PRECISION.saturating_sub(precision) as i8;
            DataType::Decimal128(DECIMAL128_MAX_PRECISION, scale + room)
        }
        None if array.is_null() || array.is_string() => decoded(value).clone(),
        None => return None,
    };
    let array = DataType::new_list(common.clone(), true);
    Some((vec![common, operator.clone(), array], DataType::Boolean))
}

/// `IN` fuses, and prunes Parquet files.
fn as_in_list(arguments: &[Expr], operator: &str, is_negated: bool) -> Option<Expr> {
    let Some(ScalarValue::List(list)) = arguments[2].as_literal() else {
        return None;
    };
    let elements = list.iter().next()??;
    let ty = elements.data_type();
    let is_plain = !ty.is_nested() && !matches!(ty, DataType::Interval(_));
    if literal_text(&arguments[1]) != Some(operator) || elements.is_empty() || !is_plain {
        return None;
    }
    let element = |place| ScalarValue::try_from_array(&elements, place).ok().map(lit);
    let elements = (0..elements.len()).map(element).collect::<Option<_>>()?;
    Some(arguments[0].clone().in_list(elements, is_negated))
}

/// `ANY` if `decisive` is true, since one true comparison decides it, and otherwise `ALL`.
fn quantified(call: &ScalarFunctionArgs, decisive: bool) -> Result<ColumnarValue> {
    let operator = match &call.args[1] {
        ColumnarValue::Scalar(operator) => operator.try_as_str().flatten(),
        ColumnarValue::Array(_) => None,
    };
    let holds = match operator {
        Some("=") => Ordering::is_eq,
        Some("<>") => Ordering::is_ne,
        Some("<") => Ordering::is_lt,
        Some("<=") => Ordering::is_le,
        Some(">") => Ordering::is_gt,
        Some(">=") => Ordering::is_ge,
        _ => return exec_err!("ANY and ALL of an array take one of =, <>, <, <=, > and >="),
    };
    let (value, lists) = (Argument::new(&call.args[0])?, Lists::new(&call.args[2])?);
    let compare = comparator(&value.values, lists.elements())?;
    let (has_value, has_element) = (validity(&value.values), validity(lists.elements()));
    let answer = |row| {
        let mut answer = Some(!decisive);
        for place in lists.range(row)? {
            if !has_value(value.at(row)) || !has_element(place) {
                answer = None;
            } else if holds(compare(value.at(row), place)) == decisive {
                return Some(decisive);
            }
        }
        answer
    };
    let answers: BooleanArray = (0..row_count(&call.args)).map(answer).collect();
    Ok(ColumnarValue::Array(Arc::new(answers)))
}

fn validity(values: &ArrayRef) -> impl Fn(usize) -> bool + use<> {
    let nulls = values.logical_nulls();
    move |place| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(place))
}

fn containment_types(types: &[DataType]) -> Option<(Vec<DataType>, DataType)> {
    let [left, right] = types else { return None };
    let element = |ty| element_type(ty).or(ty.is_null().then_some(ty));
    let list = DataType::new_list(common_type(element(left)?, element(right)?)?, true);
    Some((vec![list; 2], DataType::Boolean))
}

/// `left @> right`.
pub(super) static CONTAINS: Shared = Shared::new(|| {
    let invoke = |call| containment(&call, true);
    HostFunction::new("array_includes", "two arrays", containment_types, invoke).build()
});

/// `left && right`.
pub(super) static OVERLAPS: Shared = Shared::new(|| {
    let invoke = |call| containment(&call, false);
    HostFunction::new("array_overlaps", "two arrays", containment_types, invoke).build()
});

/// Whether the first array has all of the second's elements, or any.
fn containment(call: &ScalarFunctionArgs, needs_all: bool) -> Result<ColumnarValue> {
    let (left, right) = (Lists::new(&call.args[0])?, Lists::new(&call.args[1])?);
    let (own, wanted) = (comparable(left.elements())?, comparable(right.elements())?);
    let is_valid = validity(&wanted);
    let converter = RowConverter::new(vec![SortField::new(own.data_type().clone())])?;
    let own = converter.convert_columns(&[own])?;
    let wanted = converter.convert_columns(&[wanted])?;
    let (mut present, mut loaded) = (HashSet::new(), 0..0);
    let answer = |row| {
        let (range, mut places) = left.range(row).zip(right.range(row))?;
        if range != loaded {
            present = range.clone().map(|place| own.row(place)).collect();
            loaded = range;
        }
        let is_found = |place| is_valid(place) && present.contains(&wanted.row(place));
        Some(match needs_all {
            true => places.all(is_found),
            false => places.any(is_found),
        })
    };
    let answers: BooleanArray = (0..row_count(&call.args)).map(answer).collect();
    Ok(ColumnarValue::Array(Arc::new(answers)))
}

/// -1, 0 or 1, as the first array is below, equal to or above the second.
static COMPARE: Shared = Shared::new(|| {
    let typing = |types: &[DataType]| Some((types.to_vec(), DataType::Int8));
    let invoke = |call: ScalarFunctionArgs| {
        let (left, right) = (Argument::new(&call.args[0])?, Argument::new(&call.args[1])?);
        let compare = comparator(&left.values, &right.values)?;
        let sign = |row| {
            let (a, b) = (left.at(row), right.at(row));
            (left.values.is_valid(a) && right.values.is_valid(b)).then(|| compare(a, b) as i8)
        };
        let signs: Int8Array = (0..row_count(&call.args)).map(sign).collect();
        Ok(ColumnarValue::Array(Arc::new(signs)))
    };
    HostFunction::new("array_compare", "two arrays", typing, invoke).build()
});

/// `greatest` of the arguments after the first if that is true, and otherwise `least`.
static EXTREME: Shared = Shared::new(|| {
    let typing = |types: &[DataType]| Some((types.to_vec(), types.get(1)?.clone()));
    let invoke = |call: ScalarFunctionArgs| {
        let arrays = ColumnarValue::values_to_arrays(&call.args)?;
        let (is_greatest, mut best) = (arrays[0].as_boolean(), arrays[1].clone());
        for other in &arrays[2..] {
            let compare = comparator(other, &best)?;
            let choose = |row| {
                let order = compare(row, row);
                let is_better = order.is_ne() && order.is_gt() == is_greatest.value(row);
                let wins = other.is_valid(row) && (best.is_null(row) || is_better);
                (usize::from(wins), row)
            };
            let choices: Vec<_> = (0..best.len()).map(choose).collect();
            best = interleave(&[&best, other], &choices)?;
        }
        Ok(ColumnarValue::Array(best))
    };
    HostFunction::new("array_extreme", "a flag, arrays", typing, invoke).build()
});

/// DataFusion puts a NULL element first, and tells 0 from -0.
fn order_arrays(expr: Expr, schema: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
    use Operator as O;
    let is_array =
        |expr: &Expr| data_type(expr, schema).is_ok_and(|ty| element_type(&ty).is_some());
    let order = |left, op, right| binary_expr(COMPARE.call(vec![left, right]), op, lit(0_i8));
    Ok(Transformed::yes(match expr {
        Expr::BinaryExpr(both)
            if matches!(both.op, O::Lt | O::LtEq | O::Gt | O::GtEq) && is_array(&both.right) =>
        {
            order(*both.left, both.op, *both.right)
        }
        Expr::Between(range) if is_array(&range.low) => {
            let above = order(*range.expr.clone(), O::GtEq, *range.low);
            let within = above.and(order(*range.expr, O::LtEq, *range.high));
            if range.negated { !within } else { within }
        }
        Expr::ScalarFunction(mut call)
            if matches!(call.name(), "greatest" | "least") && call.args.iter().all(is_array) =>
        {
            call.args.insert(0, lit(call.name() == "greatest"));
            EXTREME.call(call.args)
        }
        Expr::ScalarFunction(mut call)
            if call.name() == "nullif" && call.args.iter().all(is_array) =>
        {
            let is_same = COMPARE.call(call.args.clone()).eq(lit(0_i8));
            when(is_same.is_not_true(), call.args.swap_remove(0)).end()?
        }
        _ => return Ok(Transformed::no(expr)),
    }))
}
