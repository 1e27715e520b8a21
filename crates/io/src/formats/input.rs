//! One file, wherever it is, as bytes to read in turn.

use std::io;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::{Buf, Bytes};
use datafusion::common::Result;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::object_store;
use datafusion::object_store::{GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt};
use futures::StreamExt;
use futures::stream::BoxStream;
use manylane_common::options::Warnings;
use tokio::runtime::Handle;

use super::InferenceProgress;
use super::options::ReadOptions;

#[derive(Clone, Debug)]
pub(crate) struct InputFile {
    pub store: Arc<dyn ObjectStore>,
    pub meta: ObjectMeta,
    /// What messages call it.
    pub name: String,
    pub compression: FileCompressionType,
    pub options: Arc<ReadOptions>,
    pub threads: usize,
    pub warnings: Warnings,
    pub progress: Arc<InferenceProgress>,
}

impl InputFile {
    /// The bytes that the file had when it was listed. Reading may block.
    pub(super) async fn reader(&self) -> Result<Box<dyn Read + Send>> {
        let reader: Box<dyn Read + Send> = match self.store.get(&self.meta.location).await?.payload
        {
            GetResultPayload::File(file, _) => Box::new(file),
            GetResultPayload::Stream(parts) => Box::new(DownloadReader {
                parts,
                part: Bytes::new(),
                runtime: Handle::current(),
            }),
        };
        Ok(Box::new(CountingReader(
            reader.take(self.meta.size),
            self.progress.clone(),
        )))
    }

    pub(super) fn warn(&self, warning: std::fmt::Arguments<'_>) {
        self.warnings
            .send(&format!("in '{}', {warning}", self.name));
    }
}

struct DownloadReader {
    parts: BoxStream<'static, object_store::Result<Bytes>>,
    part: Bytes,
    runtime: Handle,
}

impl Read for DownloadReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.is_empty() {
            match self.runtime.block_on(self.parts.next()) {
                Some(part) => self.part = part?,
                None => {
                    self.parts = futures::stream::empty().boxed();
                    break;
                }
            }
        }
        (&mut self.part).reader().read(buffer)
    }
}

struct CountingReader<R>(R, Arc<InferenceProgress>);

impl<R: Read> Read for CountingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.len_bytes.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }
}
