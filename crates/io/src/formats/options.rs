//! What a user says about files, in place of what would be detected.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::common::{Result, plan_err};
use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};

use super::cells::number::DecimalMark;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct ReadOptions {
    pub delimiter: Option<u8>,
    /// The inner `None` turns quoting off.
    pub quote: Option<Option<u8>>,
    pub escape: Option<u8>,
    pub header: Option<bool>,
    /// The lines above the table.
    pub skip: Option<usize>,
    pub names: Vec<String>,
    /// A scan has these in its schema.
    #[serde(skip)]
    pub types: Vec<(String, DataType)>,
    pub all_text: bool,
    /// These are NULL in every column.
    pub nulls: Vec<String>,
    pub mark: Option<DecimalMark>,
    pub day_first: Option<bool>,
    pub date_formats: Vec<String>,
    pub keeps_spaces: bool,
    pub keeps_empty_rows: Option<bool>,
    pub pads_rows: bool,
    pub skips_bad_rows: bool,
    /// The rows that decide the types, if not all do.
    pub sample_rows: Option<u64>,
    #[serde(with = "super::portable::encoding")]
    pub encoding: Option<&'static Encoding>,
    /// A scan has it with each file.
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
