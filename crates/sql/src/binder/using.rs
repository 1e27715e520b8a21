//! Rewrites `JOIN ... USING` and `NATURAL JOIN` with `ON`, and gives each of their keys its one column.
//!
//! DataFusion takes a key from either side, even where an outer join has made that side NULL, and refuses it in
//! `WHERE`.

use datafusion::common::{Result, not_impl_err, plan_err};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, ExcludeSelectItem, Expr, Ident, JoinConstraint, JoinOperator, ObjectName,
    ReplaceSelectElement, ReplaceSelectItem, SelectItem, SelectItemQualifiedWildcardKind,
    TableAlias, TableFactor, TableWithJoins, WildcardAdditionalOptions,
};

use super::columns::{BoundColumn, BoundColumns};
use super::nodes::{constraint, last_part, spelling};
use super::wildcard::dropped;
use crate::syntax::ast;
use crate::syntax::ast::call;

/// The tables that a `FROM` shows, with the keys that they share. It is empty if no join goes by names.
#[derive(Clone, Default)]
pub(super) struct UsingJoins {
    tables: Vec<JoinedTable>,
    keys: Vec<UsingKey>,
}

#[derive(Clone)]
struct JoinedTable {
    name: ObjectName,
    columns: BoundColumns,
}

#[derive(Clone)]
struct UsingKey {
    name: String,
    value: Expr,
    /// The tables that have it. `*` shows it among the columns of the first.
    owners: Vec<ObjectName>,
}

impl JoinedTable {
    fn has(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column.name == name)
    }
}

fn quoted(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

fn qualified(table: &ObjectName, column: &str) -> Expr {
    let parts = table.0.iter().filter_map(|part| part.as_ident().cloned());
    Expr::CompoundIdentifier(parts.chain([quoted(column)]).collect())
}

fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    let [left, right] = [left, right].map(Box::new);
    Expr::BinaryOp { left, op, right }
}

/// Whether `tables` have a join that goes by names and passes `test`.
fn has_join(tables: &mut TableWithJoins, test: fn(&JoinOperator) -> bool) -> bool {
    let is_within = |factor: &mut TableFactor| match factor {
        TableFactor::NestedJoin {
            table_with_joins, ..
        } => has_join(table_with_joins, test),
        _ => false,
    };
    is_within(&mut tables.relation)
        || tables.joins.iter_mut().any(|join| {
            let on = constraint(&mut join.join_operator);
            let is_by_names =
                matches!(on, Some(JoinConstraint::Using(_) | JoinConstraint::Natural));
            is_by_names && test(&join.join_operator) || is_within(&mut join.relation)
        })
}

fn keeps_right(operator: &JoinOperator) -> bool {
    use JoinOperator as J;
    matches!(operator, J::Right(_) | J::RightOuter(_) | J::FullOuter(_))
}

/// By DataFusion, which takes no table's name in `EXCLUDE`.
fn is_refused(options: &WildcardAdditionalOptions) -> bool {
    match &options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => name.0.len() > 1,
        Some(ExcludeSelectItem::Multiple(names)) => names.iter().any(|name| name.0.len() > 1),
        None => false,
    }
}

impl UsingJoins {
    /// `columns` are those of each table of `from`, in order.
    pub fn new(
        from: &mut [TableWithJoins],
        columns: impl Iterator<Item = BoundColumns>,
    ) -> Result<Self> {
        let (mut all, mut columns) = (Self::default(), columns.enumerate());
        if from.iter_mut().any(|tables| has_join(tables, |_| true)) {
            for tables in from {
                all.append(Self::of_joins(tables, &mut columns)?);
            }
        }
        let names = || all.tables.iter().map(|table| &table.name);
        let parts = |name: &ObjectName| -> Vec<_> {
            name.0
                .iter()
                .map(|part| part.as_ident().map(spelling))
                .collect()
        };
        // DataFusion would take a column of the shorter name from the other table.
        for long in names().filter(|name| name.0.len() > 1) {
            let is_end =
                |short: &&ObjectName| *short != long && parts(long).ends_with(&parts(short));
            if let Some(short) = names().find(is_end) {
                return plan_err!("{short} could be {long}; give one of them an alias");
            }
        }
        Ok(all)
    }

