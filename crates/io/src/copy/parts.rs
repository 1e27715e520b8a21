//! A `COPY` to a folder whose files other processes write.
//!
//! Each attempt at a part of the rows writes to a hidden folder of its own. Only the attempts that are then
//! *chosen* become output, so one that died half way, or was repeated, leaves nothing.
//!
//! An attempt may still be writing when the `COPY` ends. On a disk it can then make no more files. A bucket cannot
//! refuse them, so each attempt checks after its last write that the folder is still open, and else removes its own.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchema, DataFusionError, Result, exec_err, internal_datafusion_err};
use datafusion::datasource::file_format::format_as_file_type;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::datasource::sink::DataSinkExec;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::dml::CopyTo;
use datafusion::logical_expr::{EmptyRelation, LogicalPlan};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use futures::{StreamExt, TryStreamExt};
use manylane_common::lock;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt, PutPayload};
use serde::{Deserialize, Serialize};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{mpsc, oneshot};
use tokio::task::block_in_place;

use super::sink;
use crate::formats::FileKind;

/// How long a cancelled `COPY` waits for a bucket.
const DISCARD_WAIT: Duration = Duration::from_secs(5);

/// An extension of the configuration that such a `COPY` is planned with. A planner is free to ignore it.
#[derive(Debug)]
pub struct Parts {
    folder: PartsFolder,
    kind: FileKind,
    escapes_formulas: bool,
    /// Present once there is a writer, until the attempts are discarded.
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
            folder: PartsFolder::new(root, state)?,
            kind,
            escapes_formulas,
            chosen: Mutex::default(),
        })
    }

    /// The writer of the rows of `copy`.
    pub async fn writer(&self, copy: &CopyTo) -> Result<PartWriter> {
        lock(&self.chosen).get_or_insert_default();
        self.folder.open().await?;
        Ok(PartWriter {
            root: self.folder.url.to_string(),
            kind: self.kind,
            keys: copy.partition_by.clone(),
            options: copy.options.clone(),
            escapes_formulas: self.escapes_formulas,
        })
    }

    /// Makes the files of `attempt`, which wrote at least one row, part of the output.
    pub fn choose(&self, attempt: &str) {
        let folder = self.folder.attempt(attempt);
        lock(&self.chosen).get_or_insert_default().push(folder);
    }

    pub(super) fn chosen(&self) -> Vec<Key> {
        lock(&self.chosen).clone().unwrap_or_default()
    }

    /// Removes all attempts from a bucket, as far as it can. On a disk they go with the staging.
    pub(super) async fn discard(&self) {
        if self.is_in_bucket() {
            // This goes first, so that an attempt which the listing misses finds the folder closed.
            let _ = self.folder.store.delete(&self.folder.marker()).await;
            self.folder.remove(self.folder.url.prefix()).await;
            *lock(&self.chosen) = None;
        }
    }

    /// The same for a `COPY` that is being dropped. It waits, since the process may be about to end.
    pub(super) fn discard_blocking(self: Arc<Self>) {
        let Some(runtime) = Handle::try_current().ok().filter(|_| self.is_in_bucket()) else {
            return;
        };
        let (running, ended) = std::sync::mpsc::channel::<()>();
        runtime.spawn(async move {
            self.discard().await;
            drop(running);
        });
        // On another runtime, the task starts only once this has returned.
        if runtime.runtime_flavor() == RuntimeFlavor::MultiThread {
            let _ = block_in_place(|| ended.recv_timeout(DISCARD_WAIT));
        }
    }

    fn is_in_bucket(&self) -> bool {
        lock(&self.chosen).is_some() && self.folder.on_disk().is_none()
    }
}

/// The folder of all attempts. It is open from the start of the `COPY` to its end.
#[derive(Clone, Debug)]
struct PartsFolder {
    url: ListingTableUrl,
    store: Arc<dyn ObjectStore>,
}

impl PartsFolder {
    fn new(url: ListingTableUrl, state: &SessionState) -> Result<Self> {
        let store = state.runtime_env().object_store(&url)?;
        Ok(Self { url, store })
    }

