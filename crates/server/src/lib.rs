//! Serves one manylane [`Session`] to PostgreSQL clients, and its time series to OpenTSDB's.
//!
//! Each PostgreSQL connection has a *connection session*, from [`manylane::Host`]: it shares the catalog, the functions
//! and the memory pool, and has settings of its own. The engine, not the server, enforces its [`Access`], since only
//! the plan tells which files a statement uses.
//!
//! Sockets are served on the caller's runtime, and statements run on another, the *compute runtime*. So a health check
//! or a cancellation is heard however busy the cores are.
//!
//! pgwire has the messages, TLS and SCRAM, and datafusion-postgres the tables of `pg_catalog`. Their loop and their
//! handlers are not used: they cannot limit a message or stop a statement whose rows are flowing, and they would parse
//! another dialect.
//!
//! | Module | Job |
//! |---|---|
//! | `listener` | Accepts connections, and drains them at the end |
//! | `pg`, `opentsdb` | One connection of each protocol |
//! | `catalog` | `pg_catalog`, and the queries that clients send to it |
//! | `tls` | The certificate, for both |
//! | `types` | Values on the wire |
//! | `metrics` | The health check and the counters, over HTTP |
//! | `upstream` | Corrections of DataFusion and datafusion-postgres |

mod catalog;
mod listener;
mod metrics;
mod opentsdb;
mod pg;
mod tls;
mod types;
mod upstream;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use catalog::prepare;
pub use listener::Server;
use manylane::Access;
#[cfg(doc)]
use manylane::Session;

/// How a [`Server`] listens, and its limits.
#[derive(Clone)]
pub struct Config {
    /// Where PostgreSQL clients connect.
    pub pg: Option<SocketAddr>,
    /// Where and how OpenTSDB's clients are served.
    pub tsdb: Option<TsdbConfig>,
    /// Where `/health` and `/metrics` are served.
    pub http: Option<SocketAddr>,
    /// What every client must prove. Any address but loopback needs one.
    pub password: Option<String>,
    /// The PEM files of a certificate chain and of its key. With them, a client from another machine must use TLS.
    pub tls: Option<[PathBuf; 2]>,
    /// What a client may use.
    pub access: Access,
    /// The most clients at once.
    pub max_connections: usize,
    /// The size of the largest message: a statement, or its parameters.
    pub max_message_bytes: usize,
    /// The longest that a statement may take, from its start to its last row. Zero is no limit.
    pub statement_timeout: Duration,
    /// The longest that statements get to end once the server is told to.
    pub drain_timeout: Duration,
    /// Whether the log has each statement, with its text.
    pub logs_statements: bool,
}

/// The port for OpenTSDB's clients. It has the [`Config`]'s password, TLS and timeouts.
#[derive(Clone, Debug)]
pub struct TsdbConfig {
    /// Where they connect.
    pub address: SocketAddr,
    /// Whether they need no password, whatever the address.
    pub is_open: bool,
    /// The most of them at once.
    pub max_connections: usize,
    /// The size of the largest body of a request, packed or not.
    pub max_body_bytes: usize,
    /// The most series in an answer.
    pub max_answer_series: usize,
    /// The most points in an answer.
    pub max_answer_points: usize,
}

/// What these locks guard is still worth reading after a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
