//! Keeps a literal's meaning on its way into a column or a cast.
//!
//! DataFusion 55 reads a number with a fraction as a float, even on its way to a `DECIMAL`
//! (<https://github.com/apache/datafusion/issues/14612>). It also takes a time without an offset as one in the column's
//! zone, and not in the session's. This can go when `datafusion_still_reads_a_decimal_as_a_float` and
//! `datafusion_still_reads_a_time_in_the_zone_of_its_column` both fail.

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

use crate::syntax::dialect::visit_statement;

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

struct DecimalCasts;

impl VisitorMut for DecimalCasts {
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

/// Rewrites `expr`, if it is a literal that would lose its meaning in `column`.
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

/// Rewrites the literals in casts to `DECIMAL`, and those that `INSERT` or `UPDATE` puts into a decimal or a zoned
/// column.
pub async fn preserve_literals(tree: &mut Statement, state: &SessionState) {
    let _ = visit_statement(tree, &mut DecimalCasts);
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::datatypes::{DataType, Field, Schema, TimeUnit};
    use datafusion::datasource::MemTable;
    use datafusion::prelude::{SessionConfig, SessionContext};

    use crate::upstream::testing::first_row;

    #[tokio::test]
    async fn datafusion_still_reads_a_decimal_as_a_float() {
        let sql = "SELECT CAST(1234567890123456.78 AS DECIMAL(20, 2))";
        let row = first_row(&SessionContext::new(), sql).await.unwrap();
        assert_ne!(
            row, "1234567890123456.78",
            "DataFusion has mended this: remove this module's handling of decimals"
        );
    }

    #[tokio::test]
    async fn datafusion_still_reads_a_time_in_the_zone_of_its_column() {
        let config = SessionConfig::new().set_str("datafusion.execution.time_zone", "+02:00");
        let context = SessionContext::new_with_config(config);
        let ty = DataType::Timestamp(TimeUnit::Second, Some("+00:00".into()));
        let schema = Arc::new(Schema::new(vec![Field::new("ts", ty, true)]));
        let table = MemTable::try_new(schema, vec![Vec::new()]).unwrap();
        context.register_table("t", Arc::new(table)).unwrap();
        first_row(&context, "INSERT INTO t VALUES ('1970-01-01 02:00:00')")
            .await
            .unwrap();
        let row = first_row(&context, "SELECT CAST(ts AS BIGINT) FROM t")
            .await
            .unwrap();
        assert_ne!(
            row, "0",
            "DataFusion has mended this: remove this module's handling of times"
        );
    }
}
