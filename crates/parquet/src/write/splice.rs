//! Lets the parquet crate lay out a file whose column chunks it never copies.
//!
//! Its writer appends a chunk by reading it. It is given a [`Placeholder`] of the right length, and the output puts the
//! chunk's own pages where that would have gone.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::ops::Range;

use bytes::Bytes;
use parquet::errors::Result;
use parquet::file::reader::{ChunkReader, Length};

/// An endless source of bytes that mean nothing.
pub(super) struct Placeholder;

impl Length for Placeholder {
    fn len(&self) -> u64 {
        u64::MAX
    }
}

impl Read for Placeholder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(buffer.len())
    }
}

impl ChunkReader for Placeholder {
    type T = Self;

    fn get_read(&self, _: u64) -> Result<Self> {
        Ok(Self)
    }

    fn get_bytes(&self, _: u64, len: usize) -> Result<Bytes> {
        Ok(vec![0; len].into())
    }
}

#[derive(Default)]
pub(super) struct SplicedOutput {
    written: usize,
    /// The ranges of the file that placeholders will take, in order, and what belongs there.
    splices: VecDeque<(Range<usize>, Vec<Bytes>)>,
    ready: Vec<Bytes>,
    /// What has been written after `ready`.
    last: Vec<u8>,
}

impl SplicedOutput {
    pub(super) fn expect(&mut self, range: Range<usize>, pages: Vec<Bytes>) {
        self.splices.push_back((range, pages));
    }

    fn end_part(&mut self) {
        if !self.last.is_empty() {
            self.ready.push(std::mem::take(&mut self.last).into());
        }
    }

    /// The next bytes of the file.
    pub(super) fn take(&mut self) -> Vec<Bytes> {
        self.end_part();
        std::mem::take(&mut self.ready)
    }
}

impl Write for SplicedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let next = self
            .splices
            .front()
            .map_or(usize::MAX..usize::MAX, |it| it.0.clone());
        let is_placeholder = self.written >= next.start;
        let len = bytes
            .len()
            .min(if is_placeholder { next.end } else { next.start } - self.written);
        self.written += len;
        if !is_placeholder {
            self.last.extend_from_slice(&bytes[..len]);
        } else if let Some((_, pages)) = self.splices.pop_front_if(|it| it.0.end == self.written) {
            self.end_part();
            self.ready.extend(pages);
        }
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
