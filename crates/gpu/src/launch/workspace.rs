//! A queue and its buffers. All of the launcher's calls that start work on a device are here.
//!
//! Each step waits for its own end. So no buffer is in use when it is grown, reused or dropped,
//! and the host's clock tells copying from computing. Steps overlap because several workspaces are in
//! use at once.
//!
//! A device with memory of its own is reached through a pinned staging buffer. One that shares the
//! host's has its buffers mapped, so that the host writes and reads them in place.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use manylane_kernel::RunStats;

use super::{DeviceContext, EntryPoint};
use crate::driver::{Driver, Pinned, Result};
use crate::layout::{Header, Status};
use crate::memory::{Allocation, MemoryTracker, Reservation};

/// The fewest rows for each lane, so that a reduction's fold is a small part of its work.
const MIN_ROWS_PER_LANE: usize = 4;

/// One of the buffers on the device.
#[derive(Clone, Copy, Debug)]
pub enum Slot {
    Control,
    In,
    Out,
    /// The kept rows of `Out`, its taken slots, or a sort's keys and counters.
    Compacted,
}

impl<D: Driver> EntryPoint<D> {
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
    buffers: [Option<Allocation<D>>; 4],
    /// The slot that the last download left mapped, and the mapping's address.
    mapped: Option<(Slot, usize)>,
    link: Link<D>,
    memory: Arc<MemoryTracker>,
}

/// The way to and from the device.
struct Link<D: Driver> {
    /// With its size in bytes.
    staging: Option<(D::Pinned, usize)>,
    queue: D::Queue,
    driver: Arc<D>,
    max_bytes: usize,
    is_shared: bool,
}

impl<D: Driver> Link<D> {
    /// An eighth to spare absorbs the next morsel's few more rows.
    fn capacity(&self, len_bytes: usize) -> usize {
        let spare = (len_bytes + len_bytes / 8).min(self.max_bytes);
        spare.max(len_bytes).max(8) / 8 * 8
    }

    fn stage(&mut self, len_bytes: usize) -> Result<(&D, &D::Queue, &mut [u64])> {
        let capacity = self.capacity(len_bytes);
        // The old one is freed first.
        let staging = match self.staging.take().filter(|(_, has)| *has >= len_bytes) {
            Some(staging) => staging,
            None => (self.driver.allocate_pinned(capacity / 8)?, capacity),
        };
        let words = &mut self.staging.insert(staging).0.words()[..len_bytes / 8];
        Ok((&self.driver, &self.queue, words))
    }

    /// Fills `bytes` of `to`, whose bounds are multiples of 8, with the words that `write` writes.
    fn send(
        &mut self,
        to: &Allocation<D>,
        bytes: Range<usize>,
        stats: &mut RunStats,
        write: impl FnOnce(&mut [u64]),
    ) -> Result<()> {
        assert!(
            bytes.end <= to.reservation.len_bytes,
            "a buffer is reserved before it is used"
        );
        let (start, len_bytes) = (Instant::now(), bytes.len());
        if len_bytes > 0 && self.is_shared {
            let (driver, queue) = (&self.driver, &self.queue);
            // SAFETY: the range is in the buffer, which nothing else uses until the wait is over.
            let unmapped = unsafe {
                let words = driver.map(queue, &to.buffer, bytes, true)?;
                write(std::slice::from_raw_parts_mut(words, len_bytes / 8));
                driver.unmap(queue, &to.buffer, words)
            };
            unmapped.and(driver.wait(queue))?;
        } else if len_bytes > 0 {
            let (driver, queue, words) = self.stage(len_bytes)?;
            write(words);
            // SAFETY: the buffer has room, and both sides stay borrowed until the wait is over.
            let started = unsafe {
                driver.upload(queue, bytemuck::cast_slice(words), &to.buffer, bytes.start)
            };
            started.and(driver.wait(queue))?;
        }
        stats.bytes_uploaded += len_bytes as u64;
        stats.copy_time += start.elapsed();
        Ok(())
    }
}

impl<D: Driver> Workspace<D> {
    pub fn new(context: &DeviceContext<D>) -> Result<Self> {
        Ok(Self {
            buffers: Default::default(),
            mapped: None,
            link: Link {
                staging: None,
                queue: context.driver.queue()?,
                driver: context.driver.clone(),
                max_bytes: 0,
                is_shared: context.info.capabilities.shares_memory,
            },
            memory: context.memory.clone(),
        })
    }

    /// Sets the size to which buffers may grow, and frees those that are larger.
    pub fn resize(&mut self, max_bytes: usize) {
        self.link.max_bytes = max_bytes;
        self.link.staging.take_if(|(_, has)| *has > max_bytes);
        for held in &mut self.buffers {
            held.take_if(|held| held.reservation.len_bytes > max_bytes);
        }
    }

    /// Gives `slot` room for `len_bytes`, a multiple of 8. What it held may be lost.
    pub fn reserve(&mut self, slot: Slot, len_bytes: usize) -> Result<()> {
        self.unmap()?;
        let held = &mut self.buffers[slot as usize];
        held.take_if(|held| held.reservation.len_bytes < len_bytes);
        if held.is_none() {
            let reservation = self.memory.reserve(self.link.capacity(len_bytes));
            *held = Some(reservation.allocate(&*self.link.driver, self.link.is_shared)?);
        }
        Ok(())
    }

