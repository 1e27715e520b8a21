//! Makes a view, or a prepared statement, read its tables and views as they now are.
//!
//! A plan of DataFusion 55 holds on to the tables that it was made on, even once they are replaced or dropped, and has a
//! copy of each view. Here that copy is put under an alias with the view's catalog and schema, which no alias in SQL can
//! have. It tells which view to look up.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::catalog::{CatalogProviderList, MemTable, SchemaProvider, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, Result, TableReference, plan_err};
use datafusion::config::CatalogOptions;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableScan, Union};
use futures::FutureExt;
use manylane_engine::MemoryTable;
use manylane_io::listing_table;
use manylane_sql::with_exact_columns;

type Table = Arc<dyn TableProvider>;

/// A context's tables and views.
pub(crate) struct Catalog<'a> {
    list: &'a dyn CatalogProviderList,
    options: &'a CatalogOptions,
}

/// What a plan is bound for.
#[derive(Clone, Copy)]
enum Reader<'a> {
    /// A view that SQL made, whose scans are named for their tables.
    View(&'a TableReference),
    /// A view of a `DataFrame`, whose tables may never have had names.
    Frame,
    Prepared,
}

impl Reader<'_> {
    fn noun(self) -> &'static str {
        match self {
            Self::View(_) | Self::Frame => "view",
            Self::Prepared => "prepared statement",
        }
    }
}

impl<'a> Catalog<'a> {
    pub fn new(list: &'a dyn CatalogProviderList, options: &'a CatalogOptions) -> Self {
        Self { list, options }
    }

    pub(super) fn resolve(&self, name: TableReference) -> TableReference {
        name.resolve(&self.options.default_catalog, &self.options.default_schema)
            .into()
    }

    fn schema(&self, name: &TableReference) -> Option<Arc<dyn SchemaProvider>> {
        self.list.catalog(name.catalog()?)?.schema(name.schema()?)
    }

    /// The table or view with this full name. A remote catalog is not waited for.
    fn find(&self, name: &TableReference) -> Option<Table> {
        let schema = self
            .schema(name)
            .filter(|schema| schema.table_exist(name.table()))?;
        schema.table(name.table()).now_or_never()?.ok()?
    }

    pub(super) fn has(&self, name: &TableReference, table: &Table) -> bool {
        self.find(name).is_some_and(|own| Arc::ptr_eq(&own, table))
    }

    /// The plan of a prepared statement, bound again.
    pub fn rebind_prepared(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let mut plan = self.rebind(plan, Reader::Prepared, &mut Vec::new())?;
        if let LogicalPlan::Dml(change) = &mut plan
            && let Ok(old) = source_as_provider(&change.target)
            && let Some(own) = old.downcast_ref::<MemoryTable>()
        {
            let new = self.required(&own.name, "table", Reader::Prepared)?;
            if !DFSchema::try_from(old.schema())?
                .logically_equivalent_names_and_types(&new.schema().try_into()?)
            {
                return plan_err!(
                    "the columns of {} have changed; prepare the statement again",
                    own.name.table()
                );
            }
            change.target = provider_as_source(new);
        }
        Ok(plan)
    }

    /// A plan that reads `table`, which has this full name. `within` are the views that are being read.
    pub(super) fn read(
        &self,
        name: &TableReference,
        table: Table,
        within: &mut Vec<TableReference>,
    ) -> Result<LogicalPlan> {
        let Some(plan) = table.get_logical_plan().map(|plan| plan.into_owned()) else {
            return LogicalPlanBuilder::scan(name.clone(), provider_as_source(table), None)?
                .build();
        };
        if within.contains(name) {
            return plan_err!("the view {} reads itself", name.table());
        }
        let reader = table
            .get_table_definition()
            .map_or(Reader::Frame, |_| Reader::View(name));
        within.push(name.clone());
        let plan = self.rebind(plan, reader, within)?;
        within.pop();
        LogicalPlanBuilder::from(plan).alias(name.clone())?.build()
    }

