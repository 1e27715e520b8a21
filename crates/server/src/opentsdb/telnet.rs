//! The protocol of lines. The points of all lines that have arrived are written together.

use std::fmt::Write;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use manylane_tsdb::{Batch, Value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep_until, timeout};

use super::{ApiFailure, HANDSHAKE_TIMEOUT, Socket, TsdbState, VERSION, times};

const MAX_LINE_BYTES: usize = 4096;

/// A connection's buffer grows to this while its client sends faster than it is read.
const MAX_READ_BYTES: usize = 1 << 18;

/// The errors that may wait to be sent. Further ones are dropped, and other replies only at three times this.
const MAX_REPLY_BYTES: usize = 1 << 18;

/// After this long without input, a client is taken to have sent all that it has.
const QUIET: Duration = Duration::from_millis(250);

const HELP: &str = "available commands: auth dropcaches exit help put stats version\n";

struct TelnetConnection {
    shared: Arc<TsdbState>,
    peer: SocketAddr,
    input: Vec<u8>,
    replies: Vec<u8>,
    /// These wait until the client pauses or asks for a reply. If it closes its socket with any unread, its system
    /// resets the connection and drops the points that it has yet to send.
    errors: Vec<u8>,
    is_admitted: bool,
    /// Whether the rest of a line that was too long is still to come.
    is_skipping: bool,
    has_ended: bool,
    has_warned: bool,
}

pub(super) async fn serve(
    socket: impl Socket,
    peer: SocketAddr,
    refusal: Option<ApiFailure>,
    shared: &Arc<TsdbState>,
) -> io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(socket);
    let mut connection = TelnetConnection {
        shared: shared.clone(),
        peer,
        input: Vec::with_capacity(2 * MAX_LINE_BYTES),
        replies: refusal
            .iter()
            .flat_map(|refusal| format!("{}\n", refusal.message).into_bytes())
            .collect(),
        errors: Vec::new(),
        is_admitted: shared.password.is_none(),
        is_skipping: false,
        has_ended: refusal.is_some(),
        has_warned: false,
    };
    let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
    while !connection.has_ended {
        let TelnetConnection {
            input,
            replies,
            errors,
            is_admitted,
            ..
        } = &mut connection;
        let quiet = async {
            shared.draining().await;
            tokio::time::sleep(QUIET).await;
        };
        let read = tokio::select! {
            biased;
            written = writer.write(replies), if !replies.is_empty() => {
                // A client that has gone may have left points to read.
                replies.drain(..written.unwrap_or(replies.len()));
                let _ = timeout(Duration::ZERO, writer.flush()).await;
                continue;
            }
            read = reader.read_buf(input) => read?,
            () = tokio::time::sleep(QUIET), if !errors.is_empty() => {
                connection.reply("");
                continue;
            }
            () = sleep_until(deadline), if !*is_admitted => break,
            () = quiet => break,
        };
        if input.len() == input.capacity() && input.len() < MAX_READ_BYTES {
            input.reserve(input.len());
        }
        connection.has_ended = read == 0;
        connection = tokio::task::spawn_blocking(move || connection.take_lines()).await?;
    }
    connection.reply("");
    let farewell = async {
        writer.write_all(&connection.replies).await?;
        writer.shutdown().await
    };
    timeout(QUIET, farewell).await?
}

impl TelnetConnection {
    /// Carries out the whole lines of the input.
    fn take_lines(mut self) -> Self {
        let (mut input, mut batch, mut start) = (
            std::mem::take(&mut self.input),
            self.shared.store.batch(),
            0,
        );
        let (is_last, mut tags) = (std::mem::take(&mut self.has_ended), Vec::new());
        for end in memchr::memchr_iter(b'\n', &input) {
            let line = &input[std::mem::replace(&mut start, end + 1)..end];
            match str::from_utf8(line) {
                _ if std::mem::take(&mut self.is_skipping) || self.has_ended => {}
                _ if line.len() > MAX_LINE_BYTES => self.refuse_length(),
                Ok(line) => self.take_line(line, &mut batch, &mut tags),
                Err(_) => self.refuse("put: illegal argument: the line is not UTF-8"),
            }
        }
        self.write(&mut batch);
        input.drain(..start);
        if input.len() > MAX_LINE_BYTES && !std::mem::replace(&mut self.is_skipping, true) {
            self.refuse_length();
        }
        if self.is_skipping {
            input.clear();
        }
        // It may be what is left of a longer one.
        if is_last && !input.trim_ascii().is_empty() {
            self.refuse("put: illegal argument: the last line has no line feed");
        }
        Self {
            input,
            has_ended: self.has_ended || is_last,
            ..self
        }
    }

