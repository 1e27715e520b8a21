//! What a folder says of the files in it. Not every file with a format's extension holds rows of the table.
//!
//! | Module | Job |
//! |---|---|
//! | `table_formats` | Refuses the folders of Delta Lake, Iceberg and Hudi |
//! | `journal` | The files of a `COPY` that has not finished, and those that it has replaced |

pub(crate) mod journal;
pub(crate) mod table_formats;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use object_store::path::Path;
use object_store::{Error, ListResult, ObjectMeta, ObjectStore};
use url::Url;

use journal::Journal;
use table_formats::TableRoots;

/// All that listings have shown, hidden names too.
#[derive(Debug, Default)]
pub(crate) struct Entries {
    pub files: Vec<ObjectMeta>,
    pub folders: Vec<Path>,
}

/// Whether a folder of this name may be a part of a table: `day=31`, or in Hudi `2024` and `01`.
fn is_partition(name: &str) -> bool {
    name.contains('=') || name.len() <= 4 && name.bytes().all(|byte| byte.is_ascii_digit())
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

/// Refuses `files`, which DataFusion has listed for an external table, if manylane's own listing would not give them.
pub(crate) async fn check_listed_elsewhere(
    store: &Arc<dyn ObjectStore>,
    url: &Url,
    files: &[ObjectMeta],
) -> Result<()> {
    let mut folders = BTreeSet::new();
    for file in files.iter().filter(|_| !url.scheme().starts_with("http")) {
        let mut folder = file.location.parent().unwrap_or_default();
        while folder.filename().is_some_and(|name| name.contains('=')) {
            folder = folder.parent().unwrap_or_default();
        }
        folders.insert(folder);
    }
    let mut entries = Entries::default();
    for folder in &folders {
        entries.look_in(&**store, url, folder).await?;
        entries.add_surroundings(&**store, url, folder).await?;
    }
    let tables = TableRoots::among(entries.paths());
    (files.iter()).try_for_each(|file| tables.refuse(&file.location))?;
    let journals = Journal::all(&**store, entries.paths()).await?;
    let hidden = journal::hidden(journals.iter().flatten())?;
    match files.iter().find(|file| hidden.contains(&file.location)) {
        Some(file) => plan_err!(
            "a COPY has not finished with '{}', so an external table would mix old rows and new; read the \
             folder as FROM 'folder', or run the COPY again",
            file.location
        ),
        None => Ok(()),
    }
}
