//! CUDA's driver API, with NVRTC to compile.
//!
//! A device uses its primary context, which it shares with any other CUDA code in the process and
//! never releases. Each call pushes that context and pops it again: runners move between threads,
//! and the host program may have a context of its own current there.

pub mod library;
pub mod locate;
mod nvrtc;
mod upload;

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUmodule, CUstream,
};
use manylane_kernel::DeviceError;

use super::{Driver, Pinned, Result, SaveImage};
use crate::layout::MAX_LANES;
use crate::print::ENTRY;
use crate::{Api, Capabilities, DeviceInfo};
use library::{CudaLibrary, Functions};
pub use nvrtc::Nvrtc;
pub use upload::{Upload, Uploader};

/// The device at one index.
#[derive(Clone, Copy)]
struct CudaDevice {
    library: &'static CudaLibrary,
    index: usize,
}

impl CudaDevice {
    fn check(self, operation: &str, call: impl FnOnce(&Functions) -> c_int) -> Result<()> {
        match call(&self.library.call) {
            0 => Ok(()),
            status => {
                let (index, cause) = (self.index, self.library.explain(status));
                Err(DeviceError::Failed(format!(
                    "cuda:{index} failed to {operation}: {cause}"
                )))
            }
        }
    }

    /// The value that a call writes through a pointer.
    fn query<T>(self, mut value: T, call: impl FnOnce(&Functions, &mut T) -> c_int) -> Result<T> {
        self.check("describe itself", |cu| call(cu, &mut value))?;
        Ok(value)
    }

    fn device(self) -> Result<CUdevice> {
        // SAFETY: the pointer is valid.
        self.query(0, |cu, device| unsafe {
            (cu.cuDeviceGet)(device, self.index as c_int)
        })
    }

    /// Its architecture, such as 90.
    fn sm(self) -> Result<u32> {
        let device = self.device()?;
        let attribute = |which| {
            // SAFETY: the pointer is valid.
            self.query(0, |cu, value| unsafe {
                (cu.cuDeviceGetAttribute)(value, which, device)
            })
        };
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok((major * 10 + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32)
    }

    fn describe(self) -> Result<DeviceInfo> {
        let device = self.device()?;
        // SAFETY: the driver writes no more than the given length, so the last byte stays zero.
        let model = self.query([0_u8; 256], |cu, name| unsafe {
            (cu.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device)
        })?;
        // SAFETY: the pointer is valid.
        let bytes = self.query(0, |cu, bytes| unsafe {
            (cu.cuDeviceTotalMem_v2)(bytes, device)
        })?;
        let (major, minor) = self.library.version();
        Ok(DeviceInfo {
            name: format!("cuda:{}", self.index),
            model: CStr::from_bytes_until_nul(&model)
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            vendor: "NVIDIA".to_owned(),
            driver: format!("CUDA {major}.{minor}, sm_{}", self.sm()?),
            memory_bytes: bytes as u64,
            is_software: false,
            capabilities: Capabilities {
                max_buffer_bytes: bytes as u64,
                ..Capabilities::ALL
            },
        })
    }
}

#[derive(Clone, Copy)]
struct Context {
    cuda_device: CudaDevice,
    raw: CUcontext,
}

// SAFETY: the driver API is thread-safe, and a context may be current on many threads at once.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    fn open(cuda_device: CudaDevice) -> Result<Self> {
        let (device, mut raw) = (cuda_device.device()?, null_mut());
        // SAFETY: the pointer is valid.
        cuda_device.check("create a context", |cu| unsafe {
            (cu.cuDevicePrimaryCtxRetain)(&mut raw, device)
        })?;
        Ok(Self { cuda_device, raw })
    }

    fn functions(self) -> &'static Functions {
        &self.cuda_device.library.call
    }

    /// Makes one call with this context current.
    fn call(self, operation: &str, call: impl FnOnce(&Functions) -> c_int) -> Result<()> {
        // SAFETY: the context is never released.
        self.cuda_device.check(operation, |cu| unsafe {
            (cu.cuCtxPushCurrent_v2)(self.raw)
        })?;
        let result = self.cuda_device.check(operation, call);
        let mut popped = null_mut();
        // SAFETY: this pops what was pushed above.
        unsafe { (self.cuda_device.library.call.cuCtxPopCurrent_v2)(&mut popped) };
        result
    }

    /// Owns what `create` writes over `raw`, to be given to `release` in the end.
    fn create<T: Copy>(
        self,
        operation: &str,
        mut raw: T,
        release: unsafe extern "C" fn(T) -> c_int,
        create: impl FnOnce(&Functions, &mut T) -> c_int,
    ) -> Result<Owned<T>> {
        self.call(operation, |cu| create(cu, &mut raw))?;
        Ok(Owned {
            context: self,
            raw,
            release,
        })
    }

    fn queue(self) -> Result<Queue> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
        let destroy = self.functions().cuStreamDestroy_v2;
        // SAFETY: the pointer is valid.
        let stream = self.create(
            "create a stream",
            null_mut(),
            destroy,
            |cu, stream| unsafe { (cu.cuStreamCreate)(stream, flags) },
        )?;
        let flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as c_uint
            | sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint;
        let destroy = self.functions().cuEventDestroy_v2;
        // SAFETY: the pointer is valid.
        let event = self.create("create an event", null_mut(), destroy, |cu, event| unsafe {
            (cu.cuEventCreate)(event, flags)
        })?;
        Ok(Queue { stream, event })
    }

    fn allocate(self, len_bytes: usize) -> Result<Owned<CUdeviceptr>> {
        let operation = format!("allocate {len_bytes} bytes of device memory");
        // SAFETY: the pointer is valid.
        self.create(
            &operation,
            0,
            self.functions().cuMemFree_v2,
            |cu, start| unsafe { (cu.cuMemAlloc_v2)(start, len_bytes) },
        )
    }

    fn allocate_pinned(self, len_words: usize) -> Result<HostMemory> {
        let (len_bytes, free) = (len_words * 8, self.functions().cuMemFreeHost);
        let operation = format!("allocate {len_bytes} bytes of pinned memory");
        // SAFETY: the pointer is valid.
        let start = self.create(&operation, null_mut(), free, |cu, start| unsafe {
            (cu.cuMemHostAlloc)(start, len_bytes, 0)
        })?;
        // SAFETY: this many bytes were just allocated.
        unsafe { start.raw.cast::<u8>().write_bytes(0, len_bytes) };
        Ok(HostMemory { start, len_words })
    }

    fn wait(self, queue: &Queue) -> Result<()> {
        let (stream, event) = (queue.stream.raw, queue.event.raw);
        // SAFETY: the stream and the event are live.
        self.call("finish its work", |cu| unsafe {
            match (cu.cuEventRecord)(event, stream) {
                0 => (cu.cuEventSynchronize)(event),
                // The buffers must not be freed under work that was started.
                _ => (cu.cuStreamSynchronize)(stream),
            }
        })
    }
}