    fn on_disk(&self) -> Option<PathBuf> {
        (self.url.scheme() == "file").then(|| self.url.get_url().to_file_path().ok())?
    }

    /// A bucket has no folders, so this empty object stands for an open one.
    fn marker(&self) -> Key {
        self.attempt("open")
    }

    fn attempt(&self, name: &str) -> Key {
        self.url.prefix().clone().join(name)
    }

    async fn open(&self) -> Result<()> {
        match self.on_disk() {
            Some(folder) => std::fs::create_dir_all(folder)?,
            None => drop(self.store.put(&self.marker(), PutPayload::new()).await?),
        }
        Ok(())
    }

    async fn is_open(&self) -> bool {
        if let Some(folder) = self.on_disk() {
            return folder.is_dir();
        }
        // Another error may mean only that this executor is not allowed to read there.
        let marker = self.store.head(&self.marker()).await;
        !matches!(marker, Err(object_store::Error::NotFound { .. }))
    }

    /// Removes the files below `prefix`, as far as it can.
    async fn remove(&self, prefix: &Key) {
        let keys = self.store.list(Some(prefix)).map_ok(|file| file.location);
        self.store.delete_stream(keys.boxed()).count().await;
    }
}

impl PartWriter {
    /// Writes `rows` under the name `attempt`, which no other has, and returns their number. An attempt that fails,
    /// is dropped, or outlasts its `COPY` removes its files.
    pub async fn write(
        &self,
        mut rows: SendableRecordBatchStream,
        attempt: &str,
        state: &SessionState,
    ) -> Result<u64> {
        let folder = PartsFolder::new(ListingTableUrl::parse(&self.root)?, state)?;
        if !folder.is_open().await {
            let advice = match folder.on_disk() {
                Some(_) => {
                    "write to a folder that all machines share, to s3://, or to a single file"
                }
                None => "give all machines the same S3 endpoint",
            };
            return exec_err!("the output's folder is not on this executor; {advice}");
        }
        let exec = self.plan(rows.schema(), attempt, state).await?;
        let (sender, mut receiver) = mpsc::channel(1);
        let received = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        let received = RecordBatchStreamAdapter::new(rows.schema(), received.map(Ok));
        let (all_sent, was_all_sent) = oneshot::channel();
        let (prefix, context) = (folder.attempt(attempt), state.task_ctx());
        // The files' task is never aborted, since a write that is under way could then land after their removal.
        // It gets no more rows once this future is gone.
        let files = tokio::spawn(async move {
            let write = async {
                let count = exec.sink().write_all(Box::pin(received), &context).await?;
                match was_all_sent.await.is_ok() && folder.is_open().await {
                    true => Ok(count),
                    false => exec_err!("the COPY has ended without this part of its rows"),
                }
            };
            let written = write.await;
            if written.is_err() {
                folder.remove(&prefix).await;
            }
            written
        });
        loop {
            let Some(batch) = rows.try_next().await? else {
                let _ = all_sent.send(());
                break;
            };
            if sender.send(batch).await.is_err() {
                drop(all_sent);
                break;
            }
        }
        drop(sender);
        (files.await).map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
    }

