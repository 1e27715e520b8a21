//! `nearest` and `matmul` name tables in strings. Those become subqueries before a statement is planned, so that
//! views, files and `WITH` are found as they are anywhere else. Each is then planned as a query of its own.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::common::TableReference;
use datafusion::execution::SessionState;
use datafusion::sql::parser;
use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName, Select, SelectItem,
    TableFactor, TableFunctionArgs, Value, VisitorMut, visit_expressions_mut,
};
use manylane_common::names::is_path;

use super::ast::{alias, all_of};
use super::dialect::visit_statement;

/// The table function that joins each query vector to its nearest items.
pub const NEAREST_FUNCTION: &str = "nearest";

/// What the columns from the two sides of `nearest` start with.
pub const SIDE_PREFIXES: [&str; 2] = ["query_", "item_"];

/// The table function that stands for a matrix. It has one row, with all vectors in a list.
pub const MATRIX_FUNCTION: &str = "matrix_of";

/// Turns the names of tables in `nearest` and `matmul` into subqueries. Returns whether `statement` has such a call.
pub fn expand_vector_tables(statement: &mut parser::Statement, state: &SessionState) -> bool {
    let mut expander = TableArguments {
        state,
        has_found: false,
    };
    let ControlFlow::Continue(()) = visit_statement(statement, &mut expander);
    expander.has_found
}

struct TableArguments<'a> {
    state: &'a SessionState,
    has_found: bool,
}

/// Whether `name` is `word` alone, in any letter case.
pub fn is_function_name(name: &ObjectName, word: &str) -> bool {
    matches!(&name.0[..], [part] if part.as_ident().is_some_and(|part| part.value.eq_ignore_ascii_case(word)))
}

/// The expression of an argument that is not passed by name.
pub fn positional_argument(argument: &FunctionArg) -> Option<&Expr> {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    }
}

/// The text of a positional argument that is a string literal.
pub fn text_argument(argument: &FunctionArg) -> Option<&str> {
    match positional_argument(argument)? {
        Expr::Value(value) if let Value::SingleQuotedString(text) = &value.value => Some(text),
        _ => None,
    }
}

/// `(SELECT * FROM name(arguments))`, as an argument.
fn subquery(name: ObjectName, arguments: Option<Vec<FunctionArg>>) -> FunctionArg {
    let table = TableFactor::Table {
        name,
        alias: None,
        args: arguments.map(|args| TableFunctionArgs {
            args,
            settings: None,
        }),
        with_hints: Vec::new(),
        version: None,
        with_ordinality: false,
        partitions: Vec::new(),
        json_path: None,
        sample: None,
        index_hints: Vec::new(),
    };
    FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Subquery(all_of(table))))
}

/// The arguments of `expr`, if it is a `matmul` that names a table and a column.
fn naming_matmul(expr: &mut Expr) -> Option<&mut Vec<FunctionArg>> {
    let Expr::Function(function) = expr else {
        return None;
    };
    match &mut function.args {
        FunctionArguments::List(list) if is_function_name(&function.name, "matmul") => {
            let [_, table, column, ..] = &list.args[..] else {
                return None;
            };
            (text_argument(column)? != "transposed" || text_argument(table).is_some())
                .then_some(&mut list.args)
        }
        _ => None,
    }
}

impl TableArguments<'_> {
    /// Makes a subquery of `argument`, if it is a name. A table of just that name comes before a file.
    fn expand(&self, argument: &mut FunctionArg) {
        let exists = |table: &&TableReference| {
            let schema = self.state.schema_for_ref((*table).clone());
            schema.is_ok_and(|schema| schema.table_names().iter().any(|own| own == table.table()))
        };
        let parts = match (text_argument(argument), positional_argument(argument)) {
            (Some(name), _) => {
                let readings = [TableReference::bare(name), TableReference::parse_str(name)];
                match readings.iter().find(exists) {
                    None if is_path(name) => vec![Ident::with_quote('\'', name)],
                    found => (found.unwrap_or(&readings[1]).to_vec().into_iter())
                        .map(|part| Ident::with_quote('"', part))
                        .collect(),
                }
            }
            (_, Some(Expr::Identifier(name))) => vec![name.clone()],
            _ => return,
        };
        *argument = subquery(parts.into(), None);
    }
}

impl VisitorMut for TableArguments<'_> {
    type Break = Infallible;

    /// Otherwise the products with two matrices would have one name.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Infallible> {
        let find = |expr: &mut Expr| {
            naming_matmul(expr).map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
        };
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(expr) = item
                && visit_expressions_mut(expr, find).is_break()
            {
                let (expr, alias) = (expr.clone(), Ident::with_quote('"', expr.to_string()));
                *item = SelectItem::ExprWithAlias { expr, alias };
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Infallible> {
        if let Some(arguments) = naming_matmul(expr) {
            let mut named: Vec<_> = arguments.drain(1..3).collect();
            self.expand(&mut named[0]);
            arguments.insert(1, subquery(Ident::new(MATRIX_FUNCTION).into(), Some(named)));
            self.has_found = true;
        }
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Infallible> {
        if let TableFactor::Table {
            name,
            args: Some(call),
            alias: own,
            ..
        } = factor
            && is_function_name(name, NEAREST_FUNCTION)
        {
            (*name, self.has_found) = (Ident::new(NEAREST_FUNCTION).into(), true);
            own.get_or_insert_with(|| alias(Ident::new(NEAREST_FUNCTION)));
            call.args
                .iter_mut()
                .take(2)
                .for_each(|side| self.expand(side));
        }
        ControlFlow::Continue(())
    }
}
