//! The local file system as a connection sees it. Each file is checked when it is used, since a folder that was allowed
//! may have a link in it, or get one.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::local::LocalStore;
use crate::access::Access;

/// The URL scheme by which a connection's external tables name this store, so that it is used whoever reads them.
pub const CONFINED_SCHEME: &str = "allowed";

/// A store of local files that refuses any path outside the allowed folders.
#[derive(Clone, Debug)]
pub struct ConfinedStore {
    disk: Arc<LocalStore>,
    /// The rules that it enforces.
    pub access: Arc<Access>,
}

impl ConfinedStore {
    /// The local files that `access` allows.
    pub fn new(access: Access) -> Self {
        Self {
            disk: Arc::default(),
            access: Arc::new(access),
        }
    }

    fn check(&self, location: &Path) -> Result<&LocalStore> {
        let checked = self.access.check_file(format!("/{location}").as_ref());
        checked
            .map(|_| &*self.disk)
            .map_err(|refusal| Error::Generic {
                store: "the local files",
                source: Box::new(refusal),
            })
    }
}

impl fmt::Display for ConfinedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.disk.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for ConfinedStore {
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.check(location)?.get_opts(location, options).await
    }

    async fn put_opts(
        &self,
        location: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.check(location)?
            .put_opts(location, payload, options)
            .await
    }

    async fn put_multipart_opts(
        &self,
        location: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.check(location)?
            .put_multipart_opts(location, options)
            .await
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let own = self.clone();
        let checked = locations.map(move |location| {
            location.and_then(|location| own.check(&location).map(|_| location))
        });
        self.disk.delete_stream(checked.boxed())
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let own = self.clone();
        match self.check(prefix.unwrap_or(&Path::default())) {
            Ok(disk) => disk
                .list(prefix)
                .and_then(move |file| std::future::ready(own.check(&file.location).map(|_| file)))
                .boxed(),
            Err(error) => futures::stream::iter([Err(error)]).boxed(),
        }
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let listed = self
            .check(prefix.unwrap_or(&Path::default()))?
            .list_with_delimiter(prefix)
            .await?;
        listed
            .objects
            .iter()
            .try_for_each(|file| self.check(&file.location).map(drop))?;
        Ok(listed)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.check(from)
            .and(self.check(to))?
            .copy_opts(from, to, options)
            .await
    }
}
