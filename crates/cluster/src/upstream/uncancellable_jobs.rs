//! Ties a job to the request that started it, as a lease.
//!
//! - **Fault:** Ballista 55 tells a client the id of its job only once that has ended, so the client can neither cancel
//!   it nor have its rows removed.
//! - **Correction:** when the client hangs up or dies, the scheduler does both.
//! - **Tests:** `test_a_query_ends_with_its_client_and_frees_its_threads` and `test_results_are_removed_once_read` in
//!   `python/tests/cluster/test_failures.py`.
//! - **It can go** when Ballista ends a job whose request is dropped, and those pass without it. It also runs the check
//!   for [stuck jobs](super::stuck_jobs).

use std::time::Duration;

use async_trait::async_trait;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use ballista_core::JobId;
use ballista_core::serde::protobuf::job_status::Status;
use ballista_scheduler::scheduler_server::JobIdGenerator;
use futures::StreamExt;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::stuck_jobs::is_stuck;
use crate::common::Scheduler;

const CHECK_PERIOD: Duration = Duration::from_millis(500);

tokio::task_local! {
    /// The id for the job of the request that is being served.
    static JOB: String;
}

/// Gives a job the id that its lease has.
#[derive(Debug)]
pub struct LeasedIds;

#[async_trait]
impl JobIdGenerator for LeasedIds {
    async fn next_id(&self) -> String {
        JOB.try_with(String::clone).unwrap_or_else(|_| new_id())
    }
}

fn new_id() -> String {
    Uuid::new_v4().simple().to_string()
}

/// Keeps the answer to a query open after its last message, for as long as the client holds on to it.
pub async fn grant(State(scheduler): State<Scheduler>, request: Request, next: Next) -> Response {
    if !request.uri().path().ends_with("/ExecuteQueryPush") {
        return next.run(request).await;
    }
    let (id, (lease, released)) = (new_id(), oneshot::channel());
    tokio::spawn(supervise(scheduler, id.as_str().into(), released));
    let answer = JOB.scope(id, next.run(request)).await;
    // A refusal is all in the headers.
    if answer.headers().contains_key("grpc-status") {
        return answer;
    }
    let open = futures::stream::once(async move {
        let _lease = lease;
        std::future::pending().await
    });
    answer.map(|body| Body::from_stream(body.into_data_stream().chain(open)))
}

async fn supervise(scheduler: Scheduler, job: JobId, mut released: oneshot::Receiver<()>) {
    let mut was_stuck = false;
    while tokio::time::timeout(CHECK_PERIOD, &mut released)
        .await
        .is_err()
    {
        let is_stuck = is_stuck(&scheduler, &job).await;
        if is_stuck && was_stuck {
            log::warn!("the job {job} waits for nothing, so its client is to run it again");
            drop(scheduler.cancel_job(job.clone()).await);
        }
        was_stuck = is_stuck;
    }
    end(scheduler, job).await;
}

async fn end(scheduler: Scheduler, job: JobId) {
    loop {
        let status = scheduler.state.task_manager.get_job_status(&job).await;
        match status.ok().flatten().and_then(|status| status.status) {
            Some(Status::Queued(_)) => {}
            Some(Status::Running(_)) => drop(scheduler.cancel_job(job.clone()).await),
            Some(_) => break,
            None => return,
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    // Ballista is removing the earlier stages' rows, and would complain of finding them gone.
    tokio::time::sleep(CHECK_PERIOD).await;
    scheduler.state.executor_manager.clean_up_job_data(job);
}
