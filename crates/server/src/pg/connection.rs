//! The loop over a client's messages, and the commands that both protocols carry out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use datafusion::arrow::array::{RecordBatch, StringArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, ScalarValue, plan_datafusion_err};
use manylane::Session;
use pgwire::api::ClientInfo;
use pgwire::messages::response::{CommandComplete, EmptyQueryResponse, ReadyForQuery};
use pgwire::messages::startup::ParameterStatus;
use pgwire::messages::{PgWireBackendMessage as Reply, PgWireFrontendMessage as Message};
use tokio::sync::watch;

use super::PgState;
use super::command::{PgCommand, parse};
use super::extended::{Portal, Prepared};
use super::failure::{CANCELLED, PROTOCOL, PgFailure, Result};
use super::rows::{CommandResult, ResultSet};
use super::run::{ComputeTask, Deadline, RunningStatement};
use super::settings::ConnectionSettings;
use super::transaction::Transaction;
use super::wire::{CHUNK_BYTES, Received, Wire};
use crate::catalog::{constant, text_function};
use crate::lock;

/// The first bytes of the messages after which an error skips all up to a `Sync`.
const EXTENDED: &[u8] = b"PBDECH";

pub(super) struct PgConnection {
    pub shared: Arc<PgState>,
    pub wire: Wire,
    pub session: Session,
    /// `current_setting` reads them too.
    pub settings: Arc<Mutex<ConnectionSettings>>,
    pub transaction: Transaction,
    pub statements: HashMap<String, Arc<Prepared>>,
    /// Cursors are among them.
    pub portals: HashMap<String, Portal>,
    pub cancel: watch::Receiver<()>,
    /// Whether nothing has come since the client was told that all is done.
    is_idle: bool,
    is_skipping: bool,
    /// The count of writes then.
    writes_before: u64,
}

impl PgConnection {
    pub(super) async fn serve(wire: Wire, shared: &Arc<PgState>) {
        let Ok(mut connection) = Self::new(wire, shared)
            .inspect_err(|failure| tracing::error!(error = failure.message, "cannot connect"))
        else {
            return;
        };
        tracing::info!(
            application = connection.wire.parameter("application_name"),
            tls = connection.wire.framed.is_secure(),
            "connected"
        );
        let ended = connection.converse().await;
        connection.portals.clear();
        if let Some(failure) = ended.as_ref().err().filter(|failure| !failure.is_gone()) {
            let _ = connection.wire.report(failure);
            let _ =
                tokio::time::timeout(std::time::Duration::from_secs(1), connection.wire.flush())
                    .await;
        }
        tracing::info!(
            reason = ended.err().map(|failure| failure.message),
            "disconnected"
        );
    }

    fn new(wire: Wire, shared: &Arc<PgState>) -> Result<Self> {
        let settings = ConnectionSettings::new(wire.framed.metadata(), &shared.config)?;
        let mut connection = Self {
            shared: shared.clone(),
            cancel: shared.cancels.listen(wire.key()),
            wire,
            session: shared.host.guest()?,
            settings: Arc::new(settings.into()),
            transaction: Transaction::default(),
            statements: HashMap::new(),
            portals: HashMap::new(),
            is_idle: true,
            is_skipping: false,
            writes_before: 0,
        };
        connection.furnish_session();
        Ok(connection)
    }

    /// Gives a new session the client's settings, and the functions that tell of this connection.
    fn furnish_session(&mut self) {
        lock(&self.settings).apply(None, &self.session);
        let (context, settings) = (self.session.context(), self.settings.clone());
        for name in ["current_user", "session_user"] {
            context.register_udf(constant(
                name,
                DataType::Utf8,
                Some(self.wire.parameter("user").to_owned()),
            ));
        }
        context.register_udf(constant(
            "pg_backend_pid",
            DataType::Int32,
            Some(self.wire.key().0.to_string()),
        ));
        context.register_udf(text_function(
            "current_setting",
            DataType::Utf8,
            move |arguments| match lock(&settings)
                .get(arguments.first().copied().flatten().unwrap_or_default())
            {
                Ok((_, value)) => Ok(Some(value.to_owned())),
                Err(_) if arguments.get(1) == Some(&Some("true")) => Ok(None),
                Err(failure) => Err(plan_datafusion_err!("{}", failure.message)),
            },
        ));
    }

