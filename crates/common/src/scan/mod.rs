//! What a scan of files needs if its files are damaged, or change under it.
//!
//! | Module | Job |
//! |---|---|
//! | `damage` | The errors for a damaged file, also where a decoder panics |
//! | `file_rows` | A part of a Parquet file |
//! | `guarded` | One of DataFusion's readers, whose failures name their file |
//! | `version` | Whether a file is still the one that was listed |

mod damage;
mod file_rows;
mod guarded;
mod version;

pub use damage::{cannot_read, contain, contain_future, damaged, is_corruption};
pub use file_rows::FileRows;
pub use guarded::{
    DiskFiles, FileName, GuardedSource, ReadAt, file_scan, name_error, parquet_source, set_source,
    unguarded,
};
pub use version::{changed, check_version};
