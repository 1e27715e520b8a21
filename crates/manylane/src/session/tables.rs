//! `CREATE TABLE ... AS` and a caller's own tables. Each replaces a table only once the new one is whole.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{SchemaProvider, TableProvider};
use datafusion::common::{Result, TableReference, plan_err};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::CreateMemoryTable;
use datafusion::prelude::SessionContext;
use futures::future::BoxFuture;
use manylane_common::memory::quota::TABLE_CONSUMER;
use manylane_common::memory::{MemoryCounter, hold_all};
use manylane_common::names::check_names;
use manylane_common::{Plan, lock};
use manylane_engine::{MemoryTable, partitioned_plan};

use super::{BATCH_ROWS, Session};

/// Creates the table. Returns the plan that filled it and its rows, unless it was there already.
pub(super) async fn create(
    context: &SessionContext,
    table: CreateMemoryTable,
    on_start: impl FnOnce(&Plan),
) -> Result<Option<(Plan, u64)>> {
    let CreateMemoryTable {
        name,
        input,
        if_not_exists,
        or_replace,
        ..
    } = table;
    match (
        context.table_exist(name.clone())?,
        if_not_exists,
        or_replace,
    ) {
        (_, true, true) => return plan_err!("choose either OR REPLACE or IF NOT EXISTS"),
        (true, true, _) => return Ok(None),
        (true, _, false) => {
            return plan_err!("the table {name} exists already; use CREATE OR REPLACE TABLE");
        }
        _ => {}
    }
    check_names(input.schema().as_arrow())?;
    let state = context.state();
    let query = state.optimize(&input)?;
    let plan = partitioned_plan(&state, &query).await?;
    on_start(&plan);
    let consumer = MemoryConsumer::new(format!("{TABLE_CONSUMER}{name}"));
    let reservation = Arc::new(consumer.register(&state.runtime_env().memory_pool));
    let rows = hold_all(&plan, &state.task_ctx(), &reservation).await?;
    let (schema, defaults) = (
        query.schema().inner().clone(),
        table.column_defaults.into_iter().collect(),
    );
    let count = rows.iter().map(|batch| batch.num_rows() as u64).sum();
    // Keys are not checked, so the planner must not hear of them.
    let provider = Arc::new(MemoryTable::new(
        fully_qualified(context, name.clone()),
        schema,
        defaults,
        rows,
        reservation,
    ));
    // Another session may have made the table meanwhile.
    match or_replace {
        true => replace(context, name, provider)?,
        false => match context.register_table(name.clone(), provider) {
            Err(_) if if_not_exists && context.table_exist(name)? => return Ok(None),
            registered => drop(registered?),
        },
    }
    Ok(Some((plan, count)))
}

fn fully_qualified(context: &SessionContext, name: TableReference) -> TableReference {
    let config = context.copied_config();
    let defaults = &config.options().catalog;
    name.resolve(&defaults.default_catalog, &defaults.default_schema)
        .into()
}

fn replace(
    context: &SessionContext,
    name: TableReference,
    table: Arc<dyn TableProvider>,
) -> Result<()> {
    let schema = context.state_ref().read().schema_for_ref(name.clone())?;
    REPLACES.set(true);
    let replaced = schema.register_table(name.table().to_owned(), table.clone());
    REPLACES.set(false);
    // Any other kind of schema takes two steps.
    replaced.map(drop).or_else(|_| {
        schema.deregister_table(name.table())?;
        schema
            .register_table(name.table().to_owned(), table)
            .map(drop)
    })
}

thread_local! {
    /// Tells [`DefaultSchema`] what the trait has no argument for. The schema that a context gives is a wrapper.
    static REPLACES: Cell<bool> = const { Cell::new(false) };
}

/// The default schema. It replaces a table in one step, so that no other session finds it missing.
#[derive(Debug, Default)]
pub(super) struct DefaultSchema(Mutex<BTreeMap<String, Arc<dyn TableProvider>>>);

#[async_trait]
impl SchemaProvider for DefaultSchema {
    fn table_names(&self) -> Vec<String> {
        lock(&self.0).keys().cloned().collect()
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        Ok(lock(&self.0).get(name).cloned())
    }

    fn register_table(
        &self,
        name: String,
        table: Arc<dyn TableProvider>,
    ) -> Result<Option<Arc<dyn TableProvider>>> {
        let mut tables = lock(&self.0);
        if tables.contains_key(&name) && !REPLACES.get() {
            return plan_err!("the table {name} exists already");
        }
        Ok(tables.insert(name, table))
    }

    fn deregister_table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        Ok(lock(&self.0).remove(name))
    }

    fn table_exist(&self, name: &str) -> bool {
        lock(&self.0).contains_key(name)
    }
}

/// A name that needs no quotes is taken as SQL takes it without them.
fn reference(name: &str) -> TableReference {
    match name
        .chars()
        .all(|next| next.is_alphanumeric() || next == '_')
    {
        true => TableReference::bare(name.to_ascii_lowercase()),
        false => TableReference::bare(name),
    }
}

impl Session {
    /// Makes `batches` a table, in the place of any of that name. They are not copied, and count towards the limit
    /// on memory.
    pub fn register_batches(
        &self,
        name: &str,
        schema: SchemaRef,
        batches: Vec<RecordBatch>,
    ) -> Result<()> {
        check_names(&schema)?;
        let pool = &self.context.runtime_env().memory_pool;
        let reservation = MemoryConsumer::new(format!("{TABLE_CONSUMER}{name}")).register(pool);
        let (mut slices, mut counter) = (Vec::new(), MemoryCounter::default());
        for batch in batches {
            reservation.try_grow(counter.add(batch.columns()))?;
            let (starts, rows) = ((0..batch.num_rows()).step_by(BATCH_ROWS), batch.num_rows());
            slices.extend(starts.map(|start| batch.slice(start, BATCH_ROWS.min(rows - start))));
        }
        let table = MemoryTable::new(
            fully_qualified(&self.context, reference(name)),
            schema,
            Default::default(),
            slices,
            Arc::new(reservation),
        );
        replace(&self.context, reference(name), Arc::new(table))
    }

    /// The same for what `FROM 'path'` would read. Like a view, it reads the files for each query.
    pub fn register_files<'a>(&'a self, name: &'a str, path: &'a str) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let table = self.files.open(path, &self.context.state()).await?;
            replace(&self.context, reference(name), table)
        })
    }

    /// Removes a table or a view, and returns whether there was one.
    pub fn unregister(&self, name: &str) -> Result<bool> {
        Ok(self.context.deregister_table(reference(name))?.is_some())
    }
}
