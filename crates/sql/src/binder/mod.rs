//! Lets a name without quotes match a column in any letter case.
//!
//! DataFusion takes it in lower case. So each is looked up here first, from the innermost query outwards, and put
//! in quotes if the column that it means is spelled otherwise. A column that is all in lower case comes first.
//!
//! This module walks statements and queries.
//!
//! | Module | Job |
//! |---|---|
//! | `from`, `expr`, `wildcard` | Bind a `FROM` clause, an expression and `*` |
//! | `using` | Rewrites `USING` and `NATURAL` joins with `ON` |
//! | `sort_keys` | The keys that stand for a result |
//! | `columns` | The columns in scope, and how a name matches one |
//! | `nodes` | Reads names from the syntax tree |

mod columns;
mod expr;
mod from;
mod nodes;
mod sort_keys;
mod using;
mod wildcard;

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::sql::parser;
use datafusion::sql::parser::{CopyToSource, CopyToStatement};
use datafusion::sql::sqlparser::ast::{
    AssignmentTarget, Distinct, Expr, FromTable, GroupByExpr, Ident, ObjectName, OrderByKind,
    Query, Select, SelectItem, SelectItemQualifiedWildcardKind, SetExpr, SetQuantifier, Statement,
    TableObject, visit_expressions_mut,
};

use columns::{BoundColumn, BoundColumns, Scope, all, check_case_conflicts, column, find, renamed};
use nodes::{last_part, spelling};
use sort_keys::{spell_distinct_places, spell_place, strip_parentheses};
use using::UsingJoins;
use wildcard::wildcard;

struct Binder<'a> {
    tables: &'a HashMap<ObjectName, SchemaRef>,
    ctes: Scope,
    /// One for each enclosing query, the innermost last.
    scopes: Vec<Scope>,
    /// For each scope, the aliases of its `SELECT` list.
    aliases: Vec<Vec<BoundColumn>>,
    /// For each scope, the keys that its tables share.
    joined: Vec<UsingJoins>,
}

/// Rewrites each name in `statement` to the exact spelling of its column, and each join by names with `ON`.
/// `tables` has the columns of the tables that it names.
pub fn bind_names(
    statement: &mut parser::Statement,
    tables: &HashMap<ObjectName, SchemaRef>,
) -> Result<()> {
    let mut binder = Binder {
        tables,
        ctes: Vec::new(),
        scopes: Vec::new(),
        aliases: Vec::new(),
        joined: Vec::new(),
    };
    match statement {
        parser::Statement::Explain(explain) => bind_names(&mut explain.statement, tables),
        parser::Statement::CopyTo(CopyToStatement {
            source: CopyToSource::Query(query),
            ..
        }) => binder.query(query).map(drop),
        parser::Statement::Statement(statement) => binder.statement(statement),
        _ => Ok(()),
    }
}

