//! Keeps the connections over which rows are fetched from executors.
//!
//! - **Fault:** Ballista 55 exports the trait [`BallistaClientPool`], but its own pool is private to
//!   `ballista-executor`, so a custom execution engine or client cannot have it.
//! - **Correction:** a pool of our own.
//! - **Tests:** every query of `python/tests/cluster` fetches through it.
//! - **It can go** when Ballista exports its pool.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use ballista_core::client::BallistaClient;
use ballista_core::client_pool::{BallistaClientPool, PooledClient};
use ballista_core::error::Result;
use ballista_core::extension::BallistaConfigGrpcEndpoint;
use ballista_core::utils::GrpcClientConfig;

use crate::common::lock;

/// The most idle connections to each executor.
const MAX_IDLE: usize = 8;

type Idle = HashMap<(String, u16), Vec<BallistaClient>>;

#[derive(Default)]
pub struct ConnectionPool(Arc<Mutex<Idle>>);

#[async_trait]
impl BallistaClientPool for ConnectionPool {
    async fn acquire(
        &self,
        host: &str,
        port: u16,
        config: &GrpcClientConfig,
        endpoint: Option<Arc<BallistaConfigGrpcEndpoint>>,
    ) -> Result<PooledClient> {
        let (key, all) = ((host.to_owned(), port), self.0.clone());
        let idle = lock(&all).get_mut(&key).and_then(Vec::pop);
        let client = match idle {
            Some(client) => client,
            None => {
                BallistaClient::try_new(
                    host,
                    port,
                    config.max_message_size,
                    config.use_tls,
                    endpoint,
                    config.io_retries_times,
                    config.io_retry_wait_time_ms,
                    config.initial_connection_window_size,
                    config.initial_stream_window_size,
                )
                .await?
            }
        };
        let keep = move |client| {
            let mut all = lock(&all);
            let idle = all.entry(key).or_default();
            idle.push(client);
            idle.truncate(MAX_IDLE);
        };
        Ok(PooledClient::new(client, Box::new(keep)))
    }

    async fn evict_idle(&self) {
        lock(&self.0).clear();
    }
}

impl std::fmt::Debug for ConnectionPool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ConnectionPool")
    }
}
