//! `COPY ... TO`. DataFusion plans it, and this makes its files appear whole or not at all.
//!
//! | Module | Job |
//! |---|---|
//! | `staging` | The hidden folder that is written to, and the move from there to the target |
//! | `existing` | What `APPEND`, `OVERWRITE` and `OVERWRITE_PARTITIONS` delete or refuse |
//! | `commit` | Changes many files of a folder in what readers see as one step |
//! | `disk`, `upload` | The steps on a file system, and in a bucket |
//! | `cancel` | Lets a cancelled `COPY` undo what it has begun |
//! | `insert` | The same for `INSERT INTO` an external table |
//! | `sink`, `parquet` | Writes CSV, JSON and Parquet with manylane's own writers |
//! | `parts` | Files that other processes write, in a cluster |

mod cancel;
mod commit;
mod disk;
mod existing;
pub(crate) mod insert;
pub(crate) mod parquet;
pub(crate) mod parts;
mod sink;
mod staging;
mod upload;

use std::collections::HashSet;
use std::path::{Path, is_separator};
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::functions::core::expr_fn::coalesce;
use datafusion::logical_expr::dml::CopyTo;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, lit};
use datafusion::sql::parser::CopyToStatement;
use datafusion::sql::sqlparser::ast::Value;
use manylane_common::Plan;
use manylane_common::names::find_column;

use crate::files::FileCatalog;
use crate::formats::{FileKind, PathFormat};
use crate::stores::literal_url;
use existing::{FolderWrite, IfExists};
use parts::Parts;
use staging::Staging;

/// The key of NULL until the folders are renamed. DataFusion writes NULL as nothing, and refuses Hive's name.
const NULL_PLACEHOLDER: &str = "__MANYLANE_NULL_PARTITION__";

/// An older file cannot have the time of one that has just been written, even by the clock of a file server.
const RECENT: chrono::TimeDelta = chrono::TimeDelta::minutes(1);

/// One `COPY`, from its statement to its output. Dropping it before it is published discards what it has written.
///
/// The steps are [`take`](Self::take), [`stage`](Self::stage), [`replace_sink`](Self::replace_sink),
/// [`write`](Self::write) and [`publish`](Self::publish).
pub struct CopyJob {
    target: String,
    kind: FileKind,
    keys: Vec<String>,
    /// Present if the target is a folder.
    existing: Option<IfExists>,
    escapes_formulas: bool,
    staging: Option<Staging>,
    /// Present with the staging of a folder.
    parts: Option<Arc<Parts>>,
}

impl Drop for CopyJob {
    fn drop(&mut self) {
        if let Some(parts) = self.parts.take() {
            parts.discard_blocking();
        }
    }
}

fn take_option(copy: &mut CopyToStatement, name: &str) -> Option<String> {
    let is_named =
        |(key, _): &(String, _)| key.to_lowercase().trim_start_matches("format.") == name;
    let (_, value) = copy.options.remove(copy.options.iter().position(is_named)?);
    Some(
        value
            .clone()
            .into_string()
            .unwrap_or_else(|| value.to_string()),
    )
}

/// The codec as DataFusion spells it.
fn compression(name: &str, kind: FileKind) -> String {
    let name = name.to_lowercase();
    let spelled = match (&*name, kind) {
        ("none", _) => "uncompressed",
        ("zstd", FileKind::Parquet) => "zstd(3)",
        ("gzip", FileKind::Parquet) => "gzip(6)",
        ("brotli", FileKind::Parquet) => "brotli(4)",
        ("lz4", FileKind::Parquet) => "lz4_raw",
        (name, _) => name,
    };
    spelled.to_owned()
}

