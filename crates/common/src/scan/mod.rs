//! What a scan of files needs if its files are damaged, or change under it.
//!
//! | Module | Job |
//! |---|---|
//! | `damage` | The errors for a damaged file, also where a decoder panics |
//! | `guarded` | One of DataFusion's readers, whose failures name their file |
//! | `version` | Whether a file is still the one that was listed |

mod damage;
mod guarded;
mod version;

pub use damage::{cannot_read, contain, contain_future, damaged, is_corruption};
pub use guarded::{FileName, GuardedSource, file_scan, parquet_source, set_source, unguarded};
pub use version::{changed, check_version};
