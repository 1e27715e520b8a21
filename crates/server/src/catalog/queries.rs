//! Makes the queries that clients send to `pg_catalog` into ones that DataFusion can plan.
//!
//! Only a query that reads a table of the catalog is touched.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, FunctionArguments, JoinOperator, ObjectName, Query, Select, SelectItem,
    Statement, TableFactor, TableWithJoins, Value, VisitMut, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use datafusion_postgres::datafusion_pg_catalog::sql::rules;

use super::PgCatalog;

/// The tables of what manylane's tables do not have.
const EMPTY_TABLES: [&str; 12] = [
    "pg_attrdef",
    "pg_constraint",
    "pg_enum",
    "pg_extension",
    "pg_index",
    "pg_inherits",
    "pg_policy",
    "pg_publication",
    "pg_rewrite",
    "pg_sequence",
    "pg_statistic_ext",
    "pg_trigger",
];

pub(crate) struct AdaptedQuery {
    pub sql: String,
    /// For when that cannot be planned: a query with its columns and no rows if it can have none, or one with NULL
    /// for its subqueries.
    pub fallback: Option<String>,
}

impl PgCatalog {
    /// `text` is a statement that starts as a query, and has these `tokens`.
    pub(crate) fn adapt<'a>(
        &self,
        text: &str,
        mut tokens: impl Iterator<Item = &'a Token>,
    ) -> Option<AdaptedQuery> {
        tokens.find(|token| matches!(token, Token::Word(word) if self.has_table(&word.value)))?;
        let mut written = Parser::parse_sql(&PostgreSqlDialect {}, text)
            .ok()
            .and_then(|mut all| all.pop());
        if written
            .as_mut()
            .is_some_and(|written| !self.is_read_by(written))
        {
            return None;
        }
        let rewritten = self.parser.parse(text).ok()?.pop()?;
        let Statement::Query(query) = &rewritten else {
            return None;
        };
        let empty = empty_select(query).map(without_rows);
        let mut rewritten = simplified(rewritten);
        let mut whole = written.map(|written| simplified(with_subqueries(written)));
        let has_more_subqueries = whole
            .as_mut()
            .is_some_and(|whole| subqueries(whole) > subqueries(&mut rewritten));
        Some(match whole {
            Some(whole) if empty.is_none() && has_more_subqueries => AdaptedQuery {
                sql: whole.to_string(),
                fallback: Some(rewritten.to_string()),
            },
            _ => AdaptedQuery {
                sql: rewritten.to_string(),
                fallback: empty,
            },
        })
    }

    fn is_read_by(&self, statement: &mut Statement) -> bool {
        let mut found = false;
        let mut check = |name: &ObjectName| {
            let name = name.0.last().and_then(|part| part.as_ident());
            found |= name.is_some_and(|name| self.has_table(&name.value));
        };
        walk(statement, &mut check, &mut |_| {});
        found
    }
}

/// Visits each table's name, and each expression after its parts. All walks share one visitor type, since sqlparser's
/// whole traversal is compiled again for each.
fn walk(
    statement: &mut Statement,
    relation: &mut dyn FnMut(&ObjectName),
    expr: &mut dyn FnMut(&mut Expr),
) {
    struct Callbacks<'a> {
        relation: &'a mut dyn FnMut(&ObjectName),
        expr: &'a mut dyn FnMut(&mut Expr),
    }

    impl VisitorMut for Callbacks<'_> {
        type Break = ();

        fn pre_visit_relation(&mut self, name: &mut ObjectName) -> ControlFlow<()> {
            (self.relation)(name);
            ControlFlow::Continue(())
        }

        fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
            (self.expr)(expr);
            ControlFlow::Continue(())
        }
    }

    let _ = statement.visit(&mut Callbacks { relation, expr });
}

/// The library's rewriting, but for the rule that removes subqueries.
fn with_subqueries(statement: Statement) -> Statement {
    let rules: [&dyn rules::SqlStatementRewriteRule; 8] = [
        &rules::AliasDuplicatedProjectionRewrite,
        &rules::RewriteArrayAnyAllOperation,
        &rules::PrependUnqualifiedPgTableName,
        &rules::StripCallableQualifier,
        &rules::FixArrayLiteral,
        &rules::StripCollate,
        &rules::RewritePgCatalogOperator,
        &rules::RewriteRegCastToSubquery::new(),
    ];
    rules
        .iter()
        .fold(statement, |statement, rule| rule.rewrite(statement))
}