impl CopyJob {
    /// Takes from `copy` what DataFusion does not know, and spells out what its target's name implies.
    pub fn take(copy: &mut CopyToStatement) -> Result<Self> {
        if copy.target == "-" {
            copy.target = "/dev/stdout".to_owned();
        }
        let (target, keys) = (
            copy.target.clone(),
            std::mem::take(&mut copy.partitioned_by),
        );
        let (format, stored_as) = (PathFormat::of(&target), copy.stored_as.take());
        let extension = stored_as
            .as_deref()
            .unwrap_or(format.extension)
            .to_lowercase();
        let Some(kind) = FileKind::of(&extension)
            .or((target == "/dev/stdout" && stored_as.is_none()).then_some(FileKind::Csv))
        else {
            return plan_err!(
                "cannot tell what to write to '{target}'; end its name with .parquet, .csv, .tsv, .json or \
                 .arrow, or give one of those as in (FORMAT parquet)"
            );
        };
        copy.stored_as = Some(kind.name().to_owned());
        let mut flag =
            |name| take_option(copy, name).is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let escapes_formulas = flag("escape_formulas");
        let modes = [
            ("append", IfExists::Append),
            ("overwrite", IfExists::Overwrite),
            ("overwrite_partitions", IfExists::OverwritePartitions),
        ];
        let modes = Vec::from_iter(modes.into_iter().filter(|(name, _)| flag(name)));
        let name = target.rsplit(is_separator).next().unwrap_or(&target);
        let is_partition = name.contains('=') && format.kind.is_none();
        let is_folder =
            !keys.is_empty() || name.is_empty() || is_partition || Path::new(&target).is_dir();
        let existing = match modes[..] {
            [] => IfExists::Refuse,
            [(_, IfExists::Append)] if !is_folder => {
                return plan_err!("APPEND adds files to a folder, and '{target}' is a file");
            }
            [(_, IfExists::OverwritePartitions)] if keys.is_empty() => {
                return plan_err!(
                    "OVERWRITE_PARTITIONS needs PARTITION_BY; to replace one partition, name its folder and use OVERWRITE"
                );
            }
            [(_, existing)] => existing,
            _ => return plan_err!("choose one of APPEND, OVERWRITE and OVERWRITE_PARTITIONS"),
        };
        if escapes_formulas && kind != FileKind::Csv {
            return plan_err!("ESCAPE_FORMULAS is for CSV");
        }
        let codec =
            take_option(copy, "compression").or(format.compression.map(|codec| codec.to_string()));
        let separator = [("tsv", "\t"), ("tab", "\t"), ("psv", "|")]
            .into_iter()
            .find(|(known, _)| *known == extension);
        let delimiter =
            take_option(copy, "delimiter").or(separator.map(|(_, separator)| separator.to_owned()));
        let options = [
            ("compression", codec.map(|codec| compression(&codec, kind))),
            ("delimiter", delimiter),
        ];
        for (key, value) in options {
            copy.options
                .extend(value.map(|value| (key.to_owned(), Value::SingleQuotedString(value))));
        }
        Ok(Self {
            target,
            kind,
            keys,
            existing: is_folder.then_some(existing),
            escapes_formulas,
            staging: None,
            parts: None,
        })
    }

    fn with_path(&self, error: DataFusionError) -> DataFusionError {
        error.context(format!("cannot write '{}'", self.target))
    }

