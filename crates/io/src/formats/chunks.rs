//! Cuts a text file into chunks of whole rows, for many threads to work on.
//!
//! One thread reads, unpacks and cuts. So a quoted line break is never mistaken for the end of a row.

use std::io;
use std::io::Read;
use std::sync::Arc;

use datafusion::common::{Result, exec_datafusion_err, exec_err};
use encoding_rs_io::DecodeReaderBytesBuilder;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use manylane_common::task::{blocking, spawn};
use memchr::memchr_iter;

use super::MAX_ROW_BYTES;
use super::input::InputFile;

/// A batch of 32,768 rows is about so much text.
const CHUNK_BYTES: usize = 2 << 20;

/// The length of the whole rows at the start of some text, if there are any.
pub(super) type RowCutter = Box<dyn Fn(&[u8]) -> Option<usize> + Send>;

pub(super) struct TextChunk {
    bytes: Vec<u8>,
    /// Counted from 1.
    first_line: u64,
}

impl TextChunk {
    pub(super) fn text(&self) -> Result<&str> {
        as_text(&self.bytes, self.first_line)
    }

    /// The line that the byte `at` is on.
    pub(super) fn line(&self, at: usize) -> u64 {
        self.first_line + line_ends(&self.bytes[..at])
    }
}

/// `bytes`, which start on this `line`.
pub(super) fn as_text(bytes: &[u8], line: u64) -> Result<&str> {
    simdutf8::compat::from_utf8(bytes).map_err(|error| {
        exec_datafusion_err!(
            "line {} is not UTF-8 text; give the file's encoding, as in read_csv(..., encoding => \
             'windows-1252'), or its compression",
            line + line_ends(&bytes[..error.valid_up_to()])
        )
    })
}

pub(super) fn line_ends(bytes: &[u8]) -> u64 {
    match memchr_iter(b'\n', bytes).count() {
        0 => memchr_iter(b'\r', bytes).count() as u64,
        count => count as u64,
    }
}

/// A file's text, in UTF-8 and without a byte order mark.
pub(super) struct TextReader {
    reader: Box<dyn Read + Send>,
    ahead: Vec<u8>,
    line: u64,
    has_ended: bool,
}

impl TextReader {
    pub(super) async fn open(input: &InputFile) -> Result<Self> {
        let bytes = input.reader().await?;
        let (compression, encoding) = (input.compression, input.options.encoding);
        let open = move || {
            let mut decoder = DecodeReaderBytesBuilder::new();
            decoder
                .encoding(encoding)
                .utf8_passthru(true)
                .strip_bom(true);
            Ok(Self {
                reader: Box::new(decoder.build(compression.convert_read(bytes)?)),
                ahead: Vec::new(),
                line: 1,
                has_ended: false,
            })
        };
        blocking(open).await
    }

    /// The next `len` bytes, or else all, and whether they are all. This may block.
    pub(super) fn peek(&mut self, len: usize) -> io::Result<(&[u8], bool)> {
        let held = self.ahead.len();
        if held < len && !self.has_ended {
            // In steps, so that a small file takes little memory.
            let mut filled = held;
            while filled < len && !self.has_ended {
                if filled == self.ahead.len() {
                    self.ahead.resize(len.min((4 * filled).max(1 << 16)), 0);
                }
                let count = self.reader.read(&mut self.ahead[filled..])?;
                (filled, self.has_ended) = (filled + count, count == 0);
            }
            self.ahead.truncate(filled);
        }
        Ok((&self.ahead, self.has_ended))
    }

    pub(super) fn skip(&mut self, len: usize) -> io::Result<()> {
        let len = self.peek(len)?.0.len().min(len);
        self.line += line_ends(&self.ahead[..len]);
        self.ahead.drain(..len);
        Ok(())
    }

    fn next(&mut self, cut: &RowCutter) -> Result<Option<TextChunk>> {
        let mut wanted = CHUNK_BYTES;
        let len = loop {
            match self.peek(wanted)? {
                (all, true) => break all.len(),
                (some, _) if let Some(len) = cut(some) => break len,
                _ if wanted >= MAX_ROW_BYTES => return too_long(self.line),
                _ => wanted *= 2,
            }
        };
        let mut rest = Vec::with_capacity(if self.has_ended { 0 } else { CHUNK_BYTES });
        rest.extend_from_slice(&self.ahead[len..]);
        let mut bytes = std::mem::replace(&mut self.ahead, rest);
        bytes.truncate(len);
        let first_line = self.line;
        self.line += line_ends(&bytes);
        Ok((len > 0).then_some(TextChunk { bytes, first_line }))
    }

    /// The result of `work` on each chunk, in order, with so many `threads` at it.
    pub(super) fn map<T: Send + 'static>(
        self,
        cut: RowCutter,
        threads: usize,
        work: impl Fn(&TextChunk) -> Result<T> + Send + Sync + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let read = |(mut text, cut): (Self, RowCutter)| {
            blocking(move || Ok(text.next(&cut)?.map(|chunk| (chunk, (text, cut)))))
        };
        let work = Arc::new(work);
        // An error in reading waits its turn, since an earlier chunk may show its cause.
        let start = move |chunk: Result<TextChunk>| {
            let work = work.clone();
            spawn(async move { work(&chunk?) })
        };
        let chunks = futures::stream::try_unfold((self, cut), read).into_stream();
        chunks.map(start).buffered(threads + 2).boxed()
    }
}

pub(super) fn too_long<T>(line: u64) -> Result<T> {
    exec_err!(
        "the row that starts on line {line} is longer than the limit of {} MB; look for a quote or \
         a bracket that is not closed",
        MAX_ROW_BYTES >> 20
    )
}
