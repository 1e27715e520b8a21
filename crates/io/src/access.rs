//! What a connection to a shared session may read and write.
//!
//! The engine enforces this, and not the server, since only the plan tells which files a statement uses.

use std::path::{Component, Path, PathBuf};

use datafusion::common::{DataFusionError, Result, config_datafusion_err, config_err};
use url::Url;

use crate::home::expand_home;

/// The files, URLs and memory that a connection may use. By default it may use no file or URL.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// With every link resolved.
    folders: Vec<PathBuf>,
    urls: Vec<Url>,
    is_read_only: bool,
    memory: Option<usize>,
}

/// Why a connection's statement was not run.
#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    /// It names a file or a URL that is not allowed. The text says why.
    #[error("{0}")]
    Forbidden(String),
    /// It would change something.
    #[error("this connection is read-only, so it cannot change tables, functions or files")]
    ReadOnly,
}

impl From<AccessError> for DataFusionError {
    fn from(refusal: AccessError) -> Self {
        Self::External(Box::new(refusal))
    }
}

/// Where `path` leads, or would lead if the missing part were made. There is no telling after a `..` in that part,
/// or a link that leads nowhere.
fn resolve(path: &Path) -> Option<PathBuf> {
    let path = std::path::absolute(path).ok()?;
    let present = path
        .ancestors()
        .find(|part| part.symlink_metadata().is_ok())?;
    let missing = path.strip_prefix(present).ok()?;
    let is_plain = missing
        .components()
        .all(|part| matches!(part, Component::Normal(_)));
    match present.canonicalize() {
        Ok(real) => is_plain.then(|| real.join(missing)),
        // It has been deleted meanwhile.
        Err(_) if present.symlink_metadata().is_err() => resolve(&path),
        Err(_) => None,
    }
}

impl Access {
    /// Whether it refuses all changes.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// The limit that [`with_memory`](Self::with_memory) has set.
    #[doc(hidden)]
    pub fn memory_limit(&self) -> Option<usize> {
        self.memory
    }

    /// Allows the files in `folder` and below it, wherever links in their names lead there.
    ///
    /// # Errors
    /// If it is no folder.
    pub fn with_folder(mut self, folder: &Path) -> Result<Self> {
        match folder.canonicalize() {
            Ok(real) if real.is_dir() => self.folders.push(real),
            Ok(_) => return config_err!("'{}' is no folder", folder.display()),
            Err(error) => return config_err!("cannot allow '{}': {error}", folder.display()),
        }
        Ok(self)
    }

    /// Allows the URLs at or below `prefix`, such as `s3://bucket/folder`.
    ///
    /// # Errors
    /// If it is no URL of a bucket or a web server.
    pub fn with_url(mut self, prefix: &str) -> Result<Self> {
        let url = Url::parse(prefix)
            .ok()
            .filter(|url| url.has_host() && url.scheme() != "file");
        self.urls.push(url.ok_or_else(|| {
            config_datafusion_err!("'{prefix}' is no URL such as s3://bucket/folder")
        })?);
        Ok(self)
    }

    /// Refuses every change to tables, functions and files.
    pub fn read_only(mut self) -> Self {
        self.is_read_only = true;
        self
    }

    /// Limits the memory of a connection's queries together. Tables count only towards the session's own limit.
    pub fn with_memory(mut self, len_bytes: usize) -> Self {
        self.memory = Some(len_bytes);
        self
    }

    /// The message is the same whether or not there is such a file.
    pub(crate) fn check_file(&self, path: &Path) -> Result<PathBuf, AccessError> {
        let real =
            resolve(path).filter(|real| self.folders.iter().any(|folder| real.starts_with(folder)));
        real.ok_or_else(|| {
            AccessError::Forbidden(match self.folders.is_empty() {
                true => {
                    "this server lets clients use no files; start it with --allow-dir".to_owned()
                }
                false => {
                    "the path leads outside the folders that --allow-dir has given this server"
                        .to_owned()
                }
            })
        })
    }

    /// Checks a file, a folder, a glob or a URL as a statement names it. Gives where a local one leads.
    #[doc(hidden)]
    pub fn check(&self, name: &str) -> Result<Option<PathBuf>, AccessError> {
        let path = match Url::parse(name) {
            Ok(url) if url.scheme() == "file" => {
                // Not every reader takes this for a URL.
                return Err(AccessError::Forbidden(
                    "write the path without file:".to_owned(),
                ));
            }
            Ok(url) => return self.check_url(&url).map(|()| None),
            _ if name == "-" => "/dev/stdin".into(),
            _ => expand_home(name),
        };
        self.check_file(&path).map(Some)
    }

    fn check_url(&self, url: &Url) -> Result<(), AccessError> {
        // A server may decode these before it resolves a `..`.
        let is_plain = !["%2f", "%5c", "%25"]
            .iter()
            .any(|code| url.path().to_lowercase().contains(code));
        let covers = |prefix: &Url| {
            let rest = url.path().strip_prefix(prefix.path().trim_end_matches('/'));
            (url.scheme(), url.authority()) == (prefix.scheme(), prefix.authority())
                && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        match is_plain && self.urls.iter().any(covers) {
            true => Ok(()),
            false => Err(AccessError::Forbidden(
                "the URL is not below any that --allow-url has given this server".to_owned(),
            )),
        }
    }

    /// Checks the target of a `COPY`, which is staged beside it and may be merged into the folders below it.
    #[doc(hidden)]
    pub fn check_target(&self, name: &str) -> Result<(), AccessError> {
        let Some(real) = self.check(name)? else {
            return Ok(());
        };
        if self.check_file(real.parent().unwrap_or(&real)).is_err() {
            return Err(AccessError::Forbidden(
                "write to a file or a folder within the allowed folder".to_owned(),
            ));
        }
        let mut folders = vec![real];
        while let Some(folder) = folders.pop() {
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                match entry.file_type() {
                    Ok(kind) if kind.is_symlink() => {
                        return Err(AccessError::Forbidden(
                            "a folder to write to cannot have links in it".to_owned(),
                        ));
                    }
                    Ok(kind) if kind.is_dir() => folders.push(entry.path()),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}
