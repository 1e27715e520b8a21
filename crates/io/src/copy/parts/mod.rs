//! A `COPY` to a folder whose files other processes write.
//!
//! Each attempt at a part of the rows writes to a hidden folder of its own. Only the attempts that are then
//! *chosen* become output, so one that died half way, or was repeated, leaves nothing.
//!
//! An attempt may still be writing when the `COPY` ends. On a disk it can then make no more files. A bucket cannot
//! refuse them, so each attempt checks after its last write that the folder is still open, and else removes its own.

mod folder;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::{Arc, Mutex};

use datafusion::common::Result;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::SessionState;
use datafusion::logical_expr::dml::CopyTo;
use manylane_common::lock;
use object_store::path::Path as Key;
use tokio::runtime::Handle;

use super::cancel::WaitOnDrop;
use crate::formats::FileKind;
use folder::PartsFolder;
pub use writer::PartWriter;

/// An extension of the configuration that such a `COPY` is planned with. A planner is free to ignore it.
#[derive(Debug)]
pub struct Parts {
    folder: PartsFolder,
    kind: FileKind,
    escapes_formulas: bool,
    /// Present once there is a writer, until the attempts are discarded.
    chosen: Mutex<Option<Vec<Key>>>,
}

impl Parts {
    pub(super) fn new(
        root: ListingTableUrl,
        kind: FileKind,
        escapes_formulas: bool,
        state: &SessionState,
    ) -> Result<Self> {
        Ok(Self {
            folder: PartsFolder::new(root, state)?,
            kind,
            escapes_formulas,
            chosen: Mutex::default(),
        })
    }

    /// The writer of the rows of `copy`.
    pub async fn writer(&self, copy: &CopyTo) -> Result<PartWriter> {
        lock(&self.chosen).get_or_insert_default();
        self.folder.open().await?;
        Ok(PartWriter {
            root: self.folder.url.to_string(),
            kind: self.kind,
            keys: copy.partition_by.clone(),
            options: copy.options.clone(),
            escapes_formulas: self.escapes_formulas,
        })
    }

    /// Makes the files of `attempt`, which wrote at least one row, part of the output.
    pub fn choose(&self, attempt: &str) {
        let folder = self.folder.attempt(attempt);
        lock(&self.chosen).get_or_insert_default().push(folder);
    }

    pub(super) fn chosen(&self) -> Vec<Key> {
        lock(&self.chosen).clone().unwrap_or_default()
    }

    /// Removes all attempts from a bucket, as far as it can. On a disk they go with the staging.
    pub(super) async fn discard(&self) {
        if self.is_in_bucket() {
            self.folder.close().await;
            *lock(&self.chosen) = None;
        }
    }

    /// The same for a `COPY` that is being dropped. It waits, since the process may be about to end.
    pub(super) fn discard_blocking(self: Arc<Self>) {
        let Some(runtime) = Handle::try_current().ok().filter(|_| self.is_in_bucket()) else {
            return;
        };
        let (running, _wait) = WaitOnDrop::new();
        runtime.spawn(async move {
            self.discard().await;
            drop(running);
        });
    }

    fn is_in_bucket(&self) -> bool {
        lock(&self.chosen).is_some() && self.folder.on_disk().is_none()
    }
}
