//! Has `to_timestamp_seconds` and its like read times in the zone of each query's client.
//!
//! - **Fault:** in DataFusion 55 those functions copy the zone from their session when it is set, and a serialised plan
//!   names them without it.
//! - **Correction:** an executor wraps them, and takes the zone from the settings of each call.
//! - **Test:** `test_times_are_read_in_the_clients_zone` in `python/tests/cluster/test_answers.py`.
//! - **It can go** when the unit test here fails.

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
        *function = Arc::new(CallZoneFunction(function.clone()).into());
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct CallZoneFunction(Arc<ScalarUDF>);

impl ScalarUDFImpl for CallZoneFunction {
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

#[cfg(test)]
mod tests {
    use datafusion::arrow::datatypes::{Field, TimeUnit};
    use datafusion::common::ScalarValue;
    use datafusion::functions::datetime::to_timestamp;

    use super::*;

    #[test]
    fn datafusion_still_ignores_the_zone_of_a_call() -> Result<()> {
        let mut options = ConfigOptions::new();
        options.execution.time_zone = Some("+01:00".to_owned());
        let zoned = DataType::Timestamp(TimeUnit::Nanosecond, Some("+01:00".into()));
        let call = ScalarFunctionArgs {
            args: vec![ColumnarValue::Scalar(ScalarValue::Int64(Some(0)))],
            arg_fields: vec![Arc::new(Field::new("seconds", DataType::Int64, true))],
            number_rows: 1,
            return_field: Arc::new(Field::new("time", zoned.clone(), true)),
            config_options: Arc::new(options),
        };
        let mut function = to_timestamp(&ConfigOptions::new());
        let stock = function.inner().invoke_with_args(call.clone())?;
        assert_ne!(
            stock.data_type(),
            zoned,
            "the fault is mended: remove this module"
        );
        follow_zone(&mut function);
        assert_eq!(function.inner().invoke_with_args(call)?.data_type(), zoned);
        Ok(())
    }
}