impl Binder<'_> {
    fn statement(&mut self, statement: &mut Statement) -> Result<()> {
        match statement {
            Statement::Insert(insert) => {
                if let TableObject::TableName(name) = &insert.table {
                    let columns = self.table(name);
                    for name in insert.columns.iter_mut().filter_map(last_part) {
                        find(name, columns.iter())?;
                    }
                }
            }
            Statement::Update(update) => {
                self.enter(std::slice::from_mut(&mut update.table))?;
                for assignment in &mut update.assignments {
                    if let AssignmentTarget::ColumnName(name) = &mut assignment.target {
                        last_part(name)
                            .map(|name| find(name, all(&self.scopes[0])))
                            .transpose()?;
                    }
                }
            }
            Statement::Delete(delete) => {
                let (FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from)) =
                    &mut delete.from;
                self.enter(from)?;
            }
            _ => {}
        }
        self.exprs(statement)
    }

    /// Returns the columns of the result, as far as they have plain names.
    fn query(&mut self, query: &mut Query) -> Result<BoundColumns> {
        let (ctes, scopes) = (self.ctes.len(), self.scopes.len());
        if let Some(with) = &mut query.with {
            for cte in &mut with.cte_tables {
                let name = spelling(&cte.alias.name);
                if with.recursive
                    && let SetExpr::SetOperation { left, .. } = &mut *cte.query.body
                {
                    let columns = renamed(self.body(left)?, Some(&cte.alias));
                    self.leave(scopes);
                    self.ctes.push((name.clone(), columns));
                }
                let columns = renamed(self.query(&mut cte.query)?, Some(&cte.alias));
                self.ctes.push((name, columns));
            }
        }
        let columns = self.body(&mut query.body)?;
        if let Some(OrderByKind::Expressions(keys)) =
            query.order_by.as_mut().map(|order| &mut order.kind)
        {
            for key in keys {
                strip_parentheses(&mut key.expr);
                match &mut key.expr {
                    Expr::Identifier(name)
                        if let Some(_) = find(&mut name.clone(), columns.iter())? =>
                    {
                        find(name, columns.iter())?;
                        if scopes > 0
                            && let SetExpr::Select(select) = &mut *query.body
                        {
                            self.qualify_result(&mut key.expr, select);
                        }
                    }
                    expr => self.exprs(expr)?,
                }
                if let SetExpr::Select(select) = &*query.body
                    && matches!(select.distinct, Some(Distinct::On(_)))
                {
                    spell_place(&mut key.expr, &select.projection);
                }
            }
        }
        self.ctes.truncate(ctes);
        self.leave(scopes);
        Ok(columns)
    }

    /// Gives a sort key that names a result the table of that result. If another table has such a column too,
    /// DataFusion would look for it in the outer query.
    fn qualify_result(&mut self, key: &mut Expr, select: &mut Select) {
        let Expr::Identifier(name) = &*key else {
            return;
        };
        let wanted = spelling(name);
        let has_column = |columns: &BoundColumns| columns.iter().any(|own| own.name == wanted);
        let owners = self
            .scope()
            .iter()
            .filter(|(_, columns)| has_column(columns));
        let owners: Vec<_> = owners.map(|(table, _)| table).collect();
        let is_wanted = |name: Option<&Ident>| name.is_some_and(|name| spelling(name) == wanted);
        let source = select.projection.iter().find_map(|item| match item {
            SelectItem::UnnamedExpr(expr @ Expr::CompoundIdentifier(path))
                if is_wanted(path.last()) =>
            {
                Some(Some(expr.clone()))
            }
            SelectItem::ExprWithAlias { expr, alias } if is_wanted(Some(alias)) => Some(
                matches!(expr, Expr::CompoundIdentifier(path) if is_wanted(path.last()))
                    .then(|| expr.clone()),
            ),
            SelectItem::QualifiedWildcard(
                SelectItemQualifiedWildcardKind::ObjectName(table),
                options,
            ) if *options == Default::default()
                && let Some(table) = table.0.last()?.as_ident()
                && owners.contains(&&spelling(table)) =>
            {
                Some(Some(Expr::CompoundIdentifier(vec![
                    table.clone(),
                    name.clone(),
                ])))
            }
            _ => None,
        });
        let Some(source) = source.flatten().filter(|_| owners.len() > 1) else {
            return;
        };
        if let Some(Distinct::On(on)) = &mut select.distinct {
            (on.iter_mut().filter(|own| *own == key)).for_each(|own| *own = source.clone());
        }
        *key = source;
    }

    fn leave(&mut self, scopes: usize) {
        self.scopes.truncate(scopes);
        self.aliases.truncate(scopes);
        self.joined.truncate(scopes);
    }

    /// The scope of a `SELECT` stays, for the `ORDER BY`.
    fn body(&mut self, body: &mut SetExpr) -> Result<BoundColumns> {
        match body {
            SetExpr::Select(select) => self.select(select),
            SetExpr::Query(query) => self.query(query),
            SetExpr::SetOperation {
                left,
                right,
                set_quantifier,
                ..
            } => {
                use SetQuantifier as Q;
                let (scopes, mut columns) = (self.scopes.len(), Vec::<BoundColumn>::new());
                for (place, side) in [left, right].into_iter().enumerate() {
                    let mut own = self.body(side)?;
                    if matches!(set_quantifier, Q::ByName | Q::AllByName | Q::DistinctByName) {
                        check_case_conflicts(&columns, &own, "BY NAME")?;
                    } else if place > 0 {
                        own = BoundColumns::default();
                    }
                    let is_new =
                        |own: &&BoundColumn| columns.iter().all(|known| known.folded != own.folded);
                    columns.extend(own.iter().filter(is_new).cloned().collect::<Vec<_>>());
                    self.leave(scopes);
                }
                Ok(columns.into())
            }
            other => self.exprs(other).map(|()| BoundColumns::default()),
        }
    }

    fn select(&mut self, select: &mut Select) -> Result<BoundColumns> {
        let mut from = std::mem::take(&mut select.from);
        self.enter(&mut from)?;
        let (mut items, mut columns, mut aliases) = (
            std::mem::take(&mut select.projection),
            Vec::new(),
            Vec::new(),
        );
        for item in &mut items {
            while let SelectItem::UnnamedExpr(Expr::Nested(inner)) = item {
                *item = SelectItem::UnnamedExpr((**inner).clone());
            }
            if let SelectItem::UnnamedExpr(Expr::Identifier(name)) = item
                && let Some(expr) = self.key(name)?
            {
                let alias = name.clone();
                columns.push(column(spelling(&alias), None));
                *item = match expr {
                    Expr::CompoundIdentifier(_) => SelectItem::UnnamedExpr(expr),
                    _ => SelectItem::ExprWithAlias { expr, alias },
                };
                continue;
            }
            self.exprs(item)?;
            match item {
                SelectItem::UnnamedExpr(Expr::Identifier(name)) => {
                    columns.extend(
                        self.path(std::slice::from_mut(name))?
                            .or(Some(column(spelling(name), None))),
                    );
                }
                SelectItem::UnnamedExpr(Expr::CompoundIdentifier(names)) => {
                    columns.extend(self.path(names)?)
                }
                SelectItem::UnnamedExpr(expr) => columns.push(column(expr.to_string(), None)),
                SelectItem::ExprWithAlias { expr, alias } => {
                    let source = match expr {
                        Expr::Identifier(name) => self.path(std::slice::from_mut(name))?,
                        Expr::CompoundIdentifier(names) => self.path(names)?,
                        _ => None,
                    };
                    let members = source.and_then(|source| source.members);
                    aliases.push(BoundColumn {
                        members,
                        ..column(spelling(alias), None)
                    });
                    columns.extend(aliases.last().cloned());
                }
                SelectItem::Wildcard(options) => columns.extend(wildcard(self.scope(), options)?),
                SelectItem::QualifiedWildcard(
                    SelectItemQualifiedWildcardKind::ObjectName(name),
                    options,
                ) => {
                    let name = last_part(name).map(|name| spelling(name));
                    let table = self
                        .scope()
                        .iter()
                        .find(|(known, _)| Some(known) == name.as_ref());
                    columns.extend(wildcard(table.map_or(&[], std::slice::from_ref), options)?);
                }
                _ => {}
            }
        }
        *self.aliases.last_mut().expect("a scope has been entered") = aliases;
        let mut late = (select.having.take(), select.qualify.take());
        let mut hidden = self.aliases[self.aliases.len() - 1].clone();
        if let GroupByExpr::Expressions(keys, _) = &select.group_by {
            let is_key = |alias: &BoundColumn| {
                let is_alias = |key: &Expr| matches!(key, Expr::Identifier(name) if spelling(name) == alias.name);
                keys.iter().any(is_alias)
            };
            hidden.retain(|alias| !is_key(alias));
        }
        let mut distinct = select.distinct.take();
        self.exprs(select)?;
        if let Some(Distinct::On(keys)) = &mut distinct {
            for key in keys {
                strip_parentheses(key);
                // As in `ORDER BY`, a name alone is an alias before it is a key of a join.
                let aliases = self.aliases[self.aliases.len() - 1].iter();
                if let Expr::Identifier(name) = key
                    && find(&mut name.clone(), aliases)?.is_some()
                {
                    self.path(std::slice::from_mut(name))?;
                } else {
                    self.exprs(key)?;
                }
            }
        }
        select.distinct = distinct;
        // What an aggregate reads is a column, whatever the aliases are.
        let bound = visit_expressions_mut(&mut late.0, |part| match part {
            Expr::Function(_) => self
                .exprs(part)
                .map_or_else(ControlFlow::Break, ControlFlow::Continue),
            _ => ControlFlow::Continue(()),
        });
        bound.break_value().map_or(Ok(()), Err)?;
        let place = self.joined.len() - 1;
        let joined = &mut self.joined[place];
        let items = items.into_iter().flat_map(|item| joined.expand(item));
        (select.from, select.projection) = (from, items.collect());
        spell_distinct_places(select)?;
        // In these two an alias comes before a column, unless that is a key of the groups.
        let all_keys = joined.clone();
        joined.forget(&hidden);
        self.exprs(&mut late.0)?;
        self.exprs(&mut late.1)?;
        (select.having, select.qualify) = late;
        self.joined[place] = all_keys;
        Ok(columns.into())
    }
}
