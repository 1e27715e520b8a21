//! Verification of a statement that stores rows. Its query runs once, and the rows that were checked are those stored.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{DdlStatement, LogicalPlan, LogicalPlanBuilder, WriteOp, ident};
use manylane_common::batch::record_batch;
use manylane_common::options::Warnings;
use manylane_io::CopyJob;

use super::Session;
use super::execution::Execution;
use crate::verify::{self, Agreement, Verified};

impl Session {
    /// Runs `statement`, which puts rows in a table or a file, or changes those of a table.
    pub(super) async fn store_verified(
        &self,
        mut statement: LogicalPlan,
        state: &SessionState,
        job: Option<&CopyJob>,
    ) -> Result<Execution> {
        let query = match &mut statement {
            LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table)) => &mut table.input,
            LogicalPlan::Copy(copy) => &mut copy.input,
            LogicalPlan::Dml(change) if matches!(change.op, WriteOp::Insert(_)) => {
                &mut change.input
            }
            _ => {
                let mut execution = self.run(statement, state, false, job).await?;
                // The table finds the rows itself, so no query gives them.
                if !execution.usage().rows.is_empty() {
                    Warnings::of(state.config_options())
                        .send("the statement was not verified, since it changes rows in place");
                    execution.agreement = Some(Agreement::NotComparable);
                }
                return Ok(execution);
            }
        };
        let verified = verify::run(state, query).await?;
        *query = Arc::new(scan_of(&verified, query)?);
        Ok(Execution {
            plan: Some(verified.plan),
            agreement: Some(verified.agreement),
            ..self.run(statement, state, false, job).await?
        })
    }
}

/// A plan that gives the `verified` rows in their order, under the names that `query` has.
fn scan_of(verified: &Verified, query: &LogicalPlan) -> Result<LogicalPlan> {
    // Two columns of the query may differ only in their table.
    let (given, name) = (verified.plan.schema(), |index| format!("column_{index}"));
    let fields = given.fields().iter().enumerate();
    let fields = fields.map(|(index, field)| field.as_ref().clone().with_name(name(index)));
    let schema = Schema::new_with_metadata(fields.collect::<Vec<_>>(), given.metadata().clone());
    let schema = Arc::new(schema);
    let batches = (verified.batches.iter())
        .map(|batch| record_batch(&schema, batch.columns().to_vec(), batch.num_rows()));
    let table = MemTable::try_new(schema.clone(), vec![batches.collect::<Result<_>>()?])?;
    let items = query.schema().columns().into_iter().enumerate();
    let items =
        items.map(|(index, own)| ident(name(index)).alias_qualified(own.relation, own.name));
    LogicalPlanBuilder::scan("verified", provider_as_source(Arc::new(table)), None)?
        .project(items)?
        .build()
}
