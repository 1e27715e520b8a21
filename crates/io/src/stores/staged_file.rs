//! A file in the hidden folder that a `COPY` writes to, which stays gone once it is removed.
//!
//! Its writers, on other threads or in other processes, learn of a failure only later. The standard store would make
//! all missing folders for their next file, and so bring this one back. Here they may make only folders within it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use object_store::{Error, MultipartUpload, PutPayload, PutResult, Result, UploadPart};
use tokio::task::spawn_blocking;

use super::temp_folder::{is_temp_folder, name_disk};

const WRITTEN: PutResult = PutResult {
    e_tag: None,
    version: None,
};

/// The place of a file in a staging folder. Nobody reads it there, so it is written in place.
#[derive(Debug)]
pub(super) struct StagedPath {
    staging: PathBuf,
    path: PathBuf,
}

impl StagedPath {
    /// None if `path` is in no staging folder.
    pub(super) fn new(path: PathBuf) -> Option<Self> {
        let staging = path.ancestors().skip(1).find(|folder| {
            is_temp_folder(&folder.file_name().unwrap_or_default().to_string_lossy())
        });
        let staging = staging?.to_owned();
        Some(Self { staging, path })
    }

    /// Writes the whole file in one step, so that thousands of small ones are never open at once.
    pub(super) async fn put(self, data: PutPayload) -> Result<PutResult> {
        spawn_blocking(move || self.write_at(&self.create()?, 0, data)).await??;
        Ok(WRITTEN)
    }

    pub(super) async fn put_multipart(self) -> Result<Box<dyn MultipartUpload>> {
        let file = Arc::new(spawn_blocking(move || self.create().map(|file| (self, file))).await??);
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
            let error = name_disk(error, &self.staging);
            let message = format!("cannot create '{}': {error}", self.path.display());
            store_error(io::Error::new(error.kind(), message))
        })
    }

    fn write_at(&self, file: &File, mut offset: u64, data: PutPayload) -> Result<()> {
        for bytes in data {
            (file.write_all_at(&bytes, offset))
                .map_err(|error| store_error(name_disk(error, &self.staging)))?;
            offset += bytes.len() as u64;
        }
        Ok(())
    }
}

fn store_error(error: io::Error) -> Error {
    Error::Generic {
        store: "staging folder",
        source: Box::new(error),
    }
}

#[derive(Debug)]
struct StagedUpload {
    file: Arc<(StagedPath, File)>,
    len_bytes: u64,
}

#[async_trait]
impl MultipartUpload for StagedUpload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (file, offset) = (self.file.clone(), self.len_bytes);
        self.len_bytes += data.content_length() as u64;
        async move { spawn_blocking(move || file.0.write_at(&file.1, offset, data)).await? }.boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        Ok(WRITTEN)
    }

    /// The file goes with its folder.
    async fn abort(&mut self) -> Result<()> {
        Ok(())
    }
}
