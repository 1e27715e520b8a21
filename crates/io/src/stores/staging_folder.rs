//! The hidden folder that a `COPY` writes to, which stays gone once it is removed.
//!
//! Its writers, on other threads or in other processes, learn of a failure only later. The standard store would make
//! all missing folders for their next file, and so bring this one back. Here they may make only folders within it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use object_store::{Error, MultipartUpload, PutPayload, PutResult, Result, UploadPart};
use tokio::task::spawn_blocking;

/// How the name of such a folder starts, on a disk and in a bucket.
pub(crate) const PREFIX: &str = ".manylane-";

const SUFFIX: &str = ".staging";

/// A file whose creation was under way when the folder was renamed can still spoil a removal.
const REMOVALS: usize = 5;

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

    /// The staging folder that `file` is in.
    pub(crate) fn around(file: &Path) -> Option<&Path> {
        file.ancestors().skip(1).find(|folder| {
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with(PREFIX) && name.ends_with(SUFFIX)
        })
    }
}

impl Drop for StagingFolder {
    fn drop(&mut self) {
        // Under another name, it gets no new files while it is being emptied.
        let aside = self.0.with_extension("removed");
        let folder = fs::rename(&self.0, &aside).map_or(&self.0, |()| &aside);
        for _ in 0..REMOVALS {
            if fs::remove_dir_all(folder).is_ok() {
                break;
            }
        }
    }
}

/// A file in a staging folder. Nobody reads it there, so it is written in place.
#[derive(Debug)]
pub(super) struct StagedFile {
    file: Arc<File>,
    len_bytes: u64,
}

impl StagedFile {
    /// Also makes the folders between `staging` and `path`. It fails if `staging` is gone.
    pub(super) async fn create(staging: PathBuf, path: PathBuf) -> Result<Self> {
        let create = move || {
            create_within(&staging, &path).map_err(|error| {
                let message = format!("cannot create '{}': {error}", path.display());
                io::Error::new(error.kind(), message)
            })
        };
        let file = spawn_blocking(create).await?.map_err(store_error)?;
        Ok(Self {
            file: Arc::new(file),
            len_bytes: 0,
        })
    }
}

fn create_within(staging: &Path, path: &Path) -> io::Result<File> {
    let folders = path.ancestors().skip(1);
    let folders: Vec<_> = folders.take_while(|&folder| folder != staging).collect();
    for folder in folders.into_iter().rev() {
        match fs::create_dir(folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => made?,
        }
    }
    File::create(path)
}

fn store_error(error: io::Error) -> Error {
    Error::Generic {
        store: "staging folder",
        source: Box::new(error),
    }
}

#[async_trait]
impl MultipartUpload for StagedFile {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        let (file, mut offset) = (self.file.clone(), self.len_bytes);
        self.len_bytes += data.content_length() as u64;
        let write = move || {
            for bytes in data {
                file.write_all_at(&bytes, offset).map_err(store_error)?;
                offset += bytes.len() as u64;
            }
            Ok(())
        };
        async { spawn_blocking(write).await? }.boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        Ok(PutResult {
            e_tag: None,
            version: None,
        })
    }

    /// The file goes with its folder.
    async fn abort(&mut self) -> Result<()> {
        Ok(())
    }
}
