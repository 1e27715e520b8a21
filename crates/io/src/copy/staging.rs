//! Holds back what a `COPY` writes until all of it is written. DataFusion would put the rows before
//! an error in the old file's place, as a file that looks whole.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::{StreamExt, TryStreamExt};
use manylane_common::task::blocking;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::cancel::Cancelled;
use super::commit::TargetFolder;
use super::disk;
use super::existing::{FolderWrite, IfExists};
use super::upload::{MAX_REQUEST_BYTES, upload};
use crate::folders::journal::below;
use crate::home::expand_home;
use crate::stores::literal_url;
use crate::stores::local::LocalStore;
use crate::stores::pinned::PinnedFile;
use crate::stores::temp_folder::{TempFolder, name_disk, remove_abandoned};

const FILE_FOR_FOLDER: &str = "it is a file, and the output is a folder";

const FILES_AT_ONCE: usize = 4;

const SYNC_PERIOD: Duration = Duration::from_millis(25);

/// A hidden folder, on the target's file system if it has one. Dropping it discards the output.
pub(super) struct Staging {
    folder: TempFolder,
    target: CopyTarget,
    url: ListingTableUrl,
    /// Present if the target is a folder.
    write: Option<FolderWrite>,
}

enum CopyTarget {
    /// A file or a folder, with every link resolved.
    Disk(PathBuf),
    /// A pipe or a device.
    Stream(PathBuf),
    Bucket(Arc<dyn ObjectStore>),
}

fn folder_on_disk(path: &Path) -> Result<TargetFolder> {
    Ok(TargetFolder {
        store: Arc::new(LocalStore::default()),
        url: literal_url(path, true)?,
        disk: Some(path.to_owned()),
    })
}

fn folder_in_bucket(store: &Arc<dyn ObjectStore>, url: &ListingTableUrl) -> TargetFolder {
    TargetFolder {
        store: store.clone(),
        url: url.clone(),
        disk: None,
    }
}

/// A bucket would take an object and a folder of one name, and a reader would then see only the object. A writer need not be
/// allowed to look.
async fn refuse_namesake(store: &dyn ObjectStore, key: &Key, is_folder: bool) -> Result<()> {
    match is_folder {
        true if store
            .head(key)
            .await
            .is_ok_and(|file| file.size > 0 && key.filename().is_some()) =>
        {
            plan_err!("{FILE_FOR_FOLDER}")
        }
        false if matches!(store.list(Some(key)).next().await, Some(Ok(_))) => {
            plan_err!("it is a folder; end its name with / to write there")
        }
        _ => Ok(()),
    }
}

impl Staging {
    pub(super) async fn new(
        target: &str,
        write: Option<FolderWrite>,
        runtime: &RuntimeEnv,
    ) -> Result<Self> {
        let url = match target.contains("://") {
            true => ListingTableUrl::parse(target)?,
            false => literal_url(&expand_home(target), write.is_some())?,
        };
        Self::at(url, write, runtime).await
    }

    pub(super) async fn at(
        url: ListingTableUrl,
        write: Option<FolderWrite>,
        runtime: &RuntimeEnv,
    ) -> Result<Self> {
        let path = url.get_url().to_file_path().unwrap_or_default();
        let is_stream = (path.metadata()).is_ok_and(|found| !found.is_file() && !found.is_dir());
        let (folder, target) = if url.scheme().starts_with("http") {
            return plan_err!("a web server cannot be written to, but a bucket can, as s3://");
        } else if url.scheme() != "file" {
            let store = runtime.object_store(&url)?;
            refuse_namesake(&*store, url.prefix(), write.is_some()).await?;
            if let Some(write) = &write {
                folder_in_bucket(&store, &url).check(write).await?;
            }
            (TempFolder::new()?, CopyTarget::Bucket(store))
        } else if is_stream || path.starts_with("/dev/fd") || path == Path::new("/dev/stdout") {
            (TempFolder::new()?, CopyTarget::Stream(path))
        } else {
            // A link stays, and what it leads to is replaced.
            let path: PathBuf = path.components().collect();
            let path = path.canonicalize().unwrap_or(path);
            let folder = Self::on_disk(&path, write.as_ref()).await?;
            (folder, CopyTarget::Disk(path))
        };
        Ok(Self {
            folder,
            target,
            url,
            write,
        })
    }

