//! What a [`Link`](crate::link::Link) asks of the scheduler, beyond Ballista's own protocol.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use ballista_core::serde::protobuf::task_status::Status;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::state::execution_stage::ExecutionStage;

use super::Scheduler;
use crate::link::{Member, Roster, VERSION};
use crate::report::Report;

pub fn all(scheduler: Scheduler, cluster: BallistaCluster) -> Router {
    Router::new()
        .route("/executors", get(roster))
        .route("/jobs/{job}", get(reports))
        .route(
            "/jobs/{job}/stages/{stage}",
            get(files).with_state(scheduler),
        )
        .with_state(cluster)
}

async fn roster(State(cluster): State<BallistaCluster>) -> Json<Roster> {
    let executors = cluster.cluster_state().registered_executor_metadata().await;
    let executors = executors.iter().map(|executor| Member {
        address: format!("{}:{}", executor.host, executor.port),
        threads: executor.specification.vcores as usize,
    });
    let mut executors = Vec::from_iter(executors);
    executors.sort_by(|a, b| a.address.cmp(&b.address));
    Json(Roster {
        version: VERSION.to_owned(),
        executors,
    })
}

async fn reports(
    State(cluster): State<BallistaCluster>,
    Path(job): Path<String>,
) -> Result<Json<Vec<Report>>, StatusCode> {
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
    Ok(Json(metrics.flat_map(Report::all_in).collect()))
}

async fn files(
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
