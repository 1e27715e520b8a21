//! A table in memory. It keeps its columns in their [compact forms](manylane_common::encoding), and their
//! size reserved from the memory pool.
//!
//! | Module | Job |
//! |---|---|
//! | `contents`, `compact` | The rows, and the statistics and compact form that a column gets when it is first read |
//! | `segment` | Snapshots of the rows, in the units that a GPU caches |
//! | `sample` | Some rows of a column, for the planner |
//! | `scan`, `cursor` | Reads a snapshot, with work stealing between partitions |
//! | `change` | `UPDATE` and `DELETE` |
//! | `pieces` | A table that its caller assembles from immutable pieces |

mod change;
pub(crate) mod compact;
mod contents;
pub(crate) mod cursor;
pub(crate) mod pieces;
mod sample;
pub(crate) mod scan;
pub(crate) mod segment;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, SchemaExt, TableReference, not_impl_err};
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};
use manylane_common::Plan;
use manylane_common::memory::hold;
use tokio::sync::Mutex;

use crate::settings::Settings;
use change::TableChange;
use contents::Contents;
use scan::TableScan;

/// A table that `CREATE TABLE` has made. A scan reads a snapshot, which later changes leave as it is.
#[derive(Clone, Debug)]
pub struct MemoryTable {
    /// With its catalog and schema.
    pub name: TableReference,
    schema: SchemaRef,
    defaults: HashMap<String, Expr>,
    contents: Arc<Mutex<Contents>>,
}

impl MemoryTable {
    /// `reservation` already covers `batches`.
    pub fn new(
        name: TableReference,
        schema: SchemaRef,
        defaults: HashMap<String, Expr>,
        batches: Vec<RecordBatch>,
        reservation: Arc<MemoryReservation>,
    ) -> Self {
        Self {
            contents: Arc::new(Contents::new(schema.clone(), batches, reservation).into()),
            schema,
            name,
            defaults,
        }
    }
}

#[async_trait]
impl TableProvider for MemoryTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn get_column_default(&self, column: &str) -> Option<&Expr> {
        self.defaults.get(column)
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Plan> {
        let all = || (0..self.schema.fields().len()).collect();
        let columns: Vec<usize> = projection.cloned().unwrap_or_else(all);
        let partitions = state.config().target_partitions();
        // Only kernels gain from compact forms.
        let compacts = Settings::active(state.config_options()).is_some();
        let mut contents = self.contents.lock().await;
        let statistics = contents.prepare(&columns, compacts).await?;
        let rows = (&contents.rows, contents.reads > 0);
        let scan = TableScan::new(rows, &self.schema, &columns, statistics, partitions)?;
        contents.reads += usize::from(compacts);
        Ok(DataSourceExec::from_data_source(scan))
    }

    async fn insert_into(&self, _state: &dyn Session, input: Plan, op: InsertOp) -> Result<Plan> {
        self.schema
            .logically_equivalent_names_and_types(&input.schema())?;
        if op != InsertOp::Append {
            return not_impl_err!("{op} into a table in memory");
        }
        Ok(Arc::new(DataSinkExec::new(
            input,
            Arc::new(Append(self.clone())),
            None,
        )))
    }

    async fn delete_from(&self, state: &dyn Session, filters: Vec<Expr>) -> Result<Plan> {
        TableChange::plan(self, state, None, filters)
    }

    async fn update(
        &self,
        state: &dyn Session,
        assignments: Vec<(String, Expr)>,
        filters: Vec<Expr>,
    ) -> Result<Plan> {
        TableChange::plan(self, state, Some(assignments), filters)
    }
}

/// `INSERT`, which adds all of its rows or none.
#[derive(Debug)]
struct Append(MemoryTable);

impl DisplayAs for Append {
    fn fmt_as(&self, _format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table in memory")
    }
}

#[async_trait]
impl DataSink for Append {
    fn schema(&self) -> &SchemaRef {
        &self.0.schema
    }

    async fn write_all(
        &self,
        rows: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        let reservation = self.0.contents.lock().await.reservation.new_empty();
        let new = hold(rows, &reservation).await?;
        let count = new.iter().map(|batch| batch.num_rows() as u64).sum();
        let batch_rows = context.session_config().batch_size();
        self.0
            .contents
            .lock()
            .await
            .append(new, &reservation, batch_rows);
        Ok(count)
    }
}
