//! Runs a statement of the engine's, and sends its rows as fast as the client takes them.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::ScalarValue;
use pgwire::messages::PgWireBackendMessage as Reply;
use pgwire::messages::data::{FieldDescription, RowDescription};
use pgwire::messages::extendedquery::PortalSuspended;

use super::command::Sql;
use super::connection::{PgConnection, interruption};
use super::failure::{CANCELLED, PROTOCOL, PgFailure, Result};
use super::run::{RunningStatement, StatementEvent};
use super::wire::CHUNK_BYTES;
use crate::lock;
use crate::types::{PgType, RowEncoder, modifier};

/// The rows that are converted at once. Other connections wait for no more than that.
const STEP_ROWS: usize = 1024;

/// Clients count a row's columns in 15 bits.
const MAX_COLUMNS: usize = i16::MAX as usize;

const IN_MEMORY: &str = "this lives in the server's memory, and is gone when the server stops; COPY ... TO writes a file";

/// What a command has come to.
pub(super) enum CommandResult {
    /// With its tag.
    Done(String),
    Rows(Box<ResultSet>),
    /// So many rows of a cursor.
    Fetch(String, u64),
}

/// Each with its name, its type and that type's modifier.
#[derive(Clone, Debug)]
pub(super) struct ColumnDescriptions(pub Arc<[(String, PgType, i32)]>);

/// Whether the value at `place` is binary. There is a code for each, or one for all, or none.
pub(super) fn is_binary(codes: &[i16], place: usize) -> bool {
    codes.get(place).or(codes.first()) == Some(&1)
}

impl ColumnDescriptions {
    pub(super) fn of(schema: &Schema) -> Self {
        let fields = schema.fields().iter();
        Self(
            fields
                .map(|field| {
                    (
                        field.name().replace('\0', "\\0"),
                        PgType::of(field.data_type()),
                        modifier(field.data_type()),
                    )
                })
                .collect(),
        )
    }

