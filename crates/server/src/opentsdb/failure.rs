//! An error as OpenTSDB reports it.

use manylane::Cause;
use manylane_tsdb::Error;
use serde_json::json;

pub(super) type Result<T> = std::result::Result<T, ApiFailure>;

#[derive(Clone, Debug)]
pub(super) struct ApiFailure {
    /// The status of HTTP.
    pub code: u16,
    pub message: String,
    pub details: Option<String>,
}

impl ApiFailure {
    pub fn new(code: u16, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            details: None,
        }
    }

    pub fn bad(message: impl Into<String>) -> Self {
        Self::new(400, message)
    }

    pub fn with_details(self, details: impl ToString) -> Self {
        Self {
            details: Some(details.to_string()),
            ..self
        }
    }

    pub fn json(details: impl ToString) -> Self {
        Self::bad("Unable to parse the given JSON").with_details(details)
    }

    pub fn body(&self) -> String {
        let mut error = json!({"code": self.code, "message": self.message});
        if let Some(details) = &self.details {
            error["details"] = json!(details);
        }
        json!({"error": error}).to_string()
    }
}

impl From<Error> for ApiFailure {
    /// A collector keeps its points and tries again only after a status from 500 on.
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::Invalid(_) | Error::Unknown(..) => 400,
            Error::Limit(_) => 413,
            Error::Engine(error) if Cause::of(error) == Cause::Memory => 413,
            Error::Storage(_) => 503,
            Error::Engine(_) => 500,
        };
        Self::new(code, error.to_string())
    }
}

impl From<tokio::task::JoinError> for ApiFailure {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::new(500, error.to_string())
    }
}
