//! Lets a name without quotes match a column in any letter case.
//!
//! DataFusion takes it in lower case. So each is looked up here first, from the innermost query outwards, and put
//! in quotes if the column that it means is spelled otherwise. A column that is all in lower case comes first.
//! Knowing the columns, it also spells out the joins that go by names, in [`using`].

mod using;

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::rc::Rc;

use datafusion::arrow::datatypes::{DataType, Fields, SchemaRef};
use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::sql::parser;
use datafusion::sql::parser::{CopyToSource, CopyToStatement};
use datafusion::sql::sqlparser::ast::{
    AssignmentTarget, ExcludeSelectItem, Expr, FromTable, FunctionArg, FunctionArgExpr, Ident,
    JoinConstraint, JoinOperator, ObjectName, ObjectNamePart, OrderByKind, Query, Select,
    SelectItem, SelectItemQualifiedWildcardKind, SetExpr, SetQuantifier, Statement, TableAlias,
    TableFactor, TableObject, TableWithJoins, VisitMut, VisitorMut, WildcardAdditionalOptions,
};
use manylane_common::join;

use crate::syntax::vector_tables::{NEAREST, SIDE_PREFIXES};
use using::Joined;

#[derive(Clone)]
struct BoundColumn {
    name: String,
    folded: String,
    /// Those of a struct.
    members: Option<Fields>,
}

type BoundColumns = Rc<[BoundColumn]>;

/// The tables of one `FROM`, each with its name.
type Scope = Vec<(String, BoundColumns)>;

struct Binder<'a> {
    tables: &'a HashMap<ObjectName, SchemaRef>,
    ctes: Scope,
    scopes: Vec<Scope>,
    /// The aliases that each of those has been given to use.
    aliases: Vec<Vec<BoundColumn>>,
    /// And the keys that its tables share.
    joined: Vec<Joined>,
}

/// `tables` has the columns of those that `statement` names.
pub fn bind(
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
        parser::Statement::Explain(explain) => bind(&mut explain.statement, tables),
        parser::Statement::CopyTo(CopyToStatement {
            source: CopyToSource::Query(query),
            ..
        }) => binder.query(query).map(drop),
        parser::Statement::Statement(statement) => binder.statement(statement),
        _ => Ok(()),
    }
}

/// As DataFusion takes it.
fn spelling(name: &Ident) -> String {
    match name.quote_style {
        Some(_) => name.value.clone(),
        None => name.value.to_ascii_lowercase(),
    }
}

fn column(name: String, ty: Option<&DataType>) -> BoundColumn {
    let members = match ty {
        Some(DataType::Struct(fields)) => Some(fields.clone()),
        _ => None,
    };
    BoundColumn {
        folded: name.to_lowercase(),
        name,
        members,
    }
}

fn columns_of(fields: &Fields) -> BoundColumns {
    fields
        .iter()
        .map(|field| column(field.name().clone(), Some(field.data_type())))
        .collect()
}

fn last_part(name: &mut ObjectName) -> Option<&mut Ident> {
    match name.0.last_mut()? {
        ObjectNamePart::Identifier(name) => Some(name),
        ObjectNamePart::Function(_) => None,
    }
}

/// The one of `columns` that `name` means. `name` is made to spell it exactly.
fn find<'a>(
    name: &mut Ident,
    columns: impl Iterator<Item = &'a BoundColumn>,
) -> Result<Option<BoundColumn>> {
    let (exact, folded) = (spelling(name), name.value.to_lowercase());
    let alike: Vec<&BoundColumn> = columns.filter(|column| column.folded == folded).collect();
    match (
        alike.iter().find(|column| column.name == exact),
        alike.first(),
    ) {
        (Some(&found), _) => Ok(Some(found.clone())),
        (_, Some(&first)) if name.quote_style.is_none() => {
            if alike.iter().any(|other| other.name != first.name) {
                let names = alike
                    .iter()
                    .map(|column| Ident::with_quote('"', &column.name));
                return plan_err!(
                    "{name} could be {}; write the one that you mean",
                    join(names, " or ")
                );
            }
            (name.value, name.quote_style) = (first.name.clone(), Some('"'));
            Ok(Some(first.clone()))
        }
        _ => Ok(None),
    }
}

/// Refuses to match columns by name if two differ only in letter case. DataFusion would keep them apart.
fn check_twins(left: &[BoundColumn], right: &[BoundColumn], operation: &str) -> Result<()> {
    let spellings: HashMap<_, _> = left.iter().map(|own| (&own.folded, &own.name)).collect();
    let twin = |own: &BoundColumn| {
        let other = spellings.get(&own.folded)?;
        let is_apart = left.iter().all(|known| known.name != own.name);
        is_apart.then(|| [other, &own.name].map(|name| Ident::with_quote('"', name)))
    };
    match right.iter().find_map(twin) {
        Some([left, right]) => plan_err!(
            "{operation} needs one spelling, and has {left} and {right}; select {right} AS {left}"
        ),
        None => Ok(()),
    }
}

