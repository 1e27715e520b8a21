//! A runner's queue and buffers. All of the launcher's calls that start work on a device are here.
//!
//! Each step waits for its own end. So no buffer is in use when it is grown, reused or dropped,
//! and the host's clock tells copying from computing.

use std::sync::Arc;
use std::time::Instant;

use manylane_kernel::RunStats;

use super::Entry;
use crate::driver::{Driver, Pinned, Result};
use crate::layout::{Header, Status};

/// The fewest rows for each lane, so that a reduction's fold is a small part of its work.
const MIN_ROWS_PER_LANE: usize = 4;

/// One of the buffers on the device.
#[derive(Clone, Copy, Debug)]
pub enum Slot {
    Control,
    In,
    Out,
    /// The kept rows of `Out`, or its taken slots.
    Compacted,
}

impl<D: Driver> Entry<D> {
    /// The header for a launch on `rows` rows.
    pub fn header(&self, rows: usize) -> Header {
        let group_rows = rows
            .div_ceil(self.max_groups)
            .max(self.lanes * MIN_ROWS_PER_LANE);
        Header {
            rows,
            group_rows: group_rows.next_multiple_of(self.lanes),
            first_row: 0,
            threshold: 0,
        }
    }
}

pub struct Workspace<D: Driver> {
    /// Each with its size in bytes.
    buffers: [Option<(D::Buffer, usize)>; 4],
    /// Every copy goes through this, in both directions.
    staging: Option<(D::Pinned, usize)>,
    queue: D::Queue,
    driver: Arc<D>,
    max_buffer_bytes: usize,
}

/// What `held` holds, after replacing it if it is smaller than `len_bytes`.
fn grown<T>(
    held: &mut Option<(T, usize)>,
    len_bytes: usize,
    max_bytes: usize,
    allocate: impl FnOnce(usize) -> Result<T>,
) -> Result<&mut T> {
    // The old one is freed first. An eighth to spare absorbs the next morsel's few more rows.
    let big_enough = held.take().filter(|(_, capacity)| *capacity >= len_bytes);
    let capacity = (len_bytes + len_bytes / 8)
        .min(max_bytes)
        .max(len_bytes)
        .max(8)
        / 8
        * 8;
    let buffer = big_enough.map_or_else(|| allocate(capacity).map(|new| (new, capacity)), Ok)?;
    Ok(&mut held.insert(buffer).0)
}

impl<D: Driver> Workspace<D> {
    pub fn new(driver: Arc<D>, max_buffer_bytes: usize) -> Result<Self> {
        let queue = driver.queue()?;
        Ok(Self {
            buffers: Default::default(),
            staging: None,
            queue,
            driver,
            max_buffer_bytes,
        })
    }

    /// Gives `slot` room for `len_bytes`, a multiple of 8. What it held may be lost.
    pub fn reserve(&mut self, slot: Slot, len_bytes: usize) -> Result<()> {
        let held = &mut self.buffers[slot as usize];
        grown(held, len_bytes, self.max_buffer_bytes, |len| {
            self.driver.allocate(len)
        })
        .map(drop)
    }

    /// Gives away the buffer of `slot`, and frees the staging memory that it may have inflated.
    pub fn detach(&mut self, slot: Slot) -> D::Buffer {
        self.staging = None;
        let held = self.buffers[slot as usize].take();
        held.expect("a slot is reserved before it is used").0
    }

    /// What the last launch left in the header.
    pub fn status(&mut self, stats: &mut RunStats) -> Result<Status> {
        Ok(Status::of(self.download(Slot::Control, 0, 8, stats)?[0]))
    }

    /// Fills the first `len_bytes` of `slot`, a multiple of 8, with the words that `write` writes.
    pub fn upload(
        &mut self,
        slot: Slot,
        len_bytes: usize,
        stats: &mut RunStats,
        write: impl FnOnce(&mut [u64]),
    ) -> Result<()> {
        let start = Instant::now();
        self.reserve(slot, len_bytes)?;
        if len_bytes > 0 {
            let allocate = |len| self.driver.allocate_pinned(len / 8);
            let staging = grown(
                &mut self.staging,
                len_bytes,
                self.max_buffer_bytes,
                allocate,
            )?;
            let words = &mut staging.words()[..len_bytes / 8];
            write(words);
            let to = buffer(&self.buffers, slot, len_bytes);
            // SAFETY: the buffer has room, and both sides stay borrowed until the wait is over.
            let started = unsafe {
                self.driver
                    .upload(&self.queue, bytemuck::cast_slice(words), to)
            };
            started.and(self.driver.wait(&self.queue))?;
        }
        stats.bytes_uploaded += len_bytes as u64;
        stats.copy_time += start.elapsed();
        Ok(())
    }

    /// The words in a range of `slot`. Both of its bounds are multiples of 8.
    pub fn download(
        &mut self,
        slot: Slot,
        offset_bytes: usize,
        len_bytes: usize,
        stats: &mut RunStats,
    ) -> Result<&[u64]> {
        if len_bytes == 0 {
            return Ok(&[]);
        }
        let start = Instant::now();
        let allocate = |len| self.driver.allocate_pinned(len / 8);
        let staging = grown(
            &mut self.staging,
            len_bytes,
            self.max_buffer_bytes,
            allocate,
        )?;
        let words = &mut staging.words()[..len_bytes / 8];
        let from = buffer(&self.buffers, slot, offset_bytes + len_bytes);
        let to = bytemuck::cast_slice_mut(words);
        // SAFETY: the range is in the buffer, and both sides stay borrowed until the wait is over.
        let started = unsafe { self.driver.download(&self.queue, from, offset_bytes, to) };
        started.and(self.driver.wait(&self.queue))?;
        stats.bytes_downloaded += len_bytes as u64;
        stats.copy_time += start.elapsed();
        Ok(words)
    }

    /// Uploads `header` and `parameters` as `control`, and runs `entry` from one slot to another.
    ///
    /// # Safety
    /// The parameters are those that `entry` reads, the slots have room for all that it reads and
    /// writes for the header's rows, and there are `tables` if it reads any.
    pub unsafe fn launch(
        &mut self,
        entry: &Entry<D>,
        header: Header,
        parameters: &[u64],
        [from, to]: [Slot; 2],
        tables: Option<&D::Buffer>,
        stats: &mut RunStats,
    ) -> Result<()> {
        self.upload(
            Slot::Control,
            8 * (Header::WORDS + parameters.len()),
            stats,
            |words| {
                words[..Header::WORDS].copy_from_slice(&header.words());
                words[Header::WORDS..].copy_from_slice(parameters);
            },
        )?;
        let start = Instant::now();
        let [control, from, to] = [Slot::Control, from, to].map(|s| buffer(&self.buffers, s, 0));
        let buffers = [control, from, to, tables.unwrap_or(from)];
        let Entry {
            function, lanes, ..
        } = entry;
        // SAFETY: every entry point takes these four buffers, the caller answers for their sizes,
        // and they stay borrowed until the wait is over.
        let started = unsafe {
            self.driver
                .launch(&self.queue, function, header.groups(), *lanes, &buffers)
        };
        started.and(self.driver.wait(&self.queue))?;
        stats.kernel_time += start.elapsed();
        Ok(())
    }
}

fn buffer<B>(buffers: &[Option<(B, usize)>], slot: Slot, len_bytes: usize) -> &B {
    let held = buffers[slot as usize]
        .as_ref()
        .filter(|(_, capacity)| *capacity >= len_bytes);
    &held.expect("a slot is reserved before it is used").0
}
