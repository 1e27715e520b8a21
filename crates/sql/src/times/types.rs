//! The Arrow types of `TIMESTAMP` and `TIMESTAMPTZ`, and the type that several times have in common.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::logical_expr::{Expr, cast};
use datafusion::sql::sqlparser::ast::{self, TimezoneInfo};
use manylane_functions::time::{
    INTERVAL, UTC, decoded, is_date, is_dated, is_instant, is_interval,
};

use crate::rewrite::data_type;

/// The name of the field in a cast to a timestamp without a precision, which takes an integer for seconds.
pub(super) const DEFAULT_PRECISION: &str = "timestamp";

/// Plans timestamps, after any planner that was there before it.
#[derive(Debug)]
pub(super) struct TimeTypes(pub Option<Arc<dyn TypePlanner>>);

impl TypePlanner for TimeTypes {
    fn plan_type_field(&self, name: &ast::DataType) -> Result<Option<FieldRef>> {
        if let Some(earlier) = &self.0
            && let Some(field) = earlier.plan_type_field(name)?
        {
            return Ok(Some(field));
        }
        let (field, unit) = match name {
            ast::DataType::Timestamp(None, _) => (DEFAULT_PRECISION, TimeUnit::Microsecond),
            ast::DataType::Timestamp(Some(0), _) => ("", TimeUnit::Second),
            ast::DataType::Timestamp(Some(3), _) => ("", TimeUnit::Millisecond),
            ast::DataType::Timestamp(Some(6), _) => ("", TimeUnit::Microsecond),
            ast::DataType::Timestamp(Some(9), _) => ("", TimeUnit::Nanosecond),
            _ => return Ok(None),
        };
        let ty = DataType::Timestamp(unit, names_instant(name).then(|| UTC.into()));
        Ok(Some(Arc::new(Field::new(field, ty, true))))
    }
}

/// Whether `name` is `TIMESTAMPTZ`, however it is spelled.
pub(super) fn names_instant(name: &ast::DataType) -> bool {
    matches!(
        name,
        ast::DataType::Timestamp(_, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone)
    )
}

/// The type of the values of `expr`. One that has none yet counts as NULL, and type coercion words its error.
pub(super) fn type_of(expr: &Expr, schema: &DFSchema) -> DataType {
    data_type(expr, schema).map_or(DataType::Null, |ty| decoded(&ty).clone())
}

/// `expr`, which has the type `from`, as the type `to`.
pub(super) fn converted(expr: Expr, from: &DataType, to: &DataType) -> Expr {
    if from == to {
        expr
    } else {
        cast(expr, to.clone())
    }
}

/// The timestamp or the interval that holds values of all these `types`, if they differ. A difference of timestamps is a
/// duration, which sorts by its number. Beside an interval it must be known for one before its keys are chosen.
pub(super) fn common_time(types: &[DataType]) -> Option<DataType> {
    let known = || types.iter().filter(|ty| !ty.is_null());
    let mixes_intervals = known().find(|ty| is_interval(ty)).is_some_and(|first| {
        known().any(|ty| ty != first) && known().all(|ty| is_interval(ty) || ty.is_string())
    });
    common_timestamp(types).or(mixes_intervals.then_some(INTERVAL))
}

/// The timestamp that holds values of all these `types`, if they differ and are timestamps, dates, text or NULL.
pub(super) fn common_timestamp(types: &[DataType]) -> Option<DataType> {
    let known = || types.iter().filter(|ty| !ty.is_null());
    let first = known().find(|ty| matches!(ty, DataType::Timestamp(..)))?;
    if known().all(|ty| ty == first) || !known().all(|ty| is_dated(ty) || ty.is_string()) {
        return None;
    }
    let units = known().map(|ty| match ty {
        DataType::Timestamp(unit, _) => *unit,
        ty if is_date(ty) => TimeUnit::Second,
        _ => TimeUnit::Microsecond,
    });
    Some(DataType::Timestamp(
        units.max()?,
        types.iter().any(is_instant).then(|| UTC.into()),
    ))
}
