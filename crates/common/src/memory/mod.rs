//! Reserves memory from DataFusion's pool.
//!
//! | Module | Job |
//! |---|---|
//! | [`pool`] | The pool that `--memory` limits |
//! | [`quota`] | One connection's share of it, which `--query-memory` limits |

pub mod pool;
pub mod quota;

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayData, ArrayRef, RecordBatch};
use datafusion::common::Result;
use datafusion::execution::memory_pool::{MemoryLimit, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execute_stream_partitioned;
use futures::TryStreamExt;

use crate::Plan;
use crate::task::spawn;

/// Adds up the memory of arrays. A buffer that several of them share counts once.
#[derive(Default)]
pub struct MemoryCounter(HashSet<usize>);

impl MemoryCounter {
    /// The bytes that `arrays` add.
    pub fn add(&mut self, arrays: &[ArrayRef]) -> usize {
        arrays
            .iter()
            .map(|array| self.add_data(&array.to_data()))
            .sum()
    }

    fn add_data(&mut self, data: &ArrayData) -> usize {
        let buffers = data
            .buffers()
            .iter()
            .chain(data.nulls().map(|nulls| nulls.buffer()));
        let new = buffers.filter(|buffer| self.0.insert(buffer.data_ptr().addr().get()));
        let own: usize = new.map(|buffer| buffer.capacity()).sum();
        own + data
            .child_data()
            .iter()
            .map(|child| self.add_data(child))
            .sum::<usize>()
    }
}

/// The batches of `stream` that have rows, each added to `reservation` as it comes.
pub async fn hold(
    mut stream: SendableRecordBatchStream,
    reservation: &MemoryReservation,
) -> Result<Vec<RecordBatch>> {
    let (mut batches, mut counter) = (Vec::new(), MemoryCounter::default());
    while let Some(batch) = stream.try_next().await? {
        if batch.num_rows() > 0 {
            reservation.try_grow(counter.add(batch.columns()))?;
            batches.push(batch);
        }
    }
    Ok(batches)
}

/// Runs all partitions of `plan` at once, and [holds](hold) their batches, in the partitions' order.
pub async fn hold_all(
    plan: &Plan,
    context: &Arc<TaskContext>,
    reservation: &Arc<MemoryReservation>,
) -> Result<Vec<RecordBatch>> {
    let streams = execute_stream_partitioned(plan.clone(), context.clone())?;
    let tasks = streams.into_iter().map(|stream| {
        let reservation = reservation.clone();
        spawn(async move { hold(stream, &reservation).await })
    });
    Ok(futures::future::try_join_all(tasks).await?.concat())
}

/// One of so many `parts` of the limit on memory, if there is one.
pub fn share_of_limit(context: &TaskContext, parts: usize) -> usize {
    match context.memory_pool().memory_limit() {
        MemoryLimit::Finite(len_bytes) => (len_bytes / parts).max(1),
        _ => usize::MAX,
    }
}
