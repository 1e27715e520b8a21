//! Stores time series in a folder, and answers OpenTSDB's queries on manylane's engine.
//!
//! A point is a series' id, a time, a float, and for an integer the few units by which that float is off. It goes to
//! the write-ahead log and to the *head*, which is in memory, in the order of arrival. A *seal* sorts the head by
//! metric, series and time into Parquet files, one for each day, and the newest files stay in memory too. Their
//! *blocks* of up to a million points are each a row group on the disk, and a segment that a GPU can keep. Replacing
//! the manifest commits the seal and retires its logs in one step.
//!
//! Queries never look for duplicates: no two rows of the files and the head have the same series and time. A point can
//! repeat another only if it lies within the times that its series already has. Such a *late* point is kept in a map,
//! and a scan leaves out the row that it replaces. The next seal removes that row for good.
//!
//! | Module | Job |
//! |---|---|
//! | `point` | Points, and the rules for names and values |
//! | `index`, `filter` | The series, and those that a query picks |
//! | `head`, `block` | Points in memory |
//! | `selection` | The series and times that a scan reads |
//! | `disk` | The folder: its log, its manifest and its Parquet files |
//! | `store` | Writing, recovery, seals, scans, and the tables `tsdb.points` and `tsdb.series` |
//! | `query` | Downsampling, rates and aggregation, as SQL on a scan |

mod block;
mod disk;
mod filter;
mod head;
mod index;
mod point;
mod query;
mod selection;
mod store;

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use datafusion::common::DataFusionError;

pub use filter::{FILTERS, Filter};
pub use index::Series;
pub use point::{Batch, MAX_TIME, Names, Value, tags_of};
pub use query::{Aggregator, Downsample, Fill, Group, Interval, Query, QueryContext, Rate, Unit};
pub use store::{Counts, Store};

/// How a [`Store`] keeps its points, and its limits.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where. It is made if it is not there.
    pub folder: PathBuf,
    /// The age at which points are dropped.
    pub retention: Option<Duration>,
    /// The most memory for sealed points.
    pub memory_bytes: usize,
    /// The number of recent points at which they are sealed.
    pub seal_points: usize,
    /// The most series.
    pub max_series: usize,
    /// The most tags of a point.
    pub max_tags: usize,
}

/// Why a write or a query failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The query makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// No point has ever had this name.
    #[error("No such name for '{0}': '{1}'")]
    Unknown(Names, String),
    /// The answer would be larger than is allowed.
    #[error("{0}")]
    Limit(String),
    /// The folder cannot be read or written.
    #[error("{0}")]
    Storage(String),
    /// The engine failed.
    #[error("{}", manylane::message(.0))]
    Engine(#[from] DataFusionError),
}

/// A result of this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Times are milliseconds since 1970.
const HOUR: i64 = 3_600_000;
const DAY: i64 = 24 * HOUR;

/// The time, in milliseconds since 1970.
pub fn now() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

/// Names the file in an error. `action` follows "cannot".
fn at<T, E: std::fmt::Display>(
    action: &str,
    path: &Path,
    result: std::result::Result<T, E>,
) -> Result<T> {
    result.map_err(|error| Error::Storage(format!("cannot {action} '{}': {error}", path.display())))
}

fn damaged(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::Storage(format!("'{}' is damaged: {why}", path.display()))
}

/// What these locks guard is still worth reading after a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
