//! `BEGIN` and its like. Every statement takes effect at once, so this only keeps a `ROLLBACK` from pretending.

use pgwire::messages::response::TransactionStatus;

use super::failure::{NOT_SUPPORTED, PgFailure, Result};

/// The most savepoints at once.
const MAX_SAVEPOINTS: usize = 1000;

#[derive(Clone, Debug)]
pub(super) enum TransactionStep {
    /// Whether it is to be read-only, if it says.
    Begin(Option<bool>),
    /// `SET TRANSACTION`.
    Set(Option<bool>),
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
}

#[derive(Default)]
pub(super) struct Transaction {
    /// The statements of this connection that have written.
    pub writes: u64,
    /// That count at the start of the open transaction, and at each of its savepoints.
    marks: Vec<(String, u64)>,
    pub is_read_only: Option<bool>,
}

impl Transaction {
    pub(super) fn is_open(&self) -> bool {
        !self.marks.is_empty()
    }

    pub(super) fn status(&self) -> TransactionStatus {
        if self.is_open() {
            TransactionStatus::Transaction
        } else {
            TransactionStatus::Idle
        }
    }

    fn savepoint(&self, name: &str) -> Result<usize> {
        let place = self
            .marks
            .iter()
            .rposition(|(own, _)| own == name)
            .filter(|&place| place > 0);
        place.ok_or_else(|| PgFailure::new("3B001", format!("there is no savepoint {name}")))
    }

    /// Gives the command's tag.
    pub(super) fn take(&mut self, step: &TransactionStep) -> Result<&'static str> {
        let (tag, since) = match step {
            TransactionStep::Begin(is_read_only) | TransactionStep::Set(is_read_only) => {
                let begins = matches!(step, TransactionStep::Begin(_));
                self.marks
                    .extend((begins && !self.is_open()).then(|| (String::new(), self.writes)));
                self.is_read_only = is_read_only
                    .or(self.is_read_only)
                    .filter(|_| self.is_open());
                (if begins { "BEGIN" } else { "SET" }, None)
            }
            TransactionStep::Commit | TransactionStep::Rollback => {
                self.is_read_only = None;
                let start = self.marks.drain(..).next().map(|(_, writes)| writes);
                if matches!(step, TransactionStep::Commit) {
                    ("COMMIT", None)
                } else {
                    ("ROLLBACK", start)
                }
            }
            TransactionStep::Savepoint(_) if !self.is_open() => {
                return Err(PgFailure::new("25P01", "SAVEPOINT needs a BEGIN"));
            }
            TransactionStep::Savepoint(_) if self.marks.len() > MAX_SAVEPOINTS => {
                return Err(PgFailure::new(
                    "54000",
                    format!("there can be at most {MAX_SAVEPOINTS} savepoints"),
                ));
            }
            TransactionStep::Savepoint(name) => {
                self.marks.push((name.clone(), self.writes));
                ("SAVEPOINT", None)
            }
            TransactionStep::Release(name) => {
                self.marks.truncate(self.savepoint(name)?);
                ("RELEASE", None)
            }
            TransactionStep::RollbackTo(name) => {
                let place = self.savepoint(name)?;
                self.marks.truncate(place + 1);
                ("ROLLBACK", Some(self.marks[place].1))
            }
        };
        match since.is_some_and(|since| since < self.writes) {
            true => Err(PgFailure::new(
                NOT_SUPPORTED,
                "manylane cannot roll back: each statement has taken effect, and what was written stays",
            )),
            false => Ok(tag),
        }
    }
}
