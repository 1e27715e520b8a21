//! Authentication and admission: TLS, the password, the limit on connections, and requests to cancel.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use pgwire::api::auth::sasl::SASLAuthStartupHandler;
use pgwire::api::auth::sasl::scram::{
    SCRAM_ITERATIONS, ScramAuth, gen_salted_password, random_nonce,
};
use pgwire::api::auth::{
    AuthSource, LoginInfo, Password, ServerParameterProvider, StartupHandler,
    finish_authentication, protocol_negotiation, save_startup_parameters_to_metadata,
};
use pgwire::api::{
    ClientInfo, PgWireConnectionState, PidSecretKeyGenerator, RandomPidSecretKeyGenerator,
};
use pgwire::error::PgWireResult;
use pgwire::messages::PgWireFrontendMessage as Message;
use pgwire::messages::startup::SecretKey;
use pgwire::tokio::TlsAcceptor;
use pgwire::tokio::server::negotiate_tls;
use tokio::net::TcpStream;
use tokio::sync::{SemaphorePermit, watch};
use tokio::time::{Instant, timeout_at};

use super::PgState;
use super::failure::{PROTOCOL, PgFailure, Result};
use super::settings::ConnectionSettings;
use super::wire::Wire;
use crate::{Config, lock};

/// The time that a client has to log in, and the largest size of its messages until then.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
const LOGIN_BYTES: usize = 10_000;

pub(crate) struct Authenticator {
    tls: Option<TlsAcceptor>,
    secret: Option<Arc<SaltedPassword>>,
    keys: Arc<RandomPidSecretKeyGenerator>,
}

/// The salted password, which every user has.
#[derive(Debug)]
struct SaltedPassword(Password);

#[async_trait]
impl AuthSource for SaltedPassword {
    async fn get_password(&self, _: &LoginInfo) -> PgWireResult<Password> {
        Ok(self.0.clone())
    }
}

/// The settings that a client is told as it logs in.
struct StartupParameters(HashMap<String, String>);

impl ServerParameterProvider for StartupParameters {
    fn server_parameters<C: ClientInfo>(&self, _: &C) -> Option<HashMap<String, String>> {
        Some(self.0.clone())
    }
}

impl Authenticator {
    pub(crate) fn new(config: &Config) -> datafusion::common::Result<Self> {
        let secret = |password: &String| {
            let salt = random_nonce().into_bytes();
            let salted = gen_salted_password(password, &salt, SCRAM_ITERATIONS);
            Arc::new(SaltedPassword(Password::new(Some(salt), salted)))
        };
        Ok(Self {
            tls: crate::tls::acceptor(config, &["postgresql"])?,
            secret: config.password.as_ref().map(secret),
            keys: Arc::default(),
        })
    }
}

/// A client that has logged in, with its permit.
pub(super) async fn accept(
    socket: TcpStream,
    peer: SocketAddr,
    shared: &PgState,
) -> Option<(Wire, SemaphorePermit<'_>)> {
    let deadline = Instant::now() + LOGIN_TIMEOUT;
    let mut wire = Wire::new(
        timeout_at(
            deadline,
            negotiate_tls(socket, shared.authenticator.tls.clone()),
        )
        .await
        .ok()?
        .ok()??,
    );
    match timeout_at(deadline, log_in(&mut wire, peer, shared))
        .await
        .ok()?
    {
        Ok(permit) => Some((wire, permit?)),
        Err(failure) if failure.is_gone() => None,
        Err(failure) => {
            tracing::warn!(%peer, sqlstate = failure.code, error = failure.message, "refused");
            shared.metrics.change(|counts| counts.refused += 1);
            wire.report(&PgFailure {
                is_fatal: true,
                ..failure
            })
            .ok()?;
            let _ = timeout_at(deadline, wire.flush()).await;
            None
        }
    }
}

/// A request to cancel takes no permit.
async fn log_in<'a>(
    wire: &mut Wire,
    peer: SocketAddr,
    shared: &'a PgState,
) -> Result<Option<SemaphorePermit<'a>>> {
    let (authenticator, most) = (&shared.authenticator, shared.config.max_connections);
    let startup = match wire.receive(LOGIN_BYTES).await?.message? {
        Message::Startup(startup) => startup,
        Message::CancelRequest(request) => {
            shared.cancels.cancel(request.pid, &request.secret_key);
            return Ok(None);
        }
        _ => {
            return Err(PgFailure::fatal(
                PROTOCOL,
                "a connection starts with a startup message",
            ));
        }
    };
    if authenticator.tls.is_some()
        && !wire.framed.is_secure()
        && !peer.ip().to_canonical().is_loopback()
    {
        return Err(PgFailure::fatal(
            "28000",
            "this server needs TLS; connect with sslmode=require",
        ));
    }
    let permit = || {
        let why = format!("the server has its {most} connections already; see --max-connections");
        shared
            .connection_permits
            .try_acquire()
            .map_err(|_| PgFailure::fatal("53300", why))
    };
    save_startup_parameters_to_metadata(&mut wire.framed, &startup);
    let parameters = StartupParameters(
        ConnectionSettings::new(wire.framed.metadata(), &shared.config)?
            .reported()
            .collect(),
    );
    let Some(secret) = &authenticator.secret else {
        let permit = permit()?;
        protocol_negotiation(&mut wire.framed, &startup).await?;
        let (id, key) = authenticator.keys.generate(&wire.framed);
        wire.framed.set_pid_and_secret_key(id, key);
        finish_authentication(&mut wire.framed, &parameters).await?;
        return Ok(Some(permit));
    };
    let sasl = SASLAuthStartupHandler::new(Arc::new(parameters))
        .with_scram(ScramAuth::new(secret.clone()));
    let sasl = sasl.with_pid_secret_key_generator(authenticator.keys.clone());
    sasl.on_startup(&mut wire.framed, Message::Startup(startup))
        .await?;
    // SCRAM has two round trips. Only the second takes a permit, so none is held while waiting for the client.
    let mut taken = None;
    for is_last in [false, true] {
        let message @ Message::PasswordMessageFamily(_) =
            wire.receive(LOGIN_BYTES).await?.message?
        else {
            return Err(PgFailure::fatal("28000", "this server needs a password"));
        };
        taken = is_last.then(permit).transpose()?;
        sasl.on_startup(&mut wire.framed, message).await?;
    }
    match wire.framed.state() {
        PgWireConnectionState::ReadyForQuery => Ok(taken),
        _ => Err(PgFailure::fatal(
            "28000",
            "this server needs a password, by SCRAM",
        )),
    }
}

/// Each connection's cancellation channel, by the key that its client was given.
#[derive(Default)]
pub(crate) struct CancelRegistry(Mutex<HashMap<(i32, bytes::Bytes), watch::Sender<()>>>);

impl CancelRegistry {
    pub(super) fn listen(&self, (id, key): (i32, SecretKey)) -> watch::Receiver<()> {
        let ((sender, receiver), mut all) = (watch::channel(()), lock(&self.0));
        all.retain(|_, sender| !sender.is_closed());
        all.insert((id, key.to_bytes()), sender);
        receiver
    }

    fn cancel(&self, id: i32, key: &SecretKey) {
        lock(&self.0)
            .get(&(id, key.to_bytes()))
            .iter()
            .for_each(|sender| sender.send_replace(()));
    }
}
