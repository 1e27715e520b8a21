//! Accepts connections until it is told to stop, and then lets their statements end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use datafusion::common::{Result, config_datafusion_err, config_err};
use futures::FutureExt;
use futures::future::BoxFuture;
use manylane::Session;
use manylane_tsdb::Store;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::task::JoinSet;

use crate::metrics::{self, ServerMetrics};
use crate::pg::{self, Authenticator, PgState};
use crate::{Config, catalog, opentsdb, tls};

/// The sockets beyond the limit on connections, for those that log in or only cancel a statement.
const SPARE_SOCKETS: usize = 64;

/// A client whose machine has vanished is probed after this long, so that it does not keep its permit.
const KEEP_ALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

/// A server whose addresses are bound. Clients wait until it [runs](Self::run).
pub struct Server {
    config: Config,
    authenticator: Authenticator,
    pg: Option<Port>,
    tsdb: Option<Port>,
    http: Option<TcpListener>,
}

struct Port {
    listener: TcpListener,
    sockets: Arc<Semaphore>,
}

/// Without `advice` on how to give a password, the address needs none.
async fn bind(address: SocketAddr, config: &Config, advice: Option<&str>) -> Result<TcpListener> {
    if let Some(advice) =
        advice.filter(|_| !address.ip().to_canonical().is_loopback() && config.password.is_none())
    {
        return config_err!(
            "{address} can be reached from other machines, so it needs a password; set MANYLANE_PASSWORD, or give {advice}"
        );
    }
    let bound = TcpListener::bind(address).await;
    bound.map_err(|error| config_datafusion_err!("cannot listen on {address}: {error}"))
}

impl Port {
    fn new(listener: TcpListener, max_connections: usize) -> Self {
        Self {
            listener,
            sockets: Arc::new(Semaphore::new(max_connections + SPARE_SOCKETS)),
        }
    }

