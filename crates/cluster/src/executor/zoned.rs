//! Has `to_timestamp` and its like read times in the zone of each query's client.
//!
//! Those functions take the zone from their session when it is set, and a plan names them without it.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

/// Replaces `function` if it is one of those.
pub fn follow_zone(function: &mut Arc<ScalarUDF>) {
    if function
        .inner()
        .with_updated_config(&ConfigOptions::new())
        .is_some()
    {
        *function = Arc::new(Zoned(function.clone()).into());
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Zoned(Arc<ScalarUDF>);

impl ScalarUDFImpl for Zoned {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    /// Only planning asks, and a plan arrives with the type of each call.
    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let zoned = self.0.inner().with_updated_config(&call.config_options);
        zoned.as_ref().unwrap_or(&self.0).invoke_with_args(call)
    }
}
