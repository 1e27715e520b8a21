//! Finds the files that a name stands for. None is left out unless the name or a convention says so.

use std::sync::Arc;

use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::object_store::path::Path;
use datafusion::object_store::{self, ObjectMeta, ObjectStore, ObjectStoreExt};
use futures::TryStreamExt;
use glob::MatchOptions;

/// As in a shell, `*` stays within one folder and passes over hidden names.
const AS_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// What a file's name says of its contents.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::session) struct Format {
    pub kind: &'static str,
    pub compression: Option<CompressionTypeVariant>,
}

impl Format {
    pub fn of(name: &str) -> Option<Self> {
        let mut extensions = name.rsplit('.').peekable();
        let compression = extensions.peek()?.parse().ok();
        let compression = compression.filter(CompressionTypeVariant::is_compressed);
        let extension = extensions.nth(usize::from(compression.is_some()))?;
        let kinds = ["csv", "json", "parquet", "arrow"];
        let kind = kinds
            .into_iter()
            .find(|kind| kind.eq_ignore_ascii_case(extension))?;
        Some(Self { kind, compression }).filter(|format| compression.is_none() || format.is_text())
    }

    fn is_text(self) -> bool {
        matches!(self.kind, "csv" | "json")
    }
}

/// At least one file, all of one format, in the order of their paths.
pub(super) struct Listing {
    pub format: Format,
    pub files: Vec<ObjectMeta>,
}

impl Listing {
    pub async fn new(url: &ListingTableUrl, store: &Arc<dyn ObjectStore>) -> Result<Self> {
        let mut files = match find(url, store).await {
            Err(object_store::Error::NotFound { .. }) => Vec::new(),
            found => found?,
        };
        files.sort_by(|a, b| a.location.cmp(&b.location));
        let Some(first) = files.first() else {
            let here = std::env::current_dir()?;
            return plan_err!(
                "no file matches it; a relative path starts from {}",
                here.display()
            );
        };
        let format = format_of(first)?;
        for file in &files {
            if format_of(file)? != format {
                return plan_err!(
                    "'{}' and '{}' differ in format; choose one kind with a glob, such as *.csv",
                    name(first),
                    name(file)
                );
            }
            if file.size == 0 && !format.is_text() {
                return plan_err!("'{}' is empty; copy or write it again", name(file));
            }
        }
        files.retain(|file| file.size > 0);
        match files.is_empty() {
            true => plan_err!("it is empty, so it has no columns"),
            false => Ok(Self { format, files }),
        }
    }
}

pub(super) fn name(file: &ObjectMeta) -> &str {
    file.location.filename().unwrap_or_default()
}

fn format_of(file: &ObjectMeta) -> Result<Format> {
    Format::of(name(file)).map_or_else(
        || {
            plan_err!(
                "the name '{}' does not tell its format, as .parquet, .csv, .json or .arrow would; \
                 leave it out with a glob, or read it with CREATE EXTERNAL TABLE ... STORED AS",
                name(file)
            )
        },
        Ok,
    )
}

async fn find(
    url: &ListingTableUrl,
    store: &Arc<dyn ObjectStore>,
) -> object_store::Result<Vec<ObjectMeta>> {
    let glob = url.get_glob().as_ref();
    let mut files = match glob.map(|glob| glob.as_str()) {
        None if !url.is_collection() => return Ok(vec![store.head(url.prefix()).await?]),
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
    name.starts_with('_') && !name.contains('=') && Format::of(name).is_none()
}
