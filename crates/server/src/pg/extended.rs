//! Prepared statements, portals and cursors.
//!
//! A statement is parsed once. Each run puts its values into the tree and plans that, so it sees the tables as they
//! are then, and has the dialect of any other statement.

use std::sync::{Arc, OnceLock};

use datafusion::common::ScalarValue;
use manylane::Signature;
use pgwire::messages::PgWireBackendMessage as Reply;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, Close, CloseComplete, Describe, Execute, Parse, ParseComplete,
    TARGET_TYPE_BYTE_STATEMENT,
};
use pgwire::messages::response::EmptyQueryResponse;

use super::command::{PgCommand, Sql};
use super::connection::PgConnection;
use super::failure::{NOT_SUPPORTED, PROTOCOL, PgFailure, Result, SYNTAX, TOO_LARGE};
use super::rows::{ColumnDescriptions, CommandResult, is_binary};
use super::run::ComputeTask;
use crate::lock;
use crate::types::{PgType, decode};

/// The most that a connection may have. Together, its statements' texts may be as long as one message.
const MAX_STATEMENTS: usize = 10_000;
const MAX_PORTALS: usize = 32;

pub(super) struct Prepared {
    /// Absent for an empty text.
    command: Option<PgCommand>,
    len_bytes: usize,
    /// The type of each parameter.
    oids: Vec<u32>,
    /// The columns that the client has been told of. Each run must give those.
    described: OnceLock<ColumnDescriptions>,
}

pub(super) struct Portal {
    /// Absent for a cursor.
    statement: Option<Arc<Prepared>>,
    values: Vec<ScalarValue>,
    formats: Vec<i16>,
    /// Absent until it has started.
    answer: Option<CommandResult>,
    /// Whether it outlasts its transaction.
    pub is_held: bool,
}

fn sql_of(command: Option<&PgCommand>) -> Option<&Arc<Sql>> {
    match command? {
        PgCommand::Sql(sql) | PgCommand::Declare(.., sql) => Some(sql),
        _ => None,
    }
}

fn no_portal(name: &str) -> PgFailure {
    PgFailure::new("34000", format!("there is no portal or cursor \"{name}\""))
}

impl PgConnection {
    async fn signature(&mut self, sql: &Arc<Sql>, oids: &[u32]) -> Result<Signature> {
        let known: Vec<_> = oids
            .iter()
            .map(|&oid| PgType::of_oid(oid).map(PgType::arrow))
            .collect();
        let (session, sql) = (self.session.clone(), sql.clone());
        let mut task = ComputeTask::spawn(&self.shared, async move {
            Ok(match (
                session.signature(&sql.statement, &known).await,
                &sql.fallback,
            ) {
                (Err(_), Some(fallback)) => session.signature(fallback, &known).await,
                (signature, _) => signature,
            }?)
        });
        self.wait(self.deadline(), task.join()).await
    }

    pub(super) async fn prepare(&mut self, message: Parse) -> Result<()> {
        let (name, len_bytes, mut oids) = (
            message.name.unwrap_or_default(),
            message.query.len(),
            message.type_oids,
        );
        self.statements.remove("");
        let held_bytes = || {
            self.statements
                .values()
                .map(|statement| statement.len_bytes)
                .sum::<usize>()
        };
        if self.statements.contains_key(&name) {
            return Err(PgFailure::new(
                "42P05",
                format!("the prepared statement \"{name}\" exists already"),
            ));
        } else if !name.is_empty()
            && (self.statements.len() >= MAX_STATEMENTS
                || held_bytes() + len_bytes > self.shared.config.max_message_bytes)
        {
            return Err(PgFailure::new(
                TOO_LARGE,
                "this connection has too many prepared statements; DEALLOCATE some",
            ));
        }
        let mut commands = self.parse(message.query).await?;
        let command = commands.pop();
        if !commands.is_empty() {
            return Err(PgFailure::new(
                SYNTAX,
                "a prepared statement cannot be several",
            ));
        }
        if let Some(sql) = sql_of(command.as_ref()) {
            oids.resize(oids.len().max(sql.parameters), 0);
            if oids.iter().any(|&oid| PgType::of_oid(oid).is_none()) {
                // A statement may need its values to be planned, as `read_csv($1)` does.
                let inferred = match self.signature(sql, &oids).await {
                    Err(failure)
                        if failure.is_fatal || failure.code == super::failure::CANCELLED =>
                    {
                        return Err(failure);
                    }
                    signature => signature
                        .map(|signature| signature.parameters)
                        .unwrap_or_default(),
                };
                for (place, oid) in oids
                    .iter_mut()
                    .enumerate()
                    .filter(|(_, oid)| PgType::of_oid(**oid).is_none())
                {
                    *oid = inferred.get(place).map_or(PgType::TEXT, PgType::of).oid();
                }
            }
        }
        self.statements.insert(
            name,
            Arc::new(Prepared {
                command,
                len_bytes,
                oids,
                described: OnceLock::new(),
            }),
        );
        self.wire.put(Reply::ParseComplete(ParseComplete::new()))
    }

