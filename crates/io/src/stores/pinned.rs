//! Reads a file as it was when it was listed. Every read fails once the file has changed, so no query sees parts of two
//! versions, or takes a shortened file for a whole one.
//!
//! Files are read and not mapped, since a mapped file that another program shortens would kill the process.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::{Buf, Bytes};
use datafusion::common::{DataFusionError, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use manylane_common::scan::{changed, check_version, damaged};
use manylane_common::task::blocking;
use object_store::{
    GetOptions, GetResult, GetResultPayload, OBJECT_STORE_COALESCE_DEFAULT, ObjectMeta,
    ObjectStore, coalesce_ranges,
};
use rustix::io::{pread, retry_on_intr};
use tokio::runtime::Handle;

#[derive(Clone, Debug)]
pub(crate) struct PinnedFile {
    store: Arc<dyn ObjectStore>,
    pub meta: ObjectMeta,
}

impl PinnedFile {
    pub(crate) fn new(store: Arc<dyn ObjectStore>, meta: ObjectMeta) -> Self {
        Self { store, meta }
    }

    async fn get(&self, range: Option<Range<u64>>) -> Result<GetResult> {
        let options = GetOptions::new().with_range(range);
        match self.store.get_opts(&self.meta.location, options).await {
            Ok(found) => check_version(&self.meta, &found.meta).map(|()| found),
            // A cluster looks for this cause, since a machine may lack the file.
            Err(error @ object_store::Error::NotFound { .. }) => {
                Err(DataFusionError::from(error)
                    .context("it is no longer where the query found it"))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The open file, if it is on a disk.
    pub(crate) async fn on_disk(&self) -> Result<Option<DiskFile>> {
        // To ask another store would cost a request.
        if !self.store.to_string().starts_with("LocalFileSystem") {
            return Ok(None);
        }
        let found = self.get(None).await?;
        Ok(match found.payload {
            GetResultPayload::File(file, _) => Some(DiskFile {
                file,
                version: (found.meta.size, found.meta.last_modified.into()),
            }),
            GetResultPayload::Stream(_) => None,
        })
    }

    /// A download that breaks off is taken up where it stopped, as long as each try brings some bytes.
    fn download(&self, range: Range<u64>) -> BoxStream<'static, Result<Bytes>> {
        type Parts = BoxStream<'static, object_store::Result<Bytes>>;
        let next = |(file, mut range, mut open): (Self, Range<u64>, Option<Parts>)| async move {
            while !range.is_empty() {
                let has_brought_bytes = open.is_some();
                let mut parts = match open.take() {
                    Some(parts) => parts,
                    None => file.get(Some(range.clone())).await?.into_stream(),
                };
                match parts.next().await {
                    Some(Ok(part)) => {
                        range.start += part.len() as u64;
                        return Ok(Some((part, (file, range, Some(parts)))));
                    }
                    _ if has_brought_bytes => {}
                    Some(Err(error)) => return Err(error.into()),
                    None => return Err(damaged("the server sent too few bytes")),
                }
            }
            Ok(None)
        };
        futures::stream::try_unfold((self.clone(), range, None), next).boxed()
    }

    pub(crate) async fn range(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.ranges(vec![range]).await?.remove(0))
    }

    /// The ranges may be a damaged file's own word.
    pub(crate) async fn ranges(&self, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let is_within =
            |range: &Range<u64>| range.start <= range.end && range.end <= self.meta.size;
        if !ranges.iter().all(is_within) {
            return Err(damaged("it points past its own end"));
        }
        if let Some(file) = self.on_disk().await? {
            let read = move || ranges.into_iter().map(|range| file.range(range)).collect();
            return blocking(read).await;
        }
        let fetch = |range: Range<u64>| async {
            let mut bytes = reserve(range.end - range.start)?;
            let mut parts = self.download(range);
            while let Some(part) = parts.try_next().await? {
                bytes.extend_from_slice(&part);
            }
            Result::<_>::Ok(bytes.into())
        };
        coalesce_ranges(&ranges, fetch, OBJECT_STORE_COALESCE_DEFAULT).await
    }

    /// All bytes in turn. Reading may block.
    pub(crate) async fn reader(&self) -> Result<Box<dyn Read + Send>> {
        Ok(match self.on_disk().await? {
            Some(file) => Box::new(file),
            None => Box::new(DownloadReader {
                parts: self.download(0..self.meta.size).fuse().boxed(),
                part: Bytes::new(),
                runtime: Handle::current(),
            }),
        })
    }
}

/// Room for so many bytes, or an error where the allocator would abort.
pub(crate) fn reserve(len_bytes: u64) -> Result<Vec<u8>> {
    let mut room = Vec::new();
    match room.try_reserve_exact(len_bytes.try_into().unwrap_or(usize::MAX)) {
        Ok(()) => Ok(room),
        Err(_) => Err(DataFusionError::ResourcesExhausted(format!(
            "a part of it takes {len_bytes} bytes, unless it is damaged"
        ))),
    }
}

pub(crate) struct DiskFile {
    file: File,
    version: (u64, SystemTime),
}

impl DiskFile {
    /// It comes after a read, since a write sets the file's time before it changes any byte.
    fn check(&self) -> io::Result<()> {
        let now = self.file.metadata()?;
        match (now.len(), now.modified()?) == self.version {
            true => Ok(()),
            false => Err(changed()),
        }
    }

    /// Appends `len` bytes from `at` on, without writing zeros to their room first.
    pub(crate) fn append(
        &self,
        mut at: u64,
        mut len: usize,
        bytes: &mut Vec<u8>,
    ) -> io::Result<()> {
        bytes.reserve(len);
        while len > 0 {
            let room = &mut bytes.spare_capacity_mut()[..len];
            let count = retry_on_intr(|| Ok(pread(&self.file, &mut *room, at)?.0.len()))?;
            if count == 0 {
                return Err(changed());
            }
            // SAFETY: `pread` has filled so many bytes at the start of the spare capacity.
            unsafe { bytes.set_len(bytes.len() + count) };
            (at, len) = (at + count as u64, len - count);
        }
        self.check()
    }

    pub(crate) fn range(&self, range: Range<u64>) -> Result<Bytes> {
        let mut bytes = reserve(range.end - range.start)?;
        self.append(range.start, (range.end - range.start) as usize, &mut bytes)?;
        Ok(bytes.into())
    }
}

impl Read for DiskFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.check().map(|()| count)
    }
}

