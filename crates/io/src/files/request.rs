//! What `read_csv` and its like ask for.

use crate::formats::FileKind;
use crate::formats::options::ReadOptions;

#[derive(Clone, Debug, Default)]
pub struct ReadRequest {
    /// Files, folders and globs.
    pub paths: Vec<String>,
    /// Otherwise the files' names tell it.
    pub kind: Option<FileKind>,
    pub options: ReadOptions,
    /// Whether a column gives each row's file.
    pub has_filename: bool,
}

impl ReadRequest {
    pub fn of_path(path: &str) -> Self {
        Self {
            paths: vec![path.to_owned()],
            ..Self::default()
        }
    }
}
