//! DataFusion 55's view holds on to the tables that it was made on, even once they are replaced or dropped.

use std::sync::Arc;

use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, TableScan};
use futures::FutureExt;
use manylane_engine::MemoryTable;
use manylane_sql::replace_scans;

/// DataFusion's view holds on to the tables that it was made on, even once they are replaced or dropped.
pub(crate) fn follow_tables(plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    let current = |scan: &TableScan| {
        let old = source_as_provider(&scan.source).ok();
        let Some((old, name)) = old
            .as_ref()
            .and_then(|old| Some((old, &old.downcast_ref::<MemoryTable>()?.name)))
        else {
            return Ok(None);
        };
        let schema = state
            .schema_for_ref(name.clone())
            .ok()
            .filter(|schema| schema.table_exist(name.table()));
        let Some(new) =
            schema.and_then(|schema| schema.table(name.table()).now_or_never()?.ok()?)
        else {
            return plan_err!(
                "a view reads the table {}, which has been dropped",
                name.table()
            );
        };
        if Arc::ptr_eq(old, &new) {
            return Ok(None);
        }
        let (columns, old_columns) = (new.schema(), old.schema());
        let place = |field: &FieldRef| {
            let found = columns.column_with_name(field.name());
            match found.filter(|(_, own)| own.data_type() == field.data_type()) {
                Some((place, _)) => Ok(place),
                None => plan_err!(
                    "a view reads the table {}, whose column {} has changed; make the view again",
                    name.table(),
                    field.name()
                ),
            }
        };
        let places = old_columns
            .fields()
            .iter()
            .map(place)
            .collect::<Result<_>>()?;
        LogicalPlanBuilder::scan(
            scan.table_name.clone(),
            provider_as_source(new),
            Some(places),
        )?
        .build()
        .map(Some)
    };
    Ok(replace_scans(plan, current)?.data)
}
