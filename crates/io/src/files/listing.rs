//! Finds the files that a name stands for. None is left out unless the name or a convention says so.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use futures::TryStreamExt;
use glob::{MatchOptions, Pattern};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use crate::formats::{FileKind, PathFormat};
use crate::stores::literal_url;

/// As in a shell, `*` stays within one folder and passes over hidden names.
const AS_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// A file, a folder or a glob.
#[derive(Debug)]
pub(super) struct Location {
    /// As the user wrote it.
    pub path: String,
    pub url: ListingTableUrl,
}

#[derive(Debug)]
pub(super) struct ListedFile {
    pub meta: ObjectMeta,
    /// Its path, starting as the user's did.
    pub name: String,
    /// Those in `name`.
    pub folders: Vec<String>,
}

const WILDCARDS: [char; 3] = ['*', '?', '['];

/// The folders of a glob that come before its first wildcard.
fn root_of(glob: &str) -> &str {
    let literal = &glob[..glob.find(WILDCARDS).unwrap_or(glob.len())];
    &literal[..literal.rfind('/').map_or(0, |slash| slash + 1)]
}

impl Location {
    /// `local_copy` is a file to read instead.
    pub(super) fn new(path: &str, local_copy: Option<std::path::PathBuf>) -> Result<Self> {
        let in_home = path.strip_prefix("~/").zip(std::env::home_dir());
        let local = local_copy
            .or(in_home.map(|(rest, home)| home.join(rest)))
            .unwrap_or(path.into());
        let url = match std::fs::metadata(&local) {
            Ok(found) => literal_url(&local, found.is_dir())?,
            Err(_)
                if path.starts_with("s3") && path.contains("://") && path.contains(WILDCARDS) =>
            {
                let root = root_of(path);
                let glob = Pattern::new(&path[root.len()..])
                    .map_err(|error| plan_datafusion_err!("{error}"))?;
                ListingTableUrl::try_new(
                    ListingTableUrl::parse(root)?.get_url().clone(),
                    Some(glob),
                )?
            }
            Err(_) => ListingTableUrl::parse(local.to_string_lossy())?,
        };
        Ok(Self {
            path: path.to_owned(),
            url,
        })
    }

    pub(super) fn with_path(&self, error: DataFusionError) -> DataFusionError {
        error.context(format!("cannot read '{}'", self.path))
    }

    /// At least one file, in the order of their paths.
    async fn list(&self, store: &Arc<dyn ObjectStore>) -> Result<Vec<ListedFile>> {
        let mut files = match find(&self.url, store).await {
            Err(object_store::Error::NotFound { .. }) => Vec::new(),
            found => found?,
        };
        if files.is_empty() && self.url.scheme() != "file" {
            return plan_err!("no file matches it");
        } else if files.is_empty() {
            let here = std::env::current_dir()?;
            return plan_err!(
                "no file matches it; a relative path starts from {}",
                here.display()
            );
        }
        files.sort_by(|a, b| a.location.cmp(&b.location));
        let root = match self.url.get_glob() {
            Some(_) => root_of(&self.path).to_owned(),
            None => format!("{}/", self.path.trim_end_matches('/')),
        };
        let found = |meta: ObjectMeta| {
            let parts = self.url.strip_prefix(&meta.location).into_iter().flatten();
            let parts: Vec<&str> = parts.filter(|part| !part.is_empty()).collect();
            let name = match parts.is_empty() {
                true => self.path.clone(),
                false => format!("{root}{}", parts.join("/")),
            };
            let path = match name.starts_with("http") && name.contains("://") {
                true => name.split('?').next().unwrap_or_default(),
                false => &name,
            };
            let mut folders: Vec<String> = path.split('/').map(str::to_owned).collect();
            folders.pop();
            ListedFile {
                meta,
                name,
                folders,
            }
        };
        Ok(files.into_iter().map(found).collect())
    }
}

/// The files of `locations`, each once, and their kind. Unless that is `given`, their names must agree on it.
pub(super) async fn list(
    locations: &[Location],
    store: &Arc<dyn ObjectStore>,
    given: Option<FileKind>,
) -> Result<(FileKind, Vec<ListedFile>)> {
    let (mut kind, mut files, mut seen) = (given, Vec::<ListedFile>::new(), HashSet::new());
    for location in locations {
        let admit = async {
            for file in location.list(store).await? {
                let Some(own) = given.or(PathFormat::of(file.meta.location.as_ref()).kind) else {
                    return plan_err!(
                        "the name '{}' does not tell its format, as .parquet, .csv, .json or .arrow would; \
                         leave it out with a glob, or use read_csv, read_json or read_parquet",
                        file.name
                    );
                };
                let is_txt =
                    |file: &ListedFile| PathFormat::of(file.meta.location.as_ref()).is_txt();
                let is_odd = |first| given.is_none() && is_txt(first) != is_txt(&file);
                if *kind.get_or_insert(own) != own || files.first().is_some_and(is_odd) {
                    return plan_err!(
                        "'{}' and '{}' differ in format; choose one kind with a glob, such as *.csv",
                        files[0].name,
                        file.name
                    );
                }
                if file.meta.size == 0 && !own.is_text() {
                    return plan_err!("'{}' is empty; copy or write it again", file.name);
                }
                files.extend(seen.insert(file.meta.location.clone()).then_some(file));
            }
            Ok(())
        };
        admit.await.map_err(|error| location.with_path(error))?;
    }
    Ok((kind.expect("each location has a file"), files))
}

async fn find(
    url: &ListingTableUrl,
    store: &Arc<dyn ObjectStore>,
) -> object_store::Result<Vec<ObjectMeta>> {
    let glob = url.get_glob().as_ref();
    let mut files = match glob.map(|glob| glob.as_str()) {
        None if !url.is_collection() => match store.head(url.prefix()).await {
            // A bucket has no folders, but only names that start alike.
            Err(object_store::Error::NotFound { .. }) if url.scheme().starts_with("s3") => {
                store.list(Some(url.prefix())).try_collect().await?
            }
            found => return Ok(vec![found?]),
        },
        Some(glob) if !glob.contains("**") => {
            at_depth(store, url.prefix(), glob.matches('/').count()).await?
        }
        _ => store.list(Some(url.prefix())).try_collect().await?,
    };
    files.retain(|file| {
        let parts: Vec<&str> = url
            .strip_prefix(&file.location)
            .into_iter()
            .flatten()
            .collect();
        let chosen = match glob {
            Some(glob) => glob.matches_with(&parts.join("/"), AS_A_SHELL),
            None => !parts.iter().any(|part| part.starts_with('.')),
        };
        chosen && !parts.into_iter().any(is_bookkeeping)
    });
    Ok(files)
}

/// The files that lie `depth` folders below `root`. The tree under them may be huge.
async fn at_depth(
    store: &Arc<dyn ObjectStore>,
    root: &Path,
    depth: usize,
) -> object_store::Result<Vec<ObjectMeta>> {
    let (mut files, mut pending) = (Vec::new(), vec![(root.clone(), depth)]);
    while let Some((folder, depth)) = pending.pop() {
        let listed = store.list_with_delimiter(Some(&folder)).await?;
        match depth.checked_sub(1) {
            Some(depth) => pending.extend(listed.common_prefixes.into_iter().map(|f| (f, depth))),
            None => files.extend(listed.objects),
        }
    }
    Ok(files)
}

/// Whether a file or folder is a writer's own, as Spark's `_SUCCESS` and `_temporary` are.
fn is_bookkeeping(name: &str) -> bool {
    name.starts_with('_') && !name.contains('=') && PathFormat::of(name).kind.is_none()
}