    fn take_line<'a>(
        &mut self,
        line: &'a str,
        batch: &mut Batch,
        tags: &mut Vec<(&'a str, &'a str)>,
    ) {
        let mut words = line.trim_start_matches('\u{feff}').split_ascii_whitespace();
        let Some(command) = words.next() else {
            return;
        };
        if command != "put" {
            self.write(batch);
        }
        match command {
            _ if command == "auth" || !self.is_admitted => {
                let password = line
                    .trim_end_matches('\r')
                    .splitn(3, ' ')
                    .nth(2)
                    .unwrap_or_default();
                self.is_admitted = command == "auth" && self.shared.admits(password.as_bytes());
                if self.is_admitted {
                    return self.reply("AUTH_SUCCESS\n");
                }
                let failure =
                    ApiFailure::new(401, "AUTH_FAIL: start with the line auth <user> <password>");
                self.shared.note_refusal(self.peer, &failure);
                self.reply(&format!("{}\n", failure.message));
                self.has_ended = true;
            }
            "put" => {
                if let Err(why) = put(words, batch, tags) {
                    self.refuse(&format!("put: {why}"));
                }
            }
            "version" => {
                let own = env!("CARGO_PKG_VERSION");
                self.reply(&format!("net.opentsdb.tools BuildData built at revision {VERSION}\nBuilt on manylane {own}\n"));
            }
            "stats" => {
                let (counts, now, mut text) = (
                    self.shared.store.counts(),
                    manylane_tsdb::now() / 1000,
                    String::new(),
                );
                for (name, count) in [
                    ("datapoints.added", counts.points_written),
                    ("series", counts.series),
                ] {
                    let _ = writeln!(text, "tsd.{name} {now} {count} type=all");
                }
                self.reply(&text);
            }
            "help" => self.reply(HELP),
            "dropcaches" => self.reply("Caches dropped.\n"),
            "exit" => self.has_ended = true,
            _ => self.reply(&format!(
                "unknown command: {}.  Try `help'.\n",
                command.escape_debug()
            )),
        }
    }

    fn write(&mut self, batch: &mut Batch) {
        if batch.is_empty() {
            return;
        }
        let batch = std::mem::replace(batch, self.shared.store.batch());
        match self
            .shared
            .check_write()
            .and_then(|()| Ok(self.shared.store.write(&batch, false)?))
        {
            Ok(refused) => refused
                .iter()
                .for_each(|(_, why)| self.refuse(&format!("put: illegal argument: {why}"))),
            Err(failure) => {
                let line = format!("put: {}", failure.message);
                (0..batch.len()).for_each(|_| self.refuse(&line));
                // The only sign that a client which never reads can get.
                self.has_ended |= failure.code >= 500;
            }
        }
    }

    fn refuse_length(&mut self) {
        self.refuse(&format!(
            "put: illegal argument: the line is longer than {MAX_LINE_BYTES} bytes"
        ));
    }

    /// Most collectors never read, so the log has each connection's first.
    fn refuse(&mut self, line: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(peer = %self.peer, error = line, "refused a point");
        }
        self.shared
            .metrics
            .change(|counts| counts.points_refused += 1);
        if self.errors.len() < MAX_REPLY_BYTES {
            self.errors.extend(line.bytes().chain(*b"\n"));
        }
    }

    /// Sends `text`, after any errors.
    fn reply(&mut self, text: &str) {
        let errors = std::mem::take(&mut self.errors);
        if self.replies.len() < MAX_REPLY_BYTES {
            self.replies.extend(errors);
        }
        if self.replies.len() < 3 * MAX_REPLY_BYTES {
            self.replies.extend_from_slice(text.as_bytes());
        }
    }
}

fn put<'a>(
    mut words: impl Iterator<Item = &'a str>,
    batch: &mut Batch,
    tags: &mut Vec<(&'a str, &'a str)>,
) -> Result<(), String> {
    let first = [(); 4].map(|()| words.next());
    let [Some(metric), Some(time), Some(value), Some(tag)] = first else {
        let count = first.iter().flatten().count();
        return Err(format!(
            "illegal argument: not enough arguments (need least 4, got {count})"
        ));
    };
    let timestamp = times::timestamp(time).ok_or_else(|| {
        match time.chars().find(|next| !next.is_ascii_digit()) {
            Some(next) => format!(
                "invalid value: Invalid character '{}' in {}",
                next.escape_debug(),
                time.escape_debug()
            ),
            None => "illegal argument: Invalid timestamp".to_owned(),
        }
    })?;
    let value = Value::parse(value).ok_or_else(|| {
        format!(
            "invalid value: Unable to parse value to a number: {}",
            value.escape_debug()
        )
    })?;
    tags.clear();
    for tag in [tag].into_iter().chain(words) {
        let place = tag.bytes().position(|byte| byte == b'=');
        let place = place
            .ok_or_else(|| format!("illegal argument: invalid tag: {}", tag.escape_debug()))?;
        tags.push((&tag[..place], &tag[place + 1..]));
    }
    batch
        .push(metric, tags, timestamp, value)
        .map_err(|why| format!("illegal argument: {why}"))
}
