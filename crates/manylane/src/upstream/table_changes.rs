//! `UPDATE` and `DELETE` on tables in memory, ours and DataFusion's.
//!
//! A table of version 55 makes the change while it is being planned, and so under `EXPLAIN` too. It evaluates every part of
//! the condition for every row. And it cannot be told of a subquery: the statement would change all rows
//! (<https://github.com/apache/datafusion/issues/24654>).
//!
//! So the statement's target becomes a [`ChangedTable`], which makes the change when the plan runs. With a subquery,
//! the statement first becomes a query of the rows that match, with their new values. The table is then told to look each
//! of its rows up among those.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{Schema, SchemaRef, UInt64Type};
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{
    DmlStatement, Expr, LogicalPlan, Projection, TableType, WriteOp, cast, lit, when,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, collect};
use manylane_common::Plan;
use manylane_engine::MemoryTable;

use super::matched_rows::Matching;

pub(super) const NAME: &str = "manylane_table_changes";

/// The first of the analyzer's rules, so that the others see an ordinary query.
#[derive(Debug)]
pub(super) struct TableChanges;

impl AnalyzerRule for TableChanges {
    fn name(&self) -> &str {
        NAME
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let analyze = |plan| match plan {
            LogicalPlan::Dml(change) if matches!(change.op, WriteOp::Update | WriteOp::Delete) => {
                retarget(change).map(LogicalPlan::Dml)
            }
            _ => Ok(plan),
        };
        match plan {
            LogicalPlan::Analyze(_) => Ok(plan
                .map_children(|input| analyze(input).map(Transformed::yes))?
                .data),
            plan => analyze(plan),
        }
    }
}

fn retarget(mut change: DmlStatement) -> Result<DmlStatement> {
    let table = source_as_provider(&change.target).ok();
    let Some(table) = table.filter(|table| table.is::<MemTable>() || table.is::<MemoryTable>())
    else {
        return Ok(change);
    };
    let mut matching = None;
    if let Some((query, columns)) = query_of_matches(&change)? {
        (change.input, matching) = (Arc::new(query), Some(columns));
        change.op = WriteOp::Insert(InsertOp::Append);
    }
    change.target = provider_as_source(Arc::new(ChangedTable { table, matching }));
    Ok(change)
}

