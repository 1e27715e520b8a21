//! Ballista's executor, which runs its tasks in manylane's engine.

mod folder;
mod task;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ballista_core::registry::BallistaFunctionRegistry;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_executor::metrics::ExecutorMetricCollectionPolicy;
use futures::FutureExt;
use manylane::Session;
use manylane_shell::{self as shell, Failure};

use crate::arguments::ExecutorArguments;
use crate::codec::{self, Codec};
use crate::process;
use crate::scheduler_client::SchedulerClient;
use crate::settings::{self, MAX_MESSAGE_BYTES, TaskOptions};
use crate::upstream::lost_time_zone;
use folder::WorkFolder;
use task::StageEngine;

const HEARTBEAT_SECONDS: u64 = 2;

/// How long the scheduler may be silent before the executor ends. Ballista's own services do once five
/// heartbeats have failed.
const SCHEDULER_SILENCE: Duration = Duration::from_secs(5 * HEARTBEAT_SECONDS);

/// How long it waits for a scheduler that has not started yet.
const SCHEDULER_WAIT: Duration = Duration::from_secs(30);

/// How long running tasks get after a signal. The scheduler gives them to others anyway.
const GRACE: Duration = Duration::from_secs(1);

/// Rows that no scheduler has had removed, because it died first, go after this long.
const STALE_SECONDS: u64 = 2 * 24 * 3600;

pub fn run(arguments: &ExecutorArguments) -> Result<(), Failure> {
    process::start_log(arguments.attached);
    let host = process::advertised(arguments.bind, arguments.advertise.as_deref())?;
    let session = shell::session(&arguments.engine)?;
    let parent = arguments
        .work_dir
        .clone()
        .unwrap_or_else(std::env::temp_dir);
    let folder = WorkFolder::new(&parent).map_err(|error| {
        Failure::Failed(format!(
            "cannot make a folder in '{}': {error}",
            parent.display()
        ))
    })?;
    let ports = free_ports(arguments.bind)
        .map_err(|error| process::cannot_listen(arguments.bind, &error))?;
    let config = configure(arguments, &session, host, ports, &folder)?;
    let runtime = shell::runtime(None)?;
    let ended = runtime.block_on(async {
        let signalled = process::signalled()?.shared();
        let serving = serve(arguments, config);
        tokio::select! {
            ended = serving => signalled.clone().now_or_never().map_or(ended, Ok),
            () = signalled.clone().then(|()| tokio::time::sleep(GRACE)) => Ok(()),
            () = process::orphaned(arguments.attached) => Ok(()),
        }
    });
    runtime.shutdown_background();
    ended
}

/// The port for rows and that for tasks. Ballista binds them itself, and would not say which it got.
fn free_ports(bind: SocketAddr) -> io::Result<[u16; 2]> {
    let next = match bind.port() {
        0 => 0,
        port => {
            (port.checked_add(1)).ok_or_else(|| io::Error::other("there is no port after it"))?
        }
    };
    let first = TcpListener::bind(bind)?;
    let second = TcpListener::bind((bind.ip(), next))
        .map_err(|error| io::Error::other(format!("the next port is needed too: {error}")))?;
    Ok([first.local_addr()?.port(), second.local_addr()?.port()])
}

fn configure(
    arguments: &ExecutorArguments,
    session: &Session,
    host: String,
    [port, grpc_port]: [u16; 2],
    folder: &WorkFolder,
) -> Result<ExecutorProcessConfig, Failure> {
    let state = codec::decoding_state(session)?;
    let mut functions = BallistaFunctionRegistry::from(&state);
    functions
        .scalar_functions
        .values_mut()
        .for_each(lost_time_zone::follow_zone);
    let config = settings::with_ballista(state.config().clone())
        .with_option_extension(TaskOptions::default());
    let runtime = state.runtime_env().clone();
    Ok(ExecutorProcessConfig {
        bind_host: process::host(arguments.bind.ip()),
        port,
        grpc_port,
        scheduler_host: arguments.scheduler.host.clone(),
        scheduler_port: arguments.scheduler.port,
        vcores: config.target_partitions(),
        work_dir: Some(folder.path().to_string_lossy().into_owned()),
        job_data_ttl_seconds: STALE_SECONDS,
        job_data_clean_up_interval_seconds: 3600,
        grpc_max_decoding_message_size: MAX_MESSAGE_BYTES as u32,
        grpc_max_encoding_message_size: MAX_MESSAGE_BYTES as u32,
        executor_heartbeat_interval_seconds: HEARTBEAT_SECONDS,
        metric_collection_policy: ExecutorMetricCollectionPolicy::Off,
        // All tasks share the session's pool, which `--memory` limits.
        memory_pool_size: Some(0),
        override_runtime_producer: Some(Arc::new(move |_| Ok(runtime.clone()))),
        override_config_producer: Some(Arc::new(move || config.clone())),
        override_function_registry: Some(Arc::new(functions)),
        override_physical_codec: Some(Arc::new(Codec::default())),
        override_execution_engine: Some(Arc::new(StageEngine::new(
            format!("{host}:{port}"),
            SchedulerClient::new(&arguments.scheduler),
            state,
        ))),
        external_host: Some(host),
        ..ExecutorProcessConfig::default()
    })
}

/// It ends only with an error. After a signal, that means nothing.
async fn serve(
    arguments: &ExecutorArguments,
    config: ExecutorProcessConfig,
) -> Result<(), Failure> {
    let (scheduler, started) = (SchedulerClient::new(&arguments.scheduler), Instant::now());
    if let Err(error) = scheduler.cluster_info().await {
        log::warn!(
            "{}; trying for {} seconds",
            manylane::message(&error),
            SCHEDULER_WAIT.as_secs()
        );
        while scheduler.cluster_info().await.is_err() && started.elapsed() < SCHEDULER_WAIT {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        scheduler.cluster_info().await?;
    }
    let address = format!(
        "{}:{}",
        config.external_host.as_deref().unwrap_or_default(),
        config.port
    );
    let bind = SocketAddr::new(arguments.bind.ip(), config.port);
    let is_listed = async || {
        let cluster_info = scheduler.cluster_info().await;
        cluster_info.is_ok_and(|cluster_info| {
            cluster_info
                .executors
                .iter()
                .any(|executor| executor.address == address)
        })
    };
    // Without a scheduler, Ballista would wait for tasks whose rows nobody can ask for.
    let watch = async {
        while !is_listed().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        process::announce("executor", bind, &address);
        let mut seen = Instant::now();
        while seen.elapsed() < SCHEDULER_SILENCE {
            tokio::time::sleep(Duration::from_secs(HEARTBEAT_SECONDS)).await;
            seen = if is_listed().await {
                Instant::now()
            } else {
                seen
            };
        }
    };
    let ended = tokio::select! {
        ended = start_executor_process(Arc::new(config)) => ended,
        () = watch => Ok(()),
    };
    Err(Failure::Failed(match ended {
        Ok(()) => format!(
            "the scheduler at {} has gone, or has given this executor up",
            scheduler.address
        ),
        Err(error) => format!(
            "cannot join the scheduler at {}, which must be able to reach {address}; see --bind and --advertise: {error}",
            scheduler.address
        ),
    }))
}
