//! Turns an error into a message for the person who wrote the statement, and classifies it.

use std::error::Error;
use std::sync::Arc;

use datafusion::arrow::error::ArrowError;
use datafusion::common::{DataFusionError, SchemaError};
use datafusion::sql::sqlparser::parser::ParserError;
use manylane_common::names::unknown_column;
use manylane_common::scan::is_corruption;
use manylane_io::AccessError;
use manylane_kernel::DeviceError;
use object_store::Error as StoreError;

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

/// What an error is about, for a caller that handles some apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The statement's text: its syntax, names or types.
    Sql,
    /// An option or a setting.
    Option,
    /// A file that cannot be found, read or written, or whose contents are bad.
    File,
    /// A value that a query meets, as in a division by zero.
    Data,
    /// A GPU or its driver.
    Device,
    /// A limit on memory.
    Memory,
    /// A file, a URL or a setting that a connection's [`Access`](crate::Access) does not allow.
    Forbidden,
    /// A change by a connection that is read-only.
    ReadOnly,
}

impl Cause {
    /// Classifies `error` by its root cause.
    pub fn of(error: &DataFusionError) -> Self {
        use DataFusionError as E;
        let names_file = |cause: &(dyn Error + 'static)| {
            let cause = cause
                .downcast_ref()
                .or_else(|| cause.downcast_ref::<Arc<E>>().map(Arc::as_ref));
            let starts = ["cannot read '", "cannot write '"];
            matches!(cause, Some(E::Context(context, _)) if starts.iter().any(|start| context.starts_with(start)))
        };
        let mut causes = std::iter::successors(Some(error as &dyn Error), |&cause| cause.source());
        match error.find_root() {
            _ if let Some(AccessError::ReadOnly) = refusal(error) => Self::ReadOnly,
            _ if refusal(error).is_some() => Self::Forbidden,
            E::ResourcesExhausted(_) => Self::Memory,
            E::External(cause) if cause.is::<DeviceError>() => Self::Device,
            _ if causes.any(names_file) => Self::File,
            E::ObjectStore(_) | E::IoError(_) | E::ParquetError(_) => Self::File,
            E::SQL(..) | E::Plan(_) | E::SchemaError(..) | E::NotImplemented(_) => Self::Sql,
            E::Configuration(_) => Self::Option,
            _ => Self::Data,
        }
    }
}

fn refusal(error: &DataFusionError) -> Option<&AccessError> {
    std::iter::successors(Some(error as &dyn Error), |&cause| cause.source())
        .find_map(|cause| cause.downcast_ref())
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
            ArrowError::IoError(_, cause) if is_corruption(cause) => damaged(cause),
            ArrowError::IoError(_, cause) => cause.to_string(),
            other => other.to_string(),
        },
        E::ParquetError(cause) => damaged(cause),
        E::Plan(text) if text.starts_with("table '") && text.ends_with("' not found") => format!(
            "{}; SHOW TABLES lists the tables, and a file's name goes in single quotes",
            text.replace("datafusion.public.", "")
        ),
        E::Plan(text)
            if let Some((_, cause)) =
                text.split_once("user-defined coercion failed with: Error during planning: ") =>
        {
            cause
                .split(". No function matches")
                .next()
                .unwrap_or(cause)
                .to_owned()
        }
        // DataFusion calls these two faults of its own, and asks for a bug report.
        E::Plan(text) if let Some(start) = text.find("No function matches") => {
            text[start..].to_owned()
        }
        E::Plan(text) | E::Execution(text) | E::Configuration(text) => text.clone(),
        E::ResourcesExhausted(text) => format!("out of memory: {text}"),
        E::SchemaError(cause, _) => match &**cause {
            SchemaError::FieldNotFound {
                field,
                valid_fields,
            } => unknown_column(field, valid_fields),
            other => other.to_string(),
        },
        E::ObjectStore(_) if let Some(refusal) = refusal(error) => refusal.to_string(),
        E::ObjectStore(cause) => match &**cause {
            StoreError::PermissionDenied { .. } | StoreError::Unauthenticated { .. } => format!(
                "{cause}; credentials come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or from ~/.aws"
            ),
            _ => cause.to_string(),
        },
        E::IoError(cause) if is_corruption(cause) => damaged(cause),
        E::IoError(cause) => cause.to_string(),
        other => other.strip_backtrace(),
    }
}

fn damaged(cause: impl std::fmt::Display) -> String {
    format!("{cause}; the file may be cut short or damaged, so copy or write it again")
}

/// Whether `context` only names the analyser's or optimiser's rule that met the error.
fn is_internal_stage(context: &str) -> bool {
    context.starts_with("Optimizer rule") || !context.contains(' ')
}
