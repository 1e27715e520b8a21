//! PostgreSQL's settings, as far as clients set and ask for them. Those of manylane and DataFusion are the session's.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use manylane::Session;
use manylane::time::Zone;

use super::failure::{BAD_VALUE, NOT_SUPPORTED, PgFailure, Result};
use crate::Config;
use crate::catalog::{VERSION, set_zone};

#[derive(Clone, Copy, PartialEq, Eq)]
enum AcceptedValues {
    /// It has an effect, or none that a client could miss.
    Anything,
    /// The value stays. These spellings of it, in lower case and without punctuation, are accepted.
    Only(&'static [&'static str]),
}

use AcceptedValues::{Anything, Only};

/// Each setting with its first value. A client is told of the first [`REPORTED`] whenever they change.
const KNOWN: [(&str, &str, AcceptedValues); 25] = [
    ("application_name", "", Anything),
    ("client_encoding", "UTF8", Only(&["unicode", "sqlascii"])),
    ("DateStyle", "ISO, MDY", Only(&["iso", "isoymd", "isodmy"])),
    (READ_ONLY, "off", Anything),
    ("integer_datetimes", "on", Only(&[])),
    ("IntervalStyle", "postgres", Only(&[])),
    ("server_encoding", "UTF8", Only(&[])),
    ("server_version", VERSION, Only(&[])),
    ("standard_conforming_strings", "on", Only(&["true"])),
    (ZONE, "UTC", Anything),
    ("bytea_output", "hex", Only(&[])),
    ("client_min_messages", "notice", Anything),
    ("default_table_access_method", "heap", Only(&[])),
    ("default_transaction_isolation", "read committed", Only(&[])),
    ("extra_float_digits", "1", Anything),
    ("idle_in_transaction_session_timeout", "0", Anything),
    ("jit", "off", Anything),
    ("lock_timeout", "0", Anything),
    ("max_identifier_length", "63", Only(&[])),
    (PATH, "public", Anything),
    ("server_version_num", "160000", Only(&[])),
    (TIMEOUT, "0", Anything),
    ("synchronous_commit", "on", Anything),
    ("transaction_isolation", "read committed", Only(&[])),
    ("transaction_read_only", "off", Only(&[])),
];
const REPORTED: usize = 10;

pub(super) const READ_ONLY: &str = "default_transaction_read_only";
pub(super) const ZONE: &str = "TimeZone";
const PATH: &str = "search_path";
const TIMEOUT: &str = "statement_timeout";

#[derive(Clone)]
pub(super) struct ConnectionSettings {
    values: BTreeMap<&'static str, String>,
    /// What `RESET` goes back to.
    initial: BTreeMap<&'static str, String>,
    /// The server's limit. Zero is none.
    longest: Duration,
    pub timeout: Duration,
    pub zone: Zone,
    /// Those of the engine's that the client gave as it connected.
    pub of_engine: Vec<(String, String)>,
}

pub(super) fn is_engines(name: &str) -> bool {
    name.starts_with("manylane.") || name.starts_with("datafusion.")
}

/// Milliseconds, unless a unit follows.
fn duration(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let units = [
        ("", 1e-3),
        ("ms", 1e-3),
        ("s", 1.0),
        ("min", 60.0),
        ("h", 3600.0),
        ("d", 86_400.0),
    ];
    let seconds =
        number.trim().parse::<f64>().ok()? * units.iter().find(|(own, _)| *own == unit)?.1;
    Duration::try_from_secs_f64(seconds)
        .ok()
        .filter(|time| time.as_millis() <= i32::MAX as u128)
}

fn known(name: &str) -> Result<(&'static str, &'static str, AcceptedValues)> {
    let entry = KNOWN
        .into_iter()
        .find(|(own, ..)| own.eq_ignore_ascii_case(name));
    entry.ok_or_else(|| PgFailure::new("42704", format!("there is no setting {name}")))
}

