//! The cache on disk: compiled kernels, and devices' profiles and self-test results.
//!
//! An entry is one file, named by the hash of its key, which appears whole through a rename and
//! begins with a hash of its key and contents. So processes need no lock, and a damaged entry is just
//! a missing one. Nothing here fails: without a usable folder, all is worked out again.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

/// The most that the entries take together. The least recently used go first.
const MAX_BYTES: u64 = 256 << 20;

/// Marks the files that are this cache's, with its format. No other file is ever deleted.
const SUFFIX: &str = ".manylane1";

/// A folder of entries, or none.
#[derive(Clone, Debug, Default)]
pub struct DiskCache {
    folder: Option<PathBuf>,
    max_bytes: u64,
}

impl DiskCache {
    /// The folder that `MANYLANE_CACHE_DIR` names, or else `manylane/gpu` in the user's cache.
    pub fn usual() -> Self {
        let named = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let users = (named("XDG_CACHE_HOME").or_else(|| named("LOCALAPPDATA")))
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let folder = named("MANYLANE_CACHE_DIR").map(PathBuf::from);
        let folder = folder.or_else(|| Some(users?.join("manylane").join("gpu")));
        folder.map_or_else(Self::default, |folder| Self::at(folder, MAX_BYTES))
    }

    /// A cache of at most `max_bytes` in `folder`, which is made when it is first written to.
    pub fn at(folder: PathBuf, max_bytes: u64) -> Self {
        let folder = Some(folder);
        Self { folder, max_bytes }
    }

    /// Whether there is a folder to keep anything in.
    pub fn is_enabled(&self) -> bool {
        self.folder.is_some()
    }

    /// What was last put under `key`, if it is still there and whole.
    pub fn get(&self, key: &[&str]) -> Option<Vec<u8>> {
        let (path, name) = self.path(key)?;
        fs::metadata(&path)
            .ok()
            .filter(|file| file.is_file() && file.len() <= self.max_bytes)?;
        let bytes = fs::read(&path).ok()?;
        let (checksum, contents) = bytes.split_first_chunk::<{ blake3::OUT_LEN }>()?;
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        (blake3::keyed_hash(name.as_bytes(), contents) == *checksum).then(|| contents.to_vec())
    }

    /// Keeps `contents` under `key`, if it can.
    pub fn put(&self, key: &[&str], contents: &[u8]) {
        let (Some(folder), Some((path, name))) = (&self.folder, self.path(key)) else {
            return;
        };
        let write = || -> io::Result<()> {
            let mut builder = DirBuilder::new();
            // The entries are code that this user's processes will run.
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
            builder.recursive(true).create(folder)?;
            let mut file = tempfile::Builder::new()
                .suffix(SUFFIX)
                .tempfile_in(folder)?;
            file.write_all(blake3::keyed_hash(name.as_bytes(), contents).as_bytes())?;
            file.write_all(contents)?;
            let is_new = !path.exists();
            file.persist(path)?;
            if is_new { self.trim(folder) } else { Ok(()) }
        };
        let _ = write();
    }

    fn path(&self, key: &[&str]) -> Option<(PathBuf, blake3::Hash)> {
        let mut hasher = blake3::Hasher::new();
        for part in key {
            hasher.update(&part.len().to_le_bytes());
            hasher.update(part.as_bytes());
        }
        let name = hasher.finalize();
        Some((self.folder.as_ref()?.join(format!("{name}{SUFFIX}")), name))
    }

    fn trim(&self, folder: &PathBuf) -> io::Result<()> {
        let files = fs::read_dir(folder)?.flatten();
        let ours = files.filter(|file| file.file_name().to_string_lossy().ends_with(SUFFIX));
        let mut entries: Vec<_> = ours
            .filter_map(|file| {
                let about = file.metadata().ok()?;
                Some((about.modified().ok()?, about.len(), file.path()))
            })
            .collect();
        entries.sort();
        let mut total = 0;
        for (_, len_bytes, path) in entries.iter().rev() {
            total += len_bytes;
            if total > self.max_bytes {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}
