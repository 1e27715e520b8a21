//! `CREATE VIEW` for a query that has subqueries.
//!
//! DataFusion checks a view with its own analyzer, which refuses most correlated ones.

use std::sync::Arc;

use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::datasource::ViewTable;
use datafusion::logical_expr::CreateView;
use datafusion::prelude::SessionContext;
use manylane_sql::view_with_subqueries;

/// Creates `view` if it has subqueries, and says whether it did.
pub(super) fn create(context: &SessionContext, view: &CreateView) -> Result<bool> {
    let Some(query) = view_with_subqueries(&view.input, &context.state())? else {
        return Ok(false);
    };
    // Its columns must differ without the names of their tables.
    DFSchema::try_from_qualified_schema(view.name.clone(), query.schema().as_arrow())?;
    if context.table_exist(view.name.clone())? {
        if !view.or_replace {
            return plan_err!(
                "the table {} exists already; use CREATE OR REPLACE VIEW",
                view.name
            );
        }
        context.deregister_table(view.name.clone())?;
    }
    let table = ViewTable::new(query, view.definition.clone());
    context.register_table(view.name.clone(), Arc::new(table))?;
    Ok(true)
}