/// Refuses a name without quotes that two tables have in different spellings.
fn check_owner(name: &Ident, scope: &[(String, BoundColumns)]) -> Result<()> {
    let folded = name.value.to_lowercase();
    let mut owners = scope.iter().filter_map(|(table, columns)| {
        Some((
            table,
            &columns.iter().find(|own| own.folded == folded)?.name,
        ))
    });
    let first = owners.next().filter(|_| name.quote_style.is_none());
    match first.and_then(|first| Some((first.0, owners.find(|other| other.1 != first.1)?.0))) {
        Some((a, b)) => {
            plan_err!("{name} could be {a}.{name} or {b}.{name}; write the one that you mean")
        }
        None => Ok(()),
    }
}

fn all(scope: &[(String, BoundColumns)]) -> impl Iterator<Item = &BoundColumn> {
    scope.iter().flat_map(|(_, columns)| columns.iter())
}

fn renamed(columns: BoundColumns, alias: Option<&TableAlias>) -> BoundColumns {
    let Some(alias) = alias.filter(|alias| !alias.columns.is_empty()) else {
        return columns;
    };
    let given = alias
        .columns
        .iter()
        .map(|given| column(spelling(&given.name), None));
    given
        .chain(columns.iter().skip(alias.columns.len()).cloned())
        .collect()
}

fn constraint(operator: &mut JoinOperator) -> Option<&mut JoinConstraint> {
    use JoinOperator as J;
    match operator {
        J::Join(on)
        | J::Inner(on)
        | J::Left(on)
        | J::LeftOuter(on)
        | J::Right(on)
        | J::RightOuter(on)
        | J::FullOuter(on)
        | J::Semi(on)
        | J::LeftSemi(on)
        | J::RightSemi(on)
        | J::Anti(on)
        | J::LeftAnti(on)
        | J::RightAnti(on) => Some(on),
        _ => None,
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

    fn table(&self, name: &ObjectName) -> BoundColumns {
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
                match &mut key.expr {
                    Expr::Identifier(name)
                        if let Some(_) = find(&mut name.clone(), columns.iter())? =>
                    {
                        find(name, columns.iter())?;
                    }
                    expr => self.exprs(expr)?,
                }
            }
        }
        self.ctes.truncate(ctes);
        self.leave(scopes);
        Ok(columns)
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
                        check_twins(&columns, &own, "BY NAME")?;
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

    /// Starts a scope with the tables of `from`.
    fn enter(&mut self, from: &mut [TableWithJoins]) -> Result<()> {
        self.scopes.push(Vec::new());
        self.aliases.push(Vec::new());
        self.joined.push(Joined::default());
        from.iter_mut().try_for_each(|tables| self.joins(tables))?;
        let columns = self.scope().iter().map(|(_, columns)| columns.clone());
        let joined = Joined::new(from, columns)?;
        *self.joined.last_mut().expect("a scope has been entered") = joined;
        Ok(())
    }

    fn scope(&mut self) -> &mut Scope {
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
                    check_twins(&left, &right, "NATURAL JOIN")?;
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
            } if name.to_string() == NEAREST => {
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
        self.exprs(select)?;
        let place = self.joined.len() - 1;
        let joined = &mut self.joined[place];
        let items = items.into_iter().flat_map(|item| joined.expand(item));
        (select.from, select.projection) = (from, items.collect());
        // From here on an alias comes before a column.
        joined.forget(&self.aliases[place]);
        self.exprs(&mut late.0)?;
        self.exprs(&mut late.1)?;
        (select.having, select.qualify) = late;
        Ok(columns.into())
    }

    /// What `name` stands for, if it is the key of a join by names.
    fn key(&self, name: &mut Ident) -> Result<Option<Expr>> {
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
    fn path(&self, names: &mut [Ident]) -> Result<Option<BoundColumn>> {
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
    fn exprs(&mut self, node: &mut impl VisitMut) -> Result<()> {
        node.visit(&mut Within {
            binder: self,
            depth: 0,
        })
        .break_value()
        .map_or(Ok(()), Err)
    }
}

/// The names in `EXCLUDE` and `EXCEPT`.
fn dropped(options: &mut WildcardAdditionalOptions) -> Vec<&mut Ident> {
    let mut dropped: Vec<&mut Ident> = match &mut options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => last_part(name).into_iter().collect(),
        Some(ExcludeSelectItem::Multiple(names)) => {
            names.iter_mut().filter_map(last_part).collect()
        }
        None => Vec::new(),
    };
    if let Some(except) = &mut options.opt_except {
        dropped.extend(
            std::iter::once(&mut except.first_element).chain(&mut except.additional_elements),
        );
    }
    dropped
}

fn wildcard(
    tables: &[(String, BoundColumns)],
    options: &mut WildcardAdditionalOptions,
) -> Result<Vec<BoundColumn>> {
    let mut columns: Vec<BoundColumn> = all(tables).cloned().collect();
    for name in dropped(options) {
        if let Some(found) = find(name, all(tables))? {
            columns.retain(|column| column.name != found.name);
        }
    }
    for item in options
        .opt_replace
        .iter_mut()
        .flat_map(|replace| &mut replace.items)
    {
        // DataFusion takes this name as it is written.
        if let Some(found) = find(&mut item.column_name, all(tables))? {
            item.column_name.value = found.name;
        }
    }
    Ok(columns)
}

/// A visit cannot pass over a subquery, so this notes how deep within one it is.
struct Within<'a, 'b> {
    binder: &'a mut Binder<'b>,
    depth: usize,
}

impl VisitorMut for Within<'_, '_> {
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
