//! What a user says about files, in place of what would be detected.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::common::{Result, plan_err};
use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};

use super::cells::number::DecimalMark;

/// The options of `read_csv` and `read_json`. What is absent or empty is detected.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct ReadOptions {
    /// The byte between fields.
    pub delimiter: Option<u8>,
    /// The byte around a field. The inner `None` turns quoting off.
    pub quote: Option<Option<u8>>,
    /// The byte before a quote within quotes, if that is not doubled.
    pub escape: Option<u8>,
    /// The byte that starts a line which is no row. The inner `None` says that there are no such lines.
    pub comment: Option<Option<u8>>,
    /// Whether the first row names the columns.
    pub header: Option<bool>,
    /// The lines above the table.
    pub skip: Option<usize>,
    /// Names for the first columns, in place of the header's.
    pub names: Vec<String>,
    /// Types for columns, by name in any letter case. They are not serialised, since a scan has them in its schema.
    #[serde(skip)]
    pub types: Vec<(String, DataType)>,
    /// Whether every column that is not in `types` is text.
    pub all_text: bool,
    /// These are NULL in every column.
    pub nulls: Vec<String>,
    /// What stands before a number's fraction.
    pub mark: Option<DecimalMark>,
    /// Whether a date's day comes before its month.
    pub day_first: Option<bool>,
    /// Formats in chrono's syntax, which are tried before the usual spellings.
    pub date_formats: Vec<String>,
    /// Whether spaces around a field without quotes are part of it.
    pub keeps_spaces: bool,
    /// Whether a row without values is a row of NULLs. If absent, such rows are left out with a warning.
    pub keeps_empty_rows: Option<bool>,
    /// Whether a short row is filled with NULLs.
    pub pads_rows: bool,
    /// Whether a row with the wrong number of fields is left out, instead of an error.
    pub skips_bad_rows: bool,
    /// The rows that decide the types, if not all do.
    pub sample_rows: Option<u64>,
    /// The character encoding, if it is not UTF-8 and has no byte order mark.
    #[serde(with = "super::portable::encoding")]
    pub encoding: Option<&'static Encoding>,
    /// The codec, whatever the files' names say. It is not serialised, since a scan has it with each file.
    #[serde(skip)]
    pub compression: Option<CompressionTypeVariant>,
}

impl ReadOptions {
    /// The type that was given for a column.
    pub(super) fn type_of(&self, column: &str) -> Option<DataType> {
        let mut types = self.types.iter();
        let given = types.find(|(name, _)| name.to_lowercase() == column.to_lowercase());
        (given.map(|(_, ty)| ty.clone())).or(self.all_text.then_some(DataType::Utf8View))
    }

    /// Refuses a type for a column that is not among `columns`.
    pub(super) fn check_types<'a>(&self, columns: impl Iterator<Item = &'a String>) -> Result<()> {
        let columns: Vec<String> = columns.map(|name| name.to_lowercase()).collect();
        let mut names = self.types.iter().map(|(name, _)| name);
        match names.find(|name| !columns.contains(&name.to_lowercase())) {
            Some(name) => plan_err!(
                "types names {name}, but the columns are {}",
                columns.join(", ")
            ),
            None => Ok(()),
        }
    }
}