    /// Gives back to the device what the last download mapped.
    pub fn unmap(&mut self) -> Result<()> {
        let Some((slot, address)) = self.mapped.take() else {
            return Ok(());
        };
        let (Link { driver, queue, .. }, from) = (&self.link, held(&self.buffers, slot));
        // SAFETY: this is the buffer's mapping, and the borrow of its words has ended.
        let unmapped = unsafe {
            driver.unmap(
                queue,
                &from.buffer,
                std::ptr::with_exposed_provenance_mut(address),
            )
        };
        unmapped.and(driver.wait(queue))
    }

    /// Fills the first `len_bytes` of `slot`, a multiple of 8, with the words that `write` writes.
    pub fn upload(
        &mut self,
        slot: Slot,
        len_bytes: usize,
        stats: &mut RunStats,
        write: impl FnOnce(&mut [u64]),
    ) -> Result<()> {
        self.reserve(slot, len_bytes)?;
        (self.link).send(held(&self.buffers, slot), 0..len_bytes, stats, write)
    }

    /// A new buffer for `reservation`, whose size is a multiple of 8. It is filled a piece at a time by
    /// `write`, which is told where the piece starts.
    pub fn upload_resident(
        &mut self,
        reservation: Reservation,
        stats: &mut RunStats,
        mut write: impl FnMut(usize, &mut [u64]),
    ) -> Result<Allocation<D>> {
        let (len_bytes, piece_bytes) = (reservation.len_bytes, self.link.max_bytes.max(8));
        let to = reservation.allocate(&*self.link.driver, self.link.is_shared)?;
        for start in (0..len_bytes).step_by(piece_bytes) {
            let bytes = start..len_bytes.min(start + piece_bytes);
            (self.link).send(&to, bytes, stats, |words| write(start, words))?;
        }
        Ok(to)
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
        let (start, bytes) = (Instant::now(), offset_bytes..offset_bytes + len_bytes);
        self.unmap()?;
        let from = held(&self.buffers, slot);
        assert!(
            bytes.end <= from.reservation.len_bytes,
            "a buffer is reserved before it is used"
        );
        let words = if self.link.is_shared {
            // SAFETY: the range is in the buffer, and stays mapped while `self` is borrowed.
            unsafe {
                let words = (self.link.driver).map(&self.link.queue, &from.buffer, bytes, false)?;
                self.mapped = Some((slot, words.expose_provenance()));
                std::slice::from_raw_parts(words, len_bytes / 8)
            }
        } else {
            let (driver, queue, words) = self.link.stage(len_bytes)?;
            let to = bytemuck::cast_slice_mut(words);
            // SAFETY: the range is in the buffer, and both sides stay borrowed until the wait is over.
            let started = unsafe { driver.download(queue, &from.buffer, offset_bytes, to) };
            started.and(driver.wait(queue))?;
            words
        };
        stats.bytes_downloaded += len_bytes as u64;
        stats.copy_time += start.elapsed();
        Ok(words)
    }

    /// Uploads `header` and `parameters` as `control`, runs `entry` from one slot to another, and
    /// gives what it left in the header. Any third slot and the `buffers` are the tables and then the columns;
    /// for one that is `None`, and for missing tables, the first slot stands in.
    ///
    /// # Safety
    /// The parameters and buffers are those that `entry` reads, and they and the slots have room for
    /// all that it reads and writes for the header's rows.
    pub unsafe fn launch<const SLOTS: usize>(
        &mut self,
        entry: &EntryPoint<D>,
        header: Header,
        parameters: &[u64],
        slots: [Slot; SLOTS],
        buffers: &[Option<&D::Buffer>],
        stats: &mut RunStats,
    ) -> Result<Status> {
        let control_bytes = 8 * (Header::WORDS + parameters.len());
        self.reserve(Slot::Control, control_bytes)?;
        let slots = [Slot::Control].into_iter().chain(slots);
        let mut all: Vec<_> = slots.map(|s| &held(&self.buffers, s).buffer).collect();
        let (control, from) = (all[0], all[1]);
        all.extend(buffers.iter().map(|buffer| buffer.unwrap_or(from)));
        all.resize(all.len().max(4), from);
        let (driver, queue, words) = self.link.stage(control_bytes + 8)?;
        let (status, words) = words.split_at_mut(1);
        words[..Header::WORDS].copy_from_slice(&header.words());
        words[Header::WORDS..].copy_from_slice(parameters);
        let start = Instant::now();
        // SAFETY: the control buffer has room, the caller answers for the others, and all stay
        // borrowed until the wait is over.
        let started = unsafe {
            (driver.upload(queue, bytemuck::cast_slice(words), control, 0))
                .and_then(|()| {
                    driver.launch(queue, &entry.function, header.groups(), entry.lanes, &all)
                })
                .and_then(|()| driver.download(queue, control, 0, bytemuck::cast_slice_mut(status)))
        };
        started.and(driver.wait(queue))?;
        stats.kernel_time += start.elapsed();
        Ok(Status::of(status[0]))
    }
}

impl<D: Driver> Drop for Workspace<D> {
    fn drop(&mut self) {
        let _ = self.unmap();
    }
}

fn held<B>(buffers: &[Option<B>], slot: Slot) -> &B {
    let held = buffers[slot as usize].as_ref();
    held.expect("a buffer is reserved before it is used")
}
