//! Builds small parts of a syntax tree.

use std::ops::ControlFlow;

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    self, CaseWhen, Expr, Ident, Query, SetExpr, TableAlias, TableFactor, visit_expressions_mut,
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

/// The expression `template`, with `parts` in place of `_0`, `_1` and so on.
pub(crate) fn fill(template: &str, parts: &[Expr]) -> Result<Expr> {
    let mut expr = Parser::new(&GenericDialect)
        .try_with_sql(template)?
        .parse_expr()?;
    let _ = visit_expressions_mut(&mut expr, |part| {
        if let Expr::Identifier(name) = part
            && let Some(Ok(place)) = name.value.strip_prefix('_').map(str::parse::<usize>)
        {
            *part = parts[place].clone();
        }
        ControlFlow::<()>::Continue(())
    });
    Ok(expr)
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

/// `name(arguments)`.
pub(crate) fn call(name: &str, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let unnamed = |expr: Expr| ast::FunctionArg::Unnamed(expr.into());
    let args = arguments.into_iter().map(unnamed).collect();
    Expr::Function(ast::Function {
        name: ast::ObjectName::from(vec![Ident::new(name)]),
        uses_odbc_syntax: false,
        parameters: ast::FunctionArguments::None,
        args: ast::FunctionArguments::List(ast::FunctionArgumentList {
            duplicate_treatment: None,
            args,
            clauses: Vec::new(),
        }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}
