//! Reads and writes CSV, JSON, Parquet and Arrow files.
//!
//! CSV and JSON have readers of manylane's own, since DataFusion's take types from the first rows and know one
//! spelling of a number. A text file is read twice. Schema inference looks at every row, so that a column's type holds
//! all its values and a bad row stops a statement before that has any effect. What it observes only ever adds up, so
//! chunks and files merge in any order. The scan then decodes only the columns that the query wants.
//!
//! | Module | Job |
//! |---|---|
//! | `options` | What the user gives in place of detection |
//! | `input`, `chunks` | A file's bytes, and its text in chunks of whole rows |
//! | `cells` | Numbers, dates and booleans as people write them |
//! | `csv`, `json`, `parquet`, `ipc` | The formats |
//! | `stated_types` | The types that a file cannot have |
//! | `converting_sink` | The types that Parquet and Arrow are written in |
//! | `unite` | One schema for files whose columns differ |
//! | `source`, `portable` | The scan, and the same for another process |

pub(crate) mod cells;
mod chunks;
pub(crate) mod converting_sink;
pub(crate) mod csv;
pub(crate) mod input;
pub(crate) mod ipc;
pub(crate) mod json;
pub(crate) mod options;
pub(crate) mod parquet;
pub(crate) mod portable;
pub(crate) mod source;
mod stated_types;
pub(crate) mod unite;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::common::stats::Precision;
use datafusion::common::{Result, exec_err, plan_err};
use manylane_common::types::sql_type;
use serde::{Deserialize, Serialize};

use csv::CsvSchema;
use input::InputFile;
use json::JsonSchema;
use options::ReadOptions;

const MAX_ROW_BYTES: usize = 32 << 20;
const MAX_COLUMNS: usize = 10_000;

/// A format that manylane reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum FileKind {
    /// Delimited text, with any separator.
    Csv,
    /// Objects, one after another or in one array.
    Json,
    /// Apache Parquet.
    Parquet,
    /// Arrow's IPC file or stream format.
    Arrow,
}

impl FileKind {
    /// The kind that an extension stands for, in any letter case.
    pub(crate) fn of(extension: &str) -> Option<Self> {
        Some(match &*extension.to_ascii_lowercase() {
            "csv" | "tsv" | "tab" | "psv" | "txt" => Self::Csv,
            "json" | "jsonl" | "ndjson" => Self::Json,
            "parquet" | "parq" | "pq" => Self::Parquet,
            "arrow" | "arrows" | "feather" | "ipc" => Self::Arrow,
            _ => return None,
        })
    }

    /// Its name in DataFusion's registry of formats.
    pub fn name(self) -> &'static str {
        match self {
            Self::Csv => "csv",
            Self::Json => "json",
            Self::Parquet => "parquet",
            Self::Arrow => "arrow",
        }
    }

    /// Whether its schema must be inferred from its rows.
    pub fn is_text(self) -> bool {
        matches!(self, Self::Csv | Self::Json)
    }
}

/// What a file's name says of its contents.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PathFormat<'a> {
    /// The name without its folders, its extension or that of its compression.
    pub stem: &'a str,
    /// The extension before the compression's, as `csv` in `a.csv.gz`.
    pub extension: &'a str,
    /// Absent if the extension is unknown.
    pub kind: Option<FileKind>,
    /// The codec that the whole file is compressed with.
    pub compression: Option<CompressionTypeVariant>,
}

impl<'a> PathFormat<'a> {
    /// Reads the last part of `path`. The file need not exist.
    pub fn of(path: &'a str) -> Self {
        let name = path.rsplit('/').next().unwrap_or(path);
        let split = |name: &'a str| name.rsplit_once('.').unwrap_or((name, ""));
        let compression = split(name)
            .1
            .parse()
            .ok()
            .filter(CompressionTypeVariant::is_compressed);
        let (stem, extension) = split(if compression.is_some() {
            split(name).0
        } else {
            name
        });
        let kind = FileKind::of(extension);
        Self {
            stem,
            extension,
            kind,
            // Some writers name a Parquet file after the compression of its pages.
            compression: compression.filter(|_| kind.is_none_or(FileKind::is_text)),
        }
    }

