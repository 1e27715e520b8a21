//! Adds files to a folder and deletes others, on a disk or in a bucket, under a [journal](crate::folders::journal).

use std::collections::{HashMap, HashSet};
use std::fs::{File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::common::{Result, exec_err};
use datafusion::datasource::listing::ListingTableUrl;
use futures::{StreamExt, TryStreamExt};
use manylane_common::task::blocking;
use object_store::path::Path as Key;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

use super::disk;
use super::existing::{FolderWrite, refuse_tables};
use crate::folders::Entries;
use crate::folders::journal::{self, FileVersion, Journal, Record, below, record_name};
use crate::stores::temp_folder::{ABANDONED_AFTER, TempFolder, is_temp_folder};

/// A listing is stale if another `COPY` has ended during it.
const MAX_LISTINGS: usize = 20;

/// The target of a `COPY`.
pub(super) struct TargetFolder {
    pub store: Arc<dyn ObjectStore>,
    pub url: ListingTableUrl,
    /// Absent for a bucket.
    pub disk: Option<PathBuf>,
}

struct Contents {
    /// The files that a reader would find, by their names from the folder on.
    names: Vec<String>,
    journals: Vec<Journal>,
    /// In a bucket, what a cluster's executors have written for a `COPY` that is long gone.
    abandoned: Vec<Key>,
}

impl TargetFolder {
    fn key(&self) -> &Key {
        self.url.prefix()
    }

    fn name_of<'a>(&self, key: &'a Key) -> &'a str {
        key.as_ref()[self.key().as_ref().len()..].trim_start_matches('/')
    }

    /// The journal `own` is passed over, since a writer need not be allowed to read.
    async fn contents(&self, own: Option<&str>) -> Result<Contents> {
        for _ in 0..MAX_LISTINGS {
            let (mut names, abandoned) = match self.disk.clone() {
                Some(path) => (blocking(move || Ok(disk::names(&path)?)).await?, Vec::new()),
                None => self.list_bucket().await?,
            };
            let key = |name: &String| below(self.key(), name).ok();
            let keys = Vec::from_iter(names.iter().filter_map(key));
            let is_other =
                |key: &&Key| own.is_none() || key.filename().and_then(record_name).unzip().0 != own;
            let Some(journals) = Journal::all(&*self.store, keys.iter().filter(is_other)).await?
            else {
                continue;
            };
            let hidden = journal::hidden(&journals)?;
            names.retain(|name| {
                name.rsplit('/').next().and_then(record_name).is_none()
                    && key(name).is_none_or(|key| !hidden.contains(&key))
            });
            return Ok(Contents {
                names,
                journals,
                abandoned,
            });
        }
        exec_err!("other statements keep changing the folder")
    }

    async fn list_bucket(&self) -> Result<(Vec<String>, Vec<Key>)> {
        let listed: Vec<_> = self.store.list(Some(self.key())).try_collect().await?;
        let is_staged =
            |file: &ObjectMeta| self.name_of(&file.location).split('/').any(is_temp_folder);
        let (mut staged, placed): (Vec<_>, Vec<_>) = listed.into_iter().partition(is_staged);
        let long_ago = chrono::Utc::now() - ABANDONED_AFTER;
        if staged.iter().any(|file| file.last_modified > long_ago) {
            staged.clear();
        }
        let names = placed
            .iter()
            .map(|it| self.name_of(&it.location).to_owned());
        let abandoned = staged.into_iter().map(|file| file.location);
        Ok((names.collect(), abandoned.collect()))
    }

    /// Refuses what `write` could not do whatever its rows are, before the work is done.
    pub(super) async fn check(&self, write: &FolderWrite) -> Result<()> {
        let (names, mut around) = (self.contents(None).await?.names, Entries::default());
        (around.add_surroundings(&*self.store, self.url.get_url(), self.key())).await?;
        let keys = Vec::from_iter(names.iter().flat_map(|name| below(self.key(), name)));
        let keys = Vec::from_iter(keys.iter().chain(around.paths()));
        refuse_tables(self.key(), keys.into_iter())?;
        write.replaced(&names, &[]).map(drop)
    }

    /// On a disk, those who change a folder take turns. It is absent where the file system has no locks.
    pub(super) async fn lock(&self) -> Result<Option<File>> {
        let Some(path) = self.disk.clone() else {
            return Ok(None);
        };
        let lock = move || {
            loop {
                let folder = File::open(&path)?;
                match folder.lock() {
                    // The one before has put another folder in its place.
                    Ok(()) if folder.metadata()?.ino() != path.metadata()?.ino() => {}
                    locked => return Ok(locked.ok().map(|()| folder)),
                }
            }
        };
        blocking(lock).await
    }

    /// The files that `write` would delete for `new`, as the folder is now.
    pub(super) async fn replaced(
        &self,
        write: &FolderWrite,
        new: &[String],
    ) -> Result<Vec<String>> {
        write.replaced(&self.contents(None).await?.names, new)
    }

    /// Makes the files `new`, which `place` puts in the folder, a part of it in place of those that `write` replaces.
    pub(super) async fn commit(
        &self,
        write: &FolderWrite,
        new: Vec<String>,
        place: impl Future<Output = Result<()>>,
        staging: &TempFolder,
        is_locked: bool,
    ) -> Result<()> {
        let contents = self.contents(None).await?;
        let old = write.replaced(&contents.names, &new)?;
        // Readers leave these files out, so a failure to delete them need not stop this COPY.
        let _ = self.delete(contents.abandoned).await;
        for mut journal in contents.journals {
            let is_dead =
                is_locked && journal.folder == *self.key() || journal.is_alive() == Some(false);
            if is_dead || journal.end.is_some() {
                let _ = self.finish(&mut journal, staging, is_dead).await;
            }
        }
        let is_in_scope = write.scope(&new);
        let replaces =
            !old.is_empty() || self.disk.is_none() && new.iter().any(|it| is_in_scope(it));
        if new.len() <= 1 && !replaces {
            return place.await;
        }
        let mut own = Journal::new(self.key().clone(), staging.stem());
        let begin = own.begin.insert(Record::new(new.clone())).clone();
        let committed = async {
            self.create(&own.path("begin"), begin, staging).await?;
            place.await?;
            let old = match replaces && !is_locked {
                true => self.displace_rivals(write, &new, staging).await?,
                false => old,
            };
            let end = self
                .create(&own.path("end"), self.commit_record(old).await?, staging)
                .await?;
            // Whoever aborts a COPY deletes this record before the other.
            let begin = Record::read(&*self.store, &own.path("begin")).await;
            Result::<_>::Ok(
                match !matches!(begin, Ok(None)) || self.is_applied(&new).await? {
                    true => end,
                    false => Record::new(new.clone()),
                },
            )
        };
        let failure = committed.await.map(|end| own.end = Some(end)).err();
        let finished = self.finish(&mut own, staging, true).await;
        match (own.end.filter(|end| end.is_commit), failure) {
            (Some(end), _) if end.files.is_empty() => Ok(()),
            (Some(_), _) => finished.map_err(|error| {
                error.context(
                    "the new rows are in place, but other programs will see the old ones too until a \
                     later COPY can delete their files",
                )
            }),
            (None, Some(failure)) => Err(failure),
            (None, None) => exec_err!(
                "another COPY was replacing the same files, so this one has changed nothing"
            ),
        }
    }

    async fn commit_record(&self, old: Vec<String>) -> Result<Record> {
        let mut versions = HashMap::new();
        if self.disk.is_some() {
            for key in old.iter().flat_map(|name| below(self.key(), name)) {
                let file = self.store.head(&key).await;
                versions.extend(file.map(|file| (key, FileVersion::of(&file, false))));
            }
        } else if !old.is_empty() {
            let listed = self.store.list(Some(self.key()));
            versions = (listed
                .map_ok(|file| (file.location.clone(), FileVersion::of(&file, true))))
            .try_collect()
            .await?;
        }
        let own = old
            .iter()
            .map(|name| Ok(versions.remove(&below(self.key(), name)?)));
        let own = own.collect::<Result<_>>()?;
        Ok(Record::commit(old, own))
    }

    /// Whether all of `new` are there, when another `COPY` has finished this one's journal: it may have found it committed.
    async fn is_applied(&self, new: &[String]) -> Result<bool> {
        let present = HashSet::<String>::from_iter(self.contents(None).await?.names);
        Ok(new.iter().all(|name| present.contains(name)))
    }

    /// Aborts each other `COPY` that is adding files where `new` replaces them, and gives the files to delete. Without a
    /// lock, two that overwrite would else both keep their rows.
    async fn displace_rivals(
        &self,
        write: &FolderWrite,
        new: &[String],
        staging: &TempFolder,
    ) -> Result<Vec<String>> {
        let (is_in_scope, contents) = (
            write.scope(new),
            self.contents(Some(&staging.stem())).await?,
        );
        let mut has_rivals = false;
        for mut journal in contents.journals {
            if journal.end.is_none()
                && (journal.hidden()?.iter()).any(|key| is_in_scope(self.name_of(key)))
            {
                self.finish(&mut journal, staging, false).await?;
                has_rivals = true;
            }
        }
        let mut names = match has_rivals {
            true => self.contents(Some(&staging.stem())).await?.names,
            false => contents.names,
        };
        let own = HashSet::<&String>::from_iter(new);
        names.retain(|name| !own.contains(name));
        write.replaced(&names, new)
    }

    /// Aborts `journal` unless it has ended, and deletes the files that it hides. The records of an aborted one stay unless
    /// it `has_stopped`, since it may still be adding files.
    async fn finish(
        &self,
        journal: &mut Journal,
        staging: &TempFolder,
        has_stopped: bool,
    ) -> Result<()> {
        let [begin, end] = ["begin", "end"].map(|extension| journal.path(extension));
        if let (None, Some(begun)) = (&journal.end, &journal.begin) {
            let abort = Record::new(begun.files.clone());
            let ended = self.create(&end, abort, staging).await?;
            // It may have committed and deleted both its records since it was listed.
            if journal.stem != staging.stem() && Record::read(&*self.store, &begin).await?.is_none()
            {
                return self.delete(vec![end]).await;
            }
            journal.end = Some(ended);
        }
        self.delete(journal.hidden()?).await?;
        if has_stopped || journal.end.as_ref().is_some_and(|end| end.is_commit) {
            self.delete(vec![begin]).await?;
            self.delete(vec![end]).await?;
        }
        Ok(())
    }

    /// Writes `record` unless there is one at `key`. Gives the one that is there in the end.
    async fn create(&self, key: &Key, record: Record, staging: &TempFolder) -> Result<Record> {
        let bytes = record.to_bytes();
        let is_created = match &self.disk {
            Some(top) => {
                let (path, staging) = (top.join(self.name_of(key)), staging.path().to_owned());
                let create = move || {
                    let mut file = (tempfile::Builder::new()
                        .permissions(Permissions::from_mode(0o666)))
                    .tempfile_in(staging)?;
                    file.write_all(&bytes)?;
                    file.as_file().sync_all()?;
                    match file.persist_noclobber(&path).map_err(|failed| failed.error) {
                        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
                        created => created?,
                    };
                    disk::sync_folders(std::slice::from_ref(&path), path.parent().unwrap_or(&path));
                    Ok(true)
                };
                blocking(create).await?
            }
            None => match (self
                .store
                .put_opts(key, bytes.clone().into(), PutMode::Create.into()))
            .await
            {
                Ok(_) => true,
                Err(Error::AlreadyExists { .. }) => false,
                // Some stores that speak S3 have no conditional writes.
                Err(error)
                    if matches!(error, Error::NotImplemented { .. })
                        || error.to_string().contains(": 501") =>
                {
                    self.store.put(key, bytes.into()).await.map(|_| true)?
                }
                Err(error) => return Err(error.into()),
            },
        };
        if is_created {
            return Ok(record);
        }
        match Record::read(&*self.store, key).await? {
            Some(other) => Ok(other),
            None => exec_err!("another COPY was changing the same files"),
        }
    }

    async fn delete(&self, keys: Vec<Key>) -> Result<()> {
        if let Some(top) = self.disk.clone() {
            let files = Vec::from_iter(keys.iter().map(|key| top.join(self.name_of(key))));
            return blocking(move || Ok(disk::delete(&files, &top)?)).await;
        }
        let keys = futures::stream::iter(keys).map(Ok).boxed();
        let mut deleted = self.store.delete_stream(keys);
        while let Some(result) = deleted.next().await {
            match result {
                Ok(_) | Err(Error::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
