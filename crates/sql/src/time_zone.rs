//! Gives the instants of a query's result the session's time zone, in which they are then shown.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, Result};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast};
use manylane_functions::time::{Zone, is_instant};

/// `plan`, with each `TIMESTAMPTZ` column of its result in the zone of `config`, unless that is UTC.
pub fn into_time_zone(plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
    let fields = plan.schema().fields();
    let has_instants = fields.iter().any(|field| is_instant(field.data_type()));
    if !has_instants
        || matches!(plan, LogicalPlan::Ddl(_))
        || Zone::of_session(config)? == Zone::UTC
    {
        return Ok(plan);
    }
    let zone = config.execution.time_zone.as_deref().map(Into::into);
    let columns = plan.schema().iter().map(|(table, field)| {
        let column = Expr::Column(Column::from((table, field)));
        match field.data_type() {
            DataType::Timestamp(unit, Some(_)) => {
                cast(column, DataType::Timestamp(*unit, zone.clone()))
                    .alias_qualified(table.cloned(), field.name())
            }
            _ => column,
        }
    });
    let columns: Vec<_> = columns.collect();
    LogicalPlanBuilder::from(plan).project(columns)?.build()
}
