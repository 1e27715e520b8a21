//! One PostgreSQL connection.
//!
//! pgwire has the messages, TLS and SCRAM. The loop over them is here, since pgwire's own cannot cancel a statement
//! whose rows are flowing, notice a client that has gone, or limit a message's size.
//!
//! | Module | Job |
//! |---|---|
//! | `wire`, `failure` | Messages and errors |
//! | `authentication` | Logging in, and cancelling another connection's statement |
//! | `connection`, `extended` | The simple protocol, and prepared statements with their portals |
//! | `command` | Tells the engine's statements from those that the server carries out itself |
//! | `run`, `rows` | A statement under way on the compute runtime, and its result |
//! | `settings`, `transaction` | `SET` and `BEGIN` |

mod authentication;
mod command;
mod connection;
mod extended;
mod failure;
mod rows;
mod run;
mod settings;
mod transaction;
mod wire;

use std::net::SocketAddr;
use std::sync::Arc;

use manylane::Host;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tracing::Instrument;

use crate::Config;
use crate::catalog::PgCatalog;
use crate::metrics::ServerMetrics;
pub(crate) use authentication::Authenticator;
use authentication::CancelRegistry;
use connection::PgConnection;

/// What all connections share.
pub(crate) struct PgState {
    pub config: Config,
    pub host: Host,
    pub catalog: PgCatalog,
    pub authenticator: Authenticator,
    /// A permit for each client that may be connected.
    pub connection_permits: Semaphore,
    pub cancels: CancelRegistry,
    pub compute: Handle,
    pub metrics: Arc<ServerMetrics>,
    pub is_draining: watch::Receiver<bool>,
}

pub(crate) async fn serve(socket: TcpStream, peer: SocketAddr, shared: Arc<PgState>) {
    let Some((wire, _permit)) = authentication::accept(socket, peer, &shared).await else {
        return;
    };
    let span =
        tracing::info_span!("connection", id = wire.key().0, %peer, user = wire.parameter("user"));
    let _counted = shared.metrics.gauge(|counts| &mut counts.connections);
    PgConnection::serve(wire, &shared).instrument(span).await;
}