impl ConnectionSettings {
    /// With the `parameters` of a client's first message, which may have more as `options`.
    pub(super) fn new(parameters: &HashMap<String, String>, config: &Config) -> Result<Self> {
        let values = BTreeMap::from(KNOWN.map(|(name, value, _)| (name, value.to_owned())));
        let mut settings = Self {
            initial: values.clone(),
            values,
            longest: config.statement_timeout,
            timeout: config.statement_timeout,
            zone: Zone::UTC,
            of_engine: Vec::new(),
        };
        settings.set(TIMEOUT, None)?;
        let options = parameters
            .get("options")
            .into_iter()
            .flat_map(|all| all.split_whitespace());
        let options = options.filter_map(|option| {
            option
                .trim_start_matches("-c")
                .trim_start_matches('-')
                .split_once('=')
        });
        let given = parameters.iter().map(|(name, value)| (&**name, &**value));
        for (name, value) in given
            .filter(|(name, _)| known(name).is_ok() || is_engines(name))
            .chain(options)
        {
            match is_engines(name) {
                true => settings.of_engine.push((name.to_owned(), value.to_owned())),
                false => settings.set(name, Some(value))?,
            }
        }
        settings.initial = settings.values.clone();
        Ok(settings)
    }

    /// With its name as PostgreSQL spells it.
    pub(super) fn get(&self, name: &str) -> Result<(&'static str, &str)> {
        let name = known(name)?.0;
        Ok((name, &self.values[name]))
    }

    pub(super) fn reported(&self) -> impl Iterator<Item = (String, String)> {
        KNOWN[..REPORTED]
            .iter()
            .map(|(name, ..)| ((*name).to_owned(), self.values[name].clone()))
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.values[READ_ONLY] == "on"
    }

    pub(super) fn shows_notices(&self) -> bool {
        !["warning", "error"].contains(&&*self.values["client_min_messages"].to_lowercase())
    }

    pub(super) fn reset_all(&mut self) -> Result<()> {
        KNOWN.iter().try_for_each(|(name, ..)| self.set(name, None))
    }

    /// Without a `value`, it goes back to the one that the connection began with.
    pub(super) fn set(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        let (name, first, takes) = known(name)?;
        let mut value = value.unwrap_or(&self.initial[name]).to_owned();
        let plain = |text: &str| {
            text.replace(|c: char| !c.is_alphanumeric(), "")
                .to_lowercase()
        };
        let bad =
            |what: &str| PgFailure::new(BAD_VALUE, format!("{name} must be {what}, not {value}"));
        match (name, takes) {
            (_, Only(others))
                if plain(&value) == plain(first) || others.contains(&&*plain(&value)) =>
            {
                return Ok(());
            }
            (_, Only(_)) => {
                return Err(PgFailure::new(
                    NOT_SUPPORTED,
                    format!("{name} is always {first}"),
                ));
            }
            (ZONE, _) if value.starts_with(['+', '-']) => {
                return Err(bad(
                    "a zone's name, since the sign of an offset is ambiguous",
                ));
            }
            (ZONE, _) => {
                let zone =
                    Zone::lookup(&value).ok_or_else(|| bad("a zone such as Europe/Paris"))?;
                value = zone.name().to_owned();
                self.zone = Zone::parse(&value)?;
            }
            (READ_ONLY, _) => {
                value = match &*plain(&value) {
                    "on" | "true" | "yes" | "1" => "on".to_owned(),
                    "off" | "false" | "no" | "0" => "off".to_owned(),
                    _ => return Err(bad("on or off")),
                }
            }
            (TIMEOUT, _) => {
                // Drivers ask for zero by habit, and get the server's.
                let asked = Some(duration(&value).ok_or_else(|| bad("a time such as 30s"))?)
                    .filter(|asked| !asked.is_zero());
                if asked.is_some_and(|asked| asked > self.longest) && !self.longest.is_zero() {
                    return Err(PgFailure::new(
                        "42501",
                        format!(
                            "{name} can be at most the server's, which is {:?}",
                            self.longest
                        ),
                    ));
                }
                self.timeout = asked.unwrap_or(self.longest);
                value = format!("{}ms", self.timeout.as_millis());
            }
            _ => {}
        }
        self.values.insert(name, value);
        Ok(())
    }

    /// Gives `session` those that concern it and differ from the ones `before`.
    pub(super) fn apply(&self, before: Option<&Self>, session: &Session) {
        let shared = session.context().state_ref();
        let mut state = shared.write();
        let changed = |name| {
            Some(&self.values[name])
                .filter(|&value| before.is_none_or(|before| before.values[name] != *value))
        };
        if let Some(path) = changed(PATH) {
            let mut schemas = path
                .split(',')
                .map(|schema| schema.trim().trim_matches('"'));
            let first = schemas.find(|schema| !["$user", "pg_catalog", ""].contains(schema));
            state.config_mut().options_mut().catalog.default_schema =
                first.unwrap_or("public").to_owned();
        }
        if let Some(zone) = changed(ZONE) {
            set_zone(&mut state, zone);
        }
    }
}
