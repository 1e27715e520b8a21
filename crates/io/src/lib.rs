//! Reads and writes files. It knows nothing of kernels or devices.
//!
//! | Module | Job |
//! |---|---|
//! | `access` | The files and URLs that a server's client may use |
//! | `stores` | Where a file's bytes come from |
//! | `formats` | Schema inference, readers and writers, and the checks of Parquet |
//! | `folders` | Which files of a folder are not its rows |
//! | `files` | Files, folders and globs as tables |
//! | `registered`, `external` | DataFusion's formats and external tables, with this crate's checks, listing and staging |
//! | `copy` | `COPY ... TO`, whose output appears whole or not at all |
//!
//! [`FileCatalog`] is the way in for reading, and [`CopyJob`] for writing.
//!
//! This crate is a layer of `manylane`, whose users should use only that one.

mod access;
mod copy;
mod external;
mod files;
mod folders;
mod formats;
mod home;
mod registered;
mod stores;
#[cfg(test)]
mod tests;

pub use access::{Access, AccessError};
pub use copy::CopyJob;
pub use copy::parquet::takes_encoded;
pub use copy::parts::{PartWriter, Parts};
pub use external::listing_table;
pub use files::FileCatalog;
pub use files::request::ReadRequest;
pub use files::table::shared_bytes;
pub use formats::cells::number::DecimalMark;
pub use formats::csv::write::CsvWriter;
pub use formats::json::write::json_lines;
pub use formats::options::ReadOptions;
pub use formats::portable::PortableScan;
pub use formats::{FileKind, InferenceProgress, PathFormat};
pub use registered::register_formats;
pub use stores::confined::{CONFINED_SCHEME, ConfinedStore};
pub use stores::literal_url;
pub use stores::remote::StoreRegistry;
pub use stores::spill::disk_manager;
pub use stores::temp_folder::remove_temp_folders;
