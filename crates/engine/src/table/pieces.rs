//! A table that its caller puts together, for each query, from pieces that outlive it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{ColumnStatistics, Result};
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::{Expr, TableType};
use manylane_common::Plan;

use super::scan::TableScan;
use super::segment::Snapshot;

/// Rows that never change. A GPU keeps their columns as it does a table's, once they have been in more than one
/// table of [`Pieces`], and for as long as the piece lives.
#[derive(Debug)]
pub struct Piece {
    rows: Snapshot,
    was_used: AtomicBool,
}

impl Piece {
    /// The batches are not copied. Those of about 32,768 rows are scanned fastest.
    pub fn new(batches: Vec<RecordBatch>) -> Self {
        let mut rows = Snapshot::default();
        rows.append(batches);
        Self {
            rows,
            was_used: false.into(),
        }
    }

    /// Those of its batches that have rows.
    pub fn batches(&self) -> &[RecordBatch] {
        &self.rows.batches
    }
}

/// A table in memory that cannot be changed.
#[derive(Debug)]
pub struct Pieces {
    schema: SchemaRef,
    rows: Arc<Snapshot>,
}

impl Pieces {
    /// The batches of all `pieces` must have the columns of `schema`.
    pub fn new<'a>(schema: SchemaRef, pieces: impl IntoIterator<Item = &'a Piece>) -> Self {
        let mut rows = Snapshot::default();
        for piece in pieces {
            rows.share(&piece.rows, !piece.was_used.swap(true, Ordering::Relaxed));
        }
        Self {
            schema,
            rows: Arc::new(rows),
        }
    }
}

#[async_trait]
impl TableProvider for Pieces {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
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
        let statistics = vec![ColumnStatistics::new_unknown(); columns.len()];
        let partitions = state.config().target_partitions();
        let scan = TableScan::new(
            (&self.rows, true),
            &self.schema,
            &columns,
            statistics,
            partitions,
        )?;
        Ok(DataSourceExec::from_data_source(scan))
    }
}