    fn statement(&self, name: &str) -> Result<Arc<Prepared>> {
        let statement = self.statements.get(name).cloned();
        statement.ok_or_else(|| {
            PgFailure::new(
                "26000",
                format!("there is no prepared statement \"{name}\""),
            )
        })
    }

    fn add_portal(&mut self, name: &str, portal: Portal) -> Result<()> {
        if !name.is_empty() && self.portals.contains_key(name) {
            return Err(PgFailure::new(
                "42P03",
                format!("the portal or cursor \"{name}\" exists already"),
            ));
        } else if !name.is_empty() && self.portals.len() >= MAX_PORTALS {
            return Err(PgFailure::new(
                TOO_LARGE,
                format!("a connection can have at most {MAX_PORTALS} portals and cursors"),
            ));
        }
        self.portals.insert(name.to_owned(), portal);
        Ok(())
    }

    pub(super) fn bind(&mut self, message: Bind) -> Result<()> {
        let (statement, zone) = (
            self.statement(&message.statement_name.unwrap_or_default())?,
            lock(&self.settings).zone,
        );
        let (given, wanted, codes) = (
            message.parameters.len(),
            statement.oids.len(),
            &message.parameter_format_codes,
        );
        if given != wanted || codes.len() > 1 && codes.len() != given {
            return Err(PgFailure::new(
                PROTOCOL,
                format!(
                    "{given} values and {} formats are given for {wanted} parameters",
                    codes.len()
                ),
            ));
        }
        let value = |(place, (bytes, &oid)): (usize, (&Option<bytes::Bytes>, &u32))| {
            decode(oid, bytes.as_deref(), is_binary(codes, place), zone).ok_or_else(|| {
                let name = PgType::of_oid(oid).unwrap_or(PgType::TEXT).name();
                let code = if is_binary(codes, place) {
                    "22P03"
                } else {
                    "22P02"
                };
                PgFailure::new(
                    code,
                    format!(
                        "the value of ${} is no {name} that manylane can hold",
                        place + 1
                    ),
                )
            })
        };
        let portal = Portal {
            values: message
                .parameters
                .iter()
                .zip(&statement.oids)
                .enumerate()
                .map(value)
                .collect::<Result<_>>()?,
            statement: Some(statement),
            formats: message.result_column_format_codes,
            answer: None,
            is_held: false,
        };
        self.add_portal(&message.portal_name.unwrap_or_default(), portal)?;
        self.wire.put(Reply::BindComplete(BindComplete::new()))
    }

    /// Starts `portal` unless it has started, or is empty.
    async fn open(&mut self, portal: &mut Portal) -> Result<()> {
        if let Some(statement) = portal
            .statement
            .as_ref()
            .filter(|_| portal.answer.is_none())
            && let Some(command) = &statement.command
        {
            let mut answer = self
                .start(command, std::mem::take(&mut portal.values))
                .await?;
            if let (CommandResult::Rows(rows), Some(described)) =
                (&mut answer, statement.described.get())
            {
                let types = |columns: &ColumnDescriptions| {
                    Vec::from_iter(columns.0.iter().map(|column| column.1))
                };
                if types(&rows.columns) != types(described) {
                    return Err(PgFailure::new(
                        NOT_SUPPORTED,
                        "cached plan must not change result type",
                    ));
                }
            }
            portal.answer = Some(answer);
        }
        Ok(())
    }

