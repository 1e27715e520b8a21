//! Binds a `FROM` clause, which brings the columns of its tables into scope.

use std::rc::Rc;

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, JoinConstraint, ObjectName, ObjectNamePart, TableFactor,
    TableWithJoins,
};

use super::Binder;
use super::columns::{
    BoundColumn, BoundColumns, Scope, all, check_case_conflicts, column, columns_of, find, renamed,
};
use super::nodes::{constraint, last_part, spelling};
use super::using::UsingJoins;
use crate::syntax::vector_tables::{NEAREST_FUNCTION, SIDE_PREFIXES};

impl Binder<'_> {
    /// Starts a scope with the tables of `from`.
    pub(super) fn enter(&mut self, from: &mut [TableWithJoins]) -> Result<()> {
        self.scopes.push(Vec::new());
        self.aliases.push(Vec::new());
        self.joined.push(UsingJoins::default());
        from.iter_mut().try_for_each(|tables| self.joins(tables))?;
        let columns = self.scope().iter().map(|(_, columns)| columns.clone());
        let joined = UsingJoins::new(from, columns)?;
        *self.joined.last_mut().expect("a scope has been entered") = joined;
        Ok(())
    }

    pub(super) fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("a scope has been entered")
    }

    fn joins(&mut self, tables: &mut TableWithJoins) -> Result<()> {
        let first = self.scope().len();
        self.factor(&mut tables.relation)?;
        for join in &mut tables.joins {
            let joined = self.scope().len();
            self.factor(&mut join.relation)?;
            match constraint(&mut join.join_operator) {
                Some(JoinConstraint::Using(names)) => {
                    for name in names.iter_mut().filter_map(last_part) {
                        find(name, all(self.scope()))?;
                    }
                }
                Some(JoinConstraint::Natural) => {
                    let (left, right) = self.scope()[first..].split_at(joined - first);
                    let [left, right] =
                        [left, right].map(|side| all(side).cloned().collect::<Vec<_>>());
                    check_case_conflicts(&left, &right, "NATURAL JOIN")?;
                }
                Some(JoinConstraint::On(condition)) => self.exprs(condition)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn factor(&mut self, factor: &mut TableFactor) -> Result<()> {
        let (own, columns, alias) = match factor {
            TableFactor::Table {
                name,
                alias,
                args: None,
                ..
            } => (
                last_part(name).map(|name| spelling(name)),
                self.table(name),
                alias,
            ),
            TableFactor::Table {
                name,
                alias,
                args: Some(call),
                ..
            } if name.to_string() == NEAREST_FUNCTION => {
                let mut columns = ["score", "rank"]
                    .map(|name| column(name.to_owned(), None))
                    .to_vec();
                for (side, prefix) in call.args.iter_mut().zip(SIDE_PREFIXES) {
                    if let FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Subquery(side))) = side
                    {
                        columns.extend(self.query(side)?.iter().map(|own| BoundColumn {
                            members: own.members.clone(),
                            ..column(format!("{prefix}{}", own.name), None)
                        }));
                    }
                }
                (None, columns.into(), alias)
            }
            TableFactor::Derived {
                subquery, alias, ..
            } => (None, self.query(subquery)?, alias),
            TableFactor::NestedJoin {
                table_with_joins,
                alias,
            } => {
                let before = self.scope().len();
                self.joins(table_with_joins)?;
                if alias.is_none() {
                    return Ok(());
                }
                (
                    None,
                    all(&self.scope().split_off(before)).cloned().collect(),
                    alias,
                )
            }
            other => {
                self.exprs(other)?;
                let (TableFactor::Table { alias, .. }
                | TableFactor::UNNEST { alias, .. }
                | TableFactor::Function { alias, .. }) = other
                else {
                    return Ok(());
                };
                (None, Rc::from([column("value".to_owned(), None)]), alias)
            }
        };
        let name = alias.as_ref().map(|alias| spelling(&alias.name)).or(own);
        self.scope()
            .push((name.unwrap_or_default(), renamed(columns, alias.as_ref())));
        Ok(())
    }

    /// The columns of the CTE or the stored table that has `name`.
    pub(super) fn table(&self, name: &ObjectName) -> BoundColumns {
        let cte = match &name.0[..] {
            [ObjectNamePart::Identifier(name)] => self
                .ctes
                .iter()
                .rfind(|(known, _)| *known == spelling(name)),
            _ => None,
        };
        let stored = || {
            self.tables
                .get(name)
                .map(|schema| columns_of(schema.fields()))
        };
        cte.map(|(_, columns)| columns.clone())
            .or_else(stored)
            .unwrap_or_default()
    }
}