fn subqueries(statement: &mut Statement) -> usize {
    let mut count = 0;
    walk(statement, &mut |_| {}, &mut |expr| {
        count += usize::from(matches!(expr, Expr::Subquery(_)));
    });
    count
}

fn simplified(mut statement: Statement) -> Statement {
    walk(&mut statement, &mut |_| {}, &mut |expr| {
        if is_absent(expr) {
            *expr = Expr::value(Value::Null);
        } else if let Expr::Like {
            pattern,
            escape_char,
            ..
        } = expr
            && let Some(escape) = escape_char.take()
            && let Ok(plain) = Parser::new(&PostgreSqlDialect {})
                .try_with_sql(&format!(r"replace({pattern}, {escape}, '\')"))
                .and_then(|mut parser| parser.parse_expr())
        {
            // DataFusion's only escape is the backslash.
            **pattern = plain;
        }
    });
    statement
}

/// Whether `expr` asks about what is not there, such as an identity column's sequence. Its parts have been visited.
fn is_absent(expr: &Expr) -> bool {
    let is_null = |expr: &Expr| matches!(expr, Expr::Value(value) if value.value == Value::Null);
    match expr {
        Expr::Subquery(query) => query.body.as_select().is_some_and(|select| {
            let has_collations = select
                .from
                .iter()
                .any(|from| is_among(&from.relation, &["pg_collation"]));
            (empty_select(query).is_some() || has_collations) && !counts(select)
        }),
        Expr::CompoundIdentifier(names) => {
            names.last().is_some_and(|name| name.value == "reloptions")
        }
        // Of options, and of a role's groups.
        Expr::Function(call) if matches!(call.args, FunctionArguments::Subquery(_)) => true,
        Expr::Function(_) => expr.to_string().starts_with("array_to_string(NULL,"),
        Expr::BinaryOp {
            left,
            op: BinaryOperator::StringConcat,
            right,
        } => is_null(left) && is_null(right),
        Expr::Case {
            conditions,
            else_result,
            ..
        } => conditions
            .iter()
            .map(|arm| &arm.result)
            .chain(else_result.as_deref())
            .all(is_null),
        _ => false,
    }
}

fn is_among(table: &TableFactor, names: &[&str]) -> bool {
    matches!(table, TableFactor::Table { name, .. } if name.0.last().is_some_and(|name| names.contains(&&*name.to_string())))
}

fn counts(select: &Select) -> bool {
    select
        .projection
        .iter()
        .any(|item| item.to_string().to_lowercase().contains("count("))
}

/// The body of `query`, if it has an inner join with a table that is always empty.
fn empty_select(query: &Query) -> Option<&Select> {
    let is_empty = |table: &TableFactor| match table {
        TableFactor::Derived { subquery, .. } => empty_select(subquery).is_some(),
        _ => is_among(table, &EMPTY_TABLES),
    };
    let has_empty = |from: &TableWithJoins| {
        let mut inner = from.joins.iter().filter(|join| {
            matches!(
                join.join_operator,
                JoinOperator::Join(_) | JoinOperator::Inner(_)
            )
        });
        is_empty(&from.relation) || inner.any(|join| is_empty(&join.relation))
    };
    query
        .body
        .as_select()
        .filter(|select| select.from.iter().any(has_empty))
}

fn without_rows(select: &Select) -> String {
    let column = |(place, item): (usize, &SelectItem)| match item {
        SelectItem::ExprWithAlias { alias, .. }
        | SelectItem::UnnamedExpr(Expr::Identifier(alias)) => format!("NULL AS {alias}"),
        SelectItem::UnnamedExpr(Expr::CompoundIdentifier(names))
            if let Some(name) = names.last() =>
        {
            format!("NULL AS {name}")
        }
        _ => format!("NULL AS column{place}"),
    };
    format!(
        "SELECT {} WHERE false",
        Vec::from_iter(select.projection.iter().enumerate().map(column)).join(", ")
    )
}
