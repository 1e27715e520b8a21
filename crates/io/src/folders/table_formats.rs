//! Delta Lake, Iceberg and Hudi keep Parquet files of deleted and superseded rows beside the current ones. Only a table's
//! log tells them apart, so its folder must not be taken for plain files.

use std::collections::BTreeSet;

use datafusion::common::{Result, plan_err};
use object_store::path::Path;

/// The folders that mark a table by their names alone.
pub(crate) const LOG_FOLDERS: [(&str, &str); 2] =
    [("_delta_log", "a Delta Lake"), (".hoodie", "a Hudi")];

/// The tables that some paths show.
#[derive(Debug, Default)]
pub(crate) struct TableRoots(BTreeSet<TableRoot>);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct TableRoot {
    /// With a slash after each of its parts.
    prefix: String,
    log: &'static str,
    format: &'static str,
}

impl TableRoot {
    fn shown_by(path: &str) -> Option<Self> {
        let name = path.rsplit('/').next().unwrap_or(path);
        // Hudi's partitions may have any name, and each has this file.
        if name.starts_with(".hoodie_partition_metadata") {
            let (prefix, (log, format)) =
                (path[..path.len() - name.len()].to_owned(), LOG_FOLDERS[1]);
            return Some(Self {
                prefix,
                log,
                format,
            });
        }
        let is_iceberg = name.contains(".metadata.json") || name == "version-hint.text";
        let mut start = 0;
        for part in path.split('/') {
            let rest = &path[start + part.len()..];
            let iceberg =
                (is_iceberg && rest.get(1..) == Some(name)).then_some(("metadata", "an Iceberg"));
            let mut logs = LOG_FOLDERS.into_iter().chain(iceberg);
            if let Some((log, format)) = logs.find(|(log, _)| *log == part) {
                return Some(Self {
                    prefix: path[..start].to_owned(),
                    log,
                    format,
                });
            }
            start += part.len() + 1;
        }
        None
    }
}

impl TableRoots {
    pub(crate) fn among(paths: impl Iterator<Item = impl AsRef<str>>) -> Self {
        Self((paths.filter_map(|path| TableRoot::shown_by(path.as_ref()))).collect())
    }

    /// Fails if `path` is a table's folder, or lies in one. The files of its log may be read as what they are.
    pub(crate) fn refuse(&self, path: &Path) -> Result<()> {
        let path = format!("{path}/");
        let holds = |table: &&TableRoot| {
            let within = path.strip_prefix(&table.prefix);
            within.is_some_and(|within| within.split('/').next() != Some(table.log))
        };
        match self.0.iter().find(holds) {
            Some(table) => plan_err!(
                "the folder '{}' belongs to {} table, which is not supported; only its {} folder tells which files \
                 hold its current rows, so export those with a tool that reads the format",
                table.prefix.rsplit('/').nth(1).unwrap_or("/"),
                table.format,
                table.log
            ),
            None => Ok(()),
        }
    }
}
