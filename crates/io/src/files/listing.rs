//! Finds the files that a name stands for. None is left out unless the name or a convention says so.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, exec_err, plan_datafusion_err, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use futures::TryStreamExt;
use glob::{MatchOptions, Pattern};
use manylane_common::options::Warnings;
use manylane_common::scan::cannot_read;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use crate::folders::Entries;
use crate::folders::journal::{self, Journal};
use crate::folders::table_formats::{LOG_FOLDERS, TableRoots};
use crate::formats::{FileKind, PathFormat};
use crate::home::expand_home;
use crate::stores::literal_url;
use crate::stores::remote::real_key;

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

#[derive(Clone, Debug)]
pub(super) struct ListedFile {
    pub meta: ObjectMeta,
    /// Its path, starting as the user's did.
    pub name: String,
    /// Those in `name`.
    pub folders: Vec<String>,
}

/// A folder that keeps changing is listed at most so often.
const MAX_LISTINGS: usize = 20;

const WILDCARDS: [char; 3] = ['*', '?', '['];

/// The folders of a glob that come before its first wildcard.
fn root_of(glob: &str) -> &str {
    let literal = &glob[..glob.find(WILDCARDS).unwrap_or(glob.len())];
    &literal[..literal.rfind('/').map_or(0, |slash| slash + 1)]
}

