//! A statement that is running on the compute runtime. It keeps one batch ahead of its client, and ends when dropped.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::ScalarValue;
use futures::{FutureExt, TryStreamExt};
use manylane::{Cause, Execution, Parameters, Session, Statement};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::PgState;
use super::command::Sql;
use super::failure::{CANCELLED, PgFailure, Result};
use crate::metrics::{Gauge, ServerMetrics};
use crate::upstream::uncancellable_joins::STATEMENT_ALIVE;

/// Work on the compute runtime, which is cancelled if this is dropped.
pub(super) struct ComputeTask<T>(JoinHandle<Result<T>>);

impl<T: Send + 'static> ComputeTask<T> {
    pub(super) fn spawn(
        shared: &PgState,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        // Boxed, so that tokio's task code is compiled once for each `T`.
        Self(shared.compute.spawn(work.boxed().in_current_span()))
    }

    pub(super) async fn join(&mut self) -> Result<T> {
        (&mut self.0).await?
    }
}

impl<T> Drop for ComputeTask<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// When a statement must end, and how long it had.
#[derive(Clone, Copy)]
pub(super) struct Deadline(Instant, Duration);

impl Deadline {
    /// With zero there is none.
    pub(super) fn after(time: Duration) -> Self {
        Self(Instant::now(), time)
    }

    pub(super) async fn passed(self) -> PgFailure {
        if self.1.is_zero() {
            std::future::pending::<()>().await;
        }
        tokio::time::sleep(self.1.saturating_sub(self.0.elapsed())).await;
        PgFailure::new(
            CANCELLED,
            format!(
                "the statement was cancelled after its timeout of {:?}",
                self.1
            ),
        )
    }
}

pub(super) enum StatementEvent {
    /// The first. A statement without columns has ended.
    Started {
        columns: Option<SchemaRef>,
        written_rows: Option<u64>,
    },
    Rows(RecordBatch),
}

pub(super) struct RunningStatement {
    events: mpsc::Receiver<StatementEvent>,
    /// Absent once it has been joined.
    task: Option<ComputeTask<()>>,
    pub deadline: Deadline,
    _alive: Arc<()>,
}

/// Counts and logs a statement, however it ends.
struct StatementRecorder {
    execution: Option<Execution>,
    started: Instant,
    metrics: Arc<ServerMetrics>,
    logged: Option<(Arc<Sql>, Span)>,
    _running: Gauge,
}

impl Drop for StatementRecorder {
    fn drop(&mut self) {
        let (time, usage) = (
            self.started.elapsed(),
            self.execution
                .take()
                .map(|all| all.usage())
                .unwrap_or_default(),
        );
        self.metrics.add(time, &usage);
        if let Some((sql, span)) = &self.logged {
            let devices = Vec::from_iter(usage.rows.keys().map(ToString::to_string)).join(",");
            span.in_scope(|| {
                tracing::info!(
                    sql = sql.text,
                    ms = time.as_secs_f64() * 1e3,
                    devices,
                    "statement"
                )
            });
        }
    }
}

async fn execute(
    session: &Session,
    statement: &Statement,
    values: &[ScalarValue],
) -> datafusion::common::Result<Execution> {
    let named = (1..)
        .zip(values)
        .map(|(number, value): (u32, _)| (number.to_string(), value.clone()));
    let mut bound = [statement.clone()];
    named
        .collect::<Parameters>()
        .allow_unused()
        .bind(&mut bound)?;
    let [bound] = bound;
    session.execute(bound).await
}

impl RunningStatement {
    pub(super) fn start(
        shared: &PgState,
        session: &Session,
        sql: &Arc<Sql>,
        values: Vec<ScalarValue>,
        deadline: Deadline,
    ) -> Self {
        let ((sender, events), session, sql) = (mpsc::channel(1), session.clone(), sql.clone());
        let mut recorder = StatementRecorder {
            execution: None,
            started: Instant::now(),
            metrics: shared.metrics.clone(),
            logged: shared
                .config
                .logs_statements
                .then(|| (sql.clone(), Span::current())),
            _running: shared.metrics.gauge(|counts| &mut counts.running),
        };
        let work = async move {
            let recorder = &mut recorder;
            let execution = recorder.execution.insert(match (
                execute(&session, &sql.statement, &values).await,
                &sql.fallback,
            ) {
                (Err(error), Some(fallback)) if Cause::of(&error) == Cause::Sql => {
                    execute(&session, fallback, &values).await
                }
                (execution, _) => execution,
            }?);
            let (columns, written_rows) = (execution.schema().cloned(), execution.written_rows());
            let mut next = Some(StatementEvent::Started {
                columns,
                written_rows,
            });
            while let Some(event) = next
                && sender.send(event).await.is_ok()
            {
                next = execution.try_next().await?.map(StatementEvent::Rows);
            }
            Ok(())
        };
        // A portal that nobody reads must let go of its memory too.
        let alive = Arc::new(());
        let work = STATEMENT_ALIVE.scope(Arc::downgrade(&alive), work);
        let task = ComputeTask::spawn(shared, async move {
            tokio::select! {
                ended = work => ended,
                failure = deadline.passed() => Err(failure),
            }
        });
        Self {
            events,
            task: Some(task),
            _alive: alive,
            deadline,
        }
    }

    /// Rows that the server has made itself.
    pub(super) fn of_rows(batch: RecordBatch, deadline: Deadline) -> Self {
        let (sender, events) = mpsc::channel(2);
        let started = StatementEvent::Started {
            columns: Some(batch.schema()),
            written_rows: None,
        };
        [started, StatementEvent::Rows(batch)]
            .into_iter()
            .for_each(|event| drop(sender.try_send(event)));
        Self {
            events,
            task: None,
            _alive: Arc::default(),
            deadline,
        }
    }

    /// It is cancellation safe.
    pub(super) async fn next(&mut self) -> Result<Option<StatementEvent>> {
        if let Some(event) = self.events.recv().await {
            return Ok(Some(event));
        }
        let ended = match &mut self.task {
            Some(task) => task.join().await,
            None => Ok(()),
        };
        self.task = None;
        ended.map(|()| None)
    }
}
