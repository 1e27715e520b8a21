//! Holds back what a `COPY` writes until all of it is written. DataFusion would put the rows before
//! an error in the old file's place, as a file that looks whole.

use std::fs;
use std::io;
use std::path::{Path, PathBuf, is_separator};

use datafusion::common::{DataFusionError, Result};
use tempfile::TempDir;

use super::literal_url;

/// A hidden folder on the target's file system. Dropping it discards the output.
pub(in crate::session) struct Staging {
    folder: TempDir,
    /// The nearest folder that exists, at or above the target. `folder` mirrors it.
    base: PathBuf,
    target: String,
}

impl Staging {
    /// Points `target` into a new staging folder, unless it is a URL.
    pub fn divert(target: &mut String) -> Result<Option<Self>> {
        if target.contains("://") {
            return Ok(None);
        }
        let is_folder = target.ends_with(is_separator) || Path::new(target).is_dir();
        // The URL resolves `..`, which could otherwise lead out of the staging folder.
        let path = literal_url(target.as_ref(), is_folder)?
            .get_url()
            .to_file_path()
            .unwrap_or_default();
        let base = path
            .ancestors()
            .find(|folder| folder.is_dir())
            .unwrap_or(&path);
        let folder = TempDir::with_prefix_in(".manylane-", base);
        let folder = folder.map_err(|error| cannot_write(target, error))?;
        let staged = folder.path().join(path.strip_prefix(base).unwrap_or(&path));
        let target = std::mem::replace(target, literal_url(&staged, is_folder)?.to_string());
        Ok(Some(Self {
            folder,
            base: base.to_owned(),
            target,
        }))
    }

    /// Moves the output to its place.
    pub fn publish(self) -> Result<()> {
        merge(self.folder.path(), &self.base).map_err(|error| cannot_write(&self.target, error))
    }
}

fn merge(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        match from.is_dir() && to.is_dir() {
            true => merge(&from, &to)?,
            false => fs::rename(from, to)?,
        }
    }
    Ok(())
}

fn cannot_write(target: &str, error: io::Error) -> DataFusionError {
    DataFusionError::from(error).context(format!("cannot write '{target}'"))
}
