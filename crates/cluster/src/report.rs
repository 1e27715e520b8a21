//! What a task tells the client, whether it succeeds or fails.
//!
//! Ballista has no field for either. A report travels as the name of a metric, and an error within the text that
//! Ballista makes of it.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use datafusion::common::DataFusionError;
use datafusion::physical_plan::metrics::{Count, Metric, MetricValue, MetricsSet};
use manylane::Cause;
use serde::{Deserialize, Serialize};

/// What one task has done.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct TaskReport {
    pub stage: usize,
    /// Its host and port.
    pub executor: String,
    /// The rows that each device took.
    pub rows: BTreeMap<String, u64>,
    pub written_rows: u64,
    pub written_bytes: u64,
    pub warnings: Vec<String>,
    /// Under `EXPLAIN ANALYZE`, its plan and its `not fused:` lines.
    pub plan: String,
    pub reasons: Vec<String>,
}

impl TaskReport {
    /// As a metric of the task's first partition, it is replaced if that is computed again.
    pub fn to_metrics(&self) -> MetricsSet {
        let value = MetricValue::Count {
            name: serde_json::to_string(self).unwrap_or_default().into(),
            count: Count::new(),
        };
        let mut metrics = MetricsSet::new();
        metrics.push(Metric::new(value, Some(0)).into());
        metrics
    }

    pub fn all_in(metrics: &MetricsSet) -> impl Iterator<Item = Self> {
        (metrics.iter()).filter_map(|metric| serde_json::from_str(metric.value().name()).ok())
    }
}

/// Why a statement has failed, as its user is to hear it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RemoteError {
    /// The name of a [`Cause`], or [`RemoteError::CLUSTER`].
    pub cause: String,
    pub message: String,
}

const MARK: &str = "<manylane:";

impl RemoteError {
    const CLUSTER: &str = "Cluster";

    pub fn of(error: &DataFusionError) -> Self {
        let message = manylane::message(error);
        let cause = match error.find_root() {
            DataFusionError::External(root)
                if let Some(Self { cause, .. }) = root.downcast_ref() =>
            {
                cause.clone()
            }
            _ => format!("{:?}", Cause::of(error)),
        };
        Self { cause, message }
    }

    /// An error of the cluster itself, and not of the statement.
    pub fn of_cluster(message: impl Into<String>) -> DataFusionError {
        Self {
            cause: Self::CLUSTER.to_owned(),
            message: message.into(),
        }
        .into()
    }

    /// `error` with a [`RemoteError`] encoded in its text. Its root stays, since that tells Ballista whether to try again.
    pub fn wrap(error: DataFusionError, executor: &str) -> DataFusionError {
        if error.to_string().contains(MARK) {
            return error;
        }
        let mut remote = Self::of(&error);
        if Cause::of(&error) != Cause::Data {
            remote.message = format!("on the executor {executor}: {}", remote.message);
        }
        if matches!(error.find_root(), DataFusionError::ObjectStore(cause) if matches!(**cause, object_store::Error::NotFound { .. }))
        {
            remote.message += "; every machine must have the files under the same path";
        }
        let text = BASE64_STANDARD.encode(serde_json::to_vec(&remote).unwrap_or_default());
        error.context(format!("{MARK}{text}>"))
    }

    /// The error of a job that Ballista says has failed with `text`.
    pub fn unwrap(text: &str) -> DataFusionError {
        let remote = || {
            let (encoded, _) = text.split_once(MARK)?.1.split_once('>')?;
            serde_json::from_slice::<Self>(&BASE64_STANDARD.decode(encoded).ok()?).ok()
        };
        remote().map_or_else(
            || Self::of_cluster(format!("the cluster has given up: {text}")),
            Self::into,
        )
    }
}

impl From<RemoteError> for DataFusionError {
    fn from(remote: RemoteError) -> Self {
        Self::External(Box::new(remote))
    }
}

impl fmt::Display for RemoteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for RemoteError {}
