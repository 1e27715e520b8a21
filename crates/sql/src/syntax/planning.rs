//! Hands a bound statement to DataFusion's planner, in a form that it reads rightly.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DataFusionError, Result, internal_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, FromTable, Query, SetExpr, TableFactor, Visit, Visitor,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use manylane_common::join;

use super::ast::all_of;
use super::namesakes::rename_namesakes;
use super::negation::{is_refused_minus, spell_negations};
use super::sort_keys::{SortKeys, select_sort_keys};

/// DataFusion's plan of `statement`, whose names have been bound.
pub(crate) async fn plan_tree(
    mut statement: Statement,
    state: &SessionState,
) -> Result<LogicalPlan> {
    match take_aliased_rows(&mut statement) {
        Some(rows) => plan_delete(statement, rows, state).await,
        None => plan_with_own_values(statement, state).await,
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

/// Plans the query of an `INSERT` apart, if it has a `VALUES` within it.
async fn plan_with_own_values(
    mut statement: Statement,
    state: &SessionState,
) -> Result<LogicalPlan> {
    let Some(source) = insert_source(&mut statement) else {
        return plan_by_attempts(statement, state).await;
    };
    if matches!(*source.body, SetExpr::Values(_)) {
        spell_negations(&mut statement);
        return state.statement_to_plan(statement).await;
    }
    if source.visit(&mut FindValues).is_continue() {
        return plan_by_attempts(statement, state).await;
    }
    // DataFusion would give the table's types to every `VALUES` within the query.
    let query = Statement::Statement(Box::new(ast::Statement::Query(source.clone())));
    let rows = plan_by_attempts(query, state).await?;
    let places = 0..rows.schema().fields().len();
    let nulls = join(places.map(|place| format!("NULL AS c{place}")), ", ");
    *source =
        (Parser::new(&GenericDialect).try_with_sql(&format!("SELECT {nulls}"))?).parse_query()?;
    let LogicalPlan::Dml(mut insert) = state.statement_to_plan(statement).await? else {
        return internal_err!("that was no INSERT");
    };
    let columns = rows.schema().columns().into_iter().enumerate();
    let columns = columns.map(|(place, column)| Expr::Column(column).alias(format!("c{place}")));
    let rows = LogicalPlanBuilder::from(rows).project(columns)?;
    insert.input = Arc::new(rows.project(insert.input.expressions())?.build()?);
    Ok(LogicalPlan::Dml(insert))
}

fn insert_source(statement: &mut Statement) -> Option<&mut Box<Query>> {
    match statement {
        Statement::Statement(tree) => match &mut **tree {
            ast::Statement::Insert(insert) => insert.source.as_mut(),
            _ => None,
        },
        _ => None,
    }
}

struct FindValues;

impl Visitor for FindValues {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        let mut bodies = vec![&*query.body];
        while let Some(body) = bodies.pop() {
            match body {
                SetExpr::Values(_) => return ControlFlow::Break(()),
                SetExpr::SetOperation { left, right, .. } => bodies.extend([&**left, &**right]),
                _ => {}
            }
        }
        ControlFlow::Continue(())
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
