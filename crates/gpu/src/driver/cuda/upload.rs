//! Copies bytes to a card for another library to use, such as a training framework.
//!
//! That library may let go of them while its own streams still have work on them. So memory is neither reused nor
//! freed until the whole context has been waited for, and that wait falls on the uploader's thread where it can.

use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::CUdeviceptr;
use manylane_kernel::DeviceError;

use super::library::CudaLibrary;
use super::{Context, HostMemory, Owned, Pinned, Queue};
use crate::driver::Result;
use crate::sync::lock;

/// As DLPack asks.
const ALIGNMENT: usize = 256;

/// Memory that has been let go is waited for once there is so much of it, since a wait drains the card's queue.
const RETURNED_BYTES: usize = 32 << 20;

struct DeviceBuffer {
    start: Owned<CUdeviceptr>,
    len_bytes: usize,
}

/// Memory that other streams may still be using.
#[derive(Default)]
struct PendingFrees(Vec<DeviceBuffer>);

impl PendingFrees {
    fn settle(&mut self) -> Result<Vec<DeviceBuffer>> {
        if let Some(first) = self.0.first() {
            // SAFETY: the call takes nothing.
            let wait = |cu: &super::Functions| unsafe { (cu.cuCtxSynchronize)() };
            first.start.context.call("finish its work", wait)?;
        }
        Ok(std::mem::take(&mut self.0))
    }
}

impl Drop for PendingFrees {
    fn drop(&mut self) {
        // A context that has failed runs nothing more.
        let _ = self.settle();
    }
}

/// Keeps what was uploaded.
pub struct Upload {
    memory: Option<DeviceBuffer>,
    home: Weak<Mutex<PendingFrees>>,
}

impl Drop for Upload {
    fn drop(&mut self) {
        let home = self.home.upgrade().unwrap_or_default();
        lock(&home).0.extend(self.memory.take());
    }
}

/// Copies bytes to one CUDA device, in its primary context. It needs no compiler.
pub struct Uploader {
    context: Context,
    queue: Queue,
    staging: Option<HostMemory>,
    returned: Arc<Mutex<PendingFrees>>,
    idle: Vec<DeviceBuffer>,
}

impl Uploader {
    /// For the device at `index` in [`list`](crate::list).
    pub fn open(index: usize) -> Result<Self> {
        crate::driver::check_not_forked()?;
        Self::open_in(CudaLibrary::get()?, index)
    }

    pub(crate) fn open_in(library: &'static CudaLibrary, index: usize) -> Result<Self> {
        let count = super::Cuda::list_in(library)?.len();
        if index >= count {
            let message = format!(
                "there is no device cuda:{index}; the last is cuda:{}",
                count - 1
            );
            return Err(DeviceError::Unavailable(message));
        }
        let context = Context::open(super::CudaDevice { library, index })?;
        Ok(Self {
            queue: context.queue()?,
            context,
            staging: None,
            returned: Arc::default(),
            idle: Vec::new(),
        })
    }

    fn memory(&mut self, len_bytes: usize) -> Result<DeviceBuffer> {
        let find = |idle: &[DeviceBuffer]| {
            idle.iter()
                .position(|memory| (len_bytes..=2 * len_bytes).contains(&memory.len_bytes))
        };
        let returned_bytes: usize = lock(&self.returned)
            .0
            .iter()
            .map(|memory| memory.len_bytes)
            .sum();
        if find(&self.idle).is_none() && returned_bytes >= RETURNED_BYTES {
            let mut returned = std::mem::take(&mut *lock(&self.returned));
            self.idle = returned.settle()?;
        }
        Ok(match find(&self.idle) {
            Some(place) => self.idle.swap_remove(place),
            None => DeviceBuffer {
                start: self.context.allocate(len_bytes)?,
                len_bytes,
            },
        })
    }

    /// Gives the address of each of `parts` on the device, once they have all arrived. So any stream may use them.
    pub fn upload(&mut self, parts: &[&[u8]]) -> Result<(Upload, Vec<usize>)> {
        let room = |part: &&[u8]| part.len().next_multiple_of(ALIGNMENT);
        let len_bytes = parts.iter().map(room).sum::<usize>().max(ALIGNMENT);
        let memory = self.memory(len_bytes)?;
        let staging = match self
            .staging
            .take()
            .filter(|staging| 8 * staging.len_words >= len_bytes)
        {
            Some(staging) => staging,
            None => self.context.allocate_pinned(len_bytes / 8)?,
        };
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(self.staging.insert(staging).words());
        let (mut offset, mut addresses) = (0, Vec::new());
        for part in parts {
            bytes[offset..][..part.len()].copy_from_slice(part);
            addresses.push(memory.start.raw as usize + offset);
            offset += room(part);
        }
        // SAFETY: both sides have so many bytes, and are left alone until the wait.
        self.context.call("copy to the device", |cu| unsafe {
            (cu.cuMemcpyHtoDAsync_v2)(
                memory.start.raw,
                bytes.as_ptr().cast(),
                len_bytes,
                self.queue.stream.raw,
            )
        })?;
        self.context.wait(&self.queue)?;
        let (memory, home) = (Some(memory), Arc::downgrade(&self.returned));
        Ok((Upload { memory, home }, addresses))
    }
}
