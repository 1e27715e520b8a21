//! Tasks that end when their result is dropped.

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

/// Starts `work` as a task of its own, which ends when the result is dropped.
pub fn spawn<T, F>(work: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
where
    T: Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let task = SpawnedTask::spawn(work);
    async { (task.join_unwind().await).map_err(|e| DataFusionError::ExecutionJoin(Box::new(e)))? }
}

/// Prefetches up to `count` of `items`, in a task that ends when the result is dropped.
pub fn ahead<T: Send + 'static>(
    mut items: BoxStream<'static, Result<T>>,
    count: usize,
) -> BoxStream<'static, Result<T>> {
    let (sender, mut receiver) = tokio::sync::mpsc::channel(count);
    let task = spawn(async move {
        while let Some(item) = items.try_next().await?
            && sender.send(item).await.is_ok()
        {}
        Ok(None)
    });
    let end = futures::stream::once(task).try_filter_map(futures::future::ok);
    let ready = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
    ready.map(Ok).chain(end).fuse().boxed()
}

/// Does `work` on a thread that may block.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let ended = SpawnedTask::spawn_blocking(work).join_unwind().await;
    ended.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
}
