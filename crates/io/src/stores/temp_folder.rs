//! Hidden folders for what a statement needs only while it runs.
//!
//! One goes when it is dropped, or when a signal ends the program. Its process holds a lock on a file in it, so after a kill
//! the next one to come there knows that it can go too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use manylane_common::lock;

/// How the name of such a folder starts, on a disk and in a bucket.
pub(crate) const PREFIX: &str = ".manylane-";

const SUFFIX: &str = ".staging";

/// Under this extension, a folder gets no new files while it is being emptied.
const REMOVED: &str = "removed";

/// It is on a file, since NFS shares no lock on a folder among machines.
const LOCK: &str = "lock";

/// What cannot show that its process lives is kept so long.
pub(crate) const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

/// The pauses between tries at a removal. One fails if a file was being created just then, or while the writers, which
/// are ending, hold all the process's file descriptors.
const PAUSES_MS: [u64; 6] = [1, 5, 25, 100, 400, 1000];

/// Those of this process.
static LIVE: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

#[derive(Debug)]
pub(crate) struct TempFolder {
    path: PathBuf,
    _lock: File,
}

pub(crate) fn is_temp_folder(name: &str) -> bool {
    name.starts_with(PREFIX) && name.ends_with(SUFFIX)
}

impl TempFolder {
    /// One in the system's temporary folder, which only this user can enter.
    pub(crate) fn new() -> io::Result<Self> {
        Self::with_mode(&std::env::temp_dir(), 0o700)
    }

    pub(crate) fn new_in(parent: &Path) -> io::Result<Self> {
        Self::with_mode(parent, 0o777)
    }

    fn with_mode(parent: &Path, mode: u32) -> io::Result<Self> {
        remove_abandoned(parent);
        let create = || {
            let mut live = lock(&LIVE);
            let folder = (tempfile::Builder::new().prefix(PREFIX).suffix(SUFFIX))
                .rand_bytes(12)
                .permissions(Permissions::from_mode(mode))
                .tempdir_in(parent)?;
            let unlocked = folder.path().join("new");
            let file = File::create(&unlocked)?;
            // Where the file system has no locks, nobody else can take one either.
            let _ = file.lock();
            fs::rename(unlocked, folder.path().join(LOCK))?;
            let path = folder.keep();
            live.insert(path.clone());
            Ok(Self { path, _lock: file })
        };
        create().map_err(|error| name_disk(error, parent))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Its name without the extension, which no other has.
    pub(crate) fn stem(&self) -> String {
        (self.path.file_stem().unwrap_or_default().display()).to_string()
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        remove(&self.path, &PAUSES_MS);
        lock(&LIVE).remove(&self.path);
    }
}

fn remove(folder: &Path, pauses_ms: &[u64]) {
    let (aside, mut pauses) = (folder.with_extension(REMOVED), pauses_ms.iter());
    let folder = match fs::rename(folder, &aside) {
        Err(error) if error.kind() != ErrorKind::NotFound => folder,
        _ => &aside,
    };
    while fs::remove_dir_all(folder).is_err_and(|error| error.kind() != ErrorKind::NotFound)
        && let Some(&pause) = pauses.next()
    {
        std::thread::sleep(Duration::from_millis(pause));
    }
}

/// Removes this process's temporary folders, for a program that is about to end. No more can be made after that.
pub fn remove_temp_folders() {
    static DONE: std::sync::Once = std::sync::Once::new();
    DONE.call_once(|| {
        let live = lock(&LIVE);
        live.iter().for_each(|it| remove(it, &PAUSES_MS[..3]));
        std::mem::forget(live);
    });
}

/// Removes what dead processes have left in `parent`, as far as it can.
pub(crate) fn remove_abandoned(parent: &Path) {
    // A loop that writes to a huge folder spends at most a hundredth of its time here.
    static NOT_BEFORE: Mutex<BTreeMap<PathBuf, Instant>> = Mutex::new(BTreeMap::new());
    let started = Instant::now();
    let mut not_before = lock(&NOT_BEFORE);
    not_before.retain(|_, time| *time > started);
    if not_before.contains_key(parent) {
        return;
    }
    drop(not_before);
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let is_ours = |entry: &fs::DirEntry| {
        (entry.file_name().as_encoded_bytes()).starts_with(PREFIX.as_bytes())
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
    };
    let found = Vec::from_iter(entries.filter(is_ours).map(|entry| entry.path()));
    lock(&NOT_BEFORE).insert(parent.to_owned(), started + 100 * started.elapsed());
    for folder in found.iter().filter(|folder| is_abandoned(folder)) {
        remove(folder, &[]);
    }
}

fn is_abandoned(folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    // On NFS, to close any handle of a file may release the process's own lock.
    if !is_temp_folder(&name) || lock(&LIVE).contains(folder) {
        return name.ends_with(REMOVED);
    }
    match File::options().write(true).open(folder.join(LOCK)) {
        Ok(file) => file.try_lock().is_ok(),
        Err(error) => {
            let age = || folder.metadata().ok()?.modified().ok()?.elapsed().ok();
            error.kind() == ErrorKind::NotFound && age() > Some(ABANDONED_AFTER)
        }
    }
}

/// `error` from a write at or below `folder`, saying which disk is full if that is its cause.
pub(crate) fn name_disk(error: io::Error, folder: &Path) -> io::Error {
    let state = match error.kind() {
        ErrorKind::StorageFull => "is full",
        ErrorKind::QuotaExceeded => "has no more room for this user",
        _ => return error,
    };
    let is_ours = |folder: &&Path| folder.to_string_lossy().contains(&format!("/{PREFIX}"));
    let folder = (folder.ancestors().find(|it| !is_ours(it) && it.is_dir())).unwrap_or(folder);
    let real = folder.canonicalize().unwrap_or(folder.to_owned());
    let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
    let same_disk = real
        .ancestors()
        .take_while(|it| device(it) == device(&real));
    let (mount, is_temporary) = (same_disk.last(), folder == std::env::temp_dir());
    let message = format!(
        "the disk at '{}' {state}: it holds the {}folder '{}'{}",
        mount.unwrap_or(folder).display(),
        if is_temporary { "temporary " } else { "" },
        folder.display(),
        if is_temporary {
            ", and TMPDIR can name another"
        } else {
            ""
        },
    );
    io::Error::new(error.kind(), format!("{message} ({error})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_folders_of_dead_processes_are_removed() -> io::Result<()> {
        let parent = tempfile::tempdir()?;
        let make = |name: &str| {
            let folder = parent.path().join(name);
            fs::create_dir(&folder)?;
            File::create(folder.join(LOCK)).map(|file| (folder, file))
        };
        let (dead, half_removed) = (make(".manylane-a.staging")?, make(".manylane-b.removed")?);
        let (alive, foreign) = (make(".manylane-c.staging")?, make(".manylane-notes")?);
        alive.1.lock()?;
        remove_abandoned(parent.path());
        let are_there = [dead, half_removed, alive, foreign].map(|(folder, _)| folder.exists());
        assert_eq!(are_there, [false, false, true, true]);
        Ok(())
    }

    #[test]
    fn a_full_disk_is_named_by_its_mount() {
        let error = name_disk(ErrorKind::StorageFull.into(), "/dev/absent/x".as_ref());
        let want = "the disk at '/dev' is full: it holds the folder '/dev'";
        assert!(error.to_string().starts_with(want), "{error}");
    }
}
