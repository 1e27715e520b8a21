//! Errors, with the SQLSTATE that PostgreSQL has for their like.

use datafusion::common::DataFusionError;
use manylane::Cause;
use pgwire::error::{ErrorInfo, PgWireError};

pub(super) type Result<T> = std::result::Result<T, PgFailure>;

pub(super) const NOT_SUPPORTED: &str = "0A000";
pub(super) const PROTOCOL: &str = "08P01";
pub(super) const SYNTAX: &str = "42601";
pub(super) const CANCELLED: &str = "57014";
pub(super) const TOO_LARGE: &str = "54000";
pub(super) const BAD_VALUE: &str = "22023";
const GONE: &str = "08006";

/// For errors of a cause, what their message has and the code for that. The first that fits counts.
const CODES: [(Cause, &str, &str); 27] = [
    (Cause::Sql, "syntax error", SYNTAX),
    (Cause::Sql, "there is no column", "42703"),
    (Cause::Sql, "' not found", "42P01"),
    (Cause::Sql, "invalid function", "42883"),
    (Cause::Sql, "no function matches", "42883"),
    (Cause::Sql, "ambiguous", "42702"),
    (Cause::Sql, "the table", "42P07"),
    (Cause::Sql, "levels deep", "54001"),
    (Cause::Sql, "not implemented", NOT_SUPPORTED),
    (Cause::Sql, "", "42000"),
    (Cause::Data, "divide by zero", "22012"),
    (Cause::Data, "overflow", "22003"),
    (Cause::Data, "can't cast value", "22003"),
    (Cause::Data, "cannot cast", "22P02"),
    (Cause::Data, "error parsing", "22P02"),
    (Cause::Data, "non-nullable", "23502"),
    (Cause::Data, "already exists", "42P07"),
    (Cause::Data, "doesn't exist", "42P01"),
    (Cause::Data, "internal error", "XX000"),
    (Cause::Data, "", "22000"),
    (Cause::File, "no file matches", "58P01"),
    (Cause::File, "", "58030"),
    (Cause::Option, "", BAD_VALUE),
    (Cause::Memory, "", "53200"),
    (Cause::Forbidden, "", "42501"),
    (Cause::ReadOnly, "", "25006"),
    (Cause::Device, "", "58000"),
];

#[derive(Debug)]
pub(super) struct PgFailure {
    pub code: &'static str,
    pub message: String,
    pub detail: Option<&'static str>,
    /// Whether it ends the connection.
    pub is_fatal: bool,
}

impl PgFailure {
    pub(super) fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            detail: None,
            is_fatal: false,
        }
    }

    pub(super) fn fatal(code: &'static str, message: impl Into<String>) -> Self {
        Self {
            is_fatal: true,
            ..Self::new(code, message)
        }
    }

    pub(super) fn gone() -> Self {
        Self::fatal(GONE, "the client has gone")
    }

    pub(super) fn is_gone(&self) -> bool {
        self.code == GONE
    }

    pub(super) fn info(&self) -> ErrorInfo {
        let mut info = info(
            if self.is_fatal { "FATAL" } else { "ERROR" },
            self.code,
            &self.message,
        );
        info.detail = self.detail.map(str::to_owned);
        info
    }
}

pub(super) fn info(severity: &str, code: &str, message: &str) -> ErrorInfo {
    // A zero would end the field.
    let mut info = ErrorInfo::new(
        severity.to_owned(),
        code.to_owned(),
        message.replace('\0', "\\0"),
    );
    info.severity_nonlocalized = Some(severity.to_owned());
    info
}

impl From<DataFusionError> for PgFailure {
    fn from(error: DataFusionError) -> Self {
        let (cause, message) = (Cause::of(&error), manylane::message(&error));
        let lower = message.to_lowercase();
        let fits = |&&(own, part, code): &&(Cause, &str, &str)| {
            own == cause && lower.contains(part) && (code != "42P07" || lower.contains("exists"))
        };
        Self::new(
            CODES.iter().find(fits).map_or("XX000", |entry| entry.2),
            message,
        )
    }
}

impl From<std::io::Error> for PgFailure {
    fn from(_: std::io::Error) -> Self {
        Self::gone()
    }
}

impl From<PgWireError> for PgFailure {
    fn from(error: PgWireError) -> Self {
        match error {
            PgWireError::IoError(_) => Self::gone(),
            PgWireError::InvalidPassword(_) => {
                Self::fatal("28P01", "password authentication failed")
            }
            error => Self::fatal(PROTOCOL, error.to_string()),
        }
    }
}

/// Only a panic ends a task that is waited for.
impl From<tokio::task::JoinError> for PgFailure {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(
            "XX000",
            format!("the statement met a fault in manylane: {error}"),
        )
    }
}