impl Location {
    /// `local_copy` is a file to read instead.
    pub(super) fn new(path: &str, local_copy: Option<std::path::PathBuf>) -> Result<Self> {
        let local = local_copy.unwrap_or_else(|| expand_home(path));
        let url = match std::fs::metadata(&local) {
            // What lies around the real folder may tell what it is.
            Ok(found) if found.is_dir() && local.components().as_path().is_symlink() => {
                literal_url(&local.canonicalize()?, true)?
            }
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
        cannot_read(error, &self.path)
    }

    /// At least one file, in the order of their paths.
    async fn list(
        &self,
        store: &Arc<dyn ObjectStore>,
        warnings: &Warnings,
    ) -> Result<Vec<ListedFile>> {
        let files = current(&self.url, &self.path, store, warnings).await?;
        if files.is_empty() && self.url.scheme() != "file" {
            return plan_err!("no file matches it");
        } else if files.is_empty() {
            let here = std::env::current_dir()?;
            return plan_err!(
                "no file matches it; a relative path starts from {}",
                here.display()
            );
        }
        let root = match self.url.get_glob() {
            Some(_) => root_of(&self.path).to_owned(),
            None => format!("{}/", self.path.trim_end_matches('/')),
        };
        let found = |meta: ObjectMeta| {
            let parts = self.url.strip_prefix(&meta.location).into_iter().flatten();
            let parts: Vec<&str> = parts.filter(|part| !part.is_empty()).collect();
            let name = match parts.is_empty() {
                true => self.path.clone(),
                false => format!("{root}{}", real_key(&parts.join("/"))),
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
    warnings: &Warnings,
) -> Result<(FileKind, Vec<ListedFile>)> {
    let (mut kind, mut files, mut seen) = (given, Vec::<ListedFile>::new(), HashSet::new());
    for location in locations {
        let admit = async {
            for file in location.list(store, warnings).await? {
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

/// The files that hold the rows of `url`, in the order of their paths. Messages call it `name`.
pub(crate) async fn current(
    url: &ListingTableUrl,
    name: &str,
    store: &Arc<dyn ObjectStore>,
    warnings: &Warnings,
) -> Result<Vec<ObjectMeta>> {
    let (files, is_interrupted) = find(url, store).await?;
    if is_interrupted {
        warnings.send(&format!(
            "a COPY to '{name}' has not finished; the files that it has left are not read here, but other \
             programs would read them, until a later COPY to that folder deletes them"
        ));
    }
    Ok(files)
}

/// The same, and whether any are left out since their `COPY` seems to have died.
async fn find(
    url: &ListingTableUrl,
    store: &Arc<dyn ObjectStore>,
) -> Result<(Vec<ObjectMeta>, bool)> {
    let (is_bucket, mut alone) = (url.scheme().starts_with("s3"), Vec::new());
    if url.get_glob().is_none() && !url.is_collection() {
        match store.head(url.prefix()).await {
            Err(object_store::Error::NotFound { .. }) => {}
            found => alone.push(found?),
        }
        // A bucket has no folders, but only names that start alike. Some stores show an empty object for them.
        if !is_bucket || alone.iter().any(|file| file.size > 0) {
            return Ok((alone, false));
        }
    }
    let (mut earlier, mut has_copies) = (None::<Listing>, false);
    for count in 1..=MAX_LISTINGS {
        let found = current_files(url, store).await?;
        has_copies |= found.as_ref().is_none_or(|found| found.has_copies);
        let Some(found) = found else {
            continue;
        };
        // A whole COPY may pass while a folder is listed, so two listings must agree. They never will where another
        // program keeps adding files.
        let agrees = earlier.is_some_and(|earlier| earlier.paths().eq(found.paths()));
        if agrees || count >= MAX_LISTINGS / 2 && !has_copies {
            let files = if found.files.is_empty() {
                alone
            } else {
                found.files
            };
            return Ok((files, found.is_interrupted));
        }
        earlier = Some(found);
    }
    exec_err!("it changed each time that it was listed; run the query again")
}

struct Listing {
    files: Vec<ObjectMeta>,
    /// Whether a `COPY` has records there, and whether one that seems to have died has files.
    has_copies: bool,
    is_interrupted: bool,
}

impl Listing {
    fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| &file.location)
    }
}

/// One listing of a folder or a glob. It is absent if it has gone stale.
async fn current_files(
    url: &ListingTableUrl,
    store: &Arc<dyn ObjectStore>,
) -> Result<Option<Listing>> {
    let (glob, root) = (url.get_glob().as_ref(), url.prefix());
    let mut entries = match glob.map(|glob| glob.as_str()) {
        Some(glob) if !glob.contains("**") => {
            down_to(store, root, glob.matches('/').count()).await?
        }
        _ => Entries {
            files: store.list(Some(root)).try_collect().await?,
            folders: Vec::new(),
        },
    };
    let is_chosen = |file: &&ObjectMeta| {
        let parts = Vec::from_iter(url.strip_prefix(&file.location).into_iter().flatten());
        let is_named = match glob {
            Some(glob) => glob.matches_with(&parts.join("/"), AS_A_SHELL),
            None => !parts.iter().any(|part| part.starts_with('.')),
        };
        is_named && !parts.into_iter().any(is_bookkeeping)
    };
    let mut files = Vec::from_iter(entries.files.iter().filter(is_chosen).cloned());
    entries
        .add_surroundings(&**store, url.get_url(), root)
        .await?;
    // A listing of all files shows no empty folder.
    let logs = LOG_FOLDERS.map(|(log, _)| root.clone().join(log));
    let is_on_disk =
        |log: &Path| url.scheme() == "file" && std::path::Path::new(&format!("/{log}")).is_dir();
    entries.folders.extend(logs.into_iter().filter(is_on_disk));
    let tables = TableRoots::among(entries.paths());
    let whole = glob.is_none().then_some(root);
    (whole
        .into_iter()
        .chain(files.iter().map(|file| &file.location)))
    .try_for_each(|path| tables.refuse(path))?;
    let Some(journals) = Journal::all(&**store, entries.paths()).await? else {
        return Ok(None);
    };
    let stopped = journal::hidden(journals.iter().filter(|it| it.is_alive() != Some(true)))?;
    let is_interrupted = files.iter().any(|file| stopped.contains(&file.location));
    let hidden = journal::hidden(&journals)?;
    files.retain(|file| !hidden.contains(&file.location));
    files.sort_by(|a, b| a.location.cmp(&b.location));
    Ok(Some(Listing {
        files,
        has_copies: !journals.is_empty(),
        is_interrupted,
    }))
}

/// What lies at most `depth` folders below `root`. The tree under that may be huge.
async fn down_to(store: &Arc<dyn ObjectStore>, root: &Path, depth: usize) -> Result<Entries> {
    let (mut entries, mut pending) = (Entries::default(), vec![(root.clone(), depth)]);
    while let Some((folder, depth)) = pending.pop() {
        let listed = store.list_with_delimiter(Some(&folder)).await?;
        let below = listed.common_prefixes.iter().cloned();
        pending.extend(below.zip(depth.checked_sub(1).into_iter().cycle()));
        entries.add(listed);
    }
    Ok(entries)
}

/// Whether a file or folder is a writer's own, as Spark's `_SUCCESS` and `_temporary` are.
fn is_bookkeeping(name: &str) -> bool {
    name.starts_with('_') && !name.contains('=') && PathFormat::of(name).kind.is_none()
}