    /// Such a file is read as CSV, but among others it may well be a note.
    pub(crate) fn is_txt(self) -> bool {
        self.extension.eq_ignore_ascii_case("txt")
    }
}

/// How far schema inference has come.
#[derive(Debug, Default)]
pub struct InferenceProgress {
    /// The rows seen so far.
    pub rows: AtomicU64,
    /// The bytes read so far, before decompression.
    pub len_bytes: AtomicU64,
    /// The size of all files that need inference.
    pub total_bytes: AtomicU64,
}

impl InferenceProgress {
    /// Starts the counts again, for a new statement.
    pub fn reset(&self) {
        for count in [&self.rows, &self.len_bytes, &self.total_bytes] {
            count.store(0, Ordering::Relaxed);
        }
    }

    fn add_rows(&self, rows: u64) {
        self.rows.fetch_add(rows, Ordering::Relaxed);
    }
}

/// What is known of a file before it is scanned.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum InferredSchema {
    Csv(CsvSchema),
    Json(JsonSchema),
    Typed(#[serde(skip, default = "portable::no_columns")] SchemaRef),
    /// Text without rows or columns.
    Empty,
}

impl InferredSchema {
    /// For any kind but Parquet.
    pub(crate) async fn of(kind: FileKind, input: &InputFile) -> Result<Self> {
        Ok(match kind {
            FileKind::Csv => CsvSchema::of(input).await?.map_or(Self::Empty, Self::Csv),
            FileKind::Json => JsonSchema::of(input).await?.map_or(Self::Empty, Self::Json),
            _ => Self::Typed(ipc::schema(&input.pinned()).await?),
        })
    }

    pub(crate) fn rows(&self) -> Precision<usize> {
        match self {
            Self::Csv(inferred) if inferred.is_whole => Precision::Exact(inferred.rows() as usize),
            Self::Json(inferred) if inferred.is_whole => Precision::Exact(inferred.rows as usize),
            Self::Empty => Precision::Exact(0),
            _ => Precision::Absent,
        }
    }

    fn of_csv(files: &[(InputFile, Arc<Self>)]) -> Vec<&CsvSchema> {
        let schemas = files.iter().filter_map(|(_, inferred)| match &**inferred {
            Self::Csv(inferred) => Some(inferred),
            _ => None,
        });
        schemas.collect()
    }

    /// The columns of `files`, which are of one kind.
    pub(crate) fn unite(
        files: &[(InputFile, Arc<Self>)],
        options: &ReadOptions,
    ) -> Result<SchemaRef> {
        let (csv, mut json, mut typed) = (Self::of_csv(files), Vec::new(), Vec::new());
        for (input, inferred) in files {
            match &**inferred {
                Self::Json(inferred) => json.push(inferred),
                Self::Typed(schema) => typed.push((&*input.name, schema.clone())),
                _ => {}
            }
        }
        let schema = match () {
            () if !csv.is_empty() => Arc::new(CsvSchema::unite(&csv, options)?),
            () if !json.is_empty() => Arc::new(JsonSchema::unite(&json, options)?),
            () => unite::schemas(&typed)?,
        };
        match schema.fields().len() {
            0 => plan_err!("it is empty, so it has no columns"),
            count if count > MAX_COLUMNS => {
                plan_err!("it has more than the limit of {MAX_COLUMNS} columns")
            }
            _ => Ok(schema),
        }
    }
}

/// The start of a user's text, for a message.
fn excerpt(text: &str) -> String {
    let start = &text[..text.floor_char_boundary(40)];
    let escape = |next: char| match next.is_control() {
        true => next.escape_default().to_string(),
        false => next.to_string(),
    };
    let dots = if start.len() < text.len() { "..." } else { "" };
    format!("'{}{dots}'", start.chars().map(escape).collect::<String>())
}

fn type_mismatch<T>(line: u64, column: &str, cell: &str, ty: &DataType) -> Result<T> {
    exec_err!(
        "line {line}, column {column}: {} is no {}; read_csv has types for a column's type, nullstr \
         for words that mean NULL, and decimal_separator, day_first and dateformat for spellings",
        excerpt(cell),
        sql_type(ty)
    )
}