/// A module, a stream or an allocation.
pub struct Owned<T: Copy> {
    context: Context,
    raw: T,
    release: unsafe extern "C" fn(T) -> c_int,
}

// SAFETY: `T` is a handle of the thread-safe driver, tied to its context and not to a thread.
unsafe impl<T: Copy> Send for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle, and `release` is for its kind.
        let _ = self
            .context
            .call("release", |_| unsafe { (self.release)(self.raw) });
    }
}

pub struct Function {
    raw: CUfunction,
    _module: Owned<CUmodule>,
}

// SAFETY: a launch takes its arguments with it, so any threads may launch one function at once.
unsafe impl Send for Function {}
// SAFETY: as for `Send`.
unsafe impl Sync for Function {}

pub struct Queue {
    stream: Owned<CUstream>,
    /// Waiting for a stream spins, on a core that the CPU's share of the query needs. Waiting for this
    /// sleeps.
    event: Owned<CUevent>,
}

pub struct HostMemory {
    start: Owned<*mut c_void>,
    len_words: usize,
}

impl Pinned for HostMemory {
    fn words(&mut self) -> &mut [u64] {
        // SAFETY: `self` owns this many words, which are aligned and were initialised.
        unsafe { std::slice::from_raw_parts_mut(self.start.raw.cast(), self.len_words) }
    }
}

pub struct Cuda {
    context: Context,
    nvrtc: &'static Nvrtc,
    sm: u32,
}

impl Cuda {
    pub fn list() -> Result<Vec<DeviceInfo>> {
        Self::list_in(CudaLibrary::get()?)
    }

    pub fn open(index: usize) -> Result<Self> {
        Self::open_in(CudaLibrary::get()?, index)
    }

    pub fn list_in(library: &'static CudaLibrary) -> Result<Vec<DeviceInfo>> {
        const NO_DEVICE: c_int = sys::CUresult::CUDA_ERROR_NO_DEVICE as c_int;
        let mut count = 0;
        // SAFETY: `cuInit` may be called any number of times, and the pointer is valid.
        let status = unsafe {
            match (library.call.cuInit)(0) {
                0 => (library.call.cuDeviceGetCount)(&mut count),
                status => status,
            }
        };
        match status {
            0 if count > 0 => (0..count as usize)
                .map(|index| CudaDevice { library, index }.describe())
                .collect(),
            0 | NO_DEVICE => Err(DeviceError::Unavailable(
                "NVIDIA's driver found no card; check `nvidia-smi` and CUDA_VISIBLE_DEVICES".into(),
            )),
            _ => Err(DeviceError::Unavailable(format!(
                "NVIDIA's driver failed to start: {}; check `nvidia-smi`, and reboot if the driver \
                 was just updated",
                library.explain(status)
            ))),
        }
    }

