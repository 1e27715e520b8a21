//! What `read_csv` and its like ask for.

use crate::formats::FileKind;
use crate::formats::options::ReadOptions;

/// The files to read as one table, and how to read them.
#[derive(Clone, Debug, Default)]
pub struct ReadRequest {
    /// Files, folders and globs.
    pub paths: Vec<String>,
    /// The format. If absent, the files' names tell it.
    pub kind: Option<FileKind>,
    /// What the user gave in place of detection.
    pub options: ReadOptions,
    /// Whether a column gives each row's file.
    pub has_filename: bool,
    /// Whether Parquet's byte arrays without a type are text. If absent, DataFusion's setting decides.
    pub binary_as_string: Option<bool>,
    /// The unit of Parquet's INT96 timestamps, as `ns` or `us`.
    pub int96_unit: Option<String>,
}

impl ReadRequest {
    /// A request for one file, folder or glob, with everything detected.
    pub fn of_path(path: &str) -> Self {
        Self {
            paths: vec![path.to_owned()],
            ..Self::default()
        }
    }
}
