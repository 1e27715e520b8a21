//! Writes an `INTERVAL` to Parquet as a duration, like a difference of timestamps. Parquet's own interval has no sign and
//! nothing below a millisecond, and Arrow does not write it.

use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, IntervalMonthDayNanoType, TimeUnit};
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::dml::CopyTo;
use datafusion::logical_expr::{ColumnarValue, Expr, LogicalPlanBuilder, ScalarFunctionArgs};
use manylane_functions::text::HostFunction;
use manylane_functions::time::{INTERVAL, Zone, cast_time};

use crate::functions::calls::Shared;

const DURATION: DataType = DataType::Duration(TimeUnit::Nanosecond);

pub(super) static AS_DURATION: Shared = Shared::new(|| {
    let typing = |_: &[DataType]| Some((vec![INTERVAL], DURATION));
    HostFunction::new("as_duration", "an interval", typing, as_duration).build()
});

fn as_duration(call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let array = call.args[0].to_array(call.number_rows)?;
    let mut intervals = array.as_primitive::<IntervalMonthDayNanoType>().iter();
    if intervals.any(|interval| interval.is_some_and(|interval| interval.months != 0)) {
        return exec_err!(
            "an INTERVAL with months or years cannot be written to Parquet; cast it to TEXT"
        );
    }
    cast_time(&array, &DURATION, Zone::UTC, false).map(ColumnarValue::from)
}

/// Converts the intervals that `copy` writes, if it writes Parquet.
pub fn intervals_as_durations(copy: &mut CopyTo) -> Result<()> {
    let schema = copy.input.schema();
    let is_interval = |place: usize| *schema.field(place).data_type() == INTERVAL;
    if copy.file_type.get_ext() != "parquet" || !(0..schema.fields().len()).any(is_interval) {
        return Ok(());
    }
    let columns = schema.columns().into_iter().enumerate();
    let columns = columns.map(|(place, column)| match is_interval(place) {
        true => (AS_DURATION.call(vec![Expr::Column(column.clone())])).alias(column.name),
        false => Expr::Column(column),
    });
    let converted = LogicalPlanBuilder::from(copy.input.clone()).project(columns)?;
    copy.input = Arc::new(converted.build()?);
    Ok(())
}