    fn append(&mut self, other: Self) {
        self.tables.extend(other.tables);
        self.keys.extend(other.keys);
    }

    fn of_joins(
        tables: &mut TableWithJoins,
        columns: &mut impl Iterator<Item = (usize, BoundColumns)>,
    ) -> Result<Self> {
        let mut left = Self::of_factor(&mut tables.relation, columns)?;
        for join in &mut tables.joins {
            let right = Self::of_factor(&mut join.relation, columns)?;
            left = left.join(right, &mut join.join_operator)?;
        }
        Ok(left)
    }

    /// One without a name is given one.
    fn of_factor(
        factor: &mut TableFactor,
        columns: &mut impl Iterator<Item = (usize, BoundColumns)>,
    ) -> Result<Self> {
        let (own, alias) = match factor {
            TableFactor::NestedJoin {
                table_with_joins,
                alias,
            } => {
                let Some(TableAlias { name, .. }) = alias else {
                    return Self::of_joins(table_with_joins, columns);
                };
                if has_join(table_with_joins, keeps_right) {
                    return not_impl_err!(
                        "{name} stands for a RIGHT or FULL join by names; write (SELECT * FROM ...) AS {name}"
                    );
                }
                (None, alias)
            }
            TableFactor::Table {
                name, alias, args, ..
            } => (args.is_none().then(|| name.clone()), alias),
            TableFactor::Derived { alias, .. }
            | TableFactor::UNNEST { alias, .. }
            | TableFactor::Function { alias, .. } => (None, alias),
            other => return not_impl_err!("{other} cannot be joined"),
        };
        let (place, columns) = columns.next().unwrap_or_default();
        let name = own.filter(|_| alias.is_none()).unwrap_or_else(|| {
            let made = || ast::alias(quoted(&format!("table {}", place + 1)));
            alias.get_or_insert_with(made).name.clone().into()
        });
        Ok(Self {
            tables: vec![JoinedTable { name, columns }],
            keys: Vec::new(),
        })
    }

    fn join(mut self, mut right: Self, operator: &mut JoinOperator) -> Result<Self> {
        use JoinOperator as J;
        let names = match constraint(operator) {
            Some(JoinConstraint::Using(names)) => {
                if let Some(name) = names.iter().find(|name| name.0.len() > 1) {
                    return plan_err!("USING takes columns without their tables, unlike {name}");
                }
                let names = names.iter_mut().filter_map(last_part);
                names.map(|name| spelling(name)).collect()
            }
            Some(JoinConstraint::Natural) => self.shared(&right),
            _ => Vec::new(),
        };
        let (mut equalities, mut keys) = (Vec::new(), Vec::new());
        for name in names {
            let (ours, theirs) = (self.key(&name)?, right.key(&name)?);
            let [a, b] = [&ours, &theirs].map(|key| key.value.clone());
            equalities.push(binary(a, BinaryOperator::Eq, b));
            keys.push(UsingKey {
                value: match operator {
                    J::FullOuter(_) => call("coalesce", [ours.value, theirs.value]),
                    J::Right(_) | J::RightOuter(_) => theirs.value,
                    _ => ours.value,
                },
                owners: [ours.owners, theirs.owners].concat(),
                name,
            });
        }
        let all = equalities.into_iter();
        let all = all.reduce(|all, next| binary(all, BinaryOperator::And, next));
        if let Some((on, all)) = constraint(operator).zip(all) {
            *on = JoinConstraint::On(all);
        }
        match operator {
            J::LeftSemi(_) | J::LeftAnti(_) => {}
            J::RightSemi(_) | J::RightAnti(_) => self = right,
            _ => {
                for side in [&mut self, &mut right] {
                    (side.keys).retain(|old| keys.iter().all(|new| new.name != old.name));
                }
                self.append(right);
                self.keys.extend(keys);
            }
        }
        Ok(self)
    }

