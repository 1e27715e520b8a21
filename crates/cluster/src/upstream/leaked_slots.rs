//! Works out each executor's free threads from the tasks that are running.
//!
//! - **Fault:** Ballista 55 counts them down and up, and forgets to count up for a task of a job that has failed or been
//!   cancelled, or of a stage that has started again. After a few of those it gives an executor no more work. See
//!   <https://github.com/apache/datafusion-ballista/issues/2418>, which has the case of a cancelled job.
//! - **Correction:** they are counted afresh each time that tasks are assigned.
//! - **Test:** `test_a_query_ends_with_its_client_and_frees_its_threads` in `python/tests/cluster/test_failures.py`.
//! - **It can go** when all of `python/tests/cluster` passes without it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::error::Result;
use ballista_core::serde::protobuf::ExecutorHeartbeat;
use ballista_core::serde::protobuf::task_status::Status;
use ballista_core::serde::scheduler::{ExecutorData, ExecutorMetadata};
use ballista_scheduler::cluster::{BoundTask, ClusterState, ClusterStateEventStream, ExecutorSlot};
use ballista_scheduler::config::TaskDistributionPolicy;
use ballista_scheduler::state::execution_stage::ExecutionStage;
use ballista_scheduler::state::task_manager::JobInfoCache;
use tokio::sync::Mutex;

type Jobs = HashMap<JobId, JobInfoCache>;

/// Threads, by the id of their executor.
type Threads = HashMap<String, u32>;

pub struct RecountedSlots {
    inner: Arc<dyn ClusterState>,
    /// Those that `inner` takes for busy.
    bound: Mutex<Threads>,
}

impl RecountedSlots {
    pub fn over(inner: Arc<dyn ClusterState>) -> Self {
        Self {
            inner,
            bound: Mutex::default(),
        }
    }
}

async fn busy(jobs: &Jobs) -> Threads {
    let mut busy = Threads::new();
    for job in jobs.values() {
        for stage in job.execution_graph.read().await.stages().values() {
            let ExecutionStage::Running(stage) = stage else {
                continue;
            };
            for task in &stage.task_infos {
                if let Status::Running(running) = &task.task_status {
                    *busy.entry(running.executor_id.clone()).or_default() += task.vcores_consumed;
                }
            }
        }
    }
    busy
}

#[async_trait]
impl ClusterState for RecountedSlots {
    async fn bind_schedulable_tasks(
        &self,
        policy: TaskDistributionPolicy,
        jobs: Arc<Jobs>,
        executors: Option<HashSet<String>>,
    ) -> Result<Vec<BoundTask>> {
        let mut bound = self.bound.lock().await;
        let busy = busy(&jobs).await;
        let freed = bound.iter_mut().map(|(executor, threads)| {
            let freed = threads.saturating_sub(busy.get(executor).copied().unwrap_or(0));
            *threads -= freed;
            (executor.clone(), freed)
        });
        self.inner.unbind_tasks(freed.collect()).await?;
        let tasks = self
            .inner
            .bind_schedulable_tasks(policy, jobs, executors)
            .await?;
        for (executor, task) in &tasks {
            *bound.entry(executor.clone()).or_default() += task.vcores_consumed;
        }
        Ok(tasks)
    }

    /// They are freed when tasks are next assigned.
    async fn unbind_tasks(&self, _: Vec<ExecutorSlot>) -> Result<()> {
        Ok(())
    }

    async fn remove_executor(&self, id: &str) -> Result<()> {
        let mut bound = self.bound.lock().await;
        bound.remove(id);
        self.inner.remove_executor(id).await
    }

    async fn init(&self) -> Result<()> {
        self.inner.init().await
    }

    async fn register_executor(
        &self,
        executor: ExecutorMetadata,
        data: ExecutorData,
    ) -> Result<()> {
        self.inner.register_executor(executor, data).await
    }

    async fn save_executor_metadata(&self, executor: ExecutorMetadata) -> Result<()> {
        self.inner.save_executor_metadata(executor).await
    }

    async fn get_executor_metadata(&self, id: &str) -> Result<ExecutorMetadata> {
        self.inner.get_executor_metadata(id).await
    }

    async fn registered_executor_metadata(&self) -> Vec<ExecutorMetadata> {
        self.inner.registered_executor_metadata().await
    }

    async fn save_executor_heartbeat(&self, heartbeat: ExecutorHeartbeat) -> Result<()> {
        self.inner.save_executor_heartbeat(heartbeat).await
    }

    fn executor_heartbeats(&self) -> HashMap<String, ExecutorHeartbeat> {
        self.inner.executor_heartbeats()
    }

    fn get_executor_heartbeat(&self, id: &str) -> Option<ExecutorHeartbeat> {
        self.inner.get_executor_heartbeat(id)
    }

    async fn cluster_state_events(&self) -> Result<ClusterStateEventStream> {
        self.inner.cluster_state_events().await
    }
}
