//! Finds columns by the names that users write, and tells paths from the names of tables.

use std::collections::HashSet;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::utils::quote_identifier;
use datafusion::common::{Column, Result, plan_err};

use crate::join;

/// The index of the column that an option names, exactly or else in any letter case. Otherwise, a message.
pub fn find_column(name: &str, columns: &[Column]) -> Result<usize, String> {
    let names = || columns.iter().map(|column| &column.name);
    let in_any_case = || names().position(|own| own.to_lowercase() == name.to_lowercase());
    let place = names().position(|own| own == name).or_else(in_any_case);
    place.ok_or_else(|| unknown_column(&Column::from_name(name), columns))
}

/// Says that `wanted` is not among `columns`, and which of them is most like it.
pub fn unknown_column(wanted: &Column, columns: &[Column]) -> String {
    let mut names: Vec<&String> = columns.iter().map(|column| &column.name).collect();
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(*name));
    let likeness = |name: &str| {
        strsim::normalized_damerau_levenshtein(&name.to_lowercase(), &wanted.name.to_lowercase())
    };
    let scored = columns
        .iter()
        .rev()
        .map(|column| (likeness(&column.name), column));
    let nearest = scored
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .filter(|(score, _)| *score >= 0.5);
    let advice = match nearest {
        Some((_, near)) if near.name == wanted.name => {
            format!("did you mean {}?", near.quoted_flat_name())
        }
        Some((_, near)) => format!("did you mean {}?", quote_identifier(&near.name)),
        None if names.is_empty() => "text goes in single quotes".to_owned(),
        None => format!("the columns are {}", join(names, ", ")),
    };
    format!("there is no column {}; {advice}", wanted.flat_name())
}

/// Whether `name` can stand for files. Any other is only ever a table's.
pub fn is_path(name: &str) -> bool {
    name.contains(['.', '/', '\\', '*'])
}

/// Refuses a schema in which two columns have one name.
pub fn check_names(schema: &Schema) -> Result<()> {
    let mut names = HashSet::new();
    match schema
        .fields()
        .iter()
        .find(|field| !names.insert(field.name()))
    {
        Some(field) => plan_err!("two columns are named {}; rename one with AS", field.name()),
        None => Ok(()),
    }
}
