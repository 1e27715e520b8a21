//! What becomes of the files that a target folder has already.

use std::collections::HashSet;

use datafusion::common::{Result, plan_err};
use manylane_common::join;
use object_store::path::Path as Key;

use crate::files::partition_keys::pairs;
use crate::folders::table_formats::TableRoots;
use crate::formats::{FileKind, PathFormat};
use crate::stores::remote::has_odd_key;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum IfExists {
    Refuse,
    Append,
    OverwritePartitions,
    Overwrite,
}

/// A `COPY` to a folder. The names that it is given start from that folder.
#[derive(Clone, Debug)]
pub(super) struct FolderWrite {
    pub existing: IfExists,
    pub kind: FileKind,
    /// The columns of `PARTITION_BY`.
    pub keys: Vec<String>,
}

type Partition = Vec<(String, Option<String>)>;

/// Writers differ in the characters that they escape in a folder's name.
fn partition(name: &str) -> Partition {
    pairs(
        name.rsplit_once('/')
            .map_or("", |(folders, _)| folders)
            .split('/'),
    )
    .collect()
}

fn kind_of(name: &str) -> Option<FileKind> {
    let format = PathFormat::of(name);
    format.kind.filter(|_| !format.is_txt())
}

/// Whether it is what writers leave beside their files.
fn is_note(name: &str) -> bool {
    let name = name.rsplit('/').next().unwrap_or(name);
    ["_SUCCESS", "_metadata", "_common_metadata", ".DS_Store"].contains(&name)
        || [".crc", "_$folder$"].iter().any(|end| name.ends_with(end))
}

impl FolderWrite {
    fn option(&self) -> &'static str {
        match self.existing {
            IfExists::OverwritePartitions => "OVERWRITE_PARTITIONS",
            IfExists::Overwrite => "OVERWRITE",
            _ => "APPEND",
        }
    }

    /// Tells whether a file lies where the files `new` take the place of others.
    pub(super) fn scope(&self, new: &[String]) -> impl Fn(&str) -> bool + use<> {
        let written = HashSet::<Partition>::from_iter(new.iter().map(|name| partition(name)));
        let existing = self.existing;
        move |name| match existing {
            IfExists::Append => false,
            IfExists::OverwritePartitions => written.contains(&partition(name)),
            IfExists::Overwrite | IfExists::Refuse => true,
        }
    }

    /// Those of `present` that are to be deleted for `new`. They must all look like earlier output.
    pub(super) fn replaced(&self, present: &[String], new: &[String]) -> Result<Vec<String>> {
        let (option, kind, is_in_scope) = (self.option(), self.kind.name(), self.scope(new));
        if let Some(first) = present
            .first()
            .filter(|_| self.existing == IfExists::Refuse)
        {
            let partitions = match self.keys.is_empty() {
                true => "",
                false => {
                    "OVERWRITE_PARTITIONS deletes only those in the partitions that this COPY writes, "
                }
            };
            return plan_err!(
                "the folder has files, such as '{first}', so add an option: APPEND keeps them all, \
                 {partitions}and OVERWRITE deletes every file in the folder ({} now)",
                present.len()
            );
        }
        let mut replaced = Vec::new();
        for name in present {
            let is_laid_out = || partition(name).iter().map(|(key, _)| key).eq(&self.keys);
            match (is_in_scope(name), kind_of(name)) {
                (true, _) if has_odd_key(name) => {
                    return plan_err!(
                        "{option} cannot delete an object whose key has // or a control character; \
                         delete it with another tool"
                    );
                }
                (true, own) if own == Some(self.kind) || is_note(name) => {
                    replaced.push(name.clone())
                }
                (true, _) => {
                    return plan_err!(
                        "{option} would delete '{name}', which is no {kind} file; move it, or choose another folder"
                    );
                }
                (false, Some(own)) if own != self.kind => {
                    return plan_err!("{option} would put {kind} files beside '{name}'");
                }
                (false, Some(_))
                    if self.existing == IfExists::OverwritePartitions
                        && !name.starts_with(['_', '.'])
                        && !is_laid_out() =>
                {
                    return plan_err!(
                        "'{name}' is not partitioned by {}, so {option} cannot tell whether it holds rows \
                         to replace",
                        join(&self.keys, ", ")
                    );
                }
                (false, _) => {}
            }
        }
        Ok(replaced)
    }
}

/// Refuses `folder` if it belongs to one of the tables that `paths` show, or holds one.
pub(super) fn refuse_tables<'a>(
    folder: &Key,
    paths: impl Iterator<Item = &'a Key> + Clone,
) -> Result<()> {
    let tables = TableRoots::among(paths.clone());
    let within = paths.filter(|path| path.prefix_matches(folder));
    tables.refuse(folder)?;
    within.into_iter().try_for_each(|path| tables.refuse(path))
}
