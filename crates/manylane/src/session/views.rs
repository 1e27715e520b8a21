//! `CREATE VIEW` for a query that only the corrected analyzer takes.
//!
//! DataFusion checks a view with its own analyzer, which refuses most correlated subqueries, and windows in the
//! order of a time or an interval.

use std::sync::Arc;

use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::datasource::ViewTable;
use datafusion::logical_expr::CreateView;
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion::prelude::SessionContext;
use manylane_sql::view_with_subqueries;

/// Creates `view` if DataFusion might refuse it, and says whether it did.
pub(super) fn create(context: &SessionContext, view: &CreateView) -> Result<bool> {
    let (state, written) = (context.state(), || (*view.input).clone());
    let config = state.config_options();
    let query = match view_with_subqueries(&view.input, &state) {
        Ok(Some(query)) => query,
        Ok(None) if TypeCoercion::new().analyze(written(), config).is_ok() => return Ok(false),
        // Each statement that reads it analyses it.
        _ => {
            state
                .analyzer()
                .execute_and_check(written(), config, |_, _| {})?;
            written()
        }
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
