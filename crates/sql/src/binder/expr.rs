//! Binds the names within expressions, from the innermost scope outwards.

use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result};
use datafusion::sql::sqlparser::ast::{Expr, Ident, Query, VisitMut, VisitorMut};

use super::Binder;
use super::columns::{BoundColumn, all, check_owner, columns_of, find};
use super::nodes::spelling;

impl Binder<'_> {
    /// What `name` stands for, if it is the key of a join by names.
    pub(super) fn key(&self, name: &mut Ident) -> Result<Option<Expr>> {
        self.path(std::slice::from_mut(name))?;
        let name = spelling(name);
        for (place, joined) in self.joined.iter().enumerate().rev() {
            let mut columns = all(&self.scopes[place]).chain(&self.aliases[place]);
            let value = joined.value(&name)?;
            if value.is_some() || columns.any(|column| column.name == name) {
                return Ok(value);
            }
        }
        Ok(None)
    }

    /// The column, or the member of one, that `names` mean.
    pub(super) fn path(&self, names: &mut [Ident]) -> Result<Option<BoundColumn>> {
        for (scope, aliases) in self.scopes.iter().zip(&self.aliases).rev() {
            let qualified = (1..names.len()).find_map(|place| {
                let table = scope
                    .iter()
                    .find(|(known, _)| *known == spelling(&names[place - 1]))?;
                Some((place, &table.1))
            });
            let is_alias = |alias: &BoundColumn| alias.name == spelling(&names[0]);
            if qualified.is_none() && !aliases.iter().any(is_alias) {
                check_owner(&names[0], scope)?;
            }
            let (place, mut found) = match qualified {
                Some((place, columns)) => (place, find(&mut names[place], columns.iter())?),
                None => match find(&mut names[0], all(scope))? {
                    None => (0, find(&mut names[0], aliases.iter())?),
                    found => (0, found),
                },
            };
            if found.is_none() && qualified.is_none() {
                continue;
            }
            for name in &mut names[place + 1..] {
                let members = found.and_then(|found| found.members).unwrap_or_default();
                found = find(name, columns_of(&members).iter())?;
            }
            return Ok(found);
        }
        Ok(None)
    }

    /// Binds the names and the subqueries within `node`.
    pub(super) fn exprs(&mut self, node: &mut impl VisitMut) -> Result<()> {
        node.visit(&mut NameVisitor {
            binder: self,
            depth: 0,
        })
        .break_value()
        .map_or(Ok(()), Err)
    }
}

/// A visit cannot skip a subquery, so this counts how deep within one it is.
struct NameVisitor<'a, 'b> {
    binder: &'a mut Binder<'b>,
    depth: usize,
}

impl VisitorMut for NameVisitor<'_, '_> {
    type Break = DataFusionError;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Self::Break> {
        self.depth += 1;
        match (self.depth == 1).then(|| self.binder.query(query)) {
            Some(Err(error)) => ControlFlow::Break(error),
            _ => ControlFlow::Continue(()),
        }
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Self::Break> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        let bound = match expr {
            _ if self.depth > 0 => Ok(None),
            Expr::Identifier(name) => self.binder.key(name),
            Expr::CompoundIdentifier(names) => self.binder.path(names).map(|_| None),
            _ => Ok(None),
        };
        match bound {
            Ok(Some(value)) => *expr = value,
            Ok(None) => {}
            Err(error) => return ControlFlow::Break(error),
        }
        ControlFlow::Continue(())
    }
}
