//! The folder in which an executor keeps the rows that pass between stages.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use tempfile::TempDir;

const PREFIX: &str = "manylane-executor-";

/// It is locked while its executor lives, and removed when this is dropped.
pub struct WorkFolder {
    folder: TempDir,
    _lock: File,
}

impl WorkFolder {
    /// Also removes what killed executors have left in `parent`, as far as it can.
    pub fn new(parent: &Path) -> io::Result<Self> {
        for entry in fs::read_dir(parent)?.flatten() {
            if entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(PREFIX.as_bytes())
                && entry.file_type()?.is_dir()
            {
                let _ = remove_if_left(&entry.path());
            }
        }
        let folder = TempDir::with_prefix_in(PREFIX, parent)?;
        let lock = File::open(folder.path())?;
        // Where the file system has no locks, nobody else can take one either.
        let _ = lock.lock();
        Ok(Self {
            folder,
            _lock: lock,
        })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

fn remove_if_left(path: &Path) -> io::Result<()> {
    // An empty one may be that of an executor which is about to lock it.
    if fs::read_dir(path)?.next().is_some() {
        File::open(path)?.try_lock()?;
        fs::remove_dir_all(path)?;
    }
    Ok(())
}
