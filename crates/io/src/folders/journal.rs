//! Lets a `COPY` change many files of a folder in what its readers see as one step.
//!
//! It keeps two records in the folder. `.manylane-ID.begin` comes first, and lists the files that are to be added. Readers
//! leave those out until there is a `.manylane-ID.end`, and then the files that this one lists: the replaced ones if the
//! `COPY` has committed, and the added ones if it has been aborted. Only one `.end` can be created, so whoever finds a
//! `COPY` abandoned may abort it without a race. The listed files are deleted next, then `.begin`, and `.end` last.
//! So an `.end` alone means nothing.

use std::collections::{BTreeMap, HashSet};
use std::fs;

use datafusion::common::{Result, exec_datafusion_err, exec_err};
use futures::{StreamExt, TryStreamExt};
use manylane_common::scan::check_version;
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};

use crate::stores::temp_folder::{ABANDONED_AFTER, PREFIX};

const VERSION: u32 = 1;

const HEADS_AT_ONCE: usize = 32;

/// The contents of either record, in JSON.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Record {
    version: u32,
    /// Their paths start from the record's folder.
    pub files: Vec<String>,
    pub is_commit: bool,
    /// In a commit, that of each file. One that has taken such a file's name since is not meant.
    versions: Vec<Option<FileVersion>>,
    /// When it was written, in seconds since 1970.
    time: i64,
    /// The process that wrote it, and a name for all that share its numbering of processes.
    process: u32,
    machine: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct FileVersion {
    size: u64,
    /// In nanoseconds since 1970.
    modified: i64,
    /// Only a bucket's, since that of a disk changes when a folder is copied.
    e_tag: Option<String>,
}

impl FileVersion {
    pub(crate) fn of(file: &ObjectMeta, is_in_bucket: bool) -> Self {
        Self {
            size: file.size,
            modified: file.last_modified.timestamp_nanos_opt().unwrap_or_default(),
            e_tag: file.e_tag.clone().filter(|_| is_in_bucket),
        }
    }

    /// Whether `file` is this one. That is unknown if it has the size and no more, as it would in a copy of the folder.
    fn is(&self, file: &ObjectMeta) -> Option<bool> {
        let then = ObjectMeta {
            size: self.size,
            last_modified: chrono::DateTime::from_timestamp_nanos(self.modified),
            e_tag: self.e_tag.clone(),
            ..file.clone()
        };
        let is_same = check_version(&then, file).is_ok();
        (is_same || self.size != file.size).then_some(is_same)
    }
}

/// It is known only on Linux.
fn machine() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{} {}", boot.trim(), namespace.display()))
}

impl Record {
    /// One that deletes the files `replaced`.
    pub(crate) fn commit(replaced: Vec<String>, versions: Vec<Option<FileVersion>>) -> Self {
        Self {
            is_commit: true,
            versions,
            ..Self::new(replaced)
        }
    }

    /// One that begins to add `files`, or aborts that.
    pub(crate) fn new(files: Vec<String>) -> Self {
        Self {
            version: VERSION,
            files,
            is_commit: false,
            versions: Vec::new(),
            time: chrono::Utc::now().timestamp(),
            process: std::process::id(),
            machine: machine(),
        }
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a record has only strings and numbers")
    }

    pub(crate) async fn read(store: &dyn ObjectStore, path: &Path) -> Result<Option<Self>> {
        let found = match store.get(path).await {
            Err(Error::NotFound { .. }) => return Ok(None),
            found => found?,
        };
        let bytes = found.bytes().await?;
        match serde_json::from_slice::<Self>(&bytes) {
            Ok(record) if record.version == VERSION => {
                record.without_newcomers(store, path).await.map(Some)
            }
            _ => exec_err!(
                "'{path}' is the record of an unfinished COPY, but is damaged or from a later release"
            ),
        }
    }

