//! The columns that `*` stands for, after `EXCLUDE`, `EXCEPT` and `REPLACE`.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{ExcludeSelectItem, Ident, WildcardAdditionalOptions};

use super::columns::{BoundColumn, BoundColumns, all, find};
use super::nodes::last_part;

/// The names in `EXCLUDE` and `EXCEPT`.
pub(super) fn dropped(options: &mut WildcardAdditionalOptions) -> Vec<&mut Ident> {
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

pub(super) fn wildcard(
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
