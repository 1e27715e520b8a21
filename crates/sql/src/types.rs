//! The Arrow type that a name in SQL stands for.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::ExprSchemable;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::ast::{CastKind, ExprWithAlias, Value};

/// The type that a cast to `name` gives.
pub fn named_type(name: ast::DataType, state: &SessionState) -> Result<DataType> {
    let expr = ast::Expr::Cast {
        kind: CastKind::Cast,
        expr: Box::new(ast::Expr::value(Value::Null)),
        data_type: name,
        array: false,
        format: None,
    };
    let (item, no_columns) = (ExprWithAlias { expr, alias: None }, DFSchema::empty());
    (state.create_logical_expr_from_sql_expr(item, &no_columns)?).get_type(&no_columns)
}
