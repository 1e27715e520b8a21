//! What a folder says of the files in it. Not every file with a format's extension holds rows of the table.
//!
//! | Module | Job |
//! |---|---|
//! | `table_formats` | Refuses the folders of Delta Lake, Iceberg and Hudi |
//! | `journal` | The files of a `COPY` that has not finished, and those that it has replaced |

pub(crate) mod journal;
pub(crate) mod table_formats;

use std::collections::BTreeSet;

use datafusion::common::Result;
use object_store::path::Path;
use object_store::{Error, ListResult, ObjectMeta, ObjectStore};
use url::Url;

/// All that listings have shown, hidden names too.
#[derive(Debug, Default)]
pub(crate) struct Entries {
    pub files: Vec<ObjectMeta>,
    pub folders: Vec<Path>,
}

/// Whether a folder of this name may be a part of a table: `day=31`, or digits, as in Hudi's dates and Iceberg's hashes.
fn is_partition(name: &str) -> bool {
    name.contains('=') || name.len() <= 8 && name.bytes().all(|byte| byte.is_ascii_digit())
}

impl Entries {
    pub(crate) fn add(&mut self, listed: ListResult) {
        self.files.extend(listed.objects);
        self.folders.extend(listed.common_prefixes);
    }

    /// Adds what is in `folder`, unless that is closed to this user. Nobody has asked to read it.
    async fn look_in(&mut self, store: &dyn ObjectStore, url: &Url, folder: &Path) -> Result<()> {
        match store.list_with_delimiter(Some(folder)).await {
            Ok(listed) => self.add(listed),
            Err(error @ Error::Generic { .. })
                if url.scheme().starts_with("s3") && !error.to_string().contains(": 403") =>
            {
                return Err(error.into());
            }
            Err(_) => {}
        }
        Ok(())
    }

    /// Adds the folders above `root` of which it may be a part, and any that may hold Iceberg's metadata.
    pub(crate) async fn add_surroundings(
        &mut self,
        store: &dyn ObjectStore,
        url: &Url,
        root: &Path,
    ) -> Result<()> {
        let mut top = root.clone();
        while let Some(parent) = (top.parent()).filter(|_| top.filename().is_some_and(is_partition))
        {
            self.look_in(store, url, &parent).await?;
            top = parent;
        }
        let beside = (top.parent()).filter(|_| top.filename() == Some("data"));
        let mut metadata = BTreeSet::from_iter(beside.map(|table| table.join("metadata")));
        let is_metadata = |folder: &&Path| folder.filename() == Some("metadata");
        metadata.extend(self.folders.iter().filter(is_metadata).cloned());
        for folder in metadata {
            self.look_in(store, url, &folder).await?;
        }
        Ok(())
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        (self.files.iter().map(|file| &file.location)).chain(&self.folders)
    }
}