    fn check(&self, formats: &[i16]) -> Result<()> {
        match self.0.len() {
            count if count > MAX_COLUMNS => Err(PgFailure::new(
                "54011",
                format!("a result can have at most {MAX_COLUMNS} columns"),
            )),
            count if formats.len() > 1 && formats.len() != count => Err(PgFailure::new(
                PROTOCOL,
                format!("{} formats are given for {count} columns", formats.len()),
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn description(&self, formats: &[i16]) -> Result<Reply> {
        self.check(formats)?;
        let field = |(place, (name, ty, modifier)): (usize, &(String, PgType, i32))| {
            FieldDescription::new(
                name.clone(),
                0,
                0,
                ty.oid(),
                ty.size(),
                *modifier,
                is_binary(formats, place).into(),
            )
        };
        Ok(Reply::RowDescription(RowDescription::new(
            self.0.iter().enumerate().map(field).collect(),
        )))
    }
}

/// A result, and how far it has been sent.
pub(super) struct ResultSet {
    run: RunningStatement,
    pub columns: ColumnDescriptions,
    verb: &'static str,
    /// What is left of the last batch.
    rest: Option<RecordBatch>,
}

impl ResultSet {
    pub(super) fn new(run: RunningStatement, schema: &Schema, verb: &'static str) -> Self {
        Self {
            run,
            columns: ColumnDescriptions::of(schema),
            verb,
            rest: None,
        }
    }
}

impl PgConnection {
    pub(super) async fn run(
        &mut self,
        sql: &Arc<Sql>,
        values: Vec<ScalarValue>,
    ) -> Result<CommandResult> {
        self.session.refuse_writes(self.is_read_only());
        let mut run =
            RunningStatement::start(&self.shared, &self.session, sql, values, self.deadline());
        let started = self.wait(run.deadline, run.next()).await;
        // It may have written just as it was cancelled.
        let is_unsure = started
            .as_ref()
            .is_err_and(|failure| failure.code == CANCELLED)
            && sql.tag != "SELECT";
        self.transaction.writes += u64::from(is_unsure);
        let Some(StatementEvent::Started {
            columns,
            written_rows,
        }) = started?
        else {
            return Err(PgFailure::new(
                "XX000",
                "a statement ended before it started",
            ));
        };
        self.transaction.writes += u64::from(written_rows.is_some());
        let makes_table = ["CREATE TABLE", "SELECT"].contains(&&*sql.tag) && written_rows.is_some();
        if makes_table && lock(&self.settings).shows_notices() {
            self.wire.notify("NOTICE", "00000", IN_MEMORY)?;
        }
        Ok(match (columns, &*sql.tag, written_rows.unwrap_or(0)) {
            (Some(schema), ..) => {
                CommandResult::Rows(Box::new(ResultSet::new(run, &schema, "SELECT")))
            }
            (_, "INSERT", rows) => CommandResult::Done(format!("INSERT 0 {rows}")),
            (_, tag @ ("UPDATE" | "DELETE" | "COPY" | "SELECT"), rows) => {
                CommandResult::Done(format!("{tag} {rows}"))
            }
            (_, tag, _) => CommandResult::Done(tag.to_owned()),
        })
    }

    pub(super) fn columns(&self, answer: &CommandResult) -> Result<Option<ColumnDescriptions>> {
        Ok(match answer {
            CommandResult::Done(_) => None,
            CommandResult::Rows(rows) => Some(rows.columns.clone()),
            CommandResult::Fetch(name, _) => Some(self.cursor_columns(name)?),
        })
    }

    /// Sends up to `most` rows of `answer`, and then says whether there may be more.
    pub(super) async fn finish(
        &mut self,
        answer: &mut CommandResult,
        formats: &[i16],
        most: u64,
    ) -> Result<()> {
        let (sent, verb) = match answer {
            CommandResult::Done(tag) => return self.complete(tag.clone()),
            CommandResult::Rows(rows) => (self.send(rows, formats, most).await?, rows.verb),
            CommandResult::Fetch(name, count) => {
                let sent = self.fetch(name, formats, most.min(*count)).await?;
                *count -= sent;
                (sent, "FETCH")
            }
        };
        match verb {
            _ if sent == most => self
                .wire
                .put(Reply::PortalSuspended(PortalSuspended::new())),
            "SHOW" => self.complete(verb.to_owned()),
            _ => self.complete(format!("{verb} {sent}")),
        }
    }

    /// Gives how many it sent.
    pub(super) async fn send(
        &mut self,
        rows: &mut ResultSet,
        formats: &[i16],
        most: u64,
    ) -> Result<u64> {
        rows.columns.check(formats)?;
        let (deadline, zone, mut sent) = (rows.run.deadline, lock(&self.settings).zone, 0);
        while sent < most {
            let Some(batch) = rows.rest.take().filter(|rest| rest.num_rows() > 0) else {
                match self.wait(deadline, rows.run.next()).await? {
                    Some(StatementEvent::Rows(batch)) => rows.rest = Some(batch),
                    _ => break,
                }
                continue;
            };
            let count = batch
                .num_rows()
                .min(STEP_ROWS)
                .min((most - sent).try_into().unwrap_or(usize::MAX));
            rows.rest = Some(batch.slice(count, batch.num_rows() - count));
            let forms = rows
                .columns
                .0
                .iter()
                .enumerate()
                .map(|(place, column)| (column.1, is_binary(formats, place)));
            let encoder = RowEncoder::new(&batch.slice(0, count), forms, zone)?;
            for row in 0..count {
                encoder.write(row, self.wire.out())?;
                if self.wire.out().len() >= CHUNK_BYTES {
                    tokio::select! {
                        biased;
                        failure = interruption(&mut self.cancel, deadline) => Err(failure),
                        flushed = self.wire.flush() => flushed,
                    }?;
                    tokio::task::yield_now().await;
                }
            }
            sent += count as u64;
            self.shared
                .metrics
                .change(|counts| counts.rows_sent += count as u64);
        }
        Ok(sent)
    }
}