    fn rebind(
        &self,
        plan: LogicalPlan,
        reader: Reader<'_>,
        within: &mut Vec<TableReference>,
    ) -> Result<LogicalPlan> {
        let has_changed = Cell::new(false);
        let replace = |node: LogicalPlan| {
            let (name, table, noun) = match (&node, reader) {
                (LogicalPlan::SubqueryAlias(_), Reader::Frame) => return Ok(Transformed::no(node)),
                (LogicalPlan::SubqueryAlias(view), _) if view.alias.catalog().is_some() => {
                    // It is not one of those that were marked.
                    if self.schema(&view.alias).is_none()
                        && view.alias.catalog() != Some(&self.options.default_catalog)
                    {
                        return Ok(Transformed::no(node));
                    }
                    (
                        view.alias.clone(),
                        self.required(&view.alias, "view", reader)?,
                        "view",
                    )
                }
                (LogicalPlan::TableScan(scan), _) => match self.replacement(scan, reader)? {
                    Some((name, table)) => (name, table, "table"),
                    None => return Ok(Transformed::no(node)),
                },
                _ => return Ok(Transformed::no(node)),
            };
            let rows = self.read(&name, table, within)?;
            let mut new = with_columns(rows.clone(), node.schema())?;
            if new.is_err() {
                new = with_columns(with_exact_columns(rows)?, node.schema())?;
            }
            let new = match new {
                Ok(new) => new,
                Err(column) => {
                    let (reader, name) = (reader.noun(), name.table());
                    return plan_err!(
                        "a {reader} reads the {noun} {name}, whose column {column} has changed; make the {reader} again"
                    );
                }
            };
            has_changed.set(has_changed.get() || new.schema() != node.schema());
            Ok(Transformed::new(new, true, TreeNodeRecursion::Jump))
        };
        let update = |node: LogicalPlan| match node {
            _ if !has_changed.get() => Ok(Transformed::no(node)),
            // It would go on taking a column for one without NULLs.
            LogicalPlan::Union(union) => Union::try_new_with_loose_types(union.inputs)
                .map(|union| Transformed::yes(LogicalPlan::Union(union))),
            _ => node.recompute_schema().map(Transformed::yes),
        };
        Ok(plan
            .transform_down_up_with_subqueries(replace, update)?
            .data)
    }

    fn required(&self, name: &TableReference, noun: &str, reader: Reader<'_>) -> Result<Table> {
        match self.find(name) {
            Some(table) => Ok(table),
            None => plan_err!(
                "a {} reads the {noun} {}, which has been dropped",
                reader.noun(),
                name.table()
            ),
        }
    }

    /// What has taken the place of the table that `scan` reads, and its full name.
    fn replacement(
        &self,
        scan: &TableScan,
        reader: Reader<'_>,
    ) -> Result<Option<(TableReference, Table)>> {
        let Ok(old) = source_as_provider(&scan.source) else {
            return Ok(None);
        };
        let found = match (old.downcast_ref::<MemoryTable>(), reader) {
            (Some(own), _) => Some((own.name.clone(), self.required(&own.name, "table", reader)?)),
            // These do not know their names. One that is not found may be a file or a function's result.
            (None, Reader::View(view))
                if old.is::<MemTable>() || listing_table(&*old).is_some() =>
            {
                let beside =
                    |catalog, schema| scan.table_name.clone().resolve(catalog, schema).into();
                let beside = view
                    .catalog()
                    .zip(view.schema())
                    .map(|(catalog, schema)| beside(catalog, schema));
                let names = [self.resolve(scan.table_name.clone())]
                    .into_iter()
                    .chain(beside);
                let tables: Vec<_> = names
                    .filter_map(|name| self.find(&name).map(|table| (name, table)))
                    .collect();
                let is_there = tables.iter().any(|(_, table)| Arc::ptr_eq(table, &old));
                tables.into_iter().next().filter(|_| !is_there)
            }
            _ => None,
        };
        Ok(found.filter(|(_, new)| !Arc::ptr_eq(new, &old)))
    }
}

/// `plan` with the columns of `old`, or the name of one that it no longer has with that type.
fn with_columns(plan: LogicalPlan, old: &DFSchema) -> Result<Result<LogicalPlan, String>> {
    let mut columns = Vec::new();
    for field in old.fields() {
        match plan
            .schema()
            .qualified_field_with_unqualified_name(field.name())
        {
            Ok(own) if own.1.data_type() == field.data_type() => columns.push(Column::from(own)),
            _ => return Ok(Err(field.name().clone())),
        }
    }
    let table = old.iter().find_map(|(table, _)| table.cloned());
    let plan = match plan {
        // A scan stays one, so that it is found when it is replaced again, and `UPDATE` can have it.
        LogicalPlan::TableScan(scan) if let Some(name) = table.clone() => {
            let places = columns
                .iter()
                .map(|column| scan.projected_schema.index_of_column(column));
            LogicalPlanBuilder::scan(
                name,
                scan.source.clone(),
                Some(places.collect::<Result<_>>()?),
            )?
        }
        _ if plan.schema().columns() == old.columns() => plan.into(),
        _ => {
            let renamed = |column: Column| {
                Expr::Column(column.clone()).alias_qualified(table.clone(), column.name)
            };
            LogicalPlanBuilder::from(plan).project(columns.into_iter().map(renamed))?
        }
    };
    plan.build().map(Ok)
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::assert_corrected;

    #[tokio::test]
    async fn datafusion_reads_a_replaced_table() {
        let script = "CREATE TABLE t AS VALUES (1); CREATE VIEW v AS SELECT * FROM t;
            CREATE OR REPLACE TABLE t AS VALUES (2), (3); SELECT * FROM v";
        assert_corrected(script, "2,3").await;
    }

    #[tokio::test]
    async fn datafusion_reads_a_replaced_view() {
        let script = "CREATE VIEW v AS SELECT 1 AS n; CREATE VIEW w AS SELECT n FROM v;
            CREATE OR REPLACE VIEW v AS SELECT 2 AS n; SELECT * FROM w";
        assert_corrected(script, "2").await;
    }
}
