//! The bodies of requests, each within its limit, and all within the memory that there is for them.

use std::io::Read;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::TsdbState;
use super::failure::{ApiFailure, Result};

/// The most for a body that is not of points. Its JSON becomes a tree, which may take thirty times as much.
const MAX_QUESTION_BYTES: usize = 1 << 20;

/// The memory budget of all bodies, with a permit for each byte.
pub(crate) fn body_budget(max_body_bytes: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new((16 * max_body_bytes).max(1 << 28)))
}

pub(super) struct RequestBody {
    bytes: Vec<u8>,
    most: usize,
    /// How to raise that.
    advice: &'static str,
    body_budget: Arc<Semaphore>,
    taken: Option<OwnedSemaphorePermit>,
}

impl RequestBody {
    pub async fn read(
        mut incoming: Incoming,
        has_points: bool,
        shared: &TsdbState,
    ) -> Result<Self> {
        let (most, advice) = match shared.config.max_body_bytes {
            most if has_points || most <= MAX_QUESTION_BYTES => (most, "; see --max-body"),
            _ => (MAX_QUESTION_BYTES, ""),
        };
        let mut body = Self {
            bytes: Vec::new(),
            most,
            advice,
            body_budget: shared.bodies.clone(),
            taken: None,
        };
        body.check(
            incoming
                .size_hint()
                .lower()
                .try_into()
                .unwrap_or(usize::MAX),
        )?;
        while let Some(frame) = incoming.frame().await {
            let frame = frame
                .map_err(|error| ApiFailure::bad("The body was cut short").with_details(error))?;
            frame
                .data_ref()
                .map_or(Ok(()), |bytes| body.extend(bytes))?;
        }
        Ok(body)
    }

    /// Without any byte order mark.
    pub fn bytes(&self) -> &[u8] {
        self.bytes
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&self.bytes)
    }

    pub fn unpack(&mut self) -> Result<()> {
        let (packed, mut buffer) = (std::mem::take(&mut self.bytes), vec![0; 1 << 16]);
        let mut decoder = MultiGzDecoder::new(&packed[..]);
        while let len @ 1.. = decoder
            .read(&mut buffer)
            .map_err(|error| ApiFailure::bad("The body is not gzip").with_details(error))?
        {
            self.extend(&buffer[..len])?;
        }
        Ok(())
    }

    fn check(&self, len: usize) -> Result<()> {
        match len > self.most {
            true => Err(ApiFailure::new(
                413,
                format!("The body has more than {} bytes{}", self.most, self.advice),
            )),
            false => Ok(()),
        }
    }

    fn extend(&mut self, bytes: &[u8]) -> Result<()> {
        self.check(self.bytes.len() + bytes.len())?;
        let more = self
            .body_budget
            .clone()
            .try_acquire_many_owned(bytes.len() as u32);
        let more = more.map_err(|_| {
            ApiFailure::new(503, "Too many large bodies are arriving at once; try again")
        })?;
        match &mut self.taken {
            Some(taken) => taken.merge(more),
            None => self.taken = Some(more),
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }
}
