//! Tells calls of a table function apart.
//!
//! DataFusion 55 compares two scans by their names, which for `range(3)` and `range(9)` are the same. It would run
//! only one of two subqueries that differ in nothing else. This can go when
//! `datafusion_still_takes_two_calls_for_one` fails.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{Expr, Ident, TableFactor, VisitorMut};
use manylane_common::join;

use crate::syntax::ast::{alias, all_of};
use crate::syntax::dialect::visit_statement;

/// Puts each call within a subquery into a query of its own, under a name that has its arguments.
pub fn distinguish_table_functions(statement: &mut Statement, state: &SessionState) {
    let ControlFlow::Continue(()) =
        visit_statement(statement, &mut CallWrapper { state, depth: 0 });
}

struct CallWrapper<'a> {
    state: &'a SessionState,
    /// The expressions that the visit is in.
    depth: usize,
}

impl VisitorMut for CallWrapper<'_> {
    type Break = Infallible;

    fn pre_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<Infallible> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<Infallible> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Infallible> {
        if let TableFactor::Table {
            name,
            args: Some(call),
            alias: own,
            ..
        } = factor
            && self.depth > 0
            && self
                .state
                .table_functions()
                .contains_key(&name.to_string().to_lowercase())
        {
            let text = format!("{name}({})", join(&call.args, ", "));
            let alias = own.replace(alias(Ident::with_quote('"', text)));
            let (lateral, subquery, sample) = (false, all_of(factor.clone()), None);
            *factor = TableFactor::Derived {
                lateral,
                subquery,
                alias,
                sample,
            };
        }
        ControlFlow::Continue(())
    }
}

#[cfg(test)]
mod tests {
    use datafusion::prelude::SessionContext;

    use crate::upstream::testing::first_row;

    #[tokio::test]
    async fn datafusion_still_takes_two_calls_for_one() {
        let sql =
            "SELECT (SELECT max(value) FROM range(3)) AS a, (SELECT max(value) FROM range(9)) AS b";
        let row = first_row(&SessionContext::new(), sql).await.unwrap();
        assert_ne!(row, "2 8", "DataFusion has mended this: remove this module");
    }
}