    /// The next client, and what counts its socket. An absent port has none.
    async fn accept(port: Option<&Self>) -> Option<(TcpStream, SocketAddr, OwnedSemaphorePermit)> {
        let permit = port?.sockets.clone().acquire_owned().await.ok()?;
        loop {
            match port?.listener.accept().await {
                Ok((socket, peer)) => {
                    let _ = SockRef::from(&socket).set_tcp_keepalive(&KEEP_ALIVE);
                    return Some((socket, peer, permit));
                }
                // Most likely there are no file descriptors left.
                Err(error) => tracing::warn!(%error, "cannot accept"),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

impl Server {
    /// # Errors
    /// If an address is taken, or needs a password, or the files for TLS cannot be used.
    pub async fn bind(config: Config) -> Result<Self> {
        Self::boxed_bind(config).await
    }

    /// Boxed, so that its code is compiled in this crate and not in the caller's.
    fn boxed_bind(config: Config) -> BoxFuture<'static, Result<Self>> {
        Box::pin(Self::bind_ports(config))
    }

    async fn bind_ports(config: Config) -> Result<Self> {
        let (authenticator, advice) = (Authenticator::new(&config)?, Some("--password-file"));
        let (mut pg, mut tsdb, mut http) = (None, None, None);
        if let Some(address) = config.pg {
            pg = Some(Port::new(
                bind(address, &config, advice).await?,
                config.max_connections,
            ));
        }
        if let Some(own) = &config.tsdb {
            let advice = (!own.is_open).then_some("--password-file or --tsdb-no-password");
            tsdb = Some(Port::new(
                bind(own.address, &config, advice).await?,
                own.max_connections,
            ));
        }
        if let Some(address) = config.http {
            http = Some(bind(address, &config, advice).await?);
        }
        Ok(Self {
            config,
            authenticator,
            pg,
            tsdb,
            http,
        })
    }

    /// Serves `session`, which has been [prepared](crate::prepare), and any `store` of it, until `stop` resolves. Statements run on
    /// `compute`, a runtime of several threads, which need stacks of [`manylane::STACK_BYTES`], as those of the calling runtime do.
    ///
    /// # Errors
    /// If there is a port for OpenTSDB's clients, and no store.
    pub async fn run(
        self,
        session: &Session,
        store: Option<Arc<Store>>,
        compute: Handle,
        stop: impl Future<Output = ()>,
    ) -> Result<()> {
        let (running, stopped) = oneshot::channel();
        let mut serving = self.boxed_serve(session, store, compute, stopped);
        tokio::select! {
            biased;
            ended = &mut serving => return ended,
            () = stop => drop(running),
        }
        serving.await
    }

    /// Boxed and not generic, so that the whole server is compiled in this crate and not in the caller's.
    fn boxed_serve(
        self,
        session: &Session,
        store: Option<Arc<Store>>,
        compute: Handle,
        stop: oneshot::Receiver<()>,
    ) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.serve(session, store, compute, stop))
    }

    /// Serves until the sender of `stop` is dropped.
    async fn serve(
        self,
        session: &Session,
        store: Option<Arc<Store>>,
        compute: Handle,
        mut stop: oneshot::Receiver<()>,
    ) -> Result<()> {
        let Self {
            config,
            authenticator,
            pg,
            tsdb,
            http,
        } = self;
        let (drain, is_draining) = watch::channel(false);
        let metrics = Arc::new(ServerMetrics::new(session, store.clone()));
        let listeners = [
            pg.as_ref().map(|port| &port.listener),
            tsdb.as_ref().map(|port| &port.listener),
            http.as_ref(),
        ];
        let addresses =
            listeners.map(|listener| listener?.local_addr().ok().map(tracing::field::display));
        let host = session.host(config.access.clone())?;
        let series = match (&config.tsdb, store) {
            (None, _) => None,
            (Some(_), None) => {
                return config_err!("OpenTSDB's clients need a folder for their points");
            }
            (Some(own), Some(store)) => Some(Arc::new(opentsdb::TsdbState {
                config: own.clone(),
                session: session.clone(),
                password: config.password.clone().filter(|_| !own.is_open),
                tls: tls::acceptor(&config, &[])?,
                is_read_only: config.access.is_read_only(),
                query_timeout: config.statement_timeout,
                logs_queries: config.logs_statements,
                connection_permits: Semaphore::new(own.max_connections),
                bodies: opentsdb::body_budget(own.max_body_bytes),
                compute: compute.clone(),
                metrics: metrics.clone(),
                is_draining: is_draining.clone(),
                store,
            })),
        };
        let web = http.map(|socket| {
            tokio::spawn(metrics::serve(socket, metrics.clone(), is_draining.clone()))
        });
        let shared = Arc::new(PgState {
            catalog: catalog::PgCatalog::new(session),
            connection_permits: Semaphore::new(config.max_connections),
            cancels: Default::default(),
            host,
            authenticator,
            config,
            compute,
            metrics,
            is_draining,
        });
        tracing::info!(
            pg = addresses[0],
            tsdb = addresses[1],
            http = addresses[2],
            "listening"
        );
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                _ = &mut stop => break,
                Some(_) = connections.join_next() => {}
                Some((socket, peer, permit)) = Port::accept(pg.as_ref()) => {
                    connections.spawn(pg::serve(socket, peer, shared.clone()).map(|()| drop(permit)));
                }
                Some((socket, peer, permit)) = Port::accept(tsdb.as_ref()) => {
                    if let Some(series) = &series {
                        connections.spawn(opentsdb::serve(socket, peer, series.clone()).map(|_| drop(permit)));
                    }
                }
            }
        }
        drop((pg, tsdb));
        drain.send_replace(true);
        tracing::info!(connections = connections.len(), "draining");
        let ended = async { while connections.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(shared.config.drain_timeout, ended).await;
        tracing::info!(cut_off = connections.len(), "stopped");
        connections.shutdown().await;
        web.iter().for_each(|web| web.abort());
        Ok(())
    }
}
