//! Holds back what a `COPY` writes until all of it is written. DataFusion would put the rows before
//! an error in the old file's place, as a file that looks whole.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use datafusion::common::{Result, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::{StreamExt, TryStreamExt};
use manylane_common::task::blocking;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt, WriteMultipart};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::parts::Parts;
use super::{IfExists, NULL_PLACEHOLDER};
use crate::files::partition_keys::NULL_KEY;
use crate::formats::{FileKind, PathFormat};
use crate::stores::literal_url;
use crate::stores::staging_folder::{PREFIX, StagingFolder};

/// A larger file is uploaded in parts of this size, of which S3 takes 10,000.
const PART_BYTES: usize = 16 << 20;

const COPIES_AT_ONCE: usize = 16;

const SYNC_PERIOD: Duration = Duration::from_millis(100);

/// A hidden folder, on the target's file system if it has one. Dropping it discards the output.
pub(super) struct Staging {
    folder: StagingFolder,
    target: CopyTarget,
    url: ListingTableUrl,
    /// Where the output goes in its store.
    pub key: Key,
}

enum CopyTarget {
    /// A file, or a folder that is not there yet.
    Replace(PathBuf),
    /// A folder whose files stay.
    Join(PathBuf),
    /// A folder whose files go.
    Exchange(PathBuf),
    /// A pipe or a device.
    Stream(PathBuf),
    /// With the objects that are to go.
    Remote(Arc<dyn ObjectStore>, Vec<Key>),
}

impl Staging {
    /// `existing` is given if the target is a folder.
    pub(super) async fn new(
        target: &str,
        existing: Option<IfExists>,
        kind: FileKind,
        runtime: &RuntimeEnv,
    ) -> Result<Self> {
        let is_folder = existing.is_some();
        let url = match (
            target.contains("://"),
            target.strip_prefix("~/").zip(std::env::home_dir()),
        ) {
            (true, _) => ListingTableUrl::parse(target)?,
            (_, Some((rest, home))) => literal_url(&home.join(rest), is_folder)?,
            _ => literal_url(target.as_ref(), is_folder)?,
        };
        let key = url.prefix().clone();
        if url.scheme().starts_with("http") {
            return plan_err!("a web server cannot be written to, but a bucket can, as s3://");
        } else if url.scheme() != "file" {
            let (store, mut old) = (runtime.object_store(&url)?, Vec::new());
            if let Some(existing) = existing {
                old = store
                    .list(Some(&key))
                    .map_ok(|meta| meta.location)
                    .try_collect()
                    .await?;
                // Those are another `COPY`'s parts.
                old.retain(|old: &Key| !old.parts().any(|part| part.as_ref().starts_with(PREFIX)));
                if !check(old.iter().map(|key| key.to_string()), existing, kind)? {
                    old.clear();
                }
            }
            let (folder, target) = (
                StagingFolder::new_in(&std::env::temp_dir())?,
                CopyTarget::Remote(store, old),
            );
            return Ok(Self {
                folder,
                target,
                url,
                key,
            });
        }
        let path = url.get_url().to_file_path().unwrap_or_default();
        let is_stream = path
            .metadata()
            .is_ok_and(|found| !found.is_file() && !found.is_dir());
        if is_stream || path.starts_with("/dev/fd") || path == Path::new("/dev/stdout") {
            let (folder, target) = (
                StagingFolder::new_in(&std::env::temp_dir())?,
                CopyTarget::Stream(path),
            );
            return Ok(Self {
                folder,
                target,
                url,
                key,
            });
        }
        // A link stays, and what it leads to is replaced.
        let path: PathBuf = path.canonicalize().unwrap_or(path).components().collect();
        let target = match existing {
            Some(_) if path.is_file() => {
                return plan_err!("it is a file, and the output is a folder");
            }
            Some(existing) if path.is_dir() => {
                let old = published_files(&path)?;
                let names = old.iter().filter_map(|file| file.strip_prefix(&path).ok());
                let names = names.map(|name| name.to_string_lossy().into_owned());
                match check(names, existing, kind)? {
                    true if std::env::current_dir().is_ok_and(|here| here.starts_with(&path)) => {
                        return plan_err!(
                            "OVERWRITE cannot replace the working folder; choose one within it"
                        );
                    }
                    true => CopyTarget::Exchange(path.clone()),
                    false => CopyTarget::Join(path.clone()),
                }
            }
            _ => CopyTarget::Replace(path.clone()),
        };
        let mut places = path
            .ancestors()
            .skip(usize::from(!matches!(target, CopyTarget::Join(_))));
        let folder = StagingFolder::new_in(places.find(|place| place.is_dir()).unwrap_or(&path))?;
        Ok(Self {
            folder,
            target,
            url,
            key,
        })
    }

