//! One connection to the port that speaks as OpenTSDB does.
//!
//! | Module | Job |
//! |---|---|
//! | `telnet` | The protocol of lines |
//! | `http`, `body`, `failure` | Routes, bodies and errors |
//! | `put` | Points in JSON |
//! | `request`, `times` | A query, from JSON or from a URL |
//! | `query`, `names` | The answers to queries, and to questions about names |

mod body;
mod failure;
mod http;
mod names;
mod put;
mod query;
mod request;
mod telnet;
mod times;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use manylane::Session;
use manylane_tsdb::Store;
use pgwire::tokio::TlsAcceptor;
use subtle::ConstantTimeEq;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::TsdbConfig;
use crate::metrics::ServerMetrics;
pub(crate) use body::body_budget;
use failure::ApiFailure;

/// The release of OpenTSDB that is spoken.
const VERSION: &str = "2.4.1";

/// The time that a client has for a handshake, a password, or the head of a request.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;

/// What all connections share.
pub(crate) struct TsdbState {
    pub config: TsdbConfig,
    pub store: Arc<Store>,
    pub session: Session,
    pub password: Option<String>,
    pub tls: Option<TlsAcceptor>,
    pub is_read_only: bool,
    pub query_timeout: Duration,
    pub logs_queries: bool,
    /// A permit for each client that may be connected.
    pub connection_permits: Semaphore,
    /// A permit for each byte of the bodies that may be in memory.
    pub bodies: Arc<Semaphore>,
    pub compute: Handle,
    pub metrics: Arc<ServerMetrics>,
    pub is_draining: watch::Receiver<bool>,
}

impl TsdbState {
    fn admits(&self, password: &[u8]) -> bool {
        self.password
            .as_ref()
            .is_none_or(|own| own.as_bytes().ct_eq(password).into())
    }

    async fn draining(&self) {
        let _ = self
            .is_draining
            .clone()
            .wait_for(|&is_draining| is_draining)
            .await;
    }

    fn check_write(&self) -> Result<(), ApiFailure> {
        match self.is_read_only {
            true => Err(ApiFailure::new(403, "The server is read-only")),
            false => Ok(()),
        }
    }

    fn note_refusal(&self, peer: SocketAddr, failure: &ApiFailure) {
        tracing::warn!(%peer, error = failure.message, "refused");
        self.metrics.change(|counts| counts.refused += 1);
    }
}

trait Socket: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Socket for T {}

/// A client that is to be refused hears why in its own protocol.
pub(crate) async fn serve(
    socket: TcpStream,
    peer: SocketAddr,
    shared: Arc<TsdbState>,
) -> Option<()> {
    let (permit, _) = (
        shared.connection_permits.try_acquire(),
        socket.set_nodelay(true),
    );
    let mut socket = BufReader::new(Box::new(socket) as Box<dyn Socket>);
    // A collector may connect long before it has anything to say.
    let first_byte_timeout = if permit.is_ok() && shared.password.is_none() {
        Duration::MAX
    } else {
        HANDSHAKE_TIMEOUT
    };
    let mut first = tokio::select! {
        biased;
        first = timeout(first_byte_timeout, socket.fill_buf()) => *first.ok()?.ok()?.first()?,
        () = shared.draining() => return None,
    };
    let mut refusal = None;
    match &shared.tls {
        Some(tls) if first == HANDSHAKE => {
            socket = BufReader::new(Box::new(
                timeout(HANDSHAKE_TIMEOUT, tls.accept(socket))
                    .await
                    .ok()?
                    .ok()?,
            ));
            first = *timeout(HANDSHAKE_TIMEOUT, socket.fill_buf())
                .await
                .ok()?
                .ok()?
                .first()?;
        }
        None if first == HANDSHAKE => return None,
        Some(_) if shared.password.is_some() && !peer.ip().to_canonical().is_loopback() => {
            refusal = Some(ApiFailure::new(403, "This server needs TLS"));
        }
        _ => {}
    }
    if permit.is_err() {
        let most = shared.config.max_connections;
        refusal = Some(ApiFailure::new(
            503,
            format!("The server has its {most} connections already; see --tsdb-max-connections"),
        ));
    }
    refusal
        .iter()
        .for_each(|refusal| shared.note_refusal(peer, refusal));
    let _counted = shared.metrics.gauge(|counts| &mut counts.connections);
    match first.is_ascii_uppercase() {
        true => http::serve(socket, peer, refusal, &shared).await,
        false => drop(telnet::serve(socket, peer, refusal, &shared).await),
    }
    Some(())
}
