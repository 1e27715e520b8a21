//! One run of a plan on the cluster.
//!
//! Ballista's own client does not say which job it has run, so what that did could not be shown.

use std::sync::{Arc, Mutex};

use ballista_core::client_pool::BallistaClientPool;
use ballista_core::error::BallistaError;
use ballista_core::serde::protobuf::job_status::Status;
use ballista_core::serde::protobuf::{ExecuteQueryParams, GetJobStatusResult, PartitionLocation};
use ballista_core::utils::GrpcClientConfig;
use ballista_core::version::insert_version_header;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt};

use super::ClusterConnections;
use crate::report::{RemoteError, TaskReport};
use crate::scheduler_client::root;
use crate::upstream::private_connection_pool::ConnectionPool;
use crate::upstream::{doubled_attempts, stuck_jobs, unretried_fetches};

/// A job that has succeeded.
pub struct CompletedJob {
    remote: ClusterConnections,
    id: String,
    /// Its output, in the order of its partitions.
    blocks: Vec<PartitionLocation>,
    /// The executors keep that output until this is dropped.
    _lease: Mutex<tonic::Streaming<GetJobStatusResult>>,
}

impl CompletedJob {
    /// Runs `query` to its end. Dropping the future cancels it. The inner error is the loss
    /// of an executor that the job has not got over, which another run may not meet.
    pub async fn run(
        remote: &ClusterConnections,
        query: ExecuteQueryParams,
    ) -> Result<Result<Self>> {
        let lost = |why: &dyn std::fmt::Display| {
            RemoteError::of_cluster(format!(
                "the scheduler at {} was lost, and the query with it: {why}",
                remote.scheduler.address
            ))
        };
        let mut request = tonic::Request::new(query);
        insert_version_header(request.metadata_mut());
        let answer = remote.scheduler.grpc().execute_query_push(request).await;
        let refused = |status: tonic::Status| match status.code() {
            tonic::Code::Unavailable | tonic::Code::Unknown => lost(&root(&status)),
            _ => RemoteError::of_cluster(format!(
                "the scheduler refuses the query: {}",
                status.message()
            )),
        };
        let mut updates = answer.map_err(refused)?.into_inner();
        while let Some(update) = updates
            .message()
            .await
            .map_err(|status| lost(&root(&status)))?
        {
            let Some(update) = update.status else {
                continue;
            };
            match update.status {
                Some(Status::Successful(success)) => {
                    let mut blocks = success.partition_location;
                    doubled_attempts::keep_last(&mut blocks);
                    blocks.retain(|block| {
                        block
                            .partition_stats
                            .as_ref()
                            .is_none_or(|size| size.num_rows != 0)
                    });
                    return Ok(Ok(Self {
                        remote: remote.clone(),
                        id: update.job_id,
                        blocks,
                        _lease: Mutex::new(updates),
                    }));
                }
                Some(Status::Failed(failure)) if stuck_jobs::was_cancelled(&failure.error) => {
                    let why = "the job has not got over the loss of an executor";
                    return Ok(Err(RemoteError::of_cluster(why)));
                }
                Some(Status::Failed(failure))
                    if unretried_fetches::is_broken_transfer(&failure.error) =>
                {
                    let why = "a transfer of rows between two executors broke off";
                    return Ok(Err(RemoteError::of_cluster(why)));
                }
                Some(Status::Failed(failure)) => return Err(RemoteError::unwrap(&failure.error)),
                _ => {}
            }
        }
        Err(lost(&"it has hung up"))
    }

    pub async fn reports(&self) -> Result<Vec<TaskReport>> {
        self.remote.scheduler.reports(&self.id).await
    }

    /// The size of its output, as the executors keep it.
    pub fn len_bytes(&self) -> u64 {
        let sizes = self
            .blocks
            .iter()
            .filter_map(|block| block.partition_stats.as_ref());
        sizes.map(|size| size.num_bytes.max(0) as u64).sum()
    }

    /// Its output, a stream for each partition that has any.
    pub fn fetch(&self, config: &GrpcClientConfig) -> Vec<BoxStream<'static, Result<RecordBatch>>> {
        let start = |block: &PartitionLocation| {
            let executor = block.executor_meta.clone().unwrap_or_default();
            let blame = move |error: DataFusionError| {
                // Ballista has printed the whole chain of causes, of which the last says most.
                let text = root(&error).to_string();
                let last = text
                    .rsplit_once("message: \"")
                    .and_then(|(_, rest)| rest.split('"').next());
                let (host, port, why) = (&executor.host, executor.port, last.unwrap_or(&text));
                RemoteError::of_cluster(format!(
                    "cannot fetch the result from the executor {host}:{port}: {why}"
                ))
            };
            let rows = fetch(
                block.clone(),
                self.remote.connections.clone(),
                config.clone(),
            );
            rows.try_flatten_stream().map_err(blame).boxed()
        };
        self.blocks.iter().map(start).collect()
    }
}

async fn fetch(
    block: PartitionLocation,
    connections: Arc<ConnectionPool>,
    config: GrpcClientConfig,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let layout = block.layout();
    let (executor, id) = (block.executor_meta.zip(block.partition_id))
        .ok_or_else(|| internal_datafusion_err!("a block is nowhere"))?;
    let client = connections
        .acquire(&executor.host, executor.port as u16, &config, None)
        .await;
    let mut client = client.map_err(BallistaError::into_datafusion)?;
    let rows = client
        .fetch_partition(&executor.id, &id.into(), block.file_id, layout, false)
        .await;
    Ok(rows.map_err(BallistaError::into_datafusion)?.boxed())
}
