//! What a [`SchedulerClient`](crate::scheduler_client::Link) asks of the scheduler, beyond Ballista's own protocol.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::state::execution_stage::ExecutionStage;

use crate::common::Scheduler;
use crate::report::TaskReport;
use crate::scheduler_client::{ClusterInfo, ExecutorInfo, VERSION};
use crate::upstream::doubled_attempts;

pub fn all(scheduler: Scheduler, cluster: BallistaCluster) -> Router {
    Router::new()
        .route("/executors", get(cluster_info))
        .route("/jobs/{job}", get(reports))
        .route(
            "/jobs/{job}/stages/{stage}",
            get(doubled_attempts::files).with_state(scheduler),
        )
        .with_state(cluster)
}

async fn cluster_info(State(cluster): State<BallistaCluster>) -> Json<ClusterInfo> {
    let executors = cluster.cluster_state().registered_executor_metadata().await;
    let executors = executors.iter().map(|executor| ExecutorInfo {
        address: format!("{}:{}", executor.host, executor.port),
        threads: executor.specification.vcores as usize,
    });
    let mut executors = Vec::from_iter(executors);
    executors.sort_by(|a, b| a.address.cmp(&b.address));
    Json(ClusterInfo {
        version: VERSION.to_owned(),
        executors,
    })
}

async fn reports(
    State(cluster): State<BallistaCluster>,
    Path(job): Path<String>,
) -> Result<Json<Vec<TaskReport>>, StatusCode> {
    // Ballista tells the client that the job has ended just before it stores the job.
    let (job, jobs) = (job.into(), cluster.job_state());
    let stored = async {
        loop {
            match jobs.get_execution_graph(&job).await {
                Ok(Some(graph)) => return graph,
                _ => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        }
    };
    let graph = tokio::time::timeout(Duration::from_secs(5), stored).await;
    let graph = graph.map_err(|_| StatusCode::NOT_FOUND)?;
    let metrics = graph.stages().values().filter_map(|stage| match stage {
        ExecutionStage::Successful(stage) => stage.stage_metrics.first(),
        _ => None,
    });
    Ok(Json(metrics.flat_map(TaskReport::all_in).collect()))
}
