//! Keeps a task or the client from reading the same rows twice after a failure.
//!
//! - **Fault:** when a stage loses its input half way, Ballista 55 runs all of it again, under the same numbers of
//!   tasks. The next stage, or the client, is then given the earlier output as well.
//! - **Correction:** each attempt at a stage has files of its own, and a task that finds any from a second attempt asks
//!   the scheduler which files count. The client takes the last output of each partition.
//! - **Tests:** `test_a_query_outlives_an_executor_in_any_stage` and
//!   `test_a_copy_outlives_an_executor_with_each_row_once` in `python/tests/cluster/test_failures.py`.
//! - **It can go** when the scheduler forgets a stage's output as it starts the stage again. Those tests depend on
//!   timing, so repeat them many times without it.

use std::collections::{HashMap, HashSet};

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use ballista_core::JobId;
use ballista_core::execution_plans::ShuffleReaderExec;
use ballista_core::serde::protobuf::{self, task_status::Status};
use ballista_core::serde::scheduler::PartitionLocation;
use ballista_scheduler::state::execution_stage::ExecutionStage;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::TaskContext;

use crate::common::{Plan, Scheduler};
use crate::scheduler_client::SchedulerClient;

/// A file's id has the task's number in so many low bits, and the attempt's above.
const TASK_BITS: u32 = 32;

/// The id for the files of the task numbered `task`.
pub fn file_id(task: usize, context: &TaskContext) -> Result<usize> {
    // Only its name tells the attempt: `TID job/stage.attempt/task.attempt`.
    let attempt = || {
        context
            .task_id()?
            .split('/')
            .nth(1)?
            .split_once('.')?
            .1
            .parse::<usize>()
            .ok()
    };
    let attempt =
        attempt().ok_or_else(|| internal_datafusion_err!("a task's name has no attempt"))?;
    Ok(attempt << TASK_BITS | task)
}

/// The files that count, for each stage that `plan` reads and that has been repeated.
#[derive(Debug, Default)]
pub struct ValidFiles(HashMap<usize, HashSet<u64>>);

impl ValidFiles {
    pub async fn of(plan: &Plan, job: &JobId, scheduler: &SchedulerClient) -> Result<Self> {
        let is_later =
            |block: &PartitionLocation| block.file_id.is_some_and(|id| id >> TASK_BITS > 0);
        let (mut current, mut pending) = (Self::default(), vec![plan]);
        while let Some(node) = pending.pop() {
            pending.extend(node.children());
            if let Some(reader) = node.downcast_ref::<ShuffleReaderExec>()
                && reader.partition.iter().flatten().any(is_later)
            {
                // As an error of I/O, it has the task tried again.
                let files = scheduler.files(job.as_str(), reader.stage_id).await;
                current.0.insert(
                    reader.stage_id,
                    files.map_err(|error| std::io::Error::other(error.to_string()))?,
                );
            }
        }
        Ok(current)
    }

    pub fn drop_others(&self, reader: &mut ShuffleReaderExec) {
        if let Some(files) = self.0.get(&reader.stage_id) {
            for blocks in &mut reader.partition {
                blocks.retain(|block| block.file_id.is_some_and(|id| files.contains(&id)));
            }
        }
    }
}

/// The scheduler's route that lists the files of a stage's successful attempt.
pub async fn files(
    State(scheduler): State<Scheduler>,
    Path((job, stage)): Path<(String, usize)>,
) -> Result<Json<Vec<u64>>, StatusCode> {
    let jobs = scheduler.state.task_manager.get_running_job_cache();
    let graph = jobs
        .get(&*job)
        .ok_or(StatusCode::NOT_FOUND)?
        .execution_graph
        .read()
        .await;
    let Some(ExecutionStage::Successful(stage)) = graph.stages().get(&stage) else {
        return Err(StatusCode::NOT_FOUND);
    };
    let outputs = stage
        .task_infos
        .iter()
        .filter_map(|task| match &task.task_status {
            Status::Successful(task) => task.partitions.first()?.file_id,
            _ => None,
        });
    Ok(Json(outputs.collect()))
}

/// Keeps the last output of each partition of a job's result, in the order of the partitions.
pub fn keep_last(blocks: &mut Vec<protobuf::PartitionLocation>) {
    let partition =
        |block: &protobuf::PartitionLocation| block.partition_id.as_ref().map(|id| id.partition_id);
    blocks.reverse();
    blocks.sort_by_key(partition);
    blocks.dedup_by_key(|block| partition(block));
}
