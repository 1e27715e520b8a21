//! The hidden folder that a `COPY` writes to, which stays gone once it is removed.
//!
//! Its writers, on other threads or in other processes, learn of a failure only later. The standard store would make
//! all missing folders for their next file, and so bring this one back. Here they may make only folders within it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use object_store::{Error, MultipartUpload, PutPayload, PutResult, Result, UploadPart};
use tokio::task::spawn_blocking;

/// How the name of such a folder starts, on a disk and in a bucket.
pub(crate) const PREFIX: &str = ".manylane-";

const SUFFIX: &str = ".staging";

/// The pauses between tries at a removal. One fails if a file was being created just then, or while the writers, which
/// are ending, hold all the process's file descriptors.
const PAUSES_MS: [u64; 6] = [1, 5, 25, 100, 400, 1000];

const WRITTEN: PutResult = PutResult {
    e_tag: None,
    version: None,
};

/// It is removed when this is dropped.
pub(crate) struct StagingFolder(PathBuf);

impl StagingFolder {
    pub(crate) fn new_in(parent: &Path) -> io::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .suffix(SUFFIX)
            .tempdir_in(parent)?;
        Ok(Self(folder.keep()))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for StagingFolder {
    fn drop(&mut self) {
        // Under another name, it gets no new files while it is being emptied.
        let aside = self.0.with_extension("removed");
        let folder = fs::rename(&self.0, &aside).map_or(&self.0, |()| &aside);
        let mut pauses = PAUSES_MS.into_iter();
        while fs::remove_dir_all(folder).is_err_and(|error| error.kind() != ErrorKind::NotFound)
            && let Some(pause) = pauses.next()
        {
            std::thread::sleep(Duration::from_millis(pause));
        }
    }
}

/// The place of a file in a staging folder. Nobody reads it there, so it is written in place.
pub(super) struct StagedPath {
    staging: PathBuf,
    path: PathBuf,
}

impl StagedPath {
    /// None if `path` is in no staging folder.
    pub(super) fn new(path: PathBuf) -> Option<Self> {
        let staging = path.ancestors().skip(1).find(|folder| {
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with(PREFIX) && name.ends_with(SUFFIX)
        });
        let staging = staging?.to_owned();
        Some(Self { staging, path })
    }

    /// Writes the whole file in one step, so that thousands of small ones are never open at once.
    pub(super) async fn put(self, data: PutPayload) -> Result<PutResult> {
        spawn_blocking(move || write_at(&self.create()?, 0, data)).await??;
        Ok(WRITTEN)
    }

    pub(super) async fn put_multipart(self) -> Result<Box<dyn MultipartUpload>> {
        let file = Arc::new(spawn_blocking(move || self.create()).await??);
        Ok(Box::new(StagedUpload { file, len_bytes: 0 }))
    }

    /// Also makes the folders below the staging folder. It fails if that is gone.
    fn create(&self) -> Result<File> {
        let create = || {
            let folders = self.path.ancestors().skip(1);
            let folders = Vec::from_iter(folders.take_while(|&folder| folder != self.staging));
            for folder in folders.into_iter().rev() {
                match fs::create_dir(folder) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    made => made?,
                }
            }
            File::create(&self.path)
        };
        create().map_err(|error| {
            let message = format!("cannot create '{}': {error}", self.path.display());
            store_error(io::Error::new(error.kind(), message))
        })
    }
}

fn write_at(file: &File, mut offset: u64, data: PutPayload) -> Result<()> {
    for bytes in data {
        file.write_all_at(&bytes, offset).map_err(store_error)?;
        offset += bytes.len() as u64;
    }
    Ok(())
}

fn store_error(error: io::Error) -> Error {
    Error::Generic {
        store: "staging folder",
        source: Box::new(error),
    }
}

#[derive(Debug)]
struct StagedUpload {
    file: Arc<File>,
    len_bytes: u64,
}

#[async_trait]
impl MultipartUpload for StagedUpload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (file, offset) = (self.file.clone(), self.len_bytes);
        self.len_bytes += data.content_length() as u64;
        async move { spawn_blocking(move || write_at(&file, offset, data)).await? }.boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        Ok(WRITTEN)
    }

    /// The file goes with its folder.
    async fn abort(&mut self) -> Result<()> {
        Ok(())
    }
}
