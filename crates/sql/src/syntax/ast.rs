//! Builds small parts of a syntax tree.

use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    CaseWhen, Expr, Ident, Query, SetExpr, TableAlias, TableFactor,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;

/// `SELECT * FROM table`.
pub(crate) fn all_of(table: TableFactor) -> Box<Query> {
    let parser = Parser::new(&GenericDialect).try_with_sql("SELECT * FROM t");
    let mut query = parser
        .and_then(|mut parser| parser.parse_query())
        .expect("that is a query");
    if let SetExpr::Select(select) = &mut *query.body {
        select.from[0].relation = table;
    }
    query
}

/// `AS name`.
pub(crate) fn alias(name: Ident) -> TableAlias {
    TableAlias {
        explicit: true,
        name,
        columns: Vec::new(),
        at: None,
    }
}

/// `CASE WHEN condition THEN result END`.
pub(crate) fn case_when(condition: Expr, result: Expr) -> Expr {
    Expr::Case {
        case_token: AttachedToken::empty(),
        end_token: AttachedToken::empty(),
        operand: None,
        conditions: vec![CaseWhen { condition, result }],
        else_result: None,
    }
}