    /// The file or folder to write.
    pub(super) fn path(&self) -> PathBuf {
        self.folder.path().join("output")
    }

    /// A hidden folder for other processes to write to, in the target's store.
    pub(super) fn parts_url(&self) -> Result<ListingTableUrl> {
        if !matches!(self.target, CopyTarget::Remote(..)) {
            return literal_url(&self.folder.path().join("parts"), true);
        }
        let name = self.folder.path().file_name().unwrap_or_default();
        let target = self.url.as_str().trim_end_matches('/');
        ListingTableUrl::parse(format!("{target}/{}/", name.display()))
    }

    /// Syncs a single file again and again while it grows, so that little is left to wait for in the end.
    pub(super) async fn keep_synced(&self) -> Result<()> {
        while matches!(self.target, CopyTarget::Replace(_)) && !self.path().is_dir() {
            let folder = self.folder.path().to_owned();
            let sync = move || {
                // The caller's runtime may have no timers.
                std::thread::sleep(SYNC_PERIOD);
                let sync = |file: &PathBuf| File::open(file)?.sync_data();
                Ok(files(&folder)?.iter().try_for_each(sync)?)
            };
            blocking(sync).await?;
        }
        Ok(())
    }

    /// Moves the output to its place.
    pub(super) async fn publish(self, parts: Option<&Parts>) -> Result<()> {
        let (staged, parts) = (self.path(), parts.map(Parts::chosen).unwrap_or_default());
        let CopyTarget::Remote(store, old) = &self.target else {
            let publish = move || {
                for part in parts.iter().filter_map(Key::filename) {
                    merge(&self.folder.path().join("parts").join(part), &staged)?;
                }
                rename_keys(&staged)?;
                Ok(self.publish_here(&staged)?)
            };
            return blocking(publish).await;
        };
        rename_keys(&staged)?;
        let mut moves = Vec::new();
        for part in &parts {
            for file in store.list(Some(part)).try_collect::<Vec<_>>().await? {
                let within = &file.location.as_ref()[part.as_ref().len()..];
                let within = Vec::from_iter(within.split('/').map(hive_name)).join("/");
                let key = format!("{}{within}", self.key);
                let key = Key::parse(key).map_err(object_store::Error::from)?;
                moves.push(async move { store.copy(&file.location, &key).await });
            }
        }
        let moves = futures::stream::iter(moves).buffer_unordered(COPIES_AT_ONCE);
        moves.try_collect::<()>().await?;
        for file in files(&staged)? {
            let within = file
                .strip_prefix(&staged)
                .unwrap_or(&file)
                .to_string_lossy();
            let key =
                Key::parse(format!("{}/{within}", self.key)).map_err(object_store::Error::from)?;
            upload(&file, &**store, &key).await?;
        }
        for key in old {
            store.delete(key).await?;
        }
        Ok(())
    }

    fn publish_here(&self, staged: &Path) -> io::Result<()> {
        let path = match &self.target {
            CopyTarget::Stream(path) => {
                let mut out = File::options().append(true).open(path)?;
                return io::copy(&mut File::open(staged)?, &mut out).map(drop);
            }
            CopyTarget::Replace(path) | CopyTarget::Join(path) | CopyTarget::Exchange(path) => path,
            CopyTarget::Remote(..) => return Ok(()),
        };
        // Without this, a power cut could leave the new name on data that never reached the disk.
        files(staged)?
            .iter()
            .try_for_each(|file| File::open(file)?.sync_all())?;
        if let Ok(old) = path.metadata() {
            fs::set_permissions(staged, old.permissions())?;
        }
        let parent = path.parent().unwrap_or(path);
        fs::create_dir_all(parent)?;
        match self.target {
            CopyTarget::Join(_) => merge(staged, path)?,
            CopyTarget::Exchange(_) => self.exchange(staged, path)?,
            _ => fs::rename(staged, path)?,
        }
        // Not every file system can sync a folder.
        let _ = File::open(parent).and_then(|folder| folder.sync_all());
        Ok(())
    }

