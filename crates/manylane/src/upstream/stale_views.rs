//! Makes a view read its tables as they now are.
//!
//! A view of DataFusion 55 holds on to the tables that it was made on, even once they are replaced or dropped. The test
//! `datafusion_still_reads_a_replaced_table` says when this module can go.

use std::sync::Arc;

use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, TableScan};
use futures::FutureExt;
use manylane_engine::MemoryTable;
use manylane_sql::replace_scans;

/// `plan`, with each scan of a table in memory bound again by its name. It fails if the table has been dropped, or
/// has lost a column.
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
        let index = |field: &FieldRef| {
            let found = columns.column_with_name(field.name());
            match found.filter(|(_, own)| own.data_type() == field.data_type()) {
                Some((index, _)) => Ok(index),
                None => plan_err!(
                    "a view reads the table {}, whose column {} has changed; make the view again",
                    name.table(),
                    field.name()
                ),
            }
        };
        let indices = old_columns
            .fields()
            .iter()
            .map(index)
            .collect::<Result<_>>()?;
        LogicalPlanBuilder::scan(
            scan.table_name.clone(),
            provider_as_source(new),
            Some(indices),
        )?
        .build()
        .map(Some)
    };
    Ok(replace_scans(plan, current)?.data)
}

#[cfg(test)]
mod tests {
    use datafusion::prelude::SessionContext;

    #[tokio::test]
    async fn datafusion_still_reads_a_replaced_table() {
        let context = SessionContext::new();
        for sql in [
            "CREATE TABLE t AS VALUES (1)",
            "CREATE VIEW v AS SELECT * FROM t",
            "CREATE OR REPLACE TABLE t AS VALUES (2), (3)",
        ] {
            context.sql(sql).await.unwrap().collect().await.unwrap();
        }
        let view = context.sql("SELECT * FROM v").await.unwrap();
        let batches = view.collect().await.unwrap();
        let rows: usize = batches.iter().map(|batch| batch.num_rows()).sum();
        assert_eq!(rows, 1, "DataFusion has mended this: remove this module");
    }
}