    async fn plan(
        &self,
        schema: SchemaRef,
        attempt: &str,
        state: &SessionState,
    ) -> Result<DataSinkExec> {
        let format = state.get_file_format_factory(self.kind.name());
        let format = format.ok_or_else(|| internal_datafusion_err!("no such format"))?;
        let columns = EmptyRelation {
            produce_one_row: false,
            schema: Arc::new(DFSchema::try_from(schema)?),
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
        let exec = plan.downcast_ref::<DataSinkExec>().cloned();
        exec.ok_or_else(|| internal_datafusion_err!("a COPY ends in a sink"))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{Int64Array, RecordBatch};
    use datafusion::arrow::datatypes::{DataType, Field, Schema};
    use datafusion::prelude::SessionContext;
    use object_store::memory::InMemory;
    use tokio::task::JoinHandle;

    use super::*;
    use crate::FileCatalog;
    use crate::stores::literal_url;
    use crate::stores::staging_folder::StagingFolder;

    /// An attempt that has begun, and waits for rows.
    struct Attempt {
        parts: Parts,
        rows: mpsc::Sender<Result<RecordBatch>>,
        written: JoinHandle<Result<u64>>,
    }

    impl Attempt {
        async fn start(root: ListingTableUrl, kind: FileKind) -> Result<Self> {
            let context = SessionContext::new();
            FileCatalog::enable(&context);
            context.register_object_store(bucket().as_ref(), Arc::new(InMemory::new()));
            let state = context.state();
            let parts = Parts::new(root, kind, false, &state)?;
            let format = state.get_file_format_factory(kind.name()).unwrap();
            let copy = CopyTo::new(
                Arc::default(),
                String::new(),
                Vec::new(),
                format_as_file_type(format),
                HashMap::new(),
            );
            let writer = parts.writer(&copy).await?;
            let (rows, mut receiver) = mpsc::channel(1);
            let received = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
            let received = Box::pin(RecordBatchStreamAdapter::new(batch().schema(), received));
            let written = tokio::spawn(async move { writer.write(received, "a", &state).await });
            // The second fits only once the first has been taken.
            for _ in 0..2 {
                rows.send(Ok(batch())).await.unwrap();
            }
            Ok(Self {
                parts,
                rows,
                written,
            })
        }
    }

    const KINDS: [FileKind; 4] = [
        FileKind::Parquet,
        FileKind::Csv,
        FileKind::Json,
        FileKind::Arrow,
    ];

    fn bucket() -> ListingTableUrl {
        ListingTableUrl::parse("memory://bucket/parts/").unwrap()
    }

    fn batch() -> RecordBatch {
        let schema = Schema::new(vec![Field::new("n", DataType::Int64, false)]);
        RecordBatch::try_new(schema.into(), vec![Arc::new(Int64Array::from(vec![7]))]).unwrap()
    }

    async fn objects(parts: &Parts) -> usize {
        parts.folder.store.list(None).count().await
    }

    #[tokio::test]
    async fn an_attempt_that_outlasts_its_copy_leaves_nothing_on_a_disk() -> Result<()> {
        for kind in KINDS {
            let parent = tempfile::tempdir()?;
            let staging = StagingFolder::new_in(parent.path())?;
            let root = literal_url(&staging.path().join("parts"), true)?;
            let attempt = Attempt::start(root, kind).await?;
            drop(staging);
            drop(attempt.rows);
            assert!(attempt.written.await.unwrap().is_err());
            assert_eq!(parent.path().read_dir()?.count(), 0);
        }
        Ok(())
    }

    #[tokio::test]
    async fn an_attempt_that_outlasts_its_copy_leaves_nothing_in_a_bucket() -> Result<()> {
        for kind in KINDS {
            let attempt = Attempt::start(bucket(), kind).await?;
            attempt.parts.discard().await;
            drop(attempt.rows);
            assert!(attempt.written.await.unwrap().is_err());
            assert_eq!(objects(&attempt.parts).await, 0);
        }
        Ok(())
    }

    #[tokio::test]
    async fn a_finished_attempt_stays_until_its_copy_ends() -> Result<()> {
        let attempt = Attempt::start(bucket(), FileKind::Parquet).await?;
        drop(attempt.rows);
        assert_eq!(attempt.written.await.unwrap()?, 2);
        assert!(objects(&attempt.parts).await > 1);
        attempt.parts.discard().await;
        assert_eq!(objects(&attempt.parts).await, 0);
        Ok(())
    }

    #[tokio::test]
    async fn an_attempt_that_fails_or_is_dropped_removes_its_files() -> Result<()> {
        for is_dropped in [false, true] {
            let attempt = Attempt::start(bucket(), FileKind::Csv).await?;
            match is_dropped {
                true => attempt.written.abort(),
                false => attempt.rows.send(exec_err!("bad row")).await.unwrap(),
            }
            assert!(!matches!(attempt.written.await, Ok(Ok(_))));
            let ended = async {
                while Handle::current().metrics().num_alive_tasks() > 0 {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            };
            tokio::time::timeout(Duration::from_secs(60), ended)
                .await
                .unwrap();
            // That is the marker.
            assert_eq!(objects(&attempt.parts).await, 1);
        }
        Ok(())
    }
}