    /// In one step where the file system can, and otherwise in two.
    fn exchange(&self, staged: &Path, path: &Path) -> io::Result<()> {
        renameat_with(CWD, staged, CWD, path, RenameFlags::EXCHANGE).or_else(|_| {
            let aside = self.folder.path().join("old");
            fs::rename(path, &aside)?;
            fs::rename(staged, path).inspect_err(|_| drop(fs::rename(&aside, path)))
        })
    }
}

/// Whether a folder with these files is to be emptied. It is only if they all look like earlier output.
fn check(
    mut names: impl Iterator<Item = String>,
    existing: IfExists,
    kind: FileKind,
) -> Result<bool> {
    let kind_of = |path: &str| {
        Some(PathFormat::of(path))
            .filter(|format| !format.is_txt())?
            .kind
    };
    if existing == IfExists::Append {
        return match names.find(|name| kind_of(name).is_some_and(|own| own != kind)) {
            Some(other) => plan_err!("APPEND would put {} files beside '{other}'", kind.name()),
            None => Ok(false),
        };
    }
    let Some(first) = names.next() else {
        return Ok(false);
    };
    if existing == IfExists::Refuse {
        return plan_err!(
            "the folder has files, such as '{first}'; add the option (OVERWRITE) or (APPEND)"
        );
    }
    let is_output = |path: &String| {
        let name = path.rsplit('/').next().unwrap_or(path);
        let is_note = ["_SUCCESS", "_metadata", "_common_metadata", ".DS_Store"].contains(&name);
        is_note || name.ends_with(".crc") || kind_of(name) == Some(kind)
    };
    match std::iter::once(first)
        .chain(names)
        .find(|name| !is_output(name))
    {
        Some(other) => plan_err!(
            "OVERWRITE would delete '{other}', which is no {} file; move it, or choose another folder",
            kind.name()
        ),
        None => Ok(true),
    }
}

/// Those at or below `path`. Links are not followed.
fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.symlink_metadata()?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let below = fs::read_dir(path)?.map(|entry| files(&entry?.path()));
    Ok(below.collect::<io::Result<Vec<_>>>()?.concat())
}

/// Those in `folder`, but for another `COPY`'s staging, which may go at any moment.
fn published_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !entry.file_name().to_string_lossy().starts_with(PREFIX) {
            found.extend(files(&entry.path())?);
        }
    }
    Ok(found)
}

/// The name that Hive gives to what DataFusion calls `name`. With a second `=`, DuckDB would see no key in it.
fn hive_name(name: &str) -> String {
    match name.split_once('=') {
        Some((key, NULL_PLACEHOLDER)) => format!("{key}={NULL_KEY}"),
        Some((key, value)) => format!("{key}={}", value.replace('=', "%3D")),
        None => name.to_owned(),
    }
}

/// Gives the folders below `path` Hive's names.
fn rename_keys(path: &Path) -> io::Result<()> {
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

fn merge(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        match from.is_dir() && to.is_dir() {
            true => merge(&from, &to)?,
            false => fs::rename(from, to)?,
        }
    }
    Ok(())
}

/// An object appears only once its last part has arrived.
async fn upload(path: &Path, store: &dyn ObjectStore, key: &Key) -> Result<()> {
    let mut file = File::open(path)?;
    if file.metadata()?.len() <= PART_BYTES as u64 {
        return Ok(store.put(key, fs::read(path)?.into()).await.map(drop)?);
    }
    let mut parts =
        WriteMultipart::new_with_chunk_size(store.put_multipart(key).await?, PART_BYTES);
    let send = async {
        loop {
            let mut part = Vec::new();
            if (&mut file).take(PART_BYTES as u64).read_to_end(&mut part)? == 0 {
                return Result::<_>::Ok(());
            }
            parts.wait_for_capacity(4).await?;
            parts.put(part.into());
        }
    };
    match send.await {
        Ok(()) => Ok(parts.finish().await.map(drop)?),
        Err(error) => {
            let _ = parts.abort().await;
            Err(error)
        }
    }
}
