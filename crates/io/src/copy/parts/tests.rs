//! What an attempt leaves behind, by when and how it ends.

use std::collections::HashMap;
use std::time::Duration;

use datafusion::arrow::array::{Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::exec_err;
use datafusion::datasource::file_format::format_as_file_type;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::SessionContext;
use futures::StreamExt;
use object_store::memory::InMemory;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::*;
use crate::FileCatalog;
use crate::stores::literal_url;
use crate::stores::temp_folder::TempFolder;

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
        let staging = TempFolder::new_in(parent.path())?;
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
