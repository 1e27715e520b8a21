//! `/health`, and `/metrics` in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use datafusion::execution::memory_pool::MemoryPool;
use manylane::{DeviceName, Session, Usage};
use manylane_tsdb::Store;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::lock;

/// The upper bounds of the histogram of statements' times, in seconds.
const BUCKETS: [f64; 7] = [0.001, 0.01, 0.1, 1.0, 10.0, 100.0, f64::INFINITY];

pub(crate) struct ServerMetrics {
    counts: Mutex<Counters>,
    pool: Arc<dyn MemoryPool>,
    store: Option<Arc<Store>>,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub connections: u64,
    pub refused: u64,
    pub running: u64,
    pub rows_sent: u64,
    pub points_refused: u64,
    /// By SQLSTATE.
    pub errors: BTreeMap<&'static str, u64>,
    /// The statements that took at most each of the buckets' times.
    within: [u64; BUCKETS.len()],
    time: Duration,
    usage: Usage,
    fallbacks: BTreeMap<DeviceName, u64>,
}

/// Counts one thing for as long as it lives.
pub(crate) struct Gauge(Arc<ServerMetrics>, fn(&mut Counters) -> &mut u64);

impl Drop for Gauge {
    fn drop(&mut self) {
        self.0.change(|counts| *self.1(counts) -= 1);
    }
}

impl ServerMetrics {
    pub(crate) fn new(session: &Session, store: Option<Arc<Store>>) -> Self {
        Self {
            counts: Mutex::default(),
            pool: session.context().runtime_env().memory_pool.clone(),
            store,
        }
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut Counters)) {
        change(&mut lock(&self.counts));
    }

    pub(crate) fn gauge(self: &Arc<Self>, count: fn(&mut Counters) -> &mut u64) -> Gauge {
        self.change(|counts| *count(counts) += 1);
        Gauge(self.clone(), count)
    }

    /// Counts a statement, however it has ended.
    pub(crate) fn add(&self, time: Duration, usage: &Usage) {
        self.change(|counts| {
            let buckets = counts.within.iter_mut().zip(BUCKETS);
            buckets.for_each(|(count, most)| *count += u64::from(time.as_secs_f64() <= most));
            counts.time += time;
            counts.usage.add(usage);
            usage
                .failures
                .keys()
                .for_each(|&device| *counts.fallbacks.entry(device).or_default() += 1);
        });
    }

    fn text(&self) -> String {
        let stored = self.store.as_ref().map(|store| store.counts());
        let (counts, mut text) = (lock(&self.counts), String::new());
        let mut family = |name: &str, help: &str, samples: Vec<(String, &dyn Display)>| {
            let kind = match name.rsplit('_').next() {
                Some("total") => "counter",
                Some("seconds") => "histogram",
                _ => "gauge",
            };
            text += &format!("# HELP manylane_{name} {help}\n# TYPE manylane_{name} {kind}\n");
            text.extend(
                samples
                    .iter()
                    .map(|(labels, value)| format!("manylane_{name}{labels} {value}\n")),
            );
        };
        let (reserved, built) = (
            self.pool.reserved() as u64,
            manylane::hardware::programs_built(),
        );
        for (name, help, value) in [
            (
                "connections",
                "Clients that are connected.",
                &counts.connections,
            ),
            (
                "connections_refused_total",
                "Logins that failed, or were over the limit on connections.",
                &counts.refused,
            ),
            (
                "statements_running",
                "Statements that have not given their last row.",
                &counts.running,
            ),
            ("rows_sent_total", "Rows of results.", &counts.rows_sent),
            (
                "memory_reserved_bytes",
                "What tables and statements hold of --memory.",
                &reserved,
            ),
            (
                "gpu_programs_total",
                "Programs compiled for GPUs, or loaded from the cache on disk.",
                &built,
            ),
        ] {
            family(name, help, vec![(String::new(), value)]);
        }
        let stored = stored.iter().flat_map(|stored| {
            [
                ("tsdb_series", "Time series.", &stored.series),
                (
                    "tsdb_points_total",
                    "Points written.",
                    &stored.points_written,
                ),
                (
                    "tsdb_points_refused_total",
                    "Points that broke a rule or a limit.",
                    &counts.points_refused,
                ),
                (
                    "tsdb_recent_points",
                    "Points that only the log has.",
                    &stored.recent_points,
                ),
                (
                    "tsdb_sealed_points",
                    "Points in files.",
                    &stored.sealed_points,
                ),
                (
                    "tsdb_sealed_bytes",
                    "The size of those files.",
                    &stored.sealed_bytes,
                ),
                (
                    "tsdb_held_points",
                    "Sealed points that are in memory too.",
                    &stored.held_points,
                ),
                (
                    "tsdb_held_bytes",
                    "What they take there.",
                    &stored.held_bytes,
                ),
            ]
        });
        stored.for_each(|(name, help, value)| family(name, help, vec![(String::new(), value)]));
        let errors = counts
            .errors
            .iter()
            .map(|(code, count)| (format!("{{sqlstate=\"{code}\"}}"), count as _));
        family("errors_total", "Errors sent to clients.", errors.collect());
        let seconds = counts.time.as_secs_f64();
        let buckets = BUCKETS.iter().zip(&counts.within);
        let buckets = buckets.map(|(most, count)| {
            (
                format!("_bucket{{le=\"{most}\"}}").replace("inf", "+Inf"),
                count as _,
            )
        });
        let totals = [
            ("_sum".to_owned(), &seconds as _),
            ("_count".to_owned(), &counts.within[BUCKETS.len() - 1] as _),
        ];
        family(
            "statement_seconds",
            "The time from a statement's start to its last row.",
            buckets.chain(totals).collect(),
        );

        let (usage, mut devices) = (&counts.usage, BTreeMap::from([(DeviceName::CPU, [0; 4])]));
        usage
            .rows
            .iter()
            .for_each(|(&device, &rows)| devices.entry(device).or_default()[0] = rows);
        usage.traffic.iter().for_each(|(&device, bytes)| {
            devices.entry(device).or_default()[1..3].copy_from_slice(bytes)
        });
        counts
            .fallbacks
            .iter()
            .for_each(|(&device, &count)| devices.entry(device).or_default()[3] = count);
        for (place, (name, help)) in [
            ("device_rows_total", "Rows that kernels took."),
            ("device_uploaded_bytes_total", "Bytes copied to the device."),
            (
                "device_downloaded_bytes_total",
                "Bytes copied from the device.",
            ),
            (
                "device_fallbacks_total",
                "Statements in which the CPU took over from the device.",
            ),
        ]
        .into_iter()
        .enumerate()
        {
            let samples = devices
                .iter()
                .map(|(device, all)| (format!("{{device=\"{device}\"}}"), &all[place] as _));
            family(name, help, samples.collect());
        }
        text
    }
}

pub(crate) async fn serve(
    socket: TcpListener,
    metrics: Arc<ServerMetrics>,
    is_draining: watch::Receiver<bool>,
) {
    let health = move || {
        std::future::ready(match *is_draining.borrow() {
            true => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
            false => (StatusCode::OK, "ok\n"),
        })
    };
    let text = move || {
        std::future::ready((
            [(header::CONTENT_TYPE, "text/plain; version=0.0.4")],
            metrics.text(),
        ))
    };
    let _ = axum::serve(
        socket,
        Router::new()
            .route("/health", get(health))
            .route("/metrics", get(text)),
    )
    .await;
}
