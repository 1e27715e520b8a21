//! Where a file's bytes come from.
//!
//! | Module | Job |
//! |---|---|
//! | `local` | The disk |
//! | `pinned` | Reads a file as it was when it was listed |
//! | `temp_folder`, `staged_file` | The hidden folders that a statement writes to, and the files in them |
//! | `spill` | The files that operators spill to |
//! | `confined` | The part of the disk that a connection may use |
//! | `remote` | S3 and web servers |

pub(crate) mod confined;
pub(crate) mod local;
pub(crate) mod pinned;
pub(crate) mod remote;
pub(crate) mod spill;
mod staged_file;
pub(crate) mod temp_folder;

use std::path::Path;

use datafusion::common::{Result, plan_datafusion_err};
use datafusion::datasource::listing::ListingTableUrl;
use url::Url;

/// The URL of `path`, in which no character is a wildcard.
pub fn literal_url(path: &Path, is_folder: bool) -> Result<ListingTableUrl> {
    let path = std::path::absolute(path)?;
    let url = match is_folder {
        true => Url::from_directory_path(&path),
        false => Url::from_file_path(&path),
    };
    ListingTableUrl::parse(url.map_err(|()| plan_datafusion_err!("{path:?} has no URL"))?)
}
