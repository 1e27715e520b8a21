//! A `COPY` to a folder whose files other processes write.
//!
//! Each attempt at a part of the rows writes to a hidden folder of its own. Only the attempts that are then
//! *chosen* become output, so one that died half way, or was repeated, leaves nothing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use datafusion::common::{DFSchema, Result, exec_err, internal_datafusion_err};
use datafusion::datasource::file_format::format_as_file_type;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::datasource::sink::DataSinkExec;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::dml::CopyTo;
use datafusion::logical_expr::{EmptyRelation, LogicalPlan};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use futures::{StreamExt, TryStreamExt};
use manylane_common::lock;
use object_store::ObjectStore;
use object_store::path::Path as Key;
use serde::{Deserialize, Serialize};

use super::sink;
use crate::formats::FileKind;

/// An extension of the configuration that such a `COPY` is planned with. A planner is free to ignore it.
#[derive(Debug)]
pub struct Parts {
    root: ListingTableUrl,
    store: Arc<dyn ObjectStore>,
    kind: FileKind,
    escapes_formulas: bool,
    /// Present once there is a writer.
    chosen: Mutex<Option<Vec<Key>>>,
}

/// All that another process needs to write a part.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PartWriter {
    root: String,
    kind: FileKind,
    keys: Vec<String>,
    options: HashMap<String, String>,
    escapes_formulas: bool,
}

impl Parts {
    pub(super) fn new(
        root: ListingTableUrl,
        kind: FileKind,
        escapes_formulas: bool,
        state: &SessionState,
    ) -> Result<Self> {
        Ok(Self {
            store: state.runtime_env().object_store(&root)?,
            root,
            kind,
            escapes_formulas,
            chosen: Mutex::default(),
        })
    }

    /// The writer of the rows of `copy`.
    pub fn writer(&self, copy: &CopyTo) -> Result<PartWriter> {
        if let Some(folder) = on_disk(&self.root) {
            std::fs::create_dir_all(folder)?;
        }
        lock(&self.chosen).get_or_insert_default();
        Ok(PartWriter {
            root: self.root.to_string(),
            kind: self.kind,
            keys: copy.partition_by.clone(),
            options: copy.options.clone(),
            escapes_formulas: self.escapes_formulas,
        })
    }

    /// Makes the files of `attempt`, which wrote at least one row, part of the output.
    pub fn choose(&self, attempt: &str) {
        let folder = self.root.prefix().clone().join(attempt);
        lock(&self.chosen).get_or_insert_default().push(folder);
    }

    pub(super) fn chosen(&self) -> Vec<Key> {
        lock(&self.chosen).clone().unwrap_or_default()
    }

    /// Removes all attempts from a bucket, as far as it can. On a disk they go with the staging.
    pub(super) async fn discard(&self) {
        if lock(&self.chosen).is_some() && on_disk(&self.root).is_none() {
            let files = self.store.list(Some(self.root.prefix()));
            let keys = files.map_ok(|file| file.location).boxed();
            self.store.delete_stream(keys).count().await;
        }
    }
}

fn on_disk(url: &ListingTableUrl) -> Option<std::path::PathBuf> {
    (url.scheme() == "file").then(|| url.get_url().to_file_path().ok())?
}

impl PartWriter {
    /// Writes `rows` under the name `attempt`, which no other has, and returns their number.
    pub async fn write(
        &self,
        rows: SendableRecordBatchStream,
        attempt: &str,
        state: &SessionState,
    ) -> Result<u64> {
        // A store would make the folder, on a disk where nobody looks for it.
        if on_disk(&ListingTableUrl::parse(&self.root)?).is_some_and(|folder| !folder.is_dir()) {
            return exec_err!(
                "the output's folder is not on this executor; write to a folder that all machines share, \
                 to s3://, or to a single file"
            );
        }
        let format = state.get_file_format_factory(self.kind.name());
        let format = format.ok_or_else(|| internal_datafusion_err!("no such format"))?;
        let columns = EmptyRelation {
            produce_one_row: false,
            schema: Arc::new(DFSchema::try_from(rows.schema())?),
        };
        let copy = CopyTo::new(
            Arc::new(LogicalPlan::EmptyRelation(columns)),
            format!("{}{attempt}/", self.root),
            self.keys.clone(),
            format_as_file_type(format),
            self.options.clone(),
        );
        let planner = DefaultPhysicalPlanner::default();
        let plan = planner
            .create_physical_plan(&LogicalPlan::Copy(copy), state)
            .await?;
        let plan = sink::replace(plan, self.escapes_formulas)?;
        let exec = plan.downcast_ref::<DataSinkExec>();
        let exec = exec.ok_or_else(|| internal_datafusion_err!("a COPY ends in a sink"))?;
        exec.sink().write_all(rows, &state.task_ctx()).await
    }
}
