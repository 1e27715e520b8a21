//! Words an error for the person who wrote the statement.

use std::io::{self, ErrorKind};

use datafusion::arrow::error::ArrowError;
use datafusion::common::DataFusionError;
use datafusion::sql::sqlparser::parser::ParserError;

/// The longest message. DataFusion may quote a whole expression, or list every column.
const MAX_CHARS: usize = 1000;

/// The cause of `error` in a sentence or two, without the layers that it passed through.
pub fn message(error: &DataFusionError) -> String {
    let text = describe(error);
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.trim_end().to_owned(),
    }
}

fn describe(error: &DataFusionError) -> String {
    use DataFusionError as E;
    match error {
        E::Context(stage, cause) if is_internal_stage(stage) => describe(cause),
        E::Context(context, cause) => format!("{context}: {}", describe(cause)),
        E::Diagnostic(_, cause) => describe(cause),
        E::Shared(cause) => describe(cause),
        E::Collection(causes) if !causes.is_empty() => describe(&causes[0]),
        E::External(cause) => cause
            .downcast_ref()
            .map_or_else(|| cause.to_string(), describe),
        E::SQL(cause, _) => match &**cause {
            ParserError::ParserError(text) | ParserError::TokenizerError(text) => {
                format!("syntax error: {text}")
            }
            other => other.to_string(),
        },
        E::ArrowError(cause, _) => match &**cause {
            ArrowError::ExternalError(cause) => cause
                .downcast_ref()
                .map_or_else(|| cause.to_string(), describe),
            ArrowError::ParquetError(cause) | ArrowError::IpcError(cause) => damaged(cause),
            ArrowError::IoError(_, cause) if is_damage(cause) => damaged(cause),
            other => other.to_string(),
        },
        E::ParquetError(cause) => damaged(cause),
        E::Plan(text) if text.starts_with("table '") && text.ends_with("' not found") => format!(
            "{}; SHOW TABLES lists the tables, and a file's name goes in single quotes",
            text.replace("datafusion.public.", "")
        ),
        // DataFusion calls these two faults of its own, and asks for a bug report.
        E::Plan(text) if let Some(start) = text.find("No function matches") => {
            text[start..].to_owned()
        }
        E::Internal(text) if text.starts_with("Failed to parse Arrow file") => {
            damaged("it is not a whole Arrow file")
        }
        E::Plan(text) | E::Execution(text) | E::Configuration(text) => text.clone(),
        E::ResourcesExhausted(text) => format!("out of memory: {text}"),
        E::SchemaError(cause, _) => cause.to_string(),
        E::IoError(cause) if is_damage(cause) => damaged(cause),
        E::IoError(cause) => cause.to_string(),
        other => other.strip_backtrace(),
    }
}

/// Whether `error` is how a decompressor or a decoder fails.
pub(super) fn is_damage(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::InvalidData
    )
}

fn damaged(cause: impl std::fmt::Display) -> String {
    format!("{cause}; the file may be cut short or damaged, so copy or write it again")
}

/// Whether `context` only names the analyser's or optimiser's rule that met the error.
fn is_internal_stage(context: &str) -> bool {
    context.starts_with("Optimizer rule") || !context.contains(' ')
}
