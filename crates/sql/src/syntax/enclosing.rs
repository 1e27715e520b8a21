//! Puts a query into `SELECT * FROM (...)` where DataFusion would give it names or types from its surroundings.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, Distinct, Query, SetExpr, TableFactor, Values, VisitorMut,
};

use super::ast::all_of;
use super::dialect::visit_statement;

fn enclose(body: &mut SetExpr) {
    let no_rows = SetExpr::Values(Values {
        explicit_row: false,
        value_keyword: false,
        rows: Vec::new(),
    });
    let subquery = match std::mem::replace(body, no_rows) {
        SetExpr::Query(query) => query,
        body => Box::new(Query {
            with: None,
            body: Box::new(body),
            order_by: None,
            limit_clause: None,
            fetch: None,
            locks: Vec::new(),
            for_clause: None,
            settings: None,
            format_clause: None,
            pipe_operators: Vec::new(),
        }),
    };
    let table = TableFactor::Derived {
        lateral: false,
        subquery,
        alias: None,
        sample: None,
    };
    *body = *all_of(table).body;
}

/// Which right operands of set operations to enclose.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operands {
    /// Those in which the name of a result comes before that of a table's column.
    Sorted,
    All,
}

/// DataFusion names the right operand's expressions after the left one's columns. Its `ORDER BY` or `DISTINCT ON` then
/// finds those in place of its tables' columns. Returns whether `statement` has changed.
pub(super) fn enclose_right_operands(statement: &mut Statement, operands: Operands) -> bool {
    let mut visitor = RightOperands {
        operands,
        has_changed: false,
    };
    let ControlFlow::Continue(()) = visit_statement(statement, &mut visitor);
    visitor.has_changed
}

struct RightOperands {
    operands: Operands,
    has_changed: bool,
}

impl VisitorMut for RightOperands {
    type Break = Infallible;

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Infallible> {
        self.visit_body(&mut query.body);
        ControlFlow::Continue(())
    }
}

impl RightOperands {
    fn visit_body(&mut self, mut body: &mut SetExpr) {
        while let SetExpr::SetOperation { left, right, .. } = body {
            // An `INTERSECT` binds tighter, and so is an operand without parentheses.
            self.visit_body(right);
            if self.operands == Operands::All || starts_sorted(right) {
                enclose(right);
                self.has_changed = true;
            }
            body = left;
        }
    }
}

/// Whether the first `SELECT` of `body` is sorted. That of a `WITH` may be.
fn starts_sorted(body: &SetExpr) -> bool {
    match body {
        SetExpr::Select(select) => matches!(select.distinct, Some(Distinct::On(_))),
        SetExpr::SetOperation { left, .. } => starts_sorted(left),
        SetExpr::Query(query) => {
            query.order_by.is_some() || query.with.is_some() || starts_sorted(&query.body)
        }
        _ => false,
    }
}

/// Makes a table of each `VALUES` within the query that fills a table, so that [it has types of its own](crate::upstream::inner_values).
pub(super) fn enclose_inner_values(statement: &mut Statement) {
    let ControlFlow::Continue(()) = visit_statement(statement, &mut InnerValues::default());
}

#[derive(Default)]
struct InnerValues {
    fills_table: bool,
    depth: usize,
}

impl VisitorMut for InnerValues {
    type Break = Infallible;

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<Infallible> {
        self.fills_table = match statement {
            ast::Statement::CreateTable(table) => !table.columns.is_empty(),
            _ => matches!(statement, ast::Statement::Insert(_)),
        };
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Infallible> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Infallible> {
        self.depth -= 1;
        let is_source = self.depth == 0 && matches!(*query.body, SetExpr::Values(_));
        let mut bodies =
            Vec::from_iter((self.fills_table && !is_source).then_some(&mut *query.body));
        while let Some(body) = bodies.pop() {
            match body {
                SetExpr::Values(_) => enclose(body),
                SetExpr::SetOperation { left, right, .. } => {
                    bodies.extend([&mut **left, &mut **right])
                }
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }
}
