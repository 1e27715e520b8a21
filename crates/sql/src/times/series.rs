//! `generate_series` and `range` of dates and timestamps, in microseconds and in the session's zone.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::IntervalMonthDayNano;
use datafusion::catalog::{TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::datasource::{MemTable, ViewTable, provider_as_source};
use datafusion::logical_expr::{LogicalPlanBuilder, cast, col, lit};
use manylane_functions::time::{
    INTERVAL, TIMESTAMP, Zone, add_interval, cast_scalar, interval_span, is_dated, scalar_nanos,
    tick,
};

use super::types::common_timestamp;

/// The most rows of a series whose steps differ in length. They are listed while the query is planned.
const MAX_LISTED_ROWS: usize = 1 << 24;

/// Wraps the two functions among `functions`.
pub(super) fn install(functions: &mut HashMap<String, Arc<TableFunction>>) {
    for (name, includes_end) in [("generate_series", true), ("range", false)] {
        if let Some(function) = functions.get_mut(name) {
            let series = TimeSeries {
                of_integers: function.function().clone(),
                includes_end,
            };
            *function = Arc::new(TableFunction::new(name.to_owned(), Arc::new(series)));
        }
    }
}

#[derive(Debug)]
struct TimeSeries {
    of_integers: Arc<dyn TableFunctionImpl>,
    includes_end: bool,
}

impl TimeSeries {
    /// Each time is the one before it plus `step`, so a series from January 31 stays on the 28th or 29th.
    fn list(
        &self,
        [mut time, end]: [i128; 2],
        step: IntervalMonthDayNano,
        zone: Zone,
    ) -> Result<Vec<i128>> {
        let (sign, mut times) = (interval_span(step).signum(), Vec::new());
        while sign * time < sign * end || self.includes_end && time == end {
            if times.len() == MAX_LISTED_ROWS {
                return plan_err!(
                    "a series in steps of months or local days can have at most {MAX_LISTED_ROWS} rows"
                );
            }
            times.push(time);
            time = add_interval(
                time,
                [
                    step.months.into(),
                    step.days.into(),
                    step.nanoseconds.into(),
                ],
                zone,
            )?;
        }
        Ok(times)
    }
}

impl TableFunctionImpl for TimeSeries {
    fn call_with_args(&self, call: TableFunctionArgs<'_, '_>) -> Result<Arc<dyn TableProvider>> {
        let values: Option<Vec<_>> = call.exprs().iter().map(|expr| expr.as_literal()).collect();
        let (start, end, step) = match values.as_deref() {
            Some(&[start, end, step])
                if is_dated(&start.data_type()) || is_dated(&end.data_type()) =>
            {
                (start, end, step)
            }
            _ => return self.of_integers.call_with_args(call),
        };
        let ty =
            common_timestamp(&[start.data_type(), end.data_type(), TIMESTAMP]).unwrap_or(TIMESTAMP);
        let session = Zone::of_session(call.session().config_options())?;
        let nanos = |value| cast_scalar(value, &ty, session, false).map(|time| scalar_nanos(&time));
        let ticks = |time: i128| {
            i64::try_from(time / tick(&ty))
                .map_err(|_| plan_datafusion_err!("timestamp out of range"))
        };
        let of_list = |times: Vec<i128>| -> Result<Arc<dyn TableProvider>> {
            let values: Int64Array = times
                .into_iter()
                .map(ticks)
                .collect::<Result<Vec<_>>>()?
                .into();
            let batch = RecordBatch::try_from_iter([("value", Arc::new(values) as ArrayRef)])?;
            Ok(Arc::new(MemTable::try_new(
                batch.schema(),
                vec![vec![batch]],
            )?))
        };
        if step.data_type().is_numeric() {
            return plan_err!("the step of a series of times must be an interval");
        }
        let integers = match (
            nanos(start)?,
            nanos(end)?,
            cast_scalar(step, &INTERVAL, session, false)?,
        ) {
            (Some(start), Some(end), ScalarValue::IntervalMonthDayNano(Some(step))) => {
                let (zone, span) = (session.for_type(&ty), interval_span(step));
                if span == 0 || span % tick(&ty) != 0 {
                    return plan_err!(
                        "the step of a series must be a whole number of microseconds other than zero"
                    );
                }
                if step.months == 0 && (step.days == 0 || matches!(zone, Zone::Fixed(_))) {
                    let arguments = [ticks(start)?, ticks(end)?, ticks(span)?].map(lit);
                    self.of_integers
                        .call_with_args(TableFunctionArgs::new(&arguments, call.session()))?
                } else {
                    of_list(self.list([start, end], step, zone)?)?
                }
            }
            _ => of_list(Vec::new())?,
        };
        let times = LogicalPlanBuilder::scan("series", provider_as_source(integers), None)?
            .project([cast(col("value"), ty).alias("value")])?;
        Ok(Arc::new(ViewTable::new(times.build()?, None)))
    }
}