    async fn on_disk(path: &Path, write: Option<&FolderWrite>) -> Result<TempFolder> {
        let above = (path.ancestors().skip(1).find(|it| it.is_dir())).unwrap_or(path);
        let Some(write) = write else {
            return Ok(TempFolder::new_in(above)?);
        };
        let is_here = std::env::current_dir().is_ok_and(|here| here.starts_with(path));
        let overwrites = write.existing == IfExists::Overwrite;
        if path.is_file() {
            return plan_err!("{FILE_FOR_FOLDER}");
        } else if overwrites && is_here && !disk::files(path)?.is_empty() {
            return plan_err!("OVERWRITE cannot replace the working folder; choose one within it");
        }
        folder_on_disk(path)?.check(write).await?;
        [above, path].into_iter().for_each(remove_abandoned);
        // Beside the target, it outlasts another COPY that replaces the whole folder.
        Ok(match path.metadata() {
            Ok(own) if is_here || own.dev() != above.metadata()?.dev() => TempFolder::new_in(path)?,
            Ok(_) => TempFolder::new_in(above).or_else(|_| TempFolder::new_in(path))?,
            Err(_) => TempFolder::new_in(above)?,
        })
    }

    /// Where the output goes in its store.
    pub(super) fn key(&self) -> &Key {
        self.url.prefix()
    }

    /// The file or folder to write.
    pub(super) fn path(&self) -> PathBuf {
        self.folder.path().join("output")
    }

    /// A hidden folder for other processes to write to, in the target's store.
    pub(super) fn parts_url(&self) -> Result<ListingTableUrl> {
        if !matches!(self.target, CopyTarget::Bucket(..)) {
            return literal_url(&self.folder.path().join("parts"), true);
        }
        let name = self.folder.path().file_name().unwrap_or_default();
        let target = self.url.as_str().trim_end_matches('/');
        ListingTableUrl::parse(format!("{target}/{}/", name.display()))
    }

    /// Syncs a single file again and again while it grows, so that little is left to wait for in the end.
    pub(super) async fn keep_synced(&self) -> Result<()> {
        while matches!(self.target, CopyTarget::Disk(_)) && self.write.is_none() {
            let path = self.path();
            let sync = move || {
                // The caller's runtime may have no timers.
                std::thread::sleep(SYNC_PERIOD);
                let synced = File::open(&path).map_or(Ok(()), |file| file.sync_data());
                Ok(synced.map_err(|error| name_disk(error, &path))?)
            };
            blocking(sync).await?;
        }
        Ok(())
    }

    /// Moves the output to its place. `parts` are the folders that other processes have written.
    pub(super) async fn publish(self, parts: Vec<Key>, cancelled: Cancelled) -> Result<()> {
        let own = Arc::new(self);
        let published = match &own.target {
            CopyTarget::Bucket(store) => return own.upload(store, &parts, &cancelled).await,
            CopyTarget::Stream(path) => {
                let (path, staged) = (path.clone(), own.path());
                let copy = move || {
                    let mut out = File::options().append(true).open(path)?;
                    Ok(io::copy(&mut File::open(staged)?, &mut out).map(drop)?)
                };
                return blocking(copy).await;
            }
            CopyTarget::Disk(path) => own.clone().move_to(path.clone(), parts, &cancelled).await,
        };
        let published = published.map_err(|error| match error {
            DataFusionError::IoError(error) => name_disk(error, own.folder.path()).into(),
            error => error,
        });
        // After an exchange, this deletes the old folder.
        let _ = tokio::task::spawn_blocking(move || drop(own)).await;
        published
    }

