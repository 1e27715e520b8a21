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

use datafusion::arrow::datatypes::DataType;
use manylane_common::datetime::NANOS_PER_SECOND;

/// The same text for all spellings of one value of the type `ty`, such as `01` and `1.0` of a number.
pub(crate) fn normal_form(cell: String, ty: &DataType) -> String {
    let mut plain = String::new();
    let normal = match ty {
        DataType::Boolean => boolean(&cell).map(|value| value.to_string()),
        _ if ty.is_numeric() => (number::read(&cell, number::DecimalMark::Point, &mut plain))
            .and_then(|_| digits::Decimal::of(&plain))
            .map(|number| number.normal_form()),
        _ if ty.is_temporal() => datetime::read_datetime(&cell).and_then(|time| {
            Some(format!(
                "{} {}",
                time.ticks(None, 1)?,
                time.nanos.unwrap_or(0) % NANOS_PER_SECOND
            ))
        }),
        _ => None,
    };
    normal.unwrap_or(cell)
}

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
