//! `UPDATE` and `DELETE`.
//!
//! DataFusion's own kind of table makes such a change while it plans one. So that is put off until the plan runs,
//! which under `EXPLAIN` it does not.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::conjunction;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::TryStreamExt;
use manylane_common::Plan;
use manylane_common::encoding::decoded;
use manylane_common::memory::MemoryCounter;

use super::MemoryTable;
use crate::upstream::unfused::correct_logical;

#[derive(Clone, Debug)]
pub(super) struct TableChange {
    table: MemoryTable,
    state: Arc<SessionState>,
    /// A `DELETE` has none.
    assignments: Option<Vec<(String, Expr)>>,
    filters: Vec<Expr>,
    schema: SchemaRef,
}

impl TableChange {
    pub(super) fn plan(
        table: &MemoryTable,
        session: &dyn Session,
        assignments: Option<Vec<(String, Expr)>>,
        filters: Vec<Expr>,
    ) -> Result<Plan> {
        let state = session.as_any().downcast_ref::<SessionState>();
        let state = state.ok_or_else(|| internal_datafusion_err!("a session has a state"))?;
        let schema = Arc::new(Schema::new(vec![Field::new(
            "count",
            DataType::UInt64,
            false,
        )]));
        let correct =
            |expr, is_predicate| correct_logical(expr, is_predicate, &table.schema, state);
        let filters = conjunction(filters)
            .map(|all| correct(all, true))
            .transpose()?;
        let assign = |(name, value)| Ok((name, correct(value, false)?));
        let assignments = assignments.map(|all| all.into_iter().map(assign).collect::<Result<_>>());
        let change = Self {
            table: table.clone(),
            state: Arc::new(state.clone()),
            assignments: assignments.transpose()?,
            filters: Vec::from_iter(filters),
            schema: schema.clone(),
        };
        Ok(Arc::new(StreamingTableExec::try_new(
            schema,
            vec![Arc::new(change)],
            None,
            [],
            false,
            None,
        )?))
    }

    /// Gives the count of the rows.
    async fn make(self, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let mut contents = self.table.contents.lock().await;
        let (copy, mut counter) = (contents.reservation.new_empty(), MemoryCounter::default());
        // Only the columns that must be decoded take more room.
        for batch in contents.batches() {
            counter.add(batch.columns());
        }
        let plain = contents.batches().iter().map(|batch| {
            let plain = decoded(batch, &self.table.schema)?;
            copy.try_grow(counter.add(plain.columns()))?;
            Ok(plain)
        });
        let plain = MemTable::try_new(self.table.schema(), vec![plain.collect::<Result<_>>()?])?;
        let count = match self.assignments {
            Some(assignments) => plain.update(&*self.state, assignments, self.filters).await,
            None => plain.delete_from(&*self.state, self.filters).await,
        }?;
        drop(copy);
        contents.replace(std::mem::take(&mut *plain.batches[0].write().await))?;
        count.execute(0, context)
    }
}

impl PartitionStream for TableChange {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let count = futures::stream::once(self.clone().make(context)).try_flatten();
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), count))
    }
}
