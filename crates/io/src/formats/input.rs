//! One file, wherever it is, as bytes to read in turn.

use std::io;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use datafusion::common::Result;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::object_store::{ObjectMeta, ObjectStore};
use manylane_common::options::Warnings;

use super::InferenceProgress;
use super::options::ReadOptions;
use crate::stores::pinned::PinnedFile;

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
    pub(crate) fn pinned(&self) -> PinnedFile {
        PinnedFile::new(self.store.clone(), self.meta.clone())
    }

    /// The bytes that the file had when it was listed. Reading may block.
    pub(super) async fn reader(&self) -> Result<Box<dyn Read + Send>> {
        let reader = self.pinned().reader().await?;
        Ok(Box::new(CountingReader(reader, self.progress.clone())))
    }

    pub(super) fn warn(&self, warning: std::fmt::Arguments<'_>) {
        self.warnings
            .send(&format!("in '{}', {warning}", self.name));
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
