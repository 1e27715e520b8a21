//! Hands a bound statement to DataFusion's planner, in a form that it reads rightly.

use std::ops::ControlFlow;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, FromTable, Query, SetExpr, TableFactor, Visit, Visitor,
};

use super::ast::all_of;
use super::enclosing::{Operands, enclose_inner_values, enclose_right_operands};
use super::namesakes::rename_namesakes;
use super::negation::{is_refused_minus, spell_negations};
use super::sort_keys::{SortKeys, select_sort_keys};

/// DataFusion's plan of `statement`, whose names have been bound.
pub(crate) async fn plan_tree(
    mut statement: Statement,
    state: &SessionState,
) -> Result<LogicalPlan> {
    if inserts_plain_rows(&statement) {
        spell_negations(&mut statement);
        return state.statement_to_plan(statement).await;
    }
    enclose_inner_values(&mut statement);
    enclose_right_operands(&mut statement, Operands::Sorted);
    match take_aliased_rows(&mut statement) {
        Some(rows) => plan_delete(statement, rows, state).await,
        None => plan_by_attempts(statement, state).await,
    }
}

/// Takes the condition out of a `DELETE` whose table has an alias, which DataFusion would ignore. Returns the query of
/// the rows that it means.
fn take_aliased_rows(statement: &mut Statement) -> Option<Statement> {
    let tree = match statement {
        Statement::Statement(tree) => tree,
        Statement::Explain(explain) => return take_aliased_rows(&mut explain.statement),
        _ => return None,
    };
    let delete = match &mut **tree {
        ast::Statement::Prepare { statement, .. } => &mut **statement,
        tree => tree,
    };
    let ast::Statement::Delete(delete) = delete else {
        return None;
    };
    let (FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from)) = &delete.from;
    let table = &from.first()?.relation;
    if !matches!(table, TableFactor::Table { alias: Some(_), .. }) || delete.limit.is_some() {
        return None;
    }
    let mut query = all_of(table.clone());
    if let SetExpr::Select(select) = &mut *query.body {
        select.selection = Some(delete.selection.take()?);
    }
    Some(Statement::Statement(Box::new(ast::Statement::Query(query))))
}

/// The `DELETE` in `statement`, of the `rows` that a `SELECT *` gives.
async fn plan_delete(
    statement: Statement,
    rows: Statement,
    state: &SessionState,
) -> Result<LogicalPlan> {
    let LogicalPlan::Projection(rows) = plan_by_attempts(rows, state).await? else {
        return internal_err!("that was no SELECT");
    };
    let plan = state.statement_to_plan(statement).await?;
    let restrict = |node| match node {
        LogicalPlan::Dml(mut delete) => {
            delete.input = rows.input.clone();
            Ok(Transformed::yes(LogicalPlan::Dml(delete)))
        }
        node => Ok(Transformed::no(node)),
    };
    Ok(plan.transform_up(restrict)?.data)
}

/// Whether `statement` inserts a list of rows without any query. It may be too long to copy for several attempts.
fn inserts_plain_rows(statement: &Statement) -> bool {
    let Statement::Statement(tree) = statement else {
        return false;
    };
    let ast::Statement::Insert(insert) = &**tree else {
        return false;
    };
    (insert.source.iter()).any(|source| {
        matches!(&*source.body, SetExpr::Values(rows) if rows.visit(&mut FindQuery).is_continue())
    })
}

struct FindQuery;

impl Visitor for FindQuery {
    type Break = ();

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        ControlFlow::Break(())
    }
}

/// A statement that DataFusion takes as it is written keeps the names of its columns. Only one that it refuses is
/// written otherwise.
async fn plan_by_attempts(mut statement: Statement, state: &SessionState) -> Result<LogicalPlan> {
    let mut attempt = statement.clone();
    if select_sort_keys(&mut attempt, SortKeys::WithAliases) {
        // It fails if the name is no column's, and so does stand for the alias.
        if let Ok(plan) = state.statement_to_plan(attempt).await {
            return Ok(plan);
        }
        attempt = statement.clone();
    }
    let mut error = match state.statement_to_plan(attempt).await {
        Err(error) if is_of_planning(&error) => error,
        result => return result,
    };
    let mut has_renamed = false;
    loop {
        let has_changed = match is_refused_minus(&error) {
            true => spell_negations(&mut statement),
            false => {
                !std::mem::replace(&mut has_renamed, true)
                    && rename_namesakes(&mut statement, state)
                        | enclose_right_operands(&mut statement, Operands::All)
            }
        };
        if !has_changed {
            break;
        }
        match state.statement_to_plan(statement.clone()).await {
            Err(next) => error = next,
            plan => return plan,
        }
    }
    match select_sort_keys(&mut statement, SortKeys::All) {
        true => state.statement_to_plan(statement).await.or(Err(error)),
        false => Err(error),
    }
}

fn is_of_planning(error: &DataFusionError) -> bool {
    matches!(
        error.find_root(),
        DataFusionError::Plan(_) | DataFusionError::SchemaError(..)
    )
}
