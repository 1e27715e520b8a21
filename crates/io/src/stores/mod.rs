//! Where a file's bytes come from.
//!
//! | Module | Job |
//! |---|---|
//! | `local` | The disk |
//! | `staging_folder` | The hidden folder on the disk that a `COPY` writes to |
//! | `confined` | The part of the disk that a connection may use |
//! | `remote` | S3 and web servers |
//! | `spool` | Local copies of pipes, and of downloads that allow no ranges |

pub(crate) mod confined;
pub(crate) mod local;
pub(crate) mod remote;
pub(crate) mod spool;
pub(crate) mod staging_folder;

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