    /// `index` is a position in what [`list_in`](Self::list_in) gave, which starts the driver.
    pub fn open_in(library: &'static CudaLibrary, index: usize) -> Result<Self> {
        let cuda_device = CudaDevice { library, index };
        let (sm, nvrtc) = (cuda_device.sm()?, Nvrtc::get()?);
        nvrtc.check_serves(cuda_device.library.version().0, sm)?;
        Ok(Self {
            context: Context::open(cuda_device)?,
            nvrtc,
            sm,
        })
    }
}

impl Driver for Cuda {
    const API: Api = Api::Cuda;

    type Function = Function;
    type Queue = Queue;
    type Buffer = Owned<CUdeviceptr>;
    type Pinned = HostMemory;

    fn identity(&self) -> String {
        // The driver's own release, which its API does not give.
        let release = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
        format!("{} {release}", self.nvrtc.identity())
    }

    fn free_bytes(&self) -> Option<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are valid.
        let asked = self.context.call("report its memory", |cu| unsafe {
            (cu.cuMemGetInfo_v2)(&mut free, &mut total)
        });
        asked.ok().map(|()| free as u64)
    }

    fn compile(&self, source: &str, save: Option<SaveImage<'_>>) -> Result<(Function, usize)> {
        let image = self.nvrtc.compile(source, self.sm)?;
        save.inspect(|save| save(&image));
        self.load(&image)
    }

    fn load(&self, image: &[u8]) -> Result<(Function, usize)> {
        let (operation, unload) = ("load a kernel", self.context.functions().cuModuleUnload);
        // SAFETY: the image is a cubin, or PTX with its closing zero.
        let module = self
            .context
            .create(operation, null_mut(), unload, |cu, module| unsafe {
                (cu.cuModuleLoadData)(module, image.as_ptr().cast())
            })?;
        let mut raw = null_mut();
        // SAFETY: the module is loaded, and the name ends in a zero.
        self.context.call(operation, |cu| unsafe {
            (cu.cuModuleGetFunction)(&mut raw, module.raw, ENTRY.as_ptr())
        })?;
        // The prelude's launch bounds make the compiler leave registers for this many lanes.
        Ok((
            Function {
                raw,
                _module: module,
            },
            MAX_LANES,
        ))
    }

    fn queue(&self) -> Result<Self::Queue> {
        self.context.queue()
    }

    fn allocate(&self, len_bytes: usize) -> Result<Self::Buffer> {
        self.context.allocate(len_bytes)
    }

    fn allocate_pinned(&self, len_words: usize) -> Result<HostMemory> {
        self.context.allocate_pinned(len_words)
    }

    unsafe fn upload(
        &self,
        queue: &Self::Queue,
        from: &[u8],
        to: &Self::Buffer,
        offset_bytes: usize,
    ) -> Result<()> {
        let to = to.raw + offset_bytes as CUdeviceptr;
        // SAFETY: the caller keeps both sides alive and the range in bounds.
        self.context.call("copy to the device", |cu| unsafe {
            (cu.cuMemcpyHtoDAsync_v2)(to, from.as_ptr().cast(), from.len(), queue.stream.raw)
        })
    }

    unsafe fn download(
        &self,
        queue: &Self::Queue,
        from: &Self::Buffer,
        offset_bytes: usize,
        to: &mut [u8],
    ) -> Result<()> {
        let from = from.raw + offset_bytes as CUdeviceptr;
        // SAFETY: the caller keeps both sides alive and the range in bounds.
        self.context.call("copy from the device", |cu| unsafe {
            (cu.cuMemcpyDtoHAsync_v2)(to.as_mut_ptr().cast(), from, to.len(), queue.stream.raw)
        })
    }

    unsafe fn launch(
        &self,
        queue: &Self::Queue,
        function: &Function,
        groups: usize,
        lanes: usize,
        buffers: &[&Self::Buffer],
    ) -> Result<()> {
        let mut arguments: Vec<*mut c_void> = buffers
            .iter()
            .map(|buffer| (&raw const buffer.raw).cast_mut().cast())
            .collect();
        let (groups, lanes, arguments) =
            (groups as c_uint, lanes as c_uint, arguments.as_mut_ptr());
        // SAFETY: each argument points to a parameter's value, which the driver copies before it
        // returns. The caller answers for the kernel.
        self.context.call("launch a kernel", |cu| unsafe {
            let (function, stream) = (function.raw, queue.stream.raw);
            (cu.cuLaunchKernel)(
                function,
                groups,
                1,
                1,
                lanes,
                1,
                1,
                0,
                stream,
                arguments,
                null_mut(),
            )
        })
    }

    fn wait(&self, queue: &Self::Queue) -> Result<()> {
        self.context.wait(queue)
    }
}
