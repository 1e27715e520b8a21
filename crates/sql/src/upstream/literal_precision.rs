//! Keeps a literal's meaning on its way into a column or a cast. DataFusion would take a decimal through a float, and
//! a time without an offset as one in the column's zone.

use std::ops::ControlFlow;

use datafusion::arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::planner::object_name_to_table_reference;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::ast::{
    AssignmentTarget, CastKind, Expr, ObjectName, SetExpr, TableFactor, TableObject, TimezoneInfo,
    UnaryOperator, Value, VisitorMut,
};

use crate::syntax::dialect::visit;

/// Makes a number without an exponent text, which is read exactly.
fn quote(expr: &mut Expr) {
    let (sign, number) = match &*expr {
        Expr::UnaryOp {
            op: UnaryOperator::Minus,
            expr,
        } => ("-", &**expr),
        expr => ("", expr),
    };
    if let Expr::Value(value) = number
        && let Value::Number(digits, _) = &value.value
        && digits.parse::<i64>().is_err()
        && !digits.contains(['e', 'E'])
    {
        *expr = Expr::value(Value::SingleQuotedString(format!("{sign}{digits}")));
    }
}

struct Casts;

impl VisitorMut for Casts {
    type Break = ();

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if let Expr::Cast {
            expr,
            data_type: ast::DataType::Decimal(_) | ast::DataType::Numeric(_),
            ..
        } = expr
        {
            quote(expr);
        }
        ControlFlow::Continue(())
    }
}

fn fit(expr: &mut Expr, column: Option<&Field>) {
    match (column.map(Field::data_type), &*expr) {
        (Some(DataType::Decimal128(..) | DataType::Decimal256(..)), _) => quote(expr),
        (Some(DataType::Timestamp(_, Some(_))), Expr::Value(value))
            if matches!(value.value, Value::SingleQuotedString(_)) =>
        {
            *expr = Expr::Cast {
                kind: CastKind::Cast,
                expr: Box::new(expr.clone()),
                data_type: ast::DataType::Timestamp(None, TimezoneInfo::Tz),
                array: false,
                format: None,
            };
        }
        _ => {}
    }
}

async fn columns(table: &ObjectName, state: &SessionState) -> Option<SchemaRef> {
    let name = object_name_to_table_reference(table.clone(), true).ok()?;
    let schema = state
        .schema_for_ref(name.clone())
        .ok()
        .filter(|schema| schema.table_exist(name.table()))?;
    Some(schema.table(name.table()).await.ok()??.schema())
}

fn named<'a>(columns: &'a SchemaRef, name: &ObjectName) -> Option<&'a Field> {
    let name = object_name_to_table_reference(name.clone(), true).ok()?;
    columns.field_with_name(name.table()).ok()
}

pub async fn keep(tree: &mut Statement, state: &SessionState) {
    let _ = visit(tree, &mut Casts);
    let Statement::Statement(statement) = tree else {
        return;
    };
    // Without a zone, a cast to TIMESTAMPTZ would lose the column's.
    let has_zone = state.config_options().execution.time_zone.is_some();
    let fits = |column: &&Field| has_zone || column.data_type().is_numeric();
    match &mut **statement {
        ast::Statement::Insert(insert) => {
            if let TableObject::TableName(table) = &insert.table
                && let Some(SetExpr::Values(values)) =
                    insert.source.as_mut().map(|query| &mut *query.body)
                && let Some(columns) = columns(table, state).await
            {
                let targets: Vec<_> = match insert.columns.is_empty() {
                    true => columns
                        .fields()
                        .iter()
                        .map(|field| Some(&**field))
                        .collect(),
                    false => insert
                        .columns
                        .iter()
                        .map(|name| named(&columns, name))
                        .collect(),
                };
                let cells = values
                    .rows
                    .iter_mut()
                    .flat_map(|row| row.content.iter_mut().zip(&targets));
                cells.for_each(|(expr, column)| fit(expr, column.filter(fits)));
            }
        }
        ast::Statement::Update(update) => {
            if let TableFactor::Table { name, .. } = &update.table.relation
                && let Some(columns) = columns(name, state).await
            {
                for assignment in &mut update.assignments {
                    if let AssignmentTarget::ColumnName(name) = &assignment.target {
                        fit(&mut assignment.value, named(&columns, name).filter(fits));
                    }
                }
            }
        }
        _ => {}
    }
}
