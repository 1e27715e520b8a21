//! The folder. `docs/time-series.md` describes its format.
//!
//! The manifest says which files count, and is replaced in one step. So a seal happens whole or not at all, and
//! whatever else one has left behind is removed at the next start.

mod log;
mod points;
mod series;

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, at, damaged};
pub(crate) use log::{Log, LogRecord, replay};
pub(crate) use points::{SealedFile, write_points};
pub(crate) use series::{SERIES, read_series, series_batch, write_series};

const TITLE: &str = "manylane time series, format ";
const FORMAT: u32 = 1;

const MANIFEST: &str = "manifest";
const LOCK: &str = "lock";
const LOGS: &str = "log";
const POINTS: &str = "points";
/// Files that are being written, and replaced ones that a query may still read.
const SPARE: &str = "spare";

/// Added to the name of a file that has been emptied before the manifest could be told.
const EXPIRED: &str = ".expired";

/// A folder that this process has locked.
#[derive(Debug)]
pub(crate) struct StoreFolder {
    root: PathBuf,
    _lock: File,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// The first log whose points are in no file.
    pub log: u64,
    pub next_series: i32,
    pub series: Option<StoredFile>,
    pub points: Vec<ManifestEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoredFile {
    /// From the folder.
    pub name: String,
    pub bytes: u64,
    pub crc32: u32,
}

/// A file of points, which are all of one day in UTC.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ManifestEntry {
    #[serde(flatten)]
    pub file: StoredFile,
    pub rows: usize,
    /// The earliest and the latest.
    pub times: [i64; 2],
}

impl Manifest {
    fn files(&self) -> impl Iterator<Item = &StoredFile> {
        self.series
            .iter()
            .chain(self.points.iter().map(|entry| &entry.file))
    }
}

fn sync_folder(path: &Path) -> Result<()> {
    at(
        "write",
        path,
        File::open(path).and_then(|folder| folder.sync_all()),
    )
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let name =
        |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    at(
        "read",
        folder,
        fs::read_dir(folder).and_then(|entries| entries.map(name).collect()),
    )
}

