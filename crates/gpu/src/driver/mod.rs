//! The little that differs between the APIs. All other logic is in [`launch`](crate::launch).
//!
//! Drivers check nothing that the launcher has checked. They never panic: a missing library, a
//! missing symbol and a failed call all give an error, and a failure to release is ignored.

pub mod cuda;
pub mod opencl;

use std::ffi::OsStr;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use libloading::Library;
use manylane_kernel::DeviceError;

use crate::Api;

pub type Result<T> = std::result::Result<T, DeviceError>;

pub type SaveImage<'a> = &'a dyn Fn(&[u8]);

/// Page-locked host memory, which a device copies to and from at the full speed of its link.
pub trait Pinned: Send {
    fn words(&mut self) -> &mut [u64];
}

/// One open device. Each kind also has `list`, which gives at least one device and the same order on
/// every call, and `open`. Any thread may call it, and what it makes is released when dropped.
pub trait Driver: Send + Sync + Sized + 'static {
    const API: Api;

    /// A compiled entry point.
    type Function: Send + Sync;
    /// Runs copies and launches in order. Several queues run side by side.
    type Queue: Send;
    /// Device memory.
    type Buffer: Send + Sync;
    type Pinned: Pinned;

    /// What decides the compiled code, beside the device and the driver's version.
    fn identity(&self) -> String;

    /// The memory that no process uses, if the driver tells.
    fn free_bytes(&self) -> Option<u64>;

    /// Compiles the [entry point](crate::print::ENTRY) of `source`. Also gives the most lanes that
    /// its work-groups may have. `save` is shown the compiled image, if the driver gives one.
    fn compile(&self, source: &str, save: Option<SaveImage<'_>>)
    -> Result<(Self::Function, usize)>;

    /// The same from an image that `compile` showed on a device of this identity.
    fn load(&self, image: &[u8]) -> Result<(Self::Function, usize)>;

    fn queue(&self) -> Result<Self::Queue>;

    /// `len_bytes` is not zero.
    fn allocate(&self, len_bytes: usize) -> Result<Self::Buffer>;

    /// `len_words` is not zero.
    fn allocate_pinned(&self, len_words: usize) -> Result<Self::Pinned>;

    /// A buffer to [`map`](Self::map), on a device that shares the host's memory.
    fn allocate_shared(&self, _len_bytes: usize) -> Result<Self::Buffer> {
        Err(not_shared())
    }

    /// Waits until the host may read `bytes` of a shared buffer, or may write all of them.
    ///
    /// # Safety
    /// The range lies in `buffer` and starts at a multiple of 8. No kernel uses the buffer until it is
    /// [unmapped](Self::unmap).
    unsafe fn map(
        &self,
        _queue: &Self::Queue,
        _buffer: &Self::Buffer,
        _bytes: Range<usize>,
        _writes: bool,
    ) -> Result<*mut u64> {
        Err(not_shared())
    }

    /// Starts to give a mapping back.
    ///
    /// # Safety
    /// `words` came from mapping `buffer`, and are not used again.
    unsafe fn unmap(
        &self,
        _queue: &Self::Queue,
        _buffer: &Self::Buffer,
        _words: *mut u64,
    ) -> Result<()> {
        Err(not_shared())
    }

    /// Starts a copy to `offset_bytes` in `to`.
    ///
    /// # Safety
    /// `from` is not empty and fits there. Both are left alone until [`wait`](Self::wait).
    unsafe fn upload(
        &self,
        queue: &Self::Queue,
        from: &[u8],
        to: &Self::Buffer,
        offset_bytes: usize,
    ) -> Result<()>;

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

fn not_shared() -> DeviceError {
    DeviceError::Failed("this driver shares no memory with the host".to_owned())
}

/// A fork copies a driver's state but not its threads, for which the child would wait for ever.
pub(crate) fn check_not_forked() -> Result<()> {
    static USER: AtomicU32 = AtomicU32::new(0);
    let own = std::process::id();
    match USER.compare_exchange(0, own, Ordering::Relaxed, Ordering::Relaxed) {
        Err(user) if user != own => Err(DeviceError::Unavailable(
            "this process was forked from one that had loaded a GPU's driver, which does not survive that; \
             spawn it instead, or use the device cpu"
                .to_owned(),
        )),
        _ => Ok(()),
    }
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