    pub(super) async fn describe(&mut self, message: Describe) -> Result<()> {
        let name = message.name.unwrap_or_default();
        let description = if message.target_type == TARGET_TYPE_BYTE_STATEMENT {
            let statement = self.statement(&name)?;
            let columns = match &statement.command {
                Some(PgCommand::Sql(sql)) => self
                    .signature(sql, &statement.oids)
                    .await?
                    .columns
                    .map(|schema| ColumnDescriptions::of(&schema)),
                Some(PgCommand::Show(name)) => {
                    Some(ColumnDescriptions::of(&self.setting(name)?.schema()))
                }
                Some(PgCommand::Fetch(name, _)) => Some(self.cursor_columns(name)?),
                _ => None,
            };
            self.wire
                .put(Reply::ParameterDescription(ParameterDescription::new(
                    statement.oids.clone(),
                )))?;
            columns.map(|columns| statement.described.get_or_init(|| columns).description(&[]))
        } else {
            // One that fails is not put back.
            let mut portal = self.portals.remove(&name).ok_or_else(|| no_portal(&name))?;
            let gives_rows = match portal
                .statement
                .as_ref()
                .and_then(|statement| statement.command.as_ref())
            {
                Some(PgCommand::Sql(sql)) => sql.statement.may_give_rows(),
                command => matches!(command, Some(PgCommand::Show(_) | PgCommand::Fetch(..))),
            };
            if gives_rows {
                self.open(&mut portal).await?;
            }
            let columns = portal
                .answer
                .as_ref()
                .map(|answer| self.columns(answer))
                .transpose()?
                .flatten();
            let description = columns.map(|columns| columns.description(&portal.formats));
            self.portals.insert(name, portal);
            description
        };
        self.wire
            .put(description.unwrap_or(Ok(Reply::NoData(NoData::new())))?)
    }

    pub(super) async fn execute(&mut self, message: Execute) -> Result<()> {
        let name = message.name.unwrap_or_default();
        let mut portal = self.portals.remove(&name).ok_or_else(|| no_portal(&name))?;
        self.open(&mut portal).await?;
        let most = u64::try_from(message.max_rows)
            .ok()
            .filter(|&most| most > 0)
            .unwrap_or(u64::MAX);
        match &mut portal.answer {
            Some(answer) => self.finish(answer, &portal.formats, most).await,
            None => self
                .wire
                .put(Reply::EmptyQueryResponse(EmptyQueryResponse::new())),
        }?;
        self.portals.insert(name, portal);
        Ok(())
    }

    pub(super) fn close(&mut self, message: Close) -> Result<()> {
        let name = message.name.unwrap_or_default();
        match message.target_type {
            TARGET_TYPE_BYTE_STATEMENT => drop(self.statements.remove(&name)),
            _ => drop(self.portals.remove(&name)),
        }
        self.wire.put(Reply::CloseComplete(CloseComplete::new()))
    }

    pub(super) async fn declare(
        &mut self,
        name: &str,
        is_held: bool,
        sql: &Arc<Sql>,
        values: Vec<ScalarValue>,
    ) -> Result<()> {
        if sql.tag != "SELECT" || !sql.statement.may_give_rows() {
            return Err(PgFailure::new(SYNTAX, "a cursor is for a query"));
        } else if !is_held && !self.transaction.is_open() {
            return Err(PgFailure::new(
                "25P01",
                "a cursor needs a BEGIN, or WITH HOLD",
            ));
        }
        let answer = Some(self.run(sql, values).await?);
        self.add_portal(
            name,
            Portal {
                statement: None,
                values: Vec::new(),
                formats: Vec::new(),
                answer,
                is_held,
            },
        )
    }

    pub(super) fn cursor_columns(&self, name: &str) -> Result<ColumnDescriptions> {
        match self
            .portals
            .get(name)
            .and_then(|portal| portal.answer.as_ref())
        {
            Some(CommandResult::Rows(rows)) => Ok(rows.columns.clone()),
            _ => Err(no_portal(name)),
        }
    }

    /// Gives how many rows it sent.
    pub(super) async fn fetch(&mut self, name: &str, formats: &[i16], most: u64) -> Result<u64> {
        let mut portal = self.portals.remove(name).ok_or_else(|| no_portal(name))?;
        let Some(CommandResult::Rows(rows)) = &mut portal.answer else {
            return Err(no_portal(name));
        };
        let sent = self.send(rows, formats, most).await?;
        self.portals.insert(name.to_owned(), portal);
        Ok(sent)
    }
}