impl StoreFolder {
    /// Locks the folder, which is made if need be, and checks every file that its manifest names.
    pub fn open(root: &Path) -> Result<(Self, Manifest)> {
        at("make", root, fs::create_dir_all(root))?;
        let (root, path) = (root.to_owned(), root.join(MANIFEST));
        if !path.exists() {
            check_unused(&root)?;
        }
        let lock = File::options()
            .append(true)
            .create(true)
            .open(root.join(LOCK));
        let lock = at("write", &root.join(LOCK), lock)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                return Err(Error::Storage(format!(
                    "'{}' is in use by another server",
                    root.display()
                )));
            }
            locked => at("lock", &root, locked)?,
        }
        let folder = Self { root, _lock: lock };
        let manifest = path.exists().then(|| read_manifest(&path)).transpose()?;
        for name in [LOGS, POINTS, SPARE] {
            at(
                "make",
                &folder.path(name),
                fs::create_dir_all(folder.path(name)),
            )?;
        }
        let Some(mut manifest) = manifest else {
            Log::create(&folder, 0)?;
            folder.commit(&Manifest::default())?;
            sync_folder(&folder.path(".."))?;
            return Ok((folder, Manifest::default()));
        };
        manifest
            .points
            .retain(|entry| !folder.path(&(entry.file.name.clone() + EXPIRED)).exists());
        for file in manifest.files() {
            let found = folder.measure(&file.name, &folder.path(&file.name))?;
            if (found.bytes, found.crc32) != (file.bytes, file.crc32) {
                return Err(damaged(
                    &folder.path(&file.name),
                    "it is not what was written",
                ));
            }
        }
        Ok((folder, manifest))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Where a file is before the manifest names it, and after.
    fn spare(&self, name: &str) -> PathBuf {
        self.root
            .join(SPARE)
            .join(name.rsplit('/').next().unwrap_or(name))
    }

    fn log(&self, number: u64) -> PathBuf {
        self.root.join(LOGS).join(format!("{number:012}"))
    }

    fn logs(&self) -> Result<BTreeSet<u64>> {
        Ok(names_in(&self.path(LOGS))?
            .iter()
            .filter_map(|name| name.parse().ok())
            .collect())
    }

    fn measure(&self, name: &str, path: &Path) -> Result<StoredFile> {
        let (mut file, mut sum) = (
            at("read", path, File::open(path))?,
            crc32fast::Hasher::new(),
        );
        let (mut buffer, mut bytes) = (vec![0; 1 << 18], 0);
        while let len @ 1.. = at("read", path, file.read(&mut buffer))? {
            sum.update(&buffer[..len]);
            bytes += len as u64;
        }
        Ok(StoredFile {
            name: name.to_owned(),
            bytes,
            crc32: sum.finalize(),
        })
    }

    /// Writes a file that [`commit`](Self::commit) will move to `name`.
    fn stage<E: std::fmt::Display>(
        &self,
        name: &str,
        write: impl FnOnce(&File) -> std::result::Result<(), E>,
    ) -> Result<StoredFile> {
        let path = self.spare(name);
        let staged = at("write", &path, File::create(&path)).and_then(|file| {
            at("write", &path, write(&file))?;
            at("write", &path, file.sync_all())?;
            self.measure(name, &path)
        });
        staged.inspect_err(|_| self.discard(name))
    }

    /// Removes a staged file.
    pub fn discard(&self, name: &str) {
        let _ = fs::remove_file(self.spare(name));
    }

    /// Moves the staged files that `manifest` names to their places, and makes it the folder's.
    pub fn commit(&self, manifest: &Manifest) -> Result<()> {
        let path = self.path(MANIFEST);
        let body = at("write", &path, serde_json::to_string_pretty(manifest))?;
        let text = format!(
            "{TITLE}{FORMAT}\n{:08x}\n{body}",
            crc32fast::hash(body.as_bytes())
        );
        self.stage(MANIFEST, |mut file| file.write_all(text.as_bytes()))?;
        let staged: BTreeSet<_> = names_in(&self.path(SPARE))?
            .into_iter()
            .map(|name| self.spare(&name))
            .collect();
        for StoredFile { name, .. } in manifest
            .files()
            .filter(|file| staged.contains(&self.spare(&file.name)))
        {
            at(
                "write",
                &self.path(name),
                fs::rename(self.spare(name), self.path(name)),
            )?;
        }
        sync_folder(&self.path(POINTS))?;
        sync_folder(&self.root)?;
        at("write", &path, fs::rename(self.spare(MANIFEST), &path))?;
        sync_folder(&self.root)
    }

    /// Removes the files of ours that `manifest`, which has been committed, has no use for.
    pub fn tidy(&self, manifest: &Manifest) -> Result<()> {
        let listed: BTreeSet<&str> = manifest.files().map(|file| &*file.name).collect();
        let points = names_in(&self.path(POINTS))?
            .into_iter()
            .map(|name| format!("{POINTS}/{name}"));
        let names = points.chain(names_in(&self.root)?);
        let unlisted = names
            .filter(|name| is_ours(name) && !listed.contains(&**name))
            .map(|name| self.path(&name));
        let logs = self
            .logs()?
            .into_iter()
            .filter(|&number| number < manifest.log)
            .map(|number| self.log(number));
        unlisted
            .chain(logs)
            .try_for_each(|path| at("remove", &path, fs::remove_file(&path)))
    }

    /// Frees a file's space, without needing any.
    pub fn expire(&self, name: &str) -> Result<()> {
        let path = self.path(&format!("{name}{EXPIRED}"));
        at("remove", &path, fs::rename(self.path(name), &path))?;
        // It is gone either way.
        let _ = sync_folder(&self.path(POINTS)).map(|()| File::create(&path));
        Ok(())
    }

    /// Once a manifest without them has been committed.
    pub fn forget_expired(&self) -> Result<()> {
        let names = names_in(&self.path(POINTS))?
            .into_iter()
            .filter(|name| name.ends_with(EXPIRED));
        names
            .map(|name| self.path(POINTS).join(name))
            .try_for_each(|path| at("remove", &path, fs::remove_file(&path)))
    }

    /// Only while no query or seal is under way.
    pub fn clear_spare(&self) -> Result<()> {
        names_in(&self.path(SPARE))?
            .iter()
            .for_each(|name| self.discard(name));
        Ok(())
    }
}

/// Whether a seal could have given this name, from the folder.
fn is_ours(name: &str) -> bool {
    let middle = name
        .strip_prefix("points/")
        .or(name.strip_prefix("series."));
    let middle = middle.and_then(|name| name.strip_suffix(".parquet"));
    middle.is_some_and(|middle| {
        middle
            .chars()
            .all(|next| next.is_ascii_digit() || "-.".contains(next))
    })
}

/// A folder without a manifest may hold only what an interrupted first start has made.
fn check_unused(root: &Path) -> Result<()> {
    for name in names_in(root)? {
        let path = root.join(&name);
        let is_harmless = match &*name {
            LOCK | SPARE | "lost+found" => true,
            LOGS | POINTS => names_in(&path)?
                .iter()
                .all(|name| fs::metadata(path.join(name)).is_ok_and(|file| file.len() == 0)),
            _ => name.starts_with('.'),
        };
        if !is_harmless {
            return Err(Error::Storage(format!(
                "'{}' is missing, and the folder is not empty: it has {name}",
                root.join(MANIFEST).display()
            )));
        }
    }
    Ok(())
}

fn read_manifest(path: &Path) -> Result<Manifest> {
    let text = at("read", path, fs::read_to_string(path))?;
    let mut parts = text.splitn(3, '\n');
    match parts
        .next()
        .and_then(|title| title.strip_prefix(TITLE)?.parse().ok())
    {
        Some(FORMAT) => {}
        Some(other) => {
            return Err(Error::Storage(format!(
                "'{}' has format {other}, and this release reads only format {FORMAT}",
                path.display()
            )));
        }
        None => return Err(damaged(path, "its first line names no format")),
    }
    match (parts.next(), parts.next()) {
        (Some(sum), Some(body)) if sum == format!("{:08x}", crc32fast::hash(body.as_bytes())) => {
            serde_json::from_str(body).map_err(|error| damaged(path, error))
        }
        _ => Err(damaged(path, "it is not what was written")),
    }
}
