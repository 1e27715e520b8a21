//! A table in memory. It keeps its columns in their [compact forms](crate::encoding), and their size
//! reserved from the memory pool.

mod compact;
mod scan;
mod statistics;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Constraints, Result, SchemaExt, not_impl_err};
use datafusion::datasource::MemTable;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};
use tokio::sync::RwLock;

use crate::Plan;
use crate::memory::{Meter, hold};
use crate::settings::Settings;
pub(crate) use scan::{TableScan, decoded};
use statistics::Contents;

#[derive(Clone, Debug)]
pub(crate) struct Table {
    schema: SchemaRef,
    constraints: Constraints,
    defaults: HashMap<String, Expr>,
    contents: Arc<RwLock<Contents>>,
    reservation: Arc<MemoryReservation>,
}

impl Table {
    /// A table that must be [filled](Self::fill) before it is read.
    pub(crate) fn new(
        schema: SchemaRef,
        constraints: Constraints,
        defaults: HashMap<String, Expr>,
        reservation: Arc<MemoryReservation>,
    ) -> Self {
        Self {
            schema,
            constraints,
            defaults,
            contents: Arc::default(),
            reservation,
        }
    }

    /// Gives a new table its rows.
    pub(crate) async fn fill(&self, batches: Vec<RecordBatch>, state: &dyn Session) -> Result<()> {
        let batches = self.stored(batches, state).await?;
        *self.contents.write().await.batches_mut(&self.schema) = batches;
        Ok(())
    }

    /// `batches` as all of the table's rows are to be kept. Only kernels gain from compact forms.
    async fn stored(
        &self,
        mut batches: Vec<RecordBatch>,
        state: &dyn Session,
    ) -> Result<Vec<RecordBatch>> {
        if Settings::active(state.config_options()).is_some() {
            batches = compact::compact(batches).await?;
        }
        let mut meter = Meter::default();
        let len_bytes = batches.iter().map(|batch| meter.add(batch.columns())).sum();
        self.reservation.try_resize(len_bytes)?;
        Ok(batches)
    }

    /// Has DataFusion's own kind of table make a change, which it does while it plans one.
    async fn change(
        &self,
        state: &dyn Session,
        change: impl AsyncFnOnce(&MemTable) -> Result<Plan>,
    ) -> Result<Plan> {
        let mut contents = self.contents.write().await;
        let (copy, mut meter) = (self.reservation.new_empty(), Meter::default());
        let plain = contents.batches().iter().map(|batch| {
            let plain = scan::decoded(batch, &self.schema)?;
            copy.try_grow(meter.add(plain.columns()))?;
            Ok(plain)
        });
        let plain = MemTable::try_new(self.schema(), vec![plain.collect::<Result<_>>()?])?;
        let plan = change(&plain).await?;
        let changed = std::mem::take(&mut *plain.batches[0].write().await);
        *contents.batches_mut(&self.schema) = self.stored(changed, state).await?;
        Ok(plan)
    }
}

#[async_trait]
impl TableProvider for Table {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn constraints(&self) -> Option<&Constraints> {
        Some(&self.constraints)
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
        let scan = TableScan::new(
            &*self.contents.read().await,
            &self.schema,
            &columns,
            partitions,
        )?;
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
        self.change(state, async move |plain| {
            plain.delete_from(state, filters).await
        })
        .await
    }

    async fn update(
        &self,
        state: &dyn Session,
        assignments: Vec<(String, Expr)>,
        filters: Vec<Expr>,
    ) -> Result<Plan> {
        self.change(state, async move |plain| {
            plain.update(state, assignments, filters).await
        })
        .await
    }
}

/// `INSERT`, which adds all of its rows or none.
#[derive(Debug)]
struct Append(Table);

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
        let reservation = self.0.reservation.new_empty();
        let mut new = hold(rows, &reservation).await?;
        let count = new.iter().map(|batch| batch.num_rows() as u64).sum();
        if Settings::active(context.session_config().options()).is_some() {
            new = compact::compact(new).await?;
        }
        let mut meter = Meter::default();
        let mut contents = self.0.contents.write().await;
        reservation.free();
        (self.0.reservation).try_grow(new.iter().map(|batch| meter.add(batch.columns())).sum())?;
        contents.batches_mut(&self.0.schema).extend(new);
        Ok(count)
    }
}
