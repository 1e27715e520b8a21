//! Rewrites a query so that plain DataFusion follows manylane's documented exceptions.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef, Float16Type, Float32Type, Float64Type};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr::Case;
use datafusion::logical_expr::utils::{merge_schema, split_binary_owned, split_conjunction_owned};
use datafusion::logical_expr::{
    AggregateUDF, BinaryExpr, ColumnarValue, Expr, ExprSchemable, LogicalPlan, Operator,
    ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
    WindowFunctionDefinition, binary_expr, lit,
};
use manylane_kernel::{MathFunction, Scalar, f16, math};
use manylane_lower::float_extremes::FloatExtreme;
use manylane_lower::{kernel_type, math_function_of};
use manylane_sql::keeping_names;

use super::windows::Recomputed;

/// manylane's function and the system's are each within 1 ULP of the true value.
const MAX_ULPS_APART: u64 = 2;

/// `plan` has been optimised, and the result must not be optimised again.
pub(super) fn apply(plan: &LogicalPlan) -> Result<LogicalPlan> {
    let rewrite_node = |node: LogicalPlan| {
        use LogicalPlan as P;
        let (P::Filter(_)
        | P::Projection(_)
        | P::Aggregate(_)
        | P::Join(_)
        | P::Sort(_)
        | P::Window(_)) = node
        else {
            return Ok(Transformed::no(node));
        };
        let schema = merge_schema(&node.inputs());
        let filters = matches!(node, P::Filter(_));
        let groups = matches!(&node, P::Aggregate(a) if !a.group_expr.is_empty());
        let has_keys = groups || matches!(node, P::Join(_) | P::Sort(_));
        keeping_names(node, |mut expr| {
            if groups {
                expr = expr.transform(|expr| as_in_groups(expr, &schema))?.data;
            }
            let is_key = has_keys && !matches!(expr.clone().unalias(), Expr::AggregateFunction(_));
            if is_key && expr.get_type(&schema).is_ok_and(|ty| ty.is_floating()) {
                let key = rewrite(expr.unalias(), &schema)?;
                return Ok(Transformed::yes(
                    Shim::udf(ShimKind::OneNan).call(vec![key]),
                ));
            }
            let expr = match filters {
                true => {
                    let drops = |conjunct| Ok(rewrite(conjunct, &schema)?.is_not_true());
                    let drops = split_conjunction_owned(expr).into_iter().map(drops);
                    first_that_holds(drops.collect::<Result<_>>()?, false, lit(true))
                }
                false => rewrite(expr, &schema)?,
            };
            Ok(Transformed::yes(expr))
        })
    };
    plan.clone()
        .transform_up_with_subqueries(rewrite_node)
        .data()
}

/// For a call on groups: our `min` and `max`, and arguments computed only where its `FILTER` holds.
fn as_in_groups(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let ty = expr.get_type(schema);
    if let (Expr::AggregateFunction(call), Ok(ty)) = (&mut expr, ty) {
        call.func = FloatExtreme::replacing(&call.func, &ty).unwrap_or(call.func.clone());
        if let (Some(filter), [argument]) = (&call.params.filter, &mut call.params.args[..]) {
            let arm = (filter.clone(), Box::new(argument.clone()));
            *argument = Expr::Case(Case::new(None, vec![arm], None));
        }
    }
    Ok(Transformed::yes(expr))
}

fn rewrite(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    if let Expr::BinaryExpr(BinaryExpr {
        op: op @ (Operator::And | Operator::Or),
        ..
    }) = expr
    {
        let terms = split_binary_owned(expr, op)
            .into_iter()
            .map(|term| rewrite(term, schema));
        let terms = terms.collect::<Result<Vec<_>>>()?;
        let decides = if op == Operator::Or {
            Expr::is_true
        } else {
            Expr::is_false
        };
        let deciding = terms.iter().cloned().map(decides).collect();
        let plain = terms
            .into_iter()
            .reduce(|left, right| binary_expr(left, op, right));
        return Ok(first_that_holds(
            deciding,
            op == Operator::Or,
            plain.unwrap_or_default(),
        ));
    }
    let shim = match expr {
        Expr::Alias(_) | Expr::GroupingSet(_) => None,
        Expr::InList(_) => Some(ShimKind::OneNanAndZero),
        _ => Some(ShimKind::OneNan),
    };
    let is_window = matches!(expr, Expr::WindowFunction(_));
    let operand = |child: Expr| {
        // A window's default must stay a literal.
        let is_float = child.get_type(schema).is_ok_and(|ty| ty.is_floating())
            && !(is_window && child.as_literal().is_some());
        let child = rewrite(child, schema)?;
        Ok(Transformed::yes(match shim.clone().filter(|_| is_float) {
            Some(kind) => Shim::udf(kind).call(vec![child]),
            None => child,
        }))
    };
    let mut expr = expr.map_children(operand)?.data;
    if let Expr::ScalarFunction(call) = &mut expr
        && let Some(function) = math_function_of(&call.func)
    {
        call.func = Arc::new(Shim::udf(ShimKind::Math(call.func.clone(), function)));
    }
    if let Expr::WindowFunction(call) = &mut expr
        && let WindowFunctionDefinition::AggregateUDF(function) = &mut call.fun
        && let ([term], false) = (&call.params.args[..], call.params.distinct)
        && term.get_type(schema)? == DataType::Float64
        && ["sum", "avg", "var", "stddev"]
            .iter()
            .any(|name| function.name().starts_with(name))
    {
        *function = Arc::new(AggregateUDF::new_from_impl(Recomputed(function.clone())));
    }
    Ok(expr)
}

