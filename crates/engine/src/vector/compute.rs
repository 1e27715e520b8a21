//! Evaluates expressions on one piece of the rows, with their functions of vectors on a device.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::expressions::{Column, lit};
use datafusion::physical_expr::{HigherOrderFunctionExpr, ScalarFunctionExpr};
use manylane_common::ExprRef;
use manylane_lower::{VectorFunction, element_of, is_leaf, without_widening};

use super::InputRows;
use super::scheduler::WorkDone;
use crate::batch::encoded;
use crate::device::pool::DeviceLease;
use crate::plan::is_lazy;
use crate::upstream::eager_connectives::ShortCircuit;

/// The function that `expr` calls, if a device can run it.
pub(super) fn function(expr: &ExprRef) -> Option<VectorFunction> {
    let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
    VectorFunction::of(call.fun()).filter(|_| element_of(call.return_type()).is_some())
}

/// Whether a device has work in `expr`. A part that DataFusion evaluates on some rows only is left to it.
pub(super) fn has_work(expr: &ExprRef) -> bool {
    let is_opaque =
        is_lazy(expr) || expr.is::<ShortCircuit>() || expr.is::<HigherOrderFunctionExpr>();
    function(expr).is_some() || !is_opaque && expr.children().into_iter().any(has_work)
}

/// The children of `expr` that are evaluated before it, if it [has work](has_work).
fn operands<'a>(expr: &'a ExprRef, schema: &Schema) -> Vec<&'a ExprRef> {
    let mut children = expr.children();
    // Only a map gives the same type whatever it is given.
    if let Some(VectorFunction::Map(_)) = function(expr) {
        children
            .iter_mut()
            .for_each(|child| *child = without_widening(child, schema));
    }
    children
}

/// Calls `visit` with each part of `expr` that is evaluated on its own.
pub(super) fn walk<'a>(expr: &'a ExprRef, schema: &Schema, visit: &mut impl FnMut(&'a ExprRef)) {
    visit(expr);
    if has_work(expr) {
        operands(expr, schema)
            .into_iter()
            .for_each(|child| walk(child, schema, visit));
    }
}

/// The parts of `expr` that DataFusion computes.
pub(super) fn hosted<'a>(expr: &'a ExprRef, schema: &Schema) -> Vec<&'a ExprRef> {
    let mut parts = Vec::new();
    walk(expr, schema, &mut |part| {
        parts.extend((function(part).is_none() && !is_leaf(part)).then_some(part))
    });
    parts
}

/// The most items in a list of `array`, or in a list within one.
pub(super) fn width(array: &dyn Array) -> usize {
    let (longest, items): (_, &ArrayRef) = match array.data_type() {
        DataType::List(_) => (
            array.as_list::<i32>().offsets().lengths().max(),
            array.as_list::<i32>().values(),
        ),
        DataType::LargeList(_) => (
            array.as_list::<i64>().offsets().lengths().max(),
            array.as_list::<i64>().values(),
        ),
        DataType::FixedSizeList(_, len) => {
            (Some(*len as usize), array.as_fixed_size_list().values())
        }
        _ => return 1,
    };
    longest.unwrap_or(1).max(width(items))
}

pub(super) fn evaluate(
    expr: &ExprRef,
    piece: &InputRows,
    lease: &mut DeviceLease,
    work_done: &mut WorkDone,
) -> Result<ColumnarValue> {
    if !has_work(expr) {
        return expr.evaluate(&piece.batch);
    }
    let (schema, rows) = (piece.batch.schema_ref(), piece.batch.num_rows());
    let operands = operands(expr, schema);
    let values = operands
        .iter()
        .map(|child| evaluate(child, piece, lease, work_done));
    let values = values.collect::<Result<Vec<_>>>()?;
    let Some(function) = function(expr) else {
        let mut columns = Vec::new();
        let children = values.into_iter().map(|value| match value {
            ColumnarValue::Scalar(value) => lit(value),
            ColumnarValue::Array(array) => {
                columns.push(array);
                Arc::new(Column::new("", columns.len() - 1))
            }
        });
        let expr = expr.clone().with_new_children(children.collect())?;
        return expr.evaluate(&encoded::batch(columns, rows)?);
    };
    let column = operands[0].downcast_ref::<Column>().map(Column::index);
    let results = function.evaluate(&values, rows, &expr.data_type(schema)?, &mut |call| {
        if !call.suits_gpus() {
            return lease.vectors_on_cpu(call.rows(), |device, _, stats| {
                call.run(device, None, stats)
            });
        }
        let stored = column
            .filter(|_| call.is_whole)
            .and_then(|column| piece.stored(column, call.element()));
        work_done.call(lease, call.cost(), stored, |device, copy, stats| {
            call.run(device, copy, stats)
        })
    });
    results.map(ColumnarValue::Array)
}
