//! The check that a scalar subquery has at most one row. As a function of each outer row, it spares those that do not
//! evaluate the subquery.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::compute::max;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::cast::as_int64_array;
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

pub(super) fn function() -> Arc<ScalarUDF> {
    static FUNCTION: LazyLock<Arc<ScalarUDF>> =
        LazyLock::new(|| Arc::new(SingleRow(Signature::any(2, Volatility::Immutable)).into()));
    Arc::clone(&FUNCTION)
}

/// `value`, or an error where `rows`, a `BIGINT` or NULL, is above 1. The result is nullable.
pub(super) fn single_row(value: Expr, rows: Expr) -> Expr {
    function().call(vec![value, rows])
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct SingleRow(Signature);

impl ScalarUDFImpl for SingleRow {
    fn name(&self) -> &str {
        "single_row"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let [value, _] = take_function_args(self.name(), types)?;
        Ok(value.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [value, rows] = take_function_args(self.name(), call.args)?;
        let rows = rows.into_array(call.number_rows.min(1))?;
        if max(as_int64_array(&rows)?) > Some(1) {
            return exec_err!("Scalar subquery returned more than one row");
        }
        Ok(value)
    }
}
