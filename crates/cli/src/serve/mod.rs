//! `manylane serve`.

mod series;

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use futures::TryStreamExt;
use manylane::{Access, Session};
use manylane_server::{Config, Server};
use manylane_shell::{self as shell, EngineArguments, Failure, parse_size};
use manylane_tsdb::Store;
use tokio::signal::unix::{SignalKind, signal};

use crate::memory::free_memory;
use series::SeriesArguments;

const PASSWORD: &str = "MANYLANE_PASSWORD";

#[derive(Clone, Debug, Args)]
#[command(after_help = EXAMPLES)]
pub struct ServeArguments {
    /// Where PostgreSQL clients connect. Any address but loopback needs a password [default: 127.0.0.1:5432, unless there is --tsdb]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pg: Option<SocketAddr>,

    /// Where to serve /health and /metrics, which ask for no password
    #[arg(long, value_name = "ADDR", value_parser = address)]
    http: Option<SocketAddr>,

    /// Run these statements first, to load tables. They may use any file
    #[arg(short, long, value_name = "INIT.sql")]
    file: Option<PathBuf>,

    /// Let clients read and write files in this folder. It may be given several times
    #[arg(long, value_name = "DIR")]
    allow_dir: Vec<PathBuf>,

    /// Let clients use the URLs at or below this one, such as s3://bucket/folder. It may be given several times
    #[arg(long, value_name = "URL")]
    allow_url: Vec<String>,

    /// Refuse every change to tables, functions, files and time series
    #[arg(long)]
    read_only: bool,

    /// A file whose first line is the password of all users [default: $MANYLANE_PASSWORD]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,

    /// A certificate chain in PEM. With it, a client on another machine must use TLS
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// Its private key in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// The most clients at once
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    max_connections: u32,

    /// The size of the largest statement, and of its parameters
    #[arg(long, value_name = "SIZE", default_value = "16MB", value_parser = parse_size)]
    max_statement: usize,

    /// The longest that a statement may take, up to its last row. 0 is no limit
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    statement_timeout: Duration,

    /// The most memory for one connection's joins, groups and sorts [default: half of --memory, which is by default 4/5 of what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    query_memory: Option<usize>,

    /// The longest that statements get to end after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    drain_timeout: Duration,

    /// Log each statement, with its text
    #[arg(long)]
    log_statements: bool,

    #[command(flatten)]
    series: SeriesArguments,
}

const EXAMPLES: &str = "Examples:
  manylane serve -f init.sql --allow-dir data
  psql -h 127.0.0.1 -c \"SELECT count(*) FROM 'data/points.parquet'\"
  manylane serve --tsdb 4242 --data metrics --retention 90d --pg 5432
  MANYLANE_PASSWORD=... manylane serve --pg 0.0.0.0:5432 --tls-cert cert.pem --tls-key key.pem --read-only";

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.parse::<u16>().map_or_else(
        |_| text.to_socket_addrs().ok()?.next(),
        |port| Some(([127, 0, 0, 1], port).into()),
    );
    found.ok_or_else(|| "give a port, or an address with one, such as 127.0.0.1:5432".to_owned())
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text
        .strip_suffix('s')
        .unwrap_or(text)
        .parse()
        .ok()
        .filter(|seconds| (0.0..=2e6).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "give a number of seconds, up to 2000000".to_owned())
}

impl ServeArguments {
    fn password(&self) -> Result<Option<String>, Failure> {
        let password = match &self.password_file {
            Some(path) => {
                let text = std::fs::read_to_string(path).map_err(|error| {
                    Failure::Usage(format!("cannot read '{}': {error}", path.display()))
                })?;
                Some(
                    text.trim_start_matches('\u{feff}')
                        .lines()
                        .next()
                        .unwrap_or_default()
                        .to_owned(),
                )
            }
            None => std::env::var(PASSWORD).ok(),
        };
        match password.as_deref() {
            Some("") => Err(Failure::Usage("the password is empty".to_owned())),
            _ => Ok(password),
        }
    }