    /// Carries out the settings of the engine's that the client gave as it connected.
    async fn set_first(&mut self) -> Result<()> {
        let settings = lock(&self.settings).of_engine.clone();
        for (name, value) in settings {
            let is_name = name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
            let sql = format!(
                "SET {} = '{}'",
                if is_name { &name } else { "manylane.unknown" },
                value.replace('\'', "''")
            );
            self.session.sql(&sql).await.map_err(|error| PgFailure {
                is_fatal: true,
                ..error.into()
            })?;
        }
        Ok(())
    }

    async fn converse(&mut self) -> Result<()> {
        self.set_first().await?;
        let mut is_draining = self.shared.is_draining.clone();
        loop {
            let Received { kind, message } = tokio::select! {
                biased;
                _ = is_draining.wait_for(|&is| is), if self.is_idle => return Err(PgFailure::fatal("57P01", "the server is shutting down")),
                received = self.wire.receive(self.shared.config.max_message_bytes) => received?,
            };
            if std::mem::take(&mut self.is_idle) {
                self.cancel.mark_unchanged();
                self.writes_before = self.transaction.writes;
            }
            let handled = match message {
                Ok(Message::Terminate(_)) => return Ok(()),
                Ok(Message::Sync(_)) => Ok(()),
                Ok(_)
                | Err(PgFailure {
                    is_fatal: false, ..
                }) if self.is_skipping => continue,
                Ok(message) => self.handle(message).await,
                Err(failure) => Err(failure),
            };
            if let Err(failure) = handled {
                self.fail(failure)?;
                self.is_skipping = EXTENDED.contains(&kind);
            }
            if !EXTENDED.contains(&kind) {
                self.ready()?;
            }
            if self.is_idle
                || self.is_skipping
                || kind == b'H'
                || self.wire.out().len() >= CHUNK_BYTES
            {
                self.wire.flush().await?;
            }
        }
    }

    fn fail(&mut self, mut failure: PgFailure) -> Result<()> {
        if failure.is_fatal {
            return Err(failure);
        }
        if self.transaction.writes > self.writes_before {
            failure.detail = Some(
                "What was written before this error stays, since manylane has no transactions.",
            );
        }
        tracing::warn!(sqlstate = failure.code, error = failure.message, "failed");
        self.shared
            .metrics
            .change(|counts| *counts.errors.entry(failure.code).or_default() += 1);
        self.wire.report(&failure)
    }

    fn ready(&mut self) -> Result<()> {
        if !self.transaction.is_open() {
            self.portals.retain(|_, portal| portal.is_held);
        }
        (self.is_idle, self.is_skipping) = (true, false);
        self.wire.put(Reply::ReadyForQuery(ReadyForQuery::new(
            self.transaction.status(),
        )))
    }

