//! Stops the work of a task that has been cancelled.
//!
//! - **Fault:** Ballista 55 drops a cancelled task's future, but its shuffle writer goes on reading the stage.
//! - **Correction:** the future owns a token, and the task's last operator fails once that is dropped.
//! - **Test:** `test_a_query_ends_with_its_client_and_frees_its_threads` in `python/tests/cluster/test_failures.py`.
//! - **It can go** when that passes without it.

use std::sync::Weak;
use std::task::Poll;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, exec_err};
use datafusion::execution::SendableRecordBatchStream;
use futures::{Stream, StreamExt};

/// `batches`, which give an error once `task` dangles.
pub fn while_alive(
    mut batches: SendableRecordBatchStream,
    task: Weak<()>,
) -> impl Stream<Item = Result<RecordBatch>> {
    futures::stream::poll_fn(move |context| match task.strong_count() {
        0 => Poll::Ready(Some(exec_err!("the task has been cancelled"))),
        _ => batches.poll_next_unpin(context),
    })
}