/// For a change with a subquery, the query that [`Matching`] describes.
fn query_of_matches(change: &DmlStatement) -> Result<Option<(LogicalPlan, Matching)>> {
    let (values, rows) = match (&change.op, &*change.input) {
        (WriteOp::Update, LogicalPlan::Projection(values)) => (&values.expr[..], &values.input),
        (WriteOp::Delete, LogicalPlan::Filter(_)) => (&[][..], &change.input),
        _ => return Ok(None),
    };
    let is_kept = |value: &Expr| {
        let own = value.clone().unalias();
        own.try_as_col()
            .is_some_and(|column| column.name == value.qualified_name().1)
    };
    let values: Vec<&Expr> = values.iter().filter(|value| !is_kept(value)).collect();
    let condition = match &**rows {
        LogicalPlan::Filter(filter) => Some(&filter.predicate),
        _ => None,
    };
    let own = || values.iter().copied().chain(condition);
    let mut read: HashSet<String> = own()
        .flat_map(Expr::column_refs)
        .map(|column| column.name.clone())
        .collect();
    let mut has_subquery = false;
    change.input.apply_with_subqueries(|node| {
        has_subquery |= matches!(node, LogicalPlan::Subquery(_));
        node.apply_expressions(|expr| {
            expr.apply(|part| {
                if let Expr::OuterReferenceColumn(_, column) = part {
                    read.insert(column.name.clone());
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    if !has_subquery || rows.schema().fields().len() != change.target.schema().fields().len() {
        return Ok(None);
    }
    if own().any(Expr::is_volatile) {
        return plan_err!(
            "{} cannot have both a subquery and a volatile function; use two statements",
            change.op.name().to_uppercase()
        );
    }
    let mut keys = rows.schema().columns();
    keys.retain(|column| read.contains(&column.name));
    let matching = Matching {
        keys: keys.iter().map(|column| column.name.clone()).collect(),
        assigned: (change.op == WriteOp::Update).then(|| {
            values
                .iter()
                .map(|value| value.qualified_name().1)
                .collect()
        }),
    };
    let stored = |value: &Expr| {
        let column = rows
            .schema()
            .field_with_unqualified_name(&value.qualified_name().1)?;
        Ok(cast(value.clone().unalias(), column.data_type().clone()))
    };
    let values = values.into_iter().map(stored).collect::<Result<Vec<_>>>()?;
    let columns = [lit(true)]
        .into_iter()
        .chain(keys.into_iter().map(Expr::Column))
        .chain(values);
    let columns = columns
        .enumerate()
        .map(|(place, column)| column.alias(format!("__matched_{place}")));
    let query = Projection::try_new(columns.collect(), rows.clone())?;
    Ok(Some((LogicalPlan::Projection(query), matching)))
}

/// The target of one statement.
#[derive(Debug)]
struct ChangedTable {
    table: Arc<dyn TableProvider>,
    /// Present if the statement has a subquery.
    matching: Option<Matching>,
}

impl ChangedTable {
    fn plan(&self, session: &dyn Session, input: Option<Plan>, rows: Rows) -> Result<Plan> {
        let state = session.as_any().downcast_ref::<SessionState>();
        let state = state.ok_or_else(|| internal_datafusion_err!("a session has a state"))?;
        let input = input.unwrap_or_else(|| Arc::new(EmptyExec::new(Arc::new(Schema::empty()))));
        let sink = ChangeSink {
            table: self.table.clone(),
            state: state.clone(),
            schema: input.schema(),
            rows,
        };
        Ok(Arc::new(DataSinkExec::new(input, Arc::new(sink), None)))
    }
}

#[async_trait]
impl TableProvider for ChangedTable {
    fn schema(&self) -> SchemaRef {
        self.table.schema()
    }

    fn table_type(&self) -> TableType {
        self.table.table_type()
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        self.table.scan(state, projection, filters, limit).await
    }

    async fn insert_into(&self, state: &dyn Session, matches: Plan, _: InsertOp) -> Result<Plan> {
        let matching = self.matching.clone();
        let matching =
            matching.ok_or_else(|| internal_datafusion_err!("the change has no subquery"))?;
        self.plan(state, Some(matches), Rows::Matched(matching))
    }

    async fn delete_from(&self, state: &dyn Session, filters: Vec<Expr>) -> Result<Plan> {
        self.plan(state, None, Rows::Filtered(None, in_turn(filters)?))
    }

    async fn update(
        &self,
        state: &dyn Session,
        assignments: Vec<(String, Expr)>,
        filters: Vec<Expr>,
    ) -> Result<Plan> {
        self.plan(
            state,
            None,
            Rows::Filtered(Some(assignments), in_turn(filters)?),
        )
    }
}

/// One condition, in which each of `filters` sees only the rows that have passed those before it.
fn in_turn(filters: Vec<Expr>) -> Result<Expr> {
    let mut filters = filters.into_iter().rev();
    let last = filters.next().unwrap_or(lit(true));
    filters.try_fold(last, |rest, filter| {
        when(filter, rest).otherwise(lit(false))
    })
}

/// Which rows change, and how.
#[derive(Debug)]
enum Rows {
    /// The assignments, of which a `DELETE` has none, and the condition.
    Filtered(Option<Vec<(String, Expr)>>, Expr),
    Matched(Matching),
}

#[derive(Debug)]
struct ChangeSink {
    table: Arc<dyn TableProvider>,
    state: SessionState,
    schema: SchemaRef,
    rows: Rows,
}

impl DisplayAs for ChangeSink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a change of a table in memory")
    }
}

#[async_trait]
impl DataSink for ChangeSink {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    async fn write_all(
        &self,
        matches: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        let reservation = MemoryConsumer::new("the rows to change").register(context.memory_pool());
        let (assignments, condition) = match &self.rows {
            Rows::Filtered(assignments, condition) => (assignments.clone(), condition.clone()),
            Rows::Matched(matching) => {
                matching
                    .look_ups(matches, &self.table.schema(), &reservation)
                    .await?
            }
        };
        let count = match assignments {
            Some(assignments) => {
                self.table
                    .update(&self.state, assignments, vec![condition])
                    .await
            }
            None => self.table.delete_from(&self.state, vec![condition]).await,
        };
        let counts = collect(count?, context.clone()).await?;
        let counts = counts
            .iter()
            .filter_map(|batch| batch.column(0).as_primitive_opt::<UInt64Type>());
        Ok(counts.flatten().flatten().sum())
    }
}

#[cfg(test)]
mod tests {
    use crate::upstream::stock::assert_corrected;

    const TABLE: &str = "CREATE TABLE t AS SELECT value AS n FROM range(3)";

    #[tokio::test]
    async fn datafusion_deletes_every_row_for_a_subquery() {
        let delete = "DELETE FROM t WHERE n IN (SELECT value FROM range(2))";
        assert_corrected(&format!("{TABLE}; {delete}; SELECT n FROM t"), "2").await;
    }

    #[tokio::test]
    async fn datafusion_deletes_under_explain() {
        let script = format!("{TABLE}; EXPLAIN DELETE FROM t WHERE n > 0; SELECT n FROM t");
        assert_corrected(&script, "0,1,2").await;
    }
}