struct DownloadReader {
    parts: BoxStream<'static, Result<Bytes>>,
    part: Bytes,
    runtime: Handle,
}

impl Read for DownloadReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.is_empty() {
            match self.runtime.block_on(self.parts.try_next()) {
                Ok(Some(part)) => self.part = part,
                Ok(None) => break,
                Err(DataFusionError::IoError(error)) => return Err(error),
                Err(error) => return Err(io::Error::other(error.message().into_owned())),
            }
        }
        (&mut self.part).reader().read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use object_store::ObjectStoreExt;
    use object_store::memory::InMemory;
    use object_store::path::Path;

    use super::*;
    use crate::stores::local::LocalStore;

    #[tokio::test]
    async fn ranges_are_those_of_the_listed_version() -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        let path = Path::from_filesystem_path(&file)?;
        let stores: [Arc<dyn ObjectStore>; 2] =
            [Arc::new(LocalStore::default()), Arc::new(InMemory::new())];
        for store in stores {
            store.put(&path, "0123456789".into()).await?;
            let pinned = PinnedFile::new(store.clone(), store.head(&path).await?);
            let parts = pinned.ranges(vec![7..10, 2..2, 1..4]).await?;
            assert_eq!(parts, ["789", "", "123"]);
            let error = pinned.range(9..1 << 60).await.unwrap_err();
            assert!(error.to_string().contains("past its own end"), "{error}");
            store.put(&path, "abcdefghij".into()).await?;
            let error = pinned.range(0..1).await.unwrap_err();
            assert!(error.to_string().contains("it changed"), "{error}");
        }
        Ok(())
    }

    #[tokio::test]
    async fn a_file_that_is_cut_while_it_is_open_is_no_short_file() -> Result<()> {
        let (file, store) = (tempfile::NamedTempFile::new()?, LocalStore::default());
        std::fs::write(&file, "0123456789")?;
        let meta = store.head(&Path::from_filesystem_path(&file)?).await?;
        let mut reader = PinnedFile::new(Arc::new(store), meta).reader().await?;
        reader.read_exact(&mut [0; 4])?;
        file.as_file().set_len(4)?;
        let error = reader.read(&mut [0; 4]).unwrap_err();
        assert!(error.to_string().contains("it changed"), "{error}");
        Ok(())
    }
}