    /// `error`, naming the target if it comes from writing there.
    fn name_target_if_full(&self, error: DataFusionError) -> DataFusionError {
        let (root, mut causes) = (error.find_root(), Vec::new());
        causes.extend(std::iter::successors(
            Some(root as &dyn std::error::Error),
            |cause| cause.source(),
        ));
        let is_full = |cause: &&std::io::Error| {
            use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
            matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge)
        };
        match causes
            .iter()
            .filter_map(|cause| cause.downcast_ref())
            .find(is_full)
        {
            Some(cause) => self.with_path(DataFusionError::Execution(cause.to_string())),
            None => error,
        }
    }

    /// Gives the `COPY` in `plan` its keys, and a hidden place to write to.
    pub async fn stage(&mut self, plan: &mut LogicalPlan, state: &SessionState) -> Result<()> {
        let (plan, runs) = match plan {
            LogicalPlan::Explain(explain) => (Arc::make_mut(&mut explain.plan), false),
            LogicalPlan::Analyze(analyze) => (Arc::make_mut(&mut analyze.input), true),
            plan => (plan, true),
        };
        let LogicalPlan::Copy(copy) = plan else {
            return Ok(());
        };
        let columns = copy.input.schema().inner().clone();
        self.add_keys(copy, state)?;
        let key = |name: &String| {
            Ok((
                name.clone(),
                columns.field_with_name(name)?.data_type().clone(),
            ))
        };
        let keys = copy.partition_by.iter().map(key).collect::<Result<_>>()?;
        let is_folder = self.existing.is_some();
        copy.options
            .insert("single_file_output".to_owned(), (!is_folder).to_string());
        if runs {
            let write = self.existing.map(|existing| FolderWrite {
                existing,
                kind: self.kind,
                keys,
            });
            let staging = Staging::new(&self.target, write, state.runtime_env());
            let staging = staging.await.map_err(|error| self.with_path(error))?;
            if is_folder {
                std::fs::create_dir(staging.path())?;
                let parts = Parts::new(
                    staging.parts_url()?,
                    self.kind,
                    self.escapes_formulas,
                    state,
                );
                self.parts = Some(Arc::new(parts?));
            }
            copy.output_url = literal_url(&staging.path(), is_folder)?.to_string();
            self.staging = Some(staging);
        }
        Ok(())
    }

    fn add_keys(&self, copy: &mut CopyTo, state: &SessionState) -> Result<()> {
        let columns = copy.input.schema().columns();
        let mut names = HashSet::new();
        if let Some(twice) = columns.iter().find(|column| !names.insert(&column.name)) {
            return plan_err!("two columns are named {}; rename one with AS", twice.name);
        }
        for key in self.keys.iter().map(|key| key.trim_matches('"')) {
            let place = find_column(key, &columns).map_err(|why| plan_datafusion_err!("{why}"))?;
            let name = &columns[place].name;
            if name.contains('=') {
                return plan_err!(
                    "the key {name} has = in its name, which a folder's cannot show; rename it with AS"
                );
            }
            copy.partition_by.push(name.clone());
        }
        if !self.keys.is_empty()
            && columns
                .iter()
                .all(|column| copy.partition_by.contains(&column.name))
        {
            return plan_err!(
                "every column is a key of the folders, which leaves none for the files"
            );
        }
        let keeps_keys = copy
            .options
            .get("execution.keep_partition_by_columns")
            .map(|value| value == "true");
        if self.keys.is_empty()
            || keeps_keys.unwrap_or(state.config_options().execution.keep_partition_by_columns)
        {
            return Ok(());
        }
        let item = |column: Column| match copy.partition_by.contains(&column.name) {
            true => {
                let text = cast(Expr::Column(column.clone()), DataType::Utf8View);
                coalesce(vec![text, lit(NULL_PLACEHOLDER)]).alias(column.name)
            }
            false => Expr::Column(column),
        };
        let input = LogicalPlanBuilder::from(copy.input.clone())
            .project(columns.into_iter().map(item).collect::<Vec<_>>())?;
        copy.input = Arc::new(input.build()?);
        Ok(())
    }

    /// Where other processes may write, if the target is a folder and has been staged.
    pub fn parts(&self) -> Option<Arc<Parts>> {
        self.parts.clone()
    }

    /// `plan`, with manylane's writer in place of DataFusion's for CSV and JSON.
    pub fn replace_sink(&self, plan: Plan) -> Result<Plan> {
        sink::replace(plan, self.escapes_formulas)
    }

    /// Runs `writing`, and meanwhile sends what it has written to the disk.
    pub async fn write<T>(&self, writing: impl Future<Output = Result<T>>) -> Result<T> {
        let syncing =
            futures::future::OptionFuture::from(self.staging.as_ref().map(Staging::keep_synced));
        let written = tokio::select! {
            written = writing => written,
            Some(Err(error)) = syncing => Err(error),
        };
        if let Some(parts) = self.parts.as_ref().filter(|_| written.is_err()) {
            parts.discard().await;
        }
        written.map_err(|error| self.name_target_if_full(error))
    }

    /// Moves the output to its place, and drops what `files` and `state` have cached of the old one.
    pub async fn publish(mut self, files: &FileCatalog, state: &SessionState) -> Result<()> {
        let Some(staging) = self.staging.take() else {
            return Ok(());
        };
        let key = staging.key().clone();
        let parts = self.parts.as_deref().map(Parts::chosen).unwrap_or_default();
        let published = cancel::to_its_end(|cancelled| staging.publish(parts, cancelled)).await;
        if let Some(parts) = &self.parts {
            parts.discard().await;
        }
        // A new file may have the old one's size, and its time to the clock's precision.
        files.schemas.forget(&key);
        let footers = state.runtime_env().cache_manager.get_file_metadata_cache();
        for (path, entry) in footers.list_entries() {
            // A link may give the target another path.
            let age = chrono::Utc::now() - entry.value.meta.last_modified;
            if path.prefix_matches(&key) || age < RECENT {
                footers.remove(&path);
            }
        }
        published.map_err(|error| self.with_path(error))
    }
}
