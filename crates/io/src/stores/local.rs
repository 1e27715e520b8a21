//! The local file system, on which the files of a `COPY` are [written in place](super::staged_file).

use std::fmt;

use async_trait::async_trait;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions, Result,
};
use futures::stream::BoxStream;

use super::staged_file::StagedPath;

#[derive(Debug, Default)]
pub(crate) struct LocalStore(LocalFileSystem);

impl fmt::Display for LocalStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for LocalStore {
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
    use crate::stores::temp_folder::TempFolder;

    #[tokio::test]
    async fn a_removed_staging_folder_stays_gone() -> Result<(), Box<dyn std::error::Error>> {
        let (parent, disk) = (tempfile::tempdir()?, LocalStore::default());
        let staging = TempFolder::new_in(parent.path())?;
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
}
