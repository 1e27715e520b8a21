//! The text of one value: what type it has, and how it goes into an array.
//!
//! | Module | Job |
//! |---|---|
//! | `observed` | Type inference, from one cell at a time |
//! | `column` | Builds an array from cells |
//! | `number`, `datetime` | The general parsers, for all the spellings that people use |
//! | `digits` | Whether a `DOUBLE` or a `DECIMAL` keeps a number's digits |
//! | `lookalike` | Amounts and dates that stay text unless the user says more |
//! | `plain` | Fast paths for the spellings that programs write |

pub(crate) mod column;
mod datetime;
pub(crate) mod digits;
pub(crate) mod lookalike;
pub(crate) mod number;
pub(crate) mod observed;
mod plain;

/// These stand for NULL in a column that is not text.
#[inline]
fn is_null_word(cell: &str) -> bool {
    let words = ["NA", "NULL", "N/A", "#N/A", "<NA>", "\\N", "None"];
    cell.len() <= 4 && words.iter().any(|word| word.eq_ignore_ascii_case(cell))
}

/// PostgreSQL writes `t` and `f`.
fn boolean(cell: &str) -> Option<bool> {
    let is_true = cell == "t" || cell.eq_ignore_ascii_case("true");
    (is_true || cell == "f" || cell.eq_ignore_ascii_case("false")).then_some(is_true)
}
