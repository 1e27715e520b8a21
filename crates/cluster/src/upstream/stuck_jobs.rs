//! Detects a job that would wait for ever.
//!
//! - **Fault:** when Ballista 55 notices the loss of an executor late, after its rows have been computed again, the
//!   next stage waits for them once more, and nothing is left to make them.
//! - **Correction:** the job's [lease](super::uncancellable_jobs) cancels a job that has nothing to run, and the client
//!   runs it again.
//! - **Test:** `test_a_query_outlives_an_executor_in_any_stage` in `python/tests/cluster/test_failures.py`.
//! - **It can go** when many runs of that test never warn that a job "has not got over the loss of an executor".

use ballista_core::JobId;
use ballista_scheduler::state::execution_stage::ExecutionStage;

use crate::common::Scheduler;

/// Whether `job` has not ended, and has no stage that could run.
pub async fn is_stuck(scheduler: &Scheduler, job: &JobId) -> bool {
    let jobs = scheduler.state.task_manager.get_running_job_cache();
    let Some(job) = jobs.get(job) else {
        return false;
    };
    let graph = job.execution_graph.read().await;
    let waits = |stage: &ExecutionStage| matches!(stage, ExecutionStage::UnResolved(_));
    let mut unfinished = graph
        .stages()
        .values()
        .filter(|stage| !matches!(stage, ExecutionStage::Successful(_)));
    unfinished.next().is_some_and(waits) && unfinished.all(waits)
}

/// Whether a job's `error` says that it was cancelled. While its client waits, only a stuck job is.
pub fn was_cancelled(error: &str) -> bool {
    error == "Cancelled"
}