    async fn handle(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Query(query) => self.query(query.query).await,
            Message::Parse(parse) => self.prepare(parse).await,
            Message::Bind(bind) => self.bind(bind),
            Message::Describe(describe) => self.describe(describe).await,
            Message::Execute(execute) => self.execute(execute).await,
            Message::Close(close) => self.close(close),
            Message::Flush(_) => Ok(()),
            _ => Err(PgFailure::fatal(PROTOCOL, "a message came out of turn")),
        }
    }

    pub(super) fn is_read_only(&self) -> bool {
        let by_default = lock(&self.settings).is_read_only();
        self.transaction.is_read_only.unwrap_or(by_default)
            || self.shared.config.access.is_read_only()
    }

    pub(super) fn deadline(&self) -> Deadline {
        Deadline::after(lock(&self.settings).timeout)
    }

    /// Waits for `work`, unless the client cancels it or goes, or the time runs out.
    pub(super) async fn wait<T>(
        &mut self,
        deadline: Deadline,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            failure = interruption(&mut self.cancel, deadline) => Err(failure),
            result = work => result,
            failure = self.wire.hangup() => Err(failure),
        }
    }

    pub(super) async fn parse(&mut self, script: String) -> Result<Vec<PgCommand>> {
        let shared = self.shared.clone();
        let mut task =
            ComputeTask::spawn(&self.shared, async move { parse(&script, &shared.catalog) });
        self.wait(self.deadline(), task.join()).await
    }

    pub(super) fn complete(&mut self, tag: String) -> Result<()> {
        self.wire
            .put(Reply::CommandComplete(CommandComplete::new(tag)))
    }

    async fn query(&mut self, script: String) -> Result<()> {
        self.portals.remove("");
        let commands = self.parse(script).await?;
        if commands.is_empty() {
            return self
                .wire
                .put(Reply::EmptyQueryResponse(EmptyQueryResponse::new()));
        }
        for command in commands {
            let mut answer = self.start(&command, Vec::new()).await?;
            if let Some(columns) = self.columns(&answer)? {
                self.wire.put(columns.description(&[])?)?;
            }
            self.finish(&mut answer, &[], u64::MAX).await?;
        }
        Ok(())
    }

    /// Carries `command` out, but for sending its rows.
    pub(super) async fn start(
        &mut self,
        command: &PgCommand,
        values: Vec<ScalarValue>,
    ) -> Result<CommandResult> {
        let tag = match command {
            PgCommand::Sql(sql) => return self.run(sql, values).await,
            PgCommand::Transaction(step, wants_isolation) => {
                if *wants_isolation {
                    self.wire.notify("WARNING", "01000", "manylane has no transactions, so each statement sees all that was written before it")?;
                }
                self.transaction.take(step)?
            }
            PgCommand::Set(name, value) => self
                .change_settings(|settings| settings.set(name, value.as_deref()))
                .map(|()| "SET")?,
            PgCommand::ResetAll => {
                self.change_settings(ConnectionSettings::reset_all)?;
                *self.session.context().state_ref().write().config_mut() =
                    self.shared.host.guest()?.context().copied_config();
                self.furnish_session();
                self.set_first().await.map(|()| "RESET")?
            }
            PgCommand::Ignored(tag, notice) => {
                notice
                    .iter()
                    .try_for_each(|text| self.wire.notify("NOTICE", "00000", text))?;
                tag
            }
            PgCommand::Show(name) => {
                let batch = self.setting(name)?;
                let mut run = RunningStatement::of_rows(batch.clone(), self.deadline());
                run.next().await?;
                return Ok(CommandResult::Rows(Box::new(ResultSet::new(
                    run,
                    &batch.schema(),
                    "SHOW",
                ))));
            }
            PgCommand::Discard => {
                self.change_settings(ConnectionSettings::reset_all)?;
                (self.session, self.statements, self.portals) =
                    (self.shared.host.guest()?, HashMap::new(), HashMap::new());
                self.furnish_session();
                self.set_first().await.map(|()| "DISCARD ALL")?
            }
            PgCommand::Deallocate(Some((name, sql))) if self.statements.remove(name).is_none() => {
                return self.run(sql, values).await;
            }
            PgCommand::Deallocate(Some(_)) => "DEALLOCATE",
            PgCommand::Deallocate(None) => {
                self.statements.retain(|name, _| name.is_empty());
                "DEALLOCATE ALL"
            }
            PgCommand::Declare(name, is_held, sql) => self
                .declare(name, *is_held, sql, values)
                .await
                .map(|()| "DECLARE CURSOR")?,
            PgCommand::Fetch(name, count) => return Ok(CommandResult::Fetch(name.clone(), *count)),
            PgCommand::Close(name) => {
                self.portals
                    .retain(|own, _| name.as_ref().is_some_and(|name| name != own));
                "CLOSE CURSOR"
            }
        };
        Ok(CommandResult::Done(tag.to_owned()))
    }

    pub(super) fn setting(&self, name: &str) -> Result<RecordBatch> {
        let (is_read_only, settings) = (self.is_read_only(), lock(&self.settings));
        let (name, value) = match settings.get(name)? {
            (name @ "transaction_read_only", _) if is_read_only => (name, "on"),
            setting => setting,
        };
        let batch =
            RecordBatch::try_from_iter([(name, Arc::new(StringArray::from(vec![value])) as _)]);
        Ok(batch.map_err(DataFusionError::from)?)
    }

    fn change_settings(
        &mut self,
        change: impl FnOnce(&mut ConnectionSettings) -> Result<()>,
    ) -> Result<()> {
        let mut settings = lock(&self.settings);
        let before = settings.clone();
        change(&mut settings)?;
        settings.apply(Some(&before), &self.session);
        let mut changed = settings
            .reported()
            .zip(before.reported())
            .filter(|(new, old)| new != old);
        changed.try_for_each(|((name, value), _)| {
            self.wire
                .put(Reply::ParameterStatus(ParameterStatus::new(name, value)))
        })
    }
}

/// Resolves if the client cancels, or the time runs out.
pub(super) async fn interruption(
    cancel: &mut watch::Receiver<()>,
    deadline: Deadline,
) -> PgFailure {
    tokio::select! {
        Ok(()) = cancel.changed() => PgFailure::new(CANCELLED, "the statement was cancelled by its client"),
        failure = deadline.passed() => failure,
    }
}