    /// `path` is the record's own.
    async fn without_newcomers(mut self, store: &dyn ObjectStore, path: &Path) -> Result<Self> {
        let (folder, mut looks) = (path.parent().unwrap_or_default(), Vec::new());
        for (name, version) in self.files.iter().zip(&self.versions) {
            let file = below(&folder, name)?;
            looks.push(async move {
                let now = version.as_ref().zip(store.head(&file).await.ok());
                now.map_or(Some(true), |(version, now)| version.is(&now)).ok_or_else(|| {
                    exec_datafusion_err!(
                        "a COPY was killed before it had deleted '{name}', which has changed since; delete \
                         the old files among those that '{}' lists, and then that record and its .begin",
                        path.filename().unwrap_or_default()
                    )
                })
            });
        }
        let looks = futures::stream::iter(looks).buffered(HEADS_AT_ONCE);
        let mut are_meant = looks.try_collect::<Vec<bool>>().await?.into_iter();
        self.files.retain(|_| are_meant.next().unwrap_or(true));
        self.versions.clear();
        Ok(self)
    }

    /// Whether its process still runs, if that can be told.
    fn is_alive(&self) -> Option<bool> {
        if chrono::Utc::now().timestamp() - self.time > ABANDONED_AFTER.as_secs() as i64 {
            return Some(false);
        }
        let status = || fs::read_to_string(format!("/proc/{}/status", self.process));
        (self.machine.is_some() && self.machine == machine())
            .then(|| status().is_ok_and(|status| !status.contains("(zombie)")))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Journal {
    pub folder: Path,
    /// The name of its records, without their extensions.
    pub stem: String,
    pub begin: Option<Record>,
    pub end: Option<Record>,
}

impl Journal {
    /// Those that have a record among `listed`. They are absent if one has moved on since, which makes the listing stale.
    pub(crate) async fn all(
        store: &dyn ObjectStore,
        listed: impl Iterator<Item = &Path>,
    ) -> Result<Option<Vec<Self>>> {
        let mut are_listed = BTreeMap::<_, [bool; 2]>::new();
        for path in listed {
            if let Some((stem, extension)) = path.filename().and_then(record_name) {
                let journal = (path.parent().unwrap_or_default(), stem.to_owned());
                are_listed.entry(journal).or_default()[usize::from(extension == "end")] = true;
            }
        }
        let mut journals = Vec::new();
        for ((folder, stem), are_listed) in are_listed {
            let mut journal = Self::new(folder, stem);
            // In this order, an `.end` that came too late is never seen with its `.begin`.
            journal.end = Record::read(store, &journal.path("end")).await?;
            journal.begin = Record::read(store, &journal.path("begin")).await?;
            if [journal.begin.is_some(), journal.end.is_some()] != are_listed {
                return Ok(None);
            }
            journals.push(journal);
        }
        Ok(Some(journals))
    }

    pub(crate) fn new(folder: Path, stem: String) -> Self {
        Self {
            folder,
            stem,
            begin: None,
            end: None,
        }
    }

    pub(crate) fn path(&self, extension: &str) -> Path {
        (self.folder.clone()).join(format!("{}.{extension}", self.stem))
    }

    /// Whether its `COPY` still runs, if that can be told.
    pub(crate) fn is_alive(&self) -> Option<bool> {
        self.begin.as_ref().map_or(Some(false), Record::is_alive)
    }

    /// The files that are not, or no longer, a part of the folder's rows.
    pub(crate) fn hidden(&self) -> Result<Vec<Path>> {
        let latest = (self.begin.iter()).map(|begin| self.end.as_ref().unwrap_or(begin));
        let names = latest.flat_map(|record| &record.files);
        names.map(|name| below(&self.folder, name)).collect()
    }
}

/// The stem and the extension of `name`, if it is a record's.
pub(crate) fn record_name(name: &str) -> Option<(&str, &str)> {
    let parts = name.starts_with(PREFIX).then(|| name.rsplit_once('.'))?;
    parts.filter(|(_, extension)| ["begin", "end"].contains(extension))
}

/// The path of `name`, which starts from `folder` and cannot leave it.
pub(crate) fn below(folder: &Path, name: &str) -> Result<Path> {
    Path::parse(format!("{folder}/{name}")).map_err(|error| exec_datafusion_err!("{error}"))
}

pub(crate) fn hidden<'a>(journals: impl IntoIterator<Item = &'a Journal>) -> Result<HashSet<Path>> {
    let each: Result<Vec<_>> = journals.into_iter().map(Journal::hidden).collect();
    Ok(each?.into_iter().flatten().collect())
}
