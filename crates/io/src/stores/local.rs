//! The local file system, without the zeros that `object_store` writes to a buffer before it reads into it.
//!
//! A Parquet column of a row group is larger than the cache, so those zeros cost a trip to memory.
//! Files are read and not mapped, since a mapped file that another program shortens would kill the process.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions, Result,
};
use futures::stream::BoxStream;

use super::staging_folder::StagedPath;

#[derive(Debug, Default)]
pub(crate) struct LocalStore(LocalFileSystem);

fn read(path: PathBuf, ranges: Vec<Range<u64>>) -> Option<Vec<Bytes>> {
    let mut file = File::open(path).ok()?;
    let read = |range: Range<u64>| {
        let (len_bytes, mut bytes) = (range.end.checked_sub(range.start)?, Vec::new());
        bytes.try_reserve_exact(len_bytes.try_into().ok()?).ok()?;
        file.seek(SeekFrom::Start(range.start)).ok()?;
        (&mut file).take(len_bytes).read_to_end(&mut bytes).ok()?;
        (bytes.len() as u64 == len_bytes).then(|| bytes.into())
    };
    ranges.into_iter().map(read).collect()
}

impl fmt::Display for LocalStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for LocalStore {
    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let (path, wanted) = (self.0.path_to_filesystem(location)?, ranges.to_vec());
        match tokio::task::spawn_blocking(|| read(path, wanted)).await? {
            Some(bytes) => Ok(bytes),
            // The standard store fails too, with its usual message.
            None => self.0.get_ranges(location, ranges).await,
        }
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.0.get_opts(location, options).await
    }

    async fn put_opts(
        &self,
        location: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        match StagedPath::new(self.0.path_to_filesystem(location)?) {
            Some(staged) => staged.put(payload).await,
            None => self.0.put_opts(location, payload, options).await,
        }
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        match StagedPath::new(self.0.path_to_filesystem(location)?) {
            Some(staged) => staged.put_multipart().await,
            None => self.0.put_multipart_opts(location, options).await,
        }
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.0.delete_stream(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.0.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.0.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.0.copy_opts(from, to, options).await
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        self.0.rename_opts(from, to, options).await
    }
}

#[cfg(test)]
mod tests {
    use object_store::ObjectStoreExt;

    use super::*;
    use crate::stores::staging_folder::StagingFolder;

    #[tokio::test]
    async fn a_removed_staging_folder_stays_gone() -> Result<(), Box<dyn std::error::Error>> {
        let (parent, disk) = (tempfile::tempdir()?, LocalStore::default());
        let staging = StagingFolder::new_in(parent.path())?;
        let path = staging.path().join("output/k=1/a.csv");
        let key = Path::from_absolute_path(&path)?;
        let mut upload = disk.put_multipart(&key).await?;
        let [first, second] = ["ab", "cde"].map(|part| upload.put_part(part.into()));
        second.await?;
        first.await?;
        assert_eq!(std::fs::read_to_string(&path)?, "abcde");

        drop(staging);
        upload.put_part("late".into()).await?;
        upload.complete().await?;
        assert!(disk.put(&key, "late".into()).await.is_err());
        assert!(disk.put_multipart(&key).await.is_err());
        assert_eq!(parent.path().read_dir()?.count(), 0);
        Ok(())
    }

    #[tokio::test]
    async fn ranges_are_read_whole_or_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "0123456789").unwrap();
        let (disk, path) = (
            LocalStore::default(),
            Path::from_filesystem_path(&file).unwrap(),
        );
        let parts = disk.get_ranges(&path, &[7..10, 2..2, 1..4]).await;
        assert_eq!(parts.unwrap(), ["789", "", "123"]);
        let error = disk.get_ranges(&path, &[0..1, 10..12]).await.unwrap_err();
        assert!(error.to_string().contains("range was invalid"), "{error}");
    }
}
