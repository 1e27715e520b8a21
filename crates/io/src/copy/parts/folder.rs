//! Where the attempts are kept, on a disk or in a bucket.

use std::path::PathBuf;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::SessionState;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt, PutPayload};

/// The folder of all attempts. It is open from the start of the `COPY` to its end.
#[derive(Debug)]
pub(super) struct PartsFolder {
    pub url: ListingTableUrl,
    pub store: Arc<dyn ObjectStore>,
}

impl PartsFolder {
    pub(super) fn new(url: ListingTableUrl, state: &SessionState) -> Result<Self> {
        let store = state.runtime_env().object_store(&url)?;
        Ok(Self { url, store })
    }

    pub(super) fn on_disk(&self) -> Option<PathBuf> {
        (self.url.scheme() == "file").then(|| self.url.get_url().to_file_path().ok())?
    }

    /// A bucket has no folders, so this empty object stands for an open one.
    fn marker(&self) -> Key {
        self.attempt("open")
    }

    pub(super) fn attempt(&self, name: &str) -> Key {
        self.url.prefix().clone().join(name)
    }

    pub(super) async fn open(&self) -> Result<()> {
        match self.on_disk() {
            Some(folder) => std::fs::create_dir_all(folder)?,
            None => drop(self.store.put(&self.marker(), PutPayload::new()).await?),
        }
        Ok(())
    }

    /// Removes all attempts from a bucket, as far as it can.
    pub(super) async fn close(&self) {
        // This goes first, so that an attempt which the listing misses finds the folder closed.
        let _ = self.store.delete(&self.marker()).await;
        self.remove(self.url.prefix()).await;
    }

    pub(super) async fn is_open(&self) -> bool {
        if let Some(folder) = self.on_disk() {
            return folder.is_dir();
        }
        // Another error may mean only that this executor is not allowed to read there.
        let marker = self.store.head(&self.marker()).await;
        !matches!(marker, Err(object_store::Error::NotFound { .. }))
    }

    /// Removes the files below `prefix`, as far as it can.
    pub(super) async fn remove(&self, prefix: &Key) {
        let keys = self.store.list(Some(prefix)).map_ok(|file| file.location);
        self.store.delete_stream(keys.boxed()).count().await;
    }
}
