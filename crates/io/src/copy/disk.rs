//! The steps on a file system by which staged files reach their place, and stay there after a power cut.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::NULL_PLACEHOLDER;
use crate::files::partition_keys::NULL_KEY;
use crate::stores::temp_folder::PREFIX;

/// The files at or below `path`, but for those in another `COPY`'s staging. Links are not followed, and what goes meanwhile
/// is passed over.
pub(super) fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    let (mut found, mut pending) = (Vec::new(), vec![path.to_owned()]);
    while let Some(folder) = pending.pop() {
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) if error.kind() == ErrorKind::NotADirectory => return Ok(vec![folder]),
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            match entry.file_type()?.is_dir() {
                true if entry.file_name().to_string_lossy().starts_with(PREFIX) => {}
                true => pending.push(entry.path()),
                false => found.push(entry.path()),
            }
        }
    }
    found.sort();
    Ok(found)
}

/// The same, as names that start from `folder`.
pub(super) fn names(folder: &Path) -> io::Result<Vec<String>> {
    let name = |file: PathBuf| Some(file.strip_prefix(folder).ok()?.display().to_string());
    Ok(files(folder)?.into_iter().filter_map(name).collect())
}

/// Syncs each folder from those of `files` up to `top`, so that the files keep their names.
pub(super) fn sync_folders(files: &[PathBuf], top: &Path) {
    let above = files.iter().flat_map(|file| file.ancestors().skip(1));
    let folders = std::collections::BTreeSet::from_iter(above.filter(|it| it.starts_with(top)));
    for folder in folders.into_iter().rev() {
        // Not every file system can sync a folder.
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
    }
}

/// Without this, a power cut could leave the new name on data that never reached the disk.
pub(super) fn sync_tree(path: &Path) -> io::Result<()> {
    let files = files(path)?;
    (files.iter()).try_for_each(|file| File::open(file)?.sync_all())?;
    sync_folders(&files, path);
    Ok(())
}

/// Renames `from` to `to`. The pages of a large file that was there are freed on another thread, since that takes a tenth
/// of the time that writing as many does.
pub(super) fn replace(from: &Path, to: &Path) -> io::Result<()> {
    const LARGE_BYTES: u64 = 16 << 20;
    let is_large = fs::metadata(to).is_ok_and(|old| old.is_file() && old.len() >= LARGE_BYTES);
    let old = is_large.then(|| File::open(to).ok()).flatten();
    fs::rename(from, to)?;
    if old.is_some() {
        // Without a thread, it is closed here.
        let _ = std::thread::Builder::new().spawn(move || drop(old));
    }
    Ok(())
}

/// The name that Hive gives to what DataFusion calls `name`. With a second `=`, DuckDB would see no key in it.
pub(super) fn hive_name(name: &str) -> String {
    match name.split_once('=') {
        Some((key, NULL_PLACEHOLDER)) => format!("{key}={NULL_KEY}"),
        Some((key, value)) => format!("{key}={}", value.replace('=', "%3D")),
        None => name.to_owned(),
    }
}

/// Gives the folders below `path` Hive's names.
pub(super) fn rename_keys(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        return Ok(());
    }
    for entry in fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()? {
        rename_keys(&entry.path())?;
        let renamed = path.join(hive_name(&entry.file_name().to_string_lossy()));
        if renamed != entry.path() {
            fs::rename(entry.path(), renamed)?;
        }
    }
    Ok(())
}

/// Moves what is in the folder `from` into the folder `to`.
pub(super) fn merge(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        match from.is_dir() && to.is_dir() {
            true => merge(&from, &to)?,
            false => fs::rename(from, to)?,
        }
    }
    Ok(())
}

/// Deletes `files`, and the folders below `top` that this leaves empty.
pub(super) fn delete(files: &[PathBuf], top: &Path) -> io::Result<()> {
    for file in files {
        match fs::remove_file(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed?,
        }
        let mut above = file.ancestors().skip(1).take_while(|&folder| folder != top);
        while above.next().is_some_and(|it| fs::remove_dir(it).is_ok()) {}
    }
    sync_folders(files, top);
    Ok(())
}
