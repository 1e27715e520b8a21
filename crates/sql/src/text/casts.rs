//! Casts of floats, bytes and arrays to text and back, casts to `VARCHAR(n)`, and quoted literals beside other types.

use std::fmt::LowerExp;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, StringViewArray};
use datafusion::arrow::compute;
use datafusion::arrow::datatypes::{DataType, Float32Type, Float64Type};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::functions::string::expr_fn::starts_with;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{
    Cast, ColumnarValue, Expr, ExprSchemable, Like, LogicalPlan, ScalarFunctionArgs, TryCast, cast,
    lit, try_cast,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::sql::sqlparser::ast::BinaryOperator;
use manylane_common::types::sql_type;
use manylane_functions::text::{HostFunction, Nulls};

use super::bytes::{AS_BYTES, CONVERT_FROM, TRY_AS_BYTES, to_hex};
use crate::corrections::Corrections;
use crate::functions::arrays::element_type;
use crate::functions::arrays::text::{cast_to_array, format_arrays};
use crate::functions::calls::{Shared, columns, decoded, map_rows, parameters};
use crate::functions::literal_text;
use crate::rewrite::{data_type, input_schema, keeping_names};

/// The name of a function of text, a length and whether it is `CHAR(n)`, which ends a cast to a type with a length.
pub(super) const LIMIT_LENGTH: &str = "limit_length";
/// The name of a function that gives a quoted literal the type of its second argument, if that is a number.
pub(super) const TYPED_LIKE: &str = "typed_like";

pub(super) fn install(corrections: &mut Corrections) {
    corrections.expr_planners.push(Arc::new(TextOperators));
    corrections.before_coercion.push(Arc::new(BytesAsText));
    corrections.expr_rules.push(correct_cast);
    corrections.unlisted.push(AS_TEXT.clone());
    let limited = |types: &[DataType]| Some((parameters(types, &["tif"])?, DataType::Utf8View));
    let alike = |types: &[DataType]| {
        let [own, other] = types else { return None };
        let ty = if decoded(other).is_numeric() {
            decoded(other)
        } else {
            own
        };
        Some((vec![ty.clone(), other.clone()], ty.clone()))
    };
    let functions = [
        HostFunction::new(
            LIMIT_LENGTH,
            "text, a length, a flag",
            limited,
            limit_length,
        ),
        HostFunction::new(TYPED_LIKE, "two values", alike, |call| {
            Ok(call.args[0].clone())
        })
        .simplified_by(|arguments| Some(arguments[0].clone())),
    ];
    let build = |one: HostFunction| one.with_nulls(Nulls::OfFirst).named_as_first().build();
    corrections.functions.extend(functions.map(build));
}

/// The spaces at the end of a `CHAR(n)` count for nothing, so it is held without them.
fn limit_length(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    map_rows::<StringViewArray, _>(&columns(&call.args)?, |row| {
        let (text, length) = (row.text(0), usize::try_from(row.integer(1)).unwrap_or(0));
        let kept = text
            .char_indices()
            .nth(length)
            .map_or(text, |(end, _)| &text[..end]);
        Ok(Some(if row.flag(2) {
            kept.trim_end_matches(' ')
        } else {
            kept
        }))
    })
}

static AS_TEXT: Shared = Shared::new(|| {
    let typing = |types: &[DataType]| Some((types.to_vec(), DataType::Utf8View));
    HostFunction::new("as_text", "a value", typing, |call| {
        as_text(&call.args[0].to_array(1)?, &call.config_options).map(ColumnarValue::Array)
    })
    .build()
});

/// PostgreSQL's text for floats, bytes or arrays.
pub(super) fn as_text(values: &ArrayRef, config: &Arc<ConfigOptions>) -> Result<ArrayRef> {
    let texts: StringViewArray = match decoded(values.data_type()) {
        DataType::Float64 => {
            let values = compute::cast(values, &DataType::Float64)?;
            let values = values.as_primitive::<Float64Type>().iter();
            values.map(|x| Some(float_text(x?, f64::DIGITS))).collect()
        }
        ty if ty.is_floating() => {
            let values = compute::cast(values, &DataType::Float32)?;
            let values = values.as_primitive::<Float32Type>().iter();
            values.map(|x| Some(float_text(x?, f32::DIGITS))).collect()
        }
        ty if ty.is_binary() => {
            let values = compute::cast(values, &DataType::BinaryView)?;
            let values = values.as_binary_view().iter();
            values
                .map(|bytes| Some(format!("\\x{}", to_hex(bytes?))))
                .collect()
        }
        ty if element_type(ty).is_some() => return format_arrays(values, config),
        _ => return Ok(compute::cast(values, &DataType::Utf8View)?),
    };
    Ok(Arc::new(texts))
}

/// The shortest digits that read back as `x`, with an exponent below 1e-4 and from 10 to the power of `digits` on.
fn float_text(x: impl LowerExp + ToString, digits: u32) -> String {
    let scientific = format!("{x:e}");
    let Some((mantissa, exponent)) = scientific.split_once('e') else {
        return scientific.replace("inf", "Infinity");
    };
    match exponent.parse::<i64>().unwrap_or_default() {
        exponent if (-4..i64::from(digits)).contains(&exponent) => x.to_string(),
        exponent => format!("{mantissa}e{exponent:+03}"),
    }
}

/// The operand of a cast, its type, the new type and whether a failure gives NULL.
fn cast_parts<'a>(
    expr: &'a Expr,
    schema: &DFSchema,
) -> Option<(&'a Expr, DataType, &'a DataType, bool)> {
    let (Expr::Cast(Cast { expr: value, field }) | Expr::TryCast(TryCast { expr: value, field })) =
        expr
    else {
        return None;
    };
    let from = decoded(&data_type(value, schema).ok()?).clone();
    Some((
        value,
        from,
        field.data_type(),
        matches!(expr, Expr::TryCast(_)),
    ))
}

