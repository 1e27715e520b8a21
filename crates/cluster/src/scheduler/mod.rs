//! Ballista's scheduler, with leases on its jobs, its own count of free threads, and a few routes more.

mod routes;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::serve::ListenerExt;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpcServer;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::{SchedulerConfig, TaskDistributionPolicy};
use ballista_scheduler::scheduler_process::create_scheduler;
use datafusion::prelude::SessionConfig;
use manylane_shell::{self as shell, Failure};
use tokio::net::TcpListener;

use crate::arguments::SchedulerArguments;
use crate::codec::{self, Codec};
use crate::common::Scheduler;
use crate::process;
use crate::settings::{self, MAX_MESSAGE_BYTES, TaskOptions};
use crate::upstream::{leaked_slots, uncancellable_jobs};

/// How long a result is kept, if its [lease](uncancellable_jobs) has not ended before.
const RESULT_SECONDS: u64 = 24 * 3600;

/// How long a job's plan and reports are kept.
const JOB_SECONDS: u64 = 60;

pub fn run(arguments: &SchedulerArguments) -> Result<(), Failure> {
    process::start_log(arguments.attached);
    let runtime = shell::runtime(None)?;
    let ended = runtime.block_on(serve(arguments));
    runtime.shutdown_background();
    ended
}

async fn serve(arguments: &SchedulerArguments) -> Result<(), Failure> {
    let host = process::advertised(arguments.bind, arguments.advertise.as_deref())?;
    let cannot_listen = |error| process::cannot_listen(arguments.bind, &error);
    let listener = TcpListener::bind(arguments.bind)
        .await
        .map_err(cannot_listen)?;
    let bind = listener.local_addr().map_err(cannot_listen)?;
    let (timeout, message_bytes) = (arguments.executor_timeout as u64, MAX_MESSAGE_BYTES as u32);
    let config = SchedulerConfig {
        external_host: host,
        bind_host: process::host(bind.ip()),
        bind_port: bind.port(),
        task_distribution: TaskDistributionPolicy::RoundRobin,
        executor_timeout_seconds: timeout,
        no_executors_grace_period_seconds: timeout,
        expire_dead_executor_interval_seconds: 1,
        finished_job_data_clean_up_interval_seconds: RESULT_SECONDS,
        finished_job_state_clean_up_interval_seconds: JOB_SECONDS,
        grpc_client_max_message_size: message_bytes,
        override_physical_codec: Some(Arc::new(Codec::default())),
        job_id_generator: Some(Arc::new(uncancellable_jobs::LeasedIds)),
        ..SchedulerConfig::default()
    };
    let (address, cluster) = (
        config.scheduler_endpoint(),
        cluster(config.scheduler_endpoint())?,
    );
    let scheduler = create_scheduler(cluster.clone(), Arc::new(config));
    let scheduler = scheduler
        .await
        .map_err(|error| Failure::Failed(error.to_string()))?;
    let service = SchedulerGrpcServer::new(Scheduler::clone(&scheduler))
        .max_encoding_message_size(MAX_MESSAGE_BYTES)
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let routes = routes::all(scheduler.clone(), cluster)
        .merge(tonic::service::Routes::new(service).into_axum_router())
        .layer(axum::middleware::from_fn_with_state(
            scheduler,
            uncancellable_jobs::grant,
        ));
    // Otherwise a small answer may wait 40 ms for the acknowledgement of the one before.
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    let signalled = process::signalled()?;
    process::announce("scheduler", bind, &address);
    tokio::select! {
        ended = axum::serve(listener, routes.into_make_service_with_connect_info::<SocketAddr>()) => {
            ended.map_err(cannot_listen)
        }
        () = signalled => Ok(()),
        () = process::orphaned(arguments.attached) => Ok(()),
    }
}

/// Its sessions know manylane's functions and stores, which plans name.
fn cluster(address: String) -> Result<BallistaCluster, Failure> {
    let state = codec::decoding_state(&settings::plain_session()?)?;
    let session = move |config: SessionConfig| {
        let mut state = state.clone();
        *state.config_mut() = config;
        Ok(state)
    };
    let config = || {
        settings::with_ballista(SessionConfig::new()).with_option_extension(TaskOptions::default())
    };
    let plain = BallistaCluster::new_memory(address, Arc::new(session), Arc::new(config));
    Ok(BallistaCluster::new(
        Arc::new(leaked_slots::RecountedSlots::over(plain.cluster_state())),
        plain.job_state(),
    ))
}
