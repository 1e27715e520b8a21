//! Gives `pg_attribute` the types that columns have on the wire.
//!
//! - **Fault:** datafusion-pg-catalog 0.19 reports `text` for many types, such as `interval` and most arrays, and no
//!   digits or scale for `numeric`.
//! - **Correction:** the table's `atttypid` and `atttypmod` are recomputed on each scan.
//! - **Tests:** `test_psql_lists_tables_and_columns` and `test_sqlalchemy_creates_and_reflects_tables` in
//!   `python/tests/server/test_clients.py`.
//! - **It can go** when the unit test here fails, and those pass without it. Keep the check that a table exists.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{AsArray, Int32Array, RecordBatch};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::{Int16Type, Int32Type, SchemaRef};
use datafusion::catalog::{CatalogProvider, MemTable, SchemaProvider, Session, TableProvider};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::{ExecutionPlan, collect};

use crate::types::{PgType, modifier};

const ATTRIBUTES: &str = "pg_attribute";

/// `pg_catalog`, with a corrected `pg_attribute`.
///
/// It asks only for tables that exist, since `tables` and `catalog` would look for any other among the server's files.
#[derive(Clone)]
pub(crate) struct CorrectedCatalog {
    tables: Arc<dyn SchemaProvider>,
    catalog: Arc<dyn CatalogProvider>,
    state: Arc<SessionState>,
}

impl CorrectedCatalog {
    pub(crate) fn new(tables: Arc<dyn SchemaProvider>, catalog: Arc<dyn CatalogProvider>) -> Self {
        let state = Arc::new(SessionStateBuilder::new().build());
        Self {
            tables,
            catalog,
            state,
        }
    }

    async fn read(&self, name: &str) -> Result<RecordBatch> {
        let table = self
            .tables
            .table(name)
            .await?
            .ok_or_else(|| internal_datafusion_err!("there is no {name}"))?;
        let batches = collect(
            table.scan(&*self.state, None, &[], None).await?,
            self.state.task_ctx(),
        )
        .await?;
        Ok(concat_batches(&table.schema(), &batches)?)
    }

    async fn attributes(&self) -> Result<MemTable> {
        let (spaces, classes) = (
            self.read("pg_namespace").await?,
            self.read("pg_class").await?,
        );
        let numbers = |batch: &RecordBatch, name: &str| {
            batch[name].as_primitive::<Int32Type>().values().to_vec()
        };
        let spaces: HashMap<_, _> = numbers(&spaces, "oid")
            .into_iter()
            .zip(spaces["nspname"].as_string::<i32>())
            .collect();
        let (places, mut schemas) = (
            numbers(&classes, "oid")
                .into_iter()
                .zip(numbers(&classes, "relnamespace")),
            HashMap::new(),
        );
        for ((oid, space), name) in
            places.zip(classes["relname"].as_string::<i32>().iter().flatten())
        {
            let space = spaces
                .get(&space)
                .and_then(|&space| self.catalog.schema(space?));
            if let Some(space) =
                space.filter(|space| space.table_exist(name) && !self.table_exist(name))
            {
                schemas.extend(space.table(name).await?.map(|table| (oid, table.schema())));
            }
        }
        let all = self.read(ATTRIBUTES).await?;
        let (mut types, mut modifiers) = (numbers(&all, "atttypid"), numbers(&all, "atttypmod"));
        let places = numbers(&all, "attrelid")
            .into_iter()
            .zip(all["attnum"].as_primitive::<Int16Type>().values());
        for (row, (table, &number)) in places.enumerate() {
            if let Some(field) = schemas
                .get(&table)
                .and_then(|schema| schema.fields().get(number as usize - 1))
            {
                (types[row], modifiers[row]) = (
                    PgType::of(field.data_type()).oid() as i32,
                    modifier(field.data_type()),
                );
            }
        }
        let (schema, mut columns, _) = all.into_parts();
        for (name, values) in [("atttypid", types), ("atttypmod", modifiers)] {
            columns[schema.index_of(name)?] = Arc::new(Int32Array::from(values));
        }
        MemTable::try_new(
            schema.clone(),
            vec![vec![RecordBatch::try_new(schema, columns)?]],
        )
    }
}

/// It reads nothing until it is scanned, since listing the catalog asks it for its columns.
#[derive(Debug)]
struct AttributeTable(CorrectedCatalog, SchemaRef);

#[async_trait]
impl TableProvider for AttributeTable {
    fn schema(&self) -> SchemaRef {
        self.1.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        state: &dyn Session,
        columns: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.0
            .attributes()
            .await?
            .scan(state, columns, &[], None)
            .await
    }
}

#[async_trait]
impl SchemaProvider for CorrectedCatalog {
    fn table_names(&self) -> Vec<String> {
        self.tables.table_names()
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        match name {
            ATTRIBUTES => Ok(self
                .tables
                .table(name)
                .await?
                .map(|table| Arc::new(AttributeTable(self.clone(), table.schema())) as _)),
            _ if self.table_exist(name) => self.tables.table(name).await,
            _ => Ok(None),
        }
    }

    fn table_exist(&self, name: &str) -> bool {
        self.tables.table_exist(name)
    }
}

impl fmt::Debug for CorrectedCatalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("pg_catalog")
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::datatypes::{DataType, Field, IntervalUnit, Schema};
    use datafusion::prelude::SessionContext;
    use datafusion_postgres::datafusion_pg_catalog::pg_catalog::context::EmptyContextProvider;
    use datafusion_postgres::datafusion_pg_catalog::pg_catalog::setup_pg_catalog;
    use pgwire::api::Type;

    use super::*;

    #[tokio::test]
    async fn the_library_still_reports_an_interval_as_text() -> Result<()> {
        let context = SessionContext::new();
        setup_pg_catalog(&context, "datafusion", EmptyContextProvider).map_err(|error| *error)?;
        let field = Field::new(
            "pause",
            DataType::Interval(IntervalUnit::MonthDayNano),
            true,
        );
        context.register_batch(
            "t",
            RecordBatch::new_empty(Arc::new(Schema::new(vec![field]))),
        )?;
        let sql = "SELECT atttypid FROM pg_catalog.pg_attribute WHERE attname = 'pause'";
        let batches = context.sql(sql).await?.collect().await?;
        let types: Vec<i32> = batches
            .iter()
            .flat_map(|batch| {
                batch
                    .column(0)
                    .as_primitive::<Int32Type>()
                    .values()
                    .to_vec()
            })
            .collect();
        assert_eq!(
            types,
            [Type::TEXT.oid() as i32],
            "the fault is mended: remove this module"
        );
        Ok(())
    }
}
