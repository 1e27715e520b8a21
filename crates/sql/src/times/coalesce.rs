//! Lets `coalesce` mix times with text, and dates with instants. It is DataFusion's in all else.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::Result;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};
use manylane_functions::time::{INTERVAL, is_interval};

use super::types::common_timestamp;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Coalesce(pub Arc<ScalarUDF>);

impl ScalarUDFImpl for Coalesce {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        if let Some(common) = common_timestamp(types) {
            return Ok(vec![common; types.len()]);
        }
        let time = types.iter().find(|ty| ty.is_temporal());
        let read = |ty: &DataType| match time {
            Some(time) if ty.is_string() && is_interval(time) => INTERVAL,
            Some(time) if ty.is_string() => time.clone(),
            _ => ty.clone(),
        };
        self.0
            .coerce_types(&types.iter().map(read).collect::<Vec<_>>())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        self.0.return_field_from_args(call)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        self.0.inner().invoke_with_args(call)
    }

    fn simplify(
        &self,
        arguments: Vec<Expr>,
        context: &SimplifyContext,
    ) -> Result<ExprSimplifyResult> {
        self.0.simplify(arguments, context)
    }

    fn short_circuits(&self) -> bool {
        self.0.short_circuits()
    }

    fn conditional_arguments<'a>(
        &self,
        arguments: &'a [Expr],
    ) -> Option<(Vec<&'a Expr>, Vec<&'a Expr>)> {
        self.0.conditional_arguments(arguments)
    }
}
