//! The text of one value: what type it has, and its place in an array.

pub(crate) mod column;
mod datetime;
pub(crate) mod number;
pub(crate) mod observed;
mod plain;

/// These stand for NULL in a column that is not text.
#[inline]
fn is_null_word(cell: &str) -> bool {
    let words = ["NA", "NULL", "N/A", "#N/A", "<NA>", "\\N", "None"];
    cell.len() <= 4 && words.iter().any(|word| word.eq_ignore_ascii_case(cell))
}

fn truth(cell: &str) -> Option<bool> {
    let is_true = cell.eq_ignore_ascii_case("true");
    (is_true || cell.eq_ignore_ascii_case("false")).then_some(is_true)
}
