//! Corrects each item of a `FROM` clause as soon as DataFusion has planned it.
//!
//! - Version 55 compares two scans by their names, which for `range(3)` and `range(9)` are the same. It would run only one
//!   of two subqueries that differ in nothing else. So the scan is named for its arguments too.
//! - A view is bound to its tables and views as they now are.
//! - False functional dependencies are removed, before they add keys to a `GROUP BY`.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::catalog::CatalogProviderList;
use datafusion::common::{Result, TableReference};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{Ident, ObjectName, TableFactor};
use manylane_common::join;
use manylane_sql::drop_false_dependencies;

use super::stale_views::Catalog;

/// The last of a context's planners of relations.
#[derive(Debug)]
pub(super) struct Relations(pub Arc<dyn CatalogProviderList>);

thread_local! {
    /// DataFusion's own plan of a relation can be had only by asking every planner again, and this one then declines.
    static DECLINES: Cell<bool> = const { Cell::new(false) };
}

fn default_plan(
    relation: TableFactor,
    context: &mut dyn RelationPlannerContext,
) -> Result<LogicalPlan> {
    DECLINES.set(true);
    let plan = context.plan(relation);
    DECLINES.set(false);
    plan
}

impl RelationPlanner for Relations {
    fn plan_relation(
        &self,
        mut relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let declines = DECLINES.replace(false);
        let (alias, arguments) = match &mut relation {
            TableFactor::Table { alias, args, .. } if !declines => (
                alias.take(),
                args.as_ref().map(|call| join(&call.args, ", ")),
            ),
            TableFactor::Function { alias, args, .. } if !declines => {
                (alias.take(), Some(join(&*args, ", ")))
            }
            TableFactor::Derived { alias, .. } if !declines => (alias.take(), None),
            _ => return Ok(RelationPlanning::Original(Box::new(relation))),
        };
        let plan = match (arguments, &relation) {
            (Some(arguments), _) => with_arguments(default_plan(relation, context)?, &arguments)?,
            (None, TableFactor::Table { .. }) => self.table(relation, context)?,
            _ => default_plan(relation, context)?,
        };
        let plan = drop_false_dependencies(plan)?.data;
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(
            plan, alias,
        ))))
    }
}

/// Its columns keep their names.
fn with_arguments(plan: LogicalPlan, arguments: &str) -> Result<LogicalPlan> {
    let LogicalPlan::TableScan(scan) = plan else {
        return Ok(plan);
    };
    let function = scan.table_name.table().trim_end_matches("()");
    let name = TableReference::bare(format!("{function}({arguments})"));
    LogicalPlanBuilder::scan(name, scan.source, None)?
        .alias(scan.table_name)?
        .build()
}

impl Relations {
    fn table(
        &self,
        mut relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<LogicalPlan> {
        let plan = default_plan(relation.clone(), context)?;
        let (LogicalPlan::SubqueryAlias(written), TableFactor::Table { name, .. }) =
            (&plan, &mut relation)
        else {
            return Ok(plan);
        };
        let options = context.context_provider().options().catalog.clone();
        let catalog = Catalog::new(&*self.0, &options);
        let full = catalog.resolve(written.alias.clone());
        let source = context.context_provider().get_table_source(full.clone());
        let view = source.and_then(|source| source_as_provider(&source)).ok();
        // The context may have been given another catalog.
        let Some(view) = view.filter(|view| catalog.has(&full, view)) else {
            return Ok(plan);
        };
        // A `WITH` query may hide the view, but not from its full name.
        let parts = full
            .to_vec()
            .into_iter()
            .map(|part| Ident::with_quote('"', part));
        *name = ObjectName::from(parts.collect::<Vec<_>>());
        match default_plan(relation, context)? {
            LogicalPlan::SubqueryAlias(own) if own.input == written.input => {
                let current = catalog.read(&full, view, &mut Vec::new())?;
                LogicalPlanBuilder::from(current)
                    .alias(written.alias.clone())?
                    .build()
            }
            _ => Ok(plan),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::assert_corrected;

    #[tokio::test]
    async fn datafusion_takes_two_calls_for_one() {
        let sql = "SELECT (SELECT max(value) FROM range(3)) + (SELECT max(value) FROM range(9))";
        assert_corrected(sql, "10").await;
    }
}
