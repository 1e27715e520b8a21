//! The files that sorts and aggregates spill to. They have no names, so they go with the process however that ends.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use datafusion::common::Result;
use datafusion::execution::disk_manager::DiskManagerBuilder;
use datafusion::execution::spill_file::{SpillFile, SpillWriter, TempFileFactory};
use futures::Stream;
use manylane_common::task::blocking;

use super::temp_folder::{name_disk, remove_abandoned};

/// A merge holds so much of each of its files.
const READ_BYTES: u64 = 128 << 10;

/// A disk manager that spills to such files. This also clears what killed processes have left in the temporary folder.
pub fn disk_manager() -> DiskManagerBuilder {
    remove_abandoned(&std::env::temp_dir());
    DiskManagerBuilder::default().with_temp_file_factory(Arc::new(UnnamedFiles))
}

/// Its kind is dropped, so that a `COPY` does not take it for an error of its own target's.
fn cannot_spill(error: io::Error) -> io::Error {
    let folder = std::env::temp_dir();
    let cause = name_disk(error, &folder);
    io::Error::other(format!("cannot spill to '{}': {cause}", folder.display()))
}

struct UnnamedFiles;

impl TempFileFactory for UnnamedFiles {
    fn create_temp_file(&self, _: &str) -> Result<Arc<dyn SpillFile>> {
        Ok(Arc::new(UnnamedFile {
            file: Arc::new(tempfile::tempfile().map_err(cannot_spill)?),
            len_bytes: Arc::default(),
        }))
    }
}

#[derive(Clone)]
struct UnnamedFile {
    file: Arc<File>,
    len_bytes: Arc<AtomicU64>,
}

impl SpillFile for UnnamedFile {
    fn size(&self) -> Option<u64> {
        Some(self.len_bytes.load(Ordering::Acquire))
    }

    fn read_stream(&self) -> Result<Pin<Box<dyn Stream<Item = Result<Bytes>> + Send>>> {
        let next = |(own, at): (Self, u64)| {
            blocking(move || {
                let mut part = vec![0; READ_BYTES as usize];
                let len = own.file.read_at(&mut part, at)?;
                part.truncate(len);
                Ok((len > 0).then(|| (part.into(), (own, at + len as u64))))
            })
        };
        let parts = futures::stream::try_unfold((self.clone(), 0), next);
        Ok(Box::pin(futures::StreamExt::fuse(parts)))
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        Ok(Box::new(self.clone()))
    }
}

impl Write for UnnamedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self.file).write_all(bytes).map_err(cannot_spill)?;
        (self.len_bytes).fetch_add(bytes.len() as u64, Ordering::Release);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SpillWriter for UnnamedFile {
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