    async fn move_to(
        self: Arc<Self>,
        path: PathBuf,
        parts: Vec<Key>,
        cancelled: &Cancelled,
    ) -> Result<()> {
        let (staged, from) = (self.path(), self.folder.path().join("parts"));
        let prepare = move || {
            for part in parts.iter().filter_map(Key::filename) {
                disk::merge(&from.join(part), &staged)?;
            }
            disk::rename_keys(&staged)?;
            Ok(disk::sync_tree(&staged)?)
        };
        blocking(prepare).await?;
        cancelled.check()?;
        let rename = |flags| {
            let (own, path) = (self.clone(), path.clone());
            blocking(move || Ok(own.rename(&path, flags)?))
        };
        let Some(write) = &self.write else {
            return rename(None).await;
        };
        if !path.is_dir() {
            match rename(None).await {
                // Another COPY has made the folder meanwhile.
                Err(_) if path.is_dir() => {}
                renamed => return renamed,
            }
        }
        let target = folder_on_disk(&path)?;
        let lock = target.lock().await?;
        if write.existing == IfExists::Overwrite && !self.folder.path().starts_with(&path) {
            target.replaced(write, &[]).await?;
            // Not every file system can.
            if rename(Some(RenameFlags::EXCHANGE)).await.is_ok() {
                return Ok(());
            }
        }
        let (staged, new) = (self.path(), disk::names(&self.path())?);
        let placed = Vec::from_iter(new.iter().map(|name| path.join(name)));
        let place = blocking(move || {
            disk::merge(&staged, &path)?;
            disk::sync_folders(&placed, &path);
            Ok(())
        });
        (target.commit(write, new, place, &self.folder, lock.is_some())).await
    }

    fn rename(&self, path: &Path, flags: Option<RenameFlags>) -> io::Result<()> {
        let staged = self.path();
        if let Ok(old) = path.metadata() {
            fs::set_permissions(&staged, old.permissions())?;
        }
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        match flags {
            Some(flags) => renameat_with(CWD, &staged, CWD, path, flags)?,
            None => disk::replace(&staged, path)?,
        }
        let top = self.folder.path().parent().unwrap_or(path);
        disk::sync_folders(&[path.to_owned()], top);
        Ok(())
    }

    async fn upload(
        &self,
        store: &Arc<dyn ObjectStore>,
        parts: &[Key],
        cancelled: &Cancelled,
    ) -> Result<()> {
        let (staged, local): (_, Arc<dyn ObjectStore>) =
            (self.path(), Arc::new(LocalStore::default()));
        let open = async |path: &Path| {
            let key = Key::from_filesystem_path(path).map_err(object_store::Error::from)?;
            Result::<_>::Ok(PinnedFile::new(local.clone(), local.head(&key).await?))
        };
        let Some(write) = &self.write else {
            return upload(&open(&staged).await?, store, self.key(), cancelled).await;
        };
        disk::rename_keys(&staged)?;
        // Each with its new name, and whether the bucket can copy it.
        let mut files = Vec::new();
        for name in disk::names(&staged)? {
            files.push((open(&staged.join(&name)).await?, name, false));
        }
        for part in parts {
            for file in store.list(Some(part)).try_collect::<Vec<_>>().await? {
                let within = &file.location.as_ref()[part.as_ref().len() + 1..];
                let name = Vec::from_iter(within.split('/').map(disk::hive_name)).join("/");
                let is_copied = file.size <= MAX_REQUEST_BYTES;
                files.push((PinnedFile::new(store.clone(), file), name, is_copied));
            }
        }
        let new = files.iter().map(|(_, name, _)| name.clone()).collect();
        let failure = std::sync::OnceLock::new();
        let send = async |(file, name, is_copied): (PinnedFile, String, bool)| {
            let key = below(self.key(), &name)?;
            cancelled.check()?;
            match is_copied {
                _ if failure.get().is_some() => Ok(()),
                true => Ok(store.copy(&file.meta.location, &key).await?),
                false => upload(&file, store, &key, cancelled).await,
            }
        };
        // After a failure those on their way go on to their ends, so that none lands after the removal.
        let sends = Vec::from_iter(files.into_iter().map(|file| async {
            let _ = send(file)
                .await
                .map_err(|error| failure.set(Arc::new(error)));
        }));
        let place = async {
            futures::stream::iter(sends)
                .buffer_unordered(FILES_AT_ONCE)
                .count()
                .await;
            match failure.get() {
                Some(error) => Err(DataFusionError::Shared(error.clone())),
                None => cancelled.check(),
            }
        };
        let target = folder_in_bucket(store, &self.url);
        target.commit(write, new, place, &self.folder, false).await
    }
}
