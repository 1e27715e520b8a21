//! Keeps, in a temporary file, what can be read only once or only from its start: standard input, a pipe, or a
//! download from a server that gives no ranges.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs, io};

use chrono::Utc;
use datafusion::common::Result;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use manylane_common::task::blocking;
use object_store::GetOptions;
use tokio::sync::Mutex;

use crate::formats::PathFormat;
use crate::stores::remote::web;
use crate::stores::temp_folder::{TempFolder, name_disk};

/// Each source is fetched once, and kept for the session.
#[derive(Debug, Default)]
pub(crate) struct Spool(Mutex<HashMap<String, (PathBuf, TempFolder)>>);

impl Spool {
    /// A file with the contents of `path`, unless that can be read in place. Its name tells its format.
    pub(crate) async fn local_copy(&self, path: &str) -> Result<Option<PathBuf>> {
        let path = if path == "-" { "/dev/stdin" } else { path };
        let is_web = path.starts_with("http://") || path.starts_with("https://");
        let is_pipe = || fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir());
        if !is_web && path != "/dev/stdin" && !is_pipe() {
            return Ok(None);
        }
        let mut kept = self.0.lock().await;
        if let Some((file, _)) = kept.get(path) {
            return Ok(Some(file.clone()));
        }
        if is_web && gives_ranges(path).await {
            return Ok(None);
        }
        let folder = TempFolder::new()?;
        let (fetched, source) = (folder.path().join("fetched"), path.to_owned());
        let out = fetched.clone();
        match is_web {
            true => web::download(path, &out).await?,
            false => blocking(move || copy(&source, &out)).await?,
        }
        let format = PathFormat::of(path.split(['?', '#']).next().unwrap_or(path));
        let file = folder.path().join(name_for(&fetched, format)?);
        fs::rename(fetched, &file)?;
        kept.insert(path.to_owned(), (file.clone(), folder));
        Ok(Some(file))
    }
}

fn copy(source: &str, path: &Path) -> Result<()> {
    let copy = || match source {
        "/dev/stdin" => io::copy(&mut io::stdin(), &mut File::create(path)?),
        _ => io::copy(&mut File::open(source)?, &mut File::create(path)?),
    };
    Ok(copy().map(drop).map_err(|error| name_disk(error, path))?)
}

/// Text is read twice, so it is better fetched once.
async fn gives_ranges(url: &str) -> bool {
    let is_binary = PathFormat::of(url).kind.is_some_and(|kind| !kind.is_text());
    let probe = async {
        let (store, file) = (web::store(url).ok()?, Default::default());
        let first = store
            .get_opts(&file, GetOptions::new().with_range(Some(0..1)))
            .await
            .ok()?
            .meta;
        // A server that makes the file for each request gives no way to tell that its parts belong together.
        Some(first.e_tag.is_some() || (Utc::now() - first.last_modified).num_minutes() > 0)
    };
    is_binary && !url.contains('?') && probe.await == Some(true)
}

/// A name that tells the format of `file`. Its first bytes do, where `format` does not.
fn name_for(file: &Path, format: PathFormat<'_>) -> Result<String> {
    let head = |compression: FileCompressionType| {
        let mut head = Vec::new();
        compression
            .convert_read(File::open(file)?)?
            .take(256)
            .read_to_end(&mut head)?;
        Result::<_>::Ok(head)
    };
    let (compression, suffix) = match head(FileCompressionType::UNCOMPRESSED)?[..] {
        [0x1f, 0x8b, ..] => (FileCompressionType::GZIP, ".gz"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => (FileCompressionType::ZSTD, ".zst"),
        [0xfd, b'7', b'z', ..] => (FileCompressionType::XZ, ".xz"),
        [b'B', b'Z', b'h', _, b'1', b'A', ..] => (FileCompressionType::BZIP2, ".bz2"),
        _ => (FileCompressionType::UNCOMPRESSED, ""),
    };
    let head = head(compression)?;
    let extension = match head
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(&head)
        .trim_ascii_start()
    {
        _ if format.kind.is_some() => format.extension,
        [b'P', b'A', b'R', b'1', ..] => "parquet",
        [b'A', b'R', b'R', b'O', b'W', b'1', ..] | [0xff, 0xff, 0xff, 0xff, ..] => "arrow",
        [b'{' | b'[', ..] => "json",
        _ => "csv",
    };
    Ok(format!("input.{extension}{suffix}"))
}
