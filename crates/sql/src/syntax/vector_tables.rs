//! `nearest` and `matmul` name tables in strings. Those become subqueries before a statement is planned, so that
//! views, files and `WITH` are found as they are anywhere else.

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
use super::dialect::visit;

pub const NEAREST: &str = "nearest";

/// What the columns of its two sides start with.
pub const SIDE_PREFIXES: [&str; 2] = ["query_", "item_"];

/// The table function that stands for a matrix. It has one row, with all vectors in a list.
pub const MATRIX: &str = "matrix_of";

/// Returns whether `statement` has one of the two functions.
pub fn spell_out_tables(statement: &mut parser::Statement, state: &SessionState) -> bool {
    let mut speller = TableArguments {
        state,
        has_found: false,
    };
    let ControlFlow::Continue(()) = visit(statement, &mut speller);
    speller.has_found
}

struct TableArguments<'a> {
    state: &'a SessionState,
    has_found: bool,
}

pub fn is_named(name: &ObjectName, word: &str) -> bool {
    matches!(&name.0[..], [part] if part.as_ident().is_some_and(|part| part.value.eq_ignore_ascii_case(word)))
}

pub fn unnamed(argument: &FunctionArg) -> Option<&Expr> {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    }
}

pub fn text(argument: &FunctionArg) -> Option<&str> {
    match unnamed(argument)? {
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
        FunctionArguments::List(list) if is_named(&function.name, "matmul") => {
            let [_, table, column, ..] = &list.args[..] else {
                return None;
            };
            (text(column)? != "transposed" || text(table).is_some()).then_some(&mut list.args)
        }
        _ => None,
    }
}

impl TableArguments<'_> {
    /// Makes a subquery of `argument`, if it is a name. A table of just that name comes before a file.
    fn spell(&self, argument: &mut FunctionArg) {
        let exists = |table: &&TableReference| {
            let schema = self.state.schema_for_ref((*table).clone());
            schema.is_ok_and(|schema| schema.table_names().iter().any(|own| own == table.table()))
        };
        let parts = match (text(argument), unnamed(argument)) {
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
            self.spell(&mut named[0]);
            arguments.insert(1, subquery(Ident::new(MATRIX).into(), Some(named)));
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
            && is_named(name, NEAREST)
        {
            (*name, self.has_found) = (Ident::new(NEAREST).into(), true);
            own.get_or_insert_with(|| alias(Ident::new(NEAREST)));
            call.args
                .iter_mut()
                .take(2)
                .for_each(|side| self.spell(side));
        }
        ControlFlow::Continue(())
    }
}
