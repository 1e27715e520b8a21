//! The leaves of an expression tree.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use manylane_common::ExprRef;

/// Whether `expr` computes nothing: it is a column, a literal or a scalar subquery.
pub fn is_leaf(expr: &ExprRef) -> bool {
    expr.is::<Column>() || expr.is::<Literal>() || expr.is::<ScalarSubqueryExpr>()
}

/// The value of a literal, or of a scalar subquery that has run.
pub(crate) fn value_of(expr: &ExprRef) -> Result<ScalarValue> {
    match expr.evaluate(&RecordBatch::new_empty(Arc::new(Schema::empty())))? {
        ColumnarValue::Scalar(value) => Ok(value),
        ColumnarValue::Array(array) => ScalarValue::try_from_array(&array, 0),
    }
}
