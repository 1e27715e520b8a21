//! The columns that are in scope, and the rules by which a name matches one.

use std::collections::HashMap;
use std::rc::Rc;

use datafusion::arrow::datatypes::{DataType, Fields};
use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{Ident, TableAlias};
use manylane_common::join;

use super::nodes::spelling;

/// A column that a name can stand for.
#[derive(Clone)]
pub(super) struct BoundColumn {
    pub name: String,
    /// The name in lower case.
    pub folded: String,
    /// Those of a struct.
    pub members: Option<Fields>,
}

pub(super) type BoundColumns = Rc<[BoundColumn]>;

/// The tables of one `FROM`, each with its name.
pub(super) type Scope = Vec<(String, BoundColumns)>;

pub(super) fn column(name: String, ty: Option<&DataType>) -> BoundColumn {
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

pub(super) fn columns_of(fields: &Fields) -> BoundColumns {
    fields
        .iter()
        .map(|field| column(field.name().clone(), Some(field.data_type())))
        .collect()
}

/// The one of `columns` that `name` means. `name` is made to spell it exactly.
pub(super) fn find<'a>(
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
pub(super) fn check_case_conflicts(
    left: &[BoundColumn],
    right: &[BoundColumn],
    operation: &str,
) -> Result<()> {
    let spellings: HashMap<_, _> = left.iter().map(|own| (&own.folded, &own.name)).collect();
    let conflict = |own: &BoundColumn| {
        let other = spellings.get(&own.folded)?;
        let is_apart = left.iter().all(|known| known.name != own.name);
        is_apart.then(|| [other, &own.name].map(|name| Ident::with_quote('"', name)))
    };
    match right.iter().find_map(conflict) {
        Some([left, right]) => plan_err!(
            "{operation} needs one spelling, and has {left} and {right}; select {right} AS {left}"
        ),
        None => Ok(()),
    }
}

/// Refuses a name without quotes that two tables have in different spellings.
pub(super) fn check_owner(name: &Ident, scope: &[(String, BoundColumns)]) -> Result<()> {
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

pub(super) fn all(scope: &[(String, BoundColumns)]) -> impl Iterator<Item = &BoundColumn> {
    scope.iter().flat_map(|(_, columns)| columns.iter())
}

pub(super) fn renamed(columns: BoundColumns, alias: Option<&TableAlias>) -> BoundColumns {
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
