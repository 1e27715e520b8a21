//! What a scheduler and an executor have in common: their address, their log and their end.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};

use manylane_shell::Failure;
use tokio::signal::unix::{SignalKind, signal};

use crate::scheduler_client::Address;

/// Ballista complains of metrics that do not fit its plans, which [reports](crate::report) never do.
const LOG_FILTER: &str = "warn,ballista_scheduler::display=off";

/// One that `is_attached` shares standard error with its client, which hears of all that matters.
pub fn start_log(is_attached: bool) {
    let filter = env_logger::Env::new()
        .filter_or("MANYLANE_LOG", if is_attached { "off" } else { LOG_FILTER });
    env_logger::Builder::from_env(filter).init();
}

/// `ip` as it stands before a port.
pub fn host(ip: IpAddr) -> String {
    match ip {
        IpAddr::V4(ip) => ip.to_string(),
        IpAddr::V6(ip) => format!("[{ip}]"),
    }
}

/// The host by which others reach what listens on `bind`.
pub fn advertised(bind: SocketAddr, given: Option<&str>) -> Result<String, Failure> {
    let wrong = |message: &str| Err(Failure::Usage(message.to_owned()));
    match given {
        Some(given) if let Ok(ip) = given.parse() => Ok(host(ip)),
        Some(given) if !given.contains(':') && format!("{given}:1").parse::<Address>().is_ok() => {
            Ok(given.to_owned())
        }
        Some(_) => wrong("--advertise takes a name or an address, without a port"),
        None if bind.ip().is_unspecified() => wrong(
            "to listen on every address, say with --advertise by which the others reach this machine",
        ),
        None => Ok(host(bind.ip())),
    }
}

pub fn cannot_listen(bind: SocketAddr, error: &io::Error) -> Failure {
    Failure::Failed(format!("cannot listen on {bind}: {error}"))
}

/// Says on standard output that this process is ready, which `local` waits for.
pub fn announce(role: &str, bind: SocketAddr, address: &str) {
    if !bind.ip().is_loopback() {
        log::warn!(
            "this {role} has no passwords or encryption: whoever can reach {bind} can read and write all that \
             the executors can"
        );
    }
    // A closed standard output is no reason to stop.
    let _ = writeln!(io::stdout(), "{role} ready at {address}");
}

/// What resolves at SIGINT or SIGTERM.
pub fn signalled() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// If `is_attached`, it resolves when standard input ends, as it does when the parent dies in any way.
pub async fn orphaned(is_attached: bool) {
    match is_attached {
        true => drop(tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await),
        false => std::future::pending().await,
    }
}
