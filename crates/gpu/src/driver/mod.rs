//! The little that differs between the APIs. All other logic is in [`launch`](crate::launch).
//!
//! Drivers check nothing that the launcher has checked. They never panic: a missing library, a
//! missing symbol and a failed call all give an error, and a failure to release is ignored.

pub mod cuda;
pub mod opencl;

use std::ffi::OsStr;

use libloading::Library;
use manylane_kernel::DeviceError;

use crate::{Api, DeviceInfo};

pub type Result<T> = std::result::Result<T, DeviceError>;

/// Page-locked host memory, which a device copies to and from at the full speed of its link.
pub trait Pinned: Send {
    fn words(&mut self) -> &mut [u64];
}

/// One open device. Any thread may call it, and what it makes is released when dropped.
pub trait Driver: Send + Sync + Sized + 'static {
    const API: Api;

    /// A compiled entry point.
    type Function: Send + Sync;
    /// Runs copies and launches in order. Several queues run side by side.
    type Queue: Send;
    /// Device memory.
    type Buffer: Send + Sync;
    type Pinned: Pinned;

    /// At least one device, in the same order on every call.
    fn list() -> Result<Vec<DeviceInfo>>;

    fn open(index: usize) -> Result<Self>;

    /// Compiles the [entry point](crate::print::ENTRY) of `source`. Also gives the most lanes that
    /// its work-groups may have.
    fn compile(&self, source: &str) -> Result<(Self::Function, usize)>;

    fn queue(&self) -> Result<Self::Queue>;

    /// `len_bytes` is not zero.
    fn allocate(&self, len_bytes: usize) -> Result<Self::Buffer>;

    /// `len_words` is not zero.
    fn allocate_pinned(&self, len_words: usize) -> Result<Self::Pinned>;

    /// Starts a copy to the beginning of `to`.
    ///
    /// # Safety
    /// `from` is not empty and fits in `to`. Both are left alone until [`wait`](Self::wait).
    unsafe fn upload(&self, queue: &Self::Queue, from: &[u8], to: &Self::Buffer) -> Result<()>;

    /// Starts a copy from `offset_bytes` in `from`.
    ///
    /// # Safety
    /// `to` is not empty and the range lies in `from`. Both are left alone until
    /// [`wait`](Self::wait).
    unsafe fn download(
        &self,
        queue: &Self::Queue,
        from: &Self::Buffer,
        offset_bytes: usize,
        to: &mut [u8],
    ) -> Result<()>;

    /// Starts `groups` work-groups of `lanes` lanes each.
    ///
    /// # Safety
    /// `buffers` are the function's parameters, it stays within them, and they and it live until
    /// [`wait`](Self::wait).
    unsafe fn launch(
        &self,
        queue: &Self::Queue,
        function: &Self::Function,
        groups: usize,
        lanes: usize,
        buffers: &[&Self::Buffer],
    ) -> Result<()>;

    /// Blocks until all that was started on `queue` has ended.
    fn wait(&self, queue: &Self::Queue) -> Result<()>;
}

/// Loads a library for good: unloading a driver is not safe while its threads run.
fn load_library(path: &OsStr) -> std::result::Result<&'static Library, libloading::Error> {
    // SAFETY: loading runs the library's initialisers. It is a GPU maker's, or one that the user
    // named.
    Ok(Box::leak(Box::new(unsafe { Library::new(path) }?)))
}

/// The start of a compiler's log, which is enough to find the fault.
fn excerpt(log: &str) -> String {
    log.trim().lines().take(12).collect::<Vec<_>>().join("\n")
}