    fn columns(&self) -> impl Iterator<Item = &BoundColumn> {
        self.tables.iter().flat_map(|table| table.columns.iter())
    }

    /// The names that both have.
    fn shared(&self, right: &Self) -> Vec<String> {
        let mut names: Vec<String> = Vec::new();
        for BoundColumn { name, .. } in right.columns() {
            if self.tables.iter().any(|table| table.has(name)) && !names.contains(name) {
                names.push(name.clone());
            }
        }
        names
    }

    /// The one column that has `name`, as a key.
    fn key(&self, name: &str) -> Result<UsingKey> {
        let merged = self.keys.iter().find(|key| key.name == name);
        let is_apart =
            |table: &&JoinedTable| merged.is_none_or(|key| !key.owners.contains(&table.name));
        let mut owners = self.tables.iter().filter(|table| table.has(name));
        let first = match merged {
            Some(key) => &key.owners[0],
            // If none is known to have it, DataFusion finds it or says that it is missing.
            None => &owners.next().unwrap_or(&self.tables[0]).name,
        };
        if let Some(JoinedTable { name: other, .. }) = owners.find(is_apart) {
            return plan_err!(
                "{name} could be {first}.{name} or {other}.{name}; write the one that you mean"
            );
        }
        Ok(UsingKey {
            name: name.to_owned(),
            value: merged.map_or_else(|| qualified(first, name), |key| key.value.clone()),
            owners: merged.map_or_else(|| vec![first.clone()], |key| key.owners.clone()),
        })
    }

    /// What `name` stands for, if it is a key.
    pub fn value(&self, name: &str) -> Result<Option<Expr>> {
        let is_key = self.keys.iter().any(|key| key.name == name);
        is_key.then(|| Ok(self.key(name)?.value)).transpose()
    }

    pub fn forget(&mut self, hidden: &[BoundColumn]) {
        (self.keys).retain(|key| hidden.iter().all(|column| column.name != key.name));
    }

    /// `item`, or if it is `*` one for each table, so that each key comes once.
    pub fn expand(&self, item: SelectItem) -> Vec<SelectItem> {
        let mut options = match item {
            SelectItem::Wildcard(options) if !self.keys.is_empty() && !is_refused(&options) => {
                options
            }
            other => return vec![other],
        };
        let dropped = dropped(&mut options).into_iter();
        let dropped: Vec<String> = dropped.map(|name| spelling(name)).collect();
        let of_table = |(place, table): (usize, &JoinedTable)| {
            let is_unknown = |name: &str| self.tables.iter().all(|table| !table.has(name));
            let is_own = |name: &&String| table.has(name) || place == 0 && is_unknown(name);
            let mut hidden: Vec<&String> = dropped.iter().filter(is_own).collect();
            let mut items: Vec<_> = (options.opt_replace.iter())
                .flat_map(|replace| replace.items.clone())
                .collect();
            for key in &self.keys {
                if key.owners[1..].contains(&table.name) && !hidden.contains(&&key.name) {
                    hidden.push(&key.name);
                } else if key.owners[0] == table.name
                    && key.value != qualified(&table.name, &key.name)
                {
                    items.push(Box::new(ReplaceSelectElement {
                        expr: key.value.clone(),
                        column_name: quoted(&key.name),
                        as_keyword: true,
                    }));
                }
            }
            let hidden: Vec<_> = hidden.into_iter().map(|name| quoted(name).into()).collect();
            let options = WildcardAdditionalOptions {
                opt_exclude: (!hidden.is_empty()).then_some(ExcludeSelectItem::Multiple(hidden)),
                opt_except: None,
                opt_replace: (!items.is_empty()).then_some(ReplaceSelectItem { items }),
                ..options.clone()
            };
            let name = SelectItemQualifiedWildcardKind::ObjectName(table.name.clone());
            SelectItem::QualifiedWildcard(name, options)
        };
        self.tables.iter().enumerate().map(of_table).collect()
    }
}
