//! What becomes of the files that a target folder has already.

use std::collections::HashSet;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, plan_err};
use manylane_common::join;
use object_store::path::Path as Key;

use crate::files::partition_keys::pairs;
use crate::folders::table_formats::TableRoots;
use crate::formats::cells::normal_form;
use crate::formats::{FileKind, PathFormat};
use crate::stores::remote::has_odd_key;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum IfExists {
    Refuse,
    Append,
    /// As `Append`, but an external table chooses its files by their extension, so any others may be there.
    Insert,
    OverwritePartitions,
    Overwrite,
}

/// A `COPY` to a folder. The names that it is given start from that folder.
#[derive(Clone, Debug)]
pub(super) struct FolderWrite {
    pub existing: IfExists,
    pub kind: FileKind,
    /// The columns of `PARTITION_BY`.
    pub keys: Vec<(String, DataType)>,
}

type Partition = Vec<Option<String>>;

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

    /// The values of the keys, if the folders above `name` are just theirs. Writers differ in how they spell and escape them.
    fn partition(&self, name: &str) -> Option<Partition> {
        let folders = name.rsplit_once('/')?.0.split('/');
        let own = Vec::from_iter(pairs(folders.clone()));
        let is_laid_out = own.len() == folders.count()
            && (own.iter().map(|pair| &pair.0)).eq(self.keys.iter().map(|key| &key.0));
        let values = own.into_iter().zip(&self.keys);
        is_laid_out.then(|| {
            values
                .map(|((_, value), (_, ty))| Some(normal_form(value?, ty)))
                .collect()
        })
    }

    /// Tells whether a file lies where the files `new` take the place of others.
    pub(super) fn scope(&self, new: &[String]) -> impl Fn(&str) -> bool + use<> {
        let written =
            HashSet::<Partition>::from_iter(new.iter().flat_map(|name| self.partition(name)));
        let own = self.clone();
        move |name| match own.existing {
            IfExists::Append | IfExists::Insert => false,
            IfExists::OverwritePartitions => {
                own.partition(name).is_some_and(|it| written.contains(&it))
            }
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
            let is_hidden =
                |part: &str| part.starts_with('.') || part.starts_with('_') && !part.contains('=');
            let is_partitioned =
                self.existing == IfExists::OverwritePartitions && !name.split('/').any(is_hidden);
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
                (false, None)
                    if is_partitioned
                        && name
                            .rsplit('/')
                            .next()
                            .is_some_and(|last| last.contains('=')) =>
                {
                    return plan_err!(
                        "'{name}' is a link or a file, where {option} needs a folder; give its real folder to OVERWRITE"
                    );
                }
                (false, Some(own)) if own != self.kind && self.existing != IfExists::Insert => {
                    return plan_err!("{option} would put {kind} files beside '{name}'");
                }
                (false, Some(_)) if is_partitioned && self.partition(name).is_none() => {
                    return plan_err!(
                        "'{name}' is not partitioned by {}, so {option} cannot tell whether it holds rows \
                         to replace",
                        join(self.keys.iter().map(|key| &key.0), ", ")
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
