//! Gives the instants of a query's result the session's time zone, in which they are then shown.

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{Column, Result};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast};
use manylane_functions::time::{UTC, Zone, is_dated};

use crate::times::settled_times;

/// `plan`, with each `TIMESTAMPTZ` column of its result in the zone of `config`.
pub fn into_time_zone(plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
    let (zone, name) = (
        Zone::of_session(config)?,
        config.execution.time_zone.as_deref().unwrap_or(UTC),
    );
    let moved = |field: &FieldRef| match field.data_type() {
        DataType::Timestamp(unit, Some(own)) if Zone::parse(own).ok() != Some(zone) => {
            Some(DataType::Timestamp(*unit, Some(name.into())))
        }
        _ => None,
    };
    let may_move = |field: &FieldRef| {
        moved(field).is_some() || zone != Zone::UTC && is_dated(field.data_type())
    };
    if matches!(plan, LogicalPlan::Ddl(_)) || !plan.schema().fields().iter().any(may_move) {
        return Ok(plan);
    }
    let schema = settled_times(&plan, config)?;
    if schema.fields().iter().all(|field| moved(field).is_none()) {
        return Ok(plan);
    }
    let columns = schema.iter().map(|(table, field)| {
        let column = Expr::Column(Column::from((table, field)));
        match moved(field) {
            Some(ty) => cast(column, ty).alias_qualified(table.cloned(), field.name()),
            None => column,
        }
    });
    LogicalPlanBuilder::from(plan).project(columns)?.build()
}