/// `then` once one of `conditions` holds, without evaluating those after it.
fn first_that_holds(conditions: Vec<Expr>, then: bool, otherwise: Expr) -> Expr {
    let arms = conditions
        .into_iter()
        .map(|when| (Box::new(when), Box::new(lit(then))));
    Expr::Case(Case::new(None, arms.collect(), Some(Box::new(otherwise))))
}

/// `array` with the positive quiet NaN for every NaN.
pub(super) fn one_nan(array: &ArrayRef) -> ArrayRef {
    normalize(array, -0.0)
}

/// Adding `-0.0` changes nothing, and adding `0.0` changes only `-0.0`.
fn normalize(array: &ArrayRef, zero: f32) -> ArrayRef {
    if let Some(floats) = array.as_primitive_opt::<Float64Type>() {
        let one = |x: f64| {
            if x.is_nan() {
                f64::NAN
            } else {
                x + f64::from(zero)
            }
        };
        Arc::new(floats.unary::<_, Float64Type>(one))
    } else if let Some(floats) = array.as_primitive_opt::<Float32Type>() {
        Arc::new(floats.unary::<_, Float32Type>(|x| if x.is_nan() { f32::NAN } else { x + zero }))
    } else if let Some(halves) = array.as_primitive_opt::<Float16Type>() {
        let one = |x: f16| {
            if x.is_nan() {
                f16::NAN
            } else {
                x + f16::from_f32(zero)
            }
        };
        Arc::new(halves.unary::<_, Float16Type>(one))
    } else {
        array.clone()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum ShimKind {
    OneNan,
    OneNanAndZero,
    /// DataFusion's function, giving manylane's value wherever the two are close.
    Math(Arc<ScalarUDF>, MathFunction),
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Shim {
    kind: ShimKind,
    signature: Signature,
}

impl Shim {
    fn udf(kind: ShimKind) -> ScalarUDF {
        ScalarUDF::new_from_impl(Self {
            kind,
            signature: Signature::variadic_any(Volatility::Immutable),
        })
    }
}

impl ScalarUDFImpl for Shim {
    fn name(&self) -> &str {
        match &self.kind {
            ShimKind::OneNan => "one_nan",
            ShimKind::OneNanAndZero => "one_nan_and_zero",
            ShimKind::Math(function, _) => function.name(),
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        match &self.kind {
            ShimKind::Math(function, _) => function.return_field_from_args(arguments),
            _ => Ok(arguments.arg_fields[0].clone()),
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let rows = call.number_rows;
        let arguments = call.args.iter().map(|argument| argument.to_array(rows));
        let arguments = arguments.collect::<Result<Vec<_>>>()?;
        Ok(ColumnarValue::Array(match &self.kind {
            ShimKind::OneNan => one_nan(&arguments[0]),
            ShimKind::OneNanAndZero => normalize(&arguments[0], 0.0),
            ShimKind::Math(theirs, ours) => prefer_ours(
                *ours,
                &arguments,
                theirs.invoke_with_args(call)?.into_array(rows)?,
            )?,
        }))
    }
}

fn prefer_ours(
    function: MathFunction,
    arguments: &[ArrayRef],
    theirs: ArrayRef,
) -> Result<ArrayRef> {
    let same_type = arguments
        .iter()
        .all(|argument| argument.data_type() == theirs.data_type());
    let ty = kernel_type(theirs.data_type())
        .ok()
        .filter(|ty| ty.is_float() && same_type);
    let Some(ty) = ty else {
        return Ok(theirs);
    };
    let widen = |array: &ArrayRef| -> Result<Float64Array> {
        Ok(cast(array, &DataType::Float64)?.as_primitive().clone())
    };
    let (a, b) = (
        widen(&arguments[0])?,
        widen(&arguments[arguments.len() - 1])?,
    );
    let choose = |(row, theirs): (usize, Option<f64>)| {
        let ours = math::evaluate(function, a.value(row), b.value(row));
        let [ours, theirs] = [ours, theirs?].map(|x| Scalar::float(ty, x));
        let close = ours.bits().abs_diff(theirs.bits()) <= MAX_ULPS_APART;
        Some(if close { ours } else { theirs }.as_float())
    };
    let chosen: Float64Array = widen(&theirs)?.iter().enumerate().map(choose).collect();
    Ok(cast(&chosen, theirs.data_type())?)
}
