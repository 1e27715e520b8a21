//! A client's socket: whole messages in, and a buffer out.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::BytesMut;
use futures::SinkExt;
use pgwire::api::{ClientInfo, PgWireConnectionState};
use pgwire::messages::startup::SecretKey;
use pgwire::messages::{DecodeContext, PgWireBackendMessage, PgWireFrontendMessage};
use pgwire::tokio::server::{MaybeTls, PgWireMessageServerCodec};
use tokio::io::AsyncReadExt;
use tokio_util::codec::Framed;

use super::failure::{PROTOCOL, PgFailure, Result, TOO_LARGE, info};

/// The output that is gathered before it is sent, and the input that is read ahead of a running statement.
pub(super) const CHUNK_BYTES: usize = 64 << 10;

pub(super) struct Wire {
    /// Only its writing half is used, since its reader would take a message of a gigabyte from anyone.
    pub framed: Framed<MaybeTls, PgWireMessageServerCodec<()>>,
    inbox: BytesMut,
    /// What is left of a message that is too large.
    to_skip: usize,
}

/// A message, or why one was refused.
pub(super) struct Received {
    /// Its first byte.
    pub kind: u8,
    pub message: Result<PgWireFrontendMessage>,
}

impl Wire {
    pub(super) fn new(mut framed: Framed<MaybeTls, PgWireMessageServerCodec<()>>) -> Self {
        Self {
            inbox: framed.read_buffer_mut().split(),
            framed,
            to_skip: 0,
        }
    }

    pub(super) fn key(&self) -> (i32, SecretKey) {
        self.framed.pid_and_secret_key()
    }

    /// One that the client gave as it connected.
    pub(super) fn parameter(&self, name: &str) -> &str {
        self.framed.metadata().get(name).map_or("", String::as_str)
    }

    async fn fill(&mut self) -> Result<()> {
        self.inbox.reserve(4096);
        match self.framed.get_mut().read_buf(&mut self.inbox).await? {
            0 => Err(PgFailure::gone()),
            _ => Ok(()),
        }
    }

    /// The next message. It is cancellation safe.
    pub(super) async fn receive(&mut self, max_bytes: usize) -> Result<Received> {
        let is_first = matches!(self.framed.state(), PgWireConnectionState::AwaitingStartup);
        let start = usize::from(!is_first);
        loop {
            let skipped = self.to_skip.min(self.inbox.len());
            drop(self.inbox.split_to(skipped));
            self.to_skip -= skipped;
            if let Some(&len) = self.inbox.get(start..).and_then(<[u8]>::first_chunk) {
                let (kind, len) = (self.inbox[0], start + u32::from_be_bytes(len) as usize);
                if len < start + 4 || len > i32::MAX as usize {
                    return Err(PgFailure::fatal(
                        PROTOCOL,
                        "a message has an impossible length",
                    ));
                } else if len > max_bytes {
                    self.to_skip = len;
                    let why = format!(
                        "a message of {len} bytes is larger than the server's limit of {max_bytes}; see --max-statement"
                    );
                    return Ok(Received {
                        kind,
                        message: Err(PgFailure::new(TOO_LARGE, why)),
                    });
                } else if len <= self.inbox.len() {
                    let frame = self.inbox.split_to(len);
                    if len > CHUNK_BYTES {
                        self.inbox = self.inbox[..].into();
                    }
                    return Ok(Received {
                        kind,
                        message: self.decode(frame, is_first),
                    });
                }
            }
            self.fill().await?;
        }
    }

    fn decode(&self, mut frame: BytesMut, is_first: bool) -> Result<PgWireFrontendMessage> {
        // pgwire would put U+FFFD in their place.
        let texts = if is_first {
            0
        } else {
            b" QP"
                .iter()
                .position(|&kind| kind == frame[0])
                .unwrap_or(0)
        };
        if frame[5.min(frame.len())..]
            .split(|&byte| byte == 0)
            .take(texts)
            .any(|text| str::from_utf8(text).is_err())
        {
            return Err(PgFailure::new("22021", "the statement is not UTF-8"));
        }
        let mut context = DecodeContext::new(self.framed.protocol_version());
        (
            context.awaiting_frontend_ssl,
            context.awaiting_frontend_startup,
        ) = (false, is_first);
        // It trusts the counts within a message.
        match catch_unwind(AssertUnwindSafe(|| {
            PgWireFrontendMessage::decode(&mut frame, &context)
        })) {
            Ok(Ok(Some(message))) => Ok(message),
            Ok(Err(error)) => Err(error.into()),
            _ => Err(PgFailure::fatal(PROTOCOL, "a message is cut short")),
        }
    }

    /// Resolves if the client hangs up.
    pub(super) async fn hangup(&mut self) -> PgFailure {
        while self.inbox.len() < CHUNK_BYTES {
            if let Err(failure) = self.fill().await {
                return failure;
            }
        }
        std::future::pending().await
    }

    pub(super) fn out(&mut self) -> &mut BytesMut {
        self.framed.write_buffer_mut()
    }

    pub(super) fn put(&mut self, message: PgWireBackendMessage) -> Result<()> {
        Ok(message.encode(self.out())?)
    }

    pub(super) fn notify(&mut self, severity: &str, code: &str, message: &str) -> Result<()> {
        self.put(PgWireBackendMessage::NoticeResponse(
            info(severity, code, message).into(),
        ))
    }

    pub(super) fn report(&mut self, failure: &PgFailure) -> Result<()> {
        self.put(PgWireBackendMessage::ErrorResponse(failure.info().into()))
    }

    /// Waits until the socket has taken all output. It is cancellation safe.
    pub(super) async fn flush(&mut self) -> Result<()> {
        let was_large = self.out().len() > 16 * CHUNK_BYTES;
        self.framed.flush().await?;
        if was_large {
            *self.out() = BytesMut::new();
        }
        Ok(())
    }
}