fn correct_cast(expr: Expr, schema: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
    let Some((value, from, to, is_lenient)) = cast_parts(&expr, schema) else {
        return Ok(match expr {
            Expr::ScalarFunction(mut call) if call.name() == TYPED_LIKE => {
                Transformed::yes(call.args.swap_remove(0))
            }
            _ => Transformed::no(expr),
        });
    };
    let is_array =
        element_type(&from).is_some_and(|element| !matches!(element, DataType::Struct(_)));
    let converted = match decoded(to) {
        to if to.is_string() && (from.is_floating() || is_array) => {
            AS_TEXT.call(vec![value.clone()])
        }
        // Type coercion made this cast, so that bytes meet a function of text.
        to if to.is_string() && from.is_binary() => CONVERT_FROM.call(vec![
            cast(value.clone(), DataType::BinaryView),
            lit(ScalarValue::new_utf8view("UTF8")),
        ]),
        to if to.is_binary() && from.is_string() => {
            let function = if is_lenient { &TRY_AS_BYTES } else { &AS_BYTES };
            function.call(vec![cast(value.clone(), DataType::Utf8View)])
        }
        to if to.is_binary() && from.is_numeric() => {
            return plan_err!("{} cannot be cast to BYTEA", sql_type(&from));
        }
        to if let Some(element) = element_type(to)
            && let Some(array) = cast_to_array(value, &from, element, is_lenient)? =>
        {
            array
        }
        _ => return Ok(Transformed::no(expr)),
    };
    let convert = if is_lenient { try_cast } else { cast };
    Ok(Transformed::yes(convert(converted, to.clone())))
}

/// Writes bytes in hex where the statement itself casts them to text, and where they order a window. DataFusion has no
/// `RANGE` frame on bytes, and their hex has their order.
#[derive(Debug)]
struct BytesAsText;

impl AnalyzerRule for BytesAsText {
    fn name(&self) -> &str {
        "bytes_as_text"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|node| {
            let schema = input_schema(&node)?;
            let to_text = |expr: &Expr| {
                matches!(expr, Expr::Cast(Cast { field, .. }) | Expr::TryCast(TryCast { field, .. })
                    if field.data_type().is_string())
            };
            let rewrite = |mut expr: Expr| {
                if let Expr::WindowFunction(call) = &mut expr
                    && let Some(key) = call.params.order_by.first_mut()
                    && (key.expr.get_type(&schema)).is_ok_and(|ty| decoded(&ty).is_binary())
                {
                    key.expr = AS_TEXT.call(vec![key.expr.clone()]);
                    return Ok(Transformed::yes(expr));
                }
                Ok(
                    match to_text(&expr).then(|| cast_parts(&expr, &schema)).flatten() {
                        Some((value, from, to, _)) if from.is_binary() => {
                            Transformed::yes(cast(AS_TEXT.call(vec![value.clone()]), to.clone()))
                        }
                        _ => Transformed::no(expr),
                    },
                )
            };
            keeping_names(node, |expr| expr.transform_up(rewrite))
        })?;
        Ok(rewritten.data)
    }
}

#[derive(Debug)]
struct TextOperators;

impl ExprPlanner for TextOperators {
    /// A quoted literal takes the type of a boolean, bytes or an array beside it. Other text joins bytes as text.
    fn plan_binary_op(
        &self,
        mut expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        use BinaryOperator as B;
        let joins = expr.op == B::StringConcat;
        if let B::PGLikeMatch | B::PGNotLikeMatch | B::PGILikeMatch | B::PGNotILikeMatch = expr.op {
            let is_negated = matches!(expr.op, B::PGNotLikeMatch | B::PGNotILikeMatch);
            let ignores_case = matches!(expr.op, B::PGILikeMatch | B::PGNotILikeMatch);
            let like = Like::new(
                is_negated,
                expr.left.into(),
                expr.right.into(),
                None,
                ignores_case,
            );
            return Ok(PlannerResult::Planned(Expr::Like(like)));
        }
        if expr.op == B::PGStartsWith {
            return Ok(PlannerResult::Planned(starts_with(expr.left, expr.right)));
        }
        if !joins
            && !matches!(
                expr.op,
                B::Eq | B::NotEq | B::Lt | B::LtEq | B::Gt | B::GtEq
            )
        {
            return Ok(PlannerResult::Original(expr));
        }
        let adapt = |text: &mut Expr, other: &mut Expr| {
            let is_literal = literal_text(text).is_some();
            let Some(Ok(ty)) = (is_literal || joins).then(|| data_type(other, schema)) else {
                return;
            };
            let compares = !joins && (ty == DataType::Boolean || element_type(&ty).is_some());
            if is_literal && (compares || joins && ty.is_binary()) {
                *text = cast(text.clone(), ty);
            } else if joins
                && ty.is_binary()
                && text
                    .get_type(schema)
                    .is_ok_and(|own| decoded(&own).is_string())
            {
                *other = cast(other.clone(), DataType::Utf8View);
            }
        };
        adapt(&mut expr.left, &mut expr.right);
        adapt(&mut expr.right, &mut expr.left);
        Ok(PlannerResult::Original(expr))
    }
}