    fn config(&self, memory: Option<usize>) -> Result<Config, Failure> {
        let access = self
            .allow_dir
            .iter()
            .try_fold(Access::default(), |access, folder| {
                access.with_folder(folder)
            });
        let access = access.and_then(|access| {
            self.allow_url
                .iter()
                .try_fold(access, |access, url| access.with_url(url))
        });
        let mut access = access.map_err(usage_error)?;
        if self.read_only {
            access = access.read_only();
        }
        if let Some(limit) = self.query_memory.or(memory.map(|all| all / 2)) {
            access = access.with_memory(limit);
        }
        let tsdb = self.series.config();
        Ok(Config {
            pg: self
                .pg
                .or(tsdb.is_none().then(|| ([127, 0, 0, 1], 5432).into())),
            tsdb,
            http: self.http,
            password: self.password()?,
            tls: self
                .tls_cert
                .clone()
                .zip(self.tls_key.clone())
                .map(Into::into),
            access,
            max_connections: self.max_connections as usize,
            max_message_bytes: self.max_statement,
            statement_timeout: self.statement_timeout,
            drain_timeout: self.drain_timeout,
            logs_statements: self.log_statements,
        })
    }
}

fn usage_error(error: datafusion::common::DataFusionError) -> Failure {
    Failure::Usage(manylane::message(&error))
}

fn failed(error: manylane_tsdb::Error) -> Failure {
    Failure::Failed(error.to_string())
}

pub fn run(serve: &ServeArguments, arguments: &EngineArguments) -> Result<(), Failure> {
    let memory = arguments.memory.or(free_memory().map(|free| free as usize));
    let (config, init) = (
        serve.config(memory)?,
        serve.file.as_deref().map(shell::read_file).transpose()?,
    );
    let logs = tracing_subscriber::fmt()
        .json()
        .flatten_event(true)
        .with_span_list(false)
        .with_target(false);
    logs.with_max_level(tracing::Level::INFO)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .init();
    std::panic::set_hook(Box::new(|panic| tracing::error!(error = %panic, "fault")));
    let mut options = arguments
        .options(arguments.device.clone())
        .with_warning_handler(|warning| tracing::warn!(warning, "warning"));
    if let Some(memory) = memory {
        options = options.with_memory(memory);
    }
    let threads = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let compute = shell::runtime(arguments.threads)?;
    let sockets = shell::runtime(NonZeroUsize::new(threads.div_ceil(4)))?;
    let mut store = None;
    let ended = sockets.block_on(async {
        let (mut terminated, mut interrupted) = (
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        );
        let stop = async move {
            tokio::select! {
                _ = terminated.recv() => {}
                _ = interrupted.recv() => {}
            }
        };
        let (server, session) = (
            Server::bind(config).await.map_err(usage_error)?,
            Session::new(options)?,
        );
        manylane_server::prepare(&session)?;
        let opened = serve
            .series
            .options(memory)
            .map(|options| Store::open(options, &session));
        store = opened.transpose().map_err(failed)?;
        let (loading, mut stop) = (
            compute.spawn(load(session.clone(), init.unwrap_or_default())),
            std::pin::pin!(stop),
        );
        tokio::select! {
            loaded = loading => loaded.map_err(|error| Failure::Failed(error.to_string()))??,
            () = &mut stop => return Ok(()),
        }
        Ok(server
            .run(&session, store.clone(), compute.handle().clone(), stop)
            .await?)
    });
    sockets.shutdown_background();
    shell::shut_down(compute, shell::SHUTDOWN_GRACE);
    let closed = store.map_or(Ok(()), |store| store.close().map_err(failed));
    ended.and(closed)
}

async fn load(session: Session, script: String) -> Result<(), Failure> {
    for statement in manylane::statements(&script).collect::<Vec<_>>() {
        let mut execution = session.execute(statement?).await?;
        while execution.try_next().await?.is_some() {}
    }
    Ok(())
}
