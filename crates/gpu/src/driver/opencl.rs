//! OpenCL 1.2, through whichever drivers the system's loader knows.
//!
//! This uses opencl3's plain functions, because its owning types panic when a release fails, as
//! it may on a lost device.

use std::ffi::{CString, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, OnceLock};

use manylane_kernel::DeviceError;
use opencl3::context::context;
use opencl3::device::{self, Device};
use opencl3::error_codes::{self, ClError};
use opencl3::platform::{Platform, get_platforms};
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING};
use opencl3::{command_queue as queue, event, kernel, memory, program};

use super::{Driver, Pinned, Result, excerpt, load_library};
use crate::print::ENTRY;
use crate::{Api, Capabilities, DeviceInfo, lock};

type Raw = *mut c_void;
type Status<T> = std::result::Result<T, i32>;

/// One reference to an OpenCL object.
pub struct Handle {
    raw: Raw,
    release: unsafe fn(Raw) -> Status<()>,
}

// SAFETY: OpenCL's calls are thread-safe, except for setting a kernel's arguments, and kernels are
// kept behind a lock.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle owns this reference, and `release` is for its kind of object.
        let _ = unsafe { (self.release)(self.raw) };
    }
}

/// A buffer in host memory that stays mapped, which is how OpenCL drivers hand out pinned memory.
pub struct Mapped {
    words: *mut [u64],
    buffer: Handle,
    queue: Arc<Handle>,
}

// SAFETY: the mapping belongs to this value alone, and to no thread.
unsafe impl Send for Mapped {}

impl Pinned for Mapped {
    fn words(&mut self) -> &mut [u64] {
        // SAFETY: the words were initialised when mapped, and stay mapped until `self` is dropped.
        unsafe { &mut *self.words }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let (queue, buffer, words) = (self.queue.raw, self.buffer.raw, self.words.cast());
        // SAFETY: `words` is this buffer's mapping, and nothing borrows it any more.
        let event = unsafe { queue::enqueue_unmap_mem_object(queue, buffer, words, 0, null()) };
        drop(event.map(|raw| Handle {
            raw,
            release: event::release_event,
        }));
        let _ = queue::finish(queue);
    }
}

pub struct OpenCl {
    device: Device,
    info: DeviceInfo,
    /// Maps and unmaps pinned memory.
    mapping_queue: Arc<Handle>,
    context: Handle,
}

fn failed(name: &str, operation: &str, code: i32) -> DeviceError {
    DeviceError::Failed(format!(
        "{name} failed to {operation}: {} ({code})",
        ClError(code)
    ))
}

fn create_queue(context: &Handle, device: Device) -> Status<Handle> {
    // SAFETY: the context was made for this device.
    let raw = unsafe { queue::create_command_queue(context.raw, device.id(), 0) }?;
    Ok(Handle {
        raw,
        release: queue::release_command_queue,
    })
}

impl OpenCl {
    fn check<T>(&self, operation: &str, status: Status<T>) -> Result<T> {
        status.map_err(|code| failed(&self.info.name, operation, code))
    }

    /// Checks that a command was queued, and lets go of its event.
    fn queued(&self, operation: &str, event: Status<Raw>) -> Result<()> {
        drop(Handle {
            raw: self.check(operation, event)?,
            release: event::release_event,
        });
        Ok(())
    }

    fn buffer(&self, flags: u64, len_bytes: usize, what: &str) -> Result<Handle> {
        // SAFETY: the context is live, and no host pointer is given.
        let raw = unsafe { memory::create_buffer(self.context.raw, flags, len_bytes, null_mut()) };
        let raw = self.check(&format!("allocate {len_bytes} bytes of {what}"), raw)?;
        Ok(Handle {
            raw,
            release: memory::release_mem_object,
        })
    }
}

impl Driver for OpenCl {
    const API: Api = Api::OpenCl;

    type Function = Mutex<Handle>;
    type Queue = Handle;
    type Buffer = Handle;
    type Pinned = Mapped;

    fn list() -> Result<Vec<DeviceInfo>> {
        Ok(devices()?.iter().map(|(_, info)| info.clone()).collect())
    }

    fn open(index: usize) -> Result<Self> {
        let (device, info) = devices()?[index].clone();
        let raw = context::create_context(&[device.id()], null(), None, null_mut())
            .map_err(|code| failed(&info.name, "create a context", code))?;
        let context = Handle {
            raw,
            release: context::release_context,
        };
        let mapping_queue = create_queue(&context, device)
            .map_err(|code| failed(&info.name, "create a queue", code))?;
        Ok(Self {
            device,
            info,
            mapping_queue: Arc::new(mapping_queue),
            context,
        })
    }

    fn compile(&self, source: &str) -> Result<(Self::Function, usize)> {
        let (id, operation) = (self.device.id(), "compile a kernel");
        let raw = program::create_program_with_source(self.context.raw, &[source]);
        let built = Handle {
            raw: self.check(operation, raw)?,
            release: program::release_program,
        };
        // Without `-w`, some drivers count their warnings on standard error.
        let options = CString::from(match self.info.capabilities.f32_exact_divide_sqrt {
            true => c"-cl-std=CL1.2 -w -cl-fp32-correctly-rounded-divide-sqrt",
            false => c"-cl-std=CL1.2 -w",
        });
        if let Err(code) = program::build_program(built.raw, &[id], &options, None, null_mut()) {
            let log = program::get_program_build_info(built.raw, id, program::CL_PROGRAM_BUILD_LOG);
            let log = excerpt(&log.map(String::from).unwrap_or_default());
            let error = failed(&self.info.name, operation, code);
            return Err(DeviceError::Failed(format!("{error}\n{log}")));
        }
        // A kernel keeps its program alive.
        let raw = self.check(operation, kernel::create_kernel(built.raw, ENTRY))?;
        let function = Handle {
            raw,
            release: kernel::release_kernel,
        };
        let lanes = kernel::get_kernel_work_group_info(raw, id, kernel::CL_KERNEL_WORK_GROUP_SIZE);
        let lanes = usize::from(self.check(operation, lanes)?);
        let widths = self.check(
            operation,
            self.device.max_work_item_sizes().map_err(|e| e.0),
        )?;
        Ok((
            Mutex::new(function),
            widths.first().map_or(lanes, |&width| width.min(lanes)),
        ))
    }

    fn queue(&self) -> Result<Handle> {
        self.check("create a queue", create_queue(&self.context, self.device))
    }

    fn allocate(&self, len_bytes: usize) -> Result<Handle> {
        self.buffer(memory::CL_MEM_READ_WRITE, len_bytes, "device memory")
    }

    fn allocate_pinned(&self, len_words: usize) -> Result<Mapped> {
        let len_bytes = len_words * 8;
        let flags = memory::CL_MEM_READ_WRITE | memory::CL_MEM_ALLOC_HOST_PTR;
        let buffer = self.buffer(flags, len_bytes, "pinned memory")?;
        let (queue, mut start) = (self.mapping_queue.clone(), null_mut());
        let access = memory::CL_MAP_READ | memory::CL_MAP_WRITE;
        // SAFETY: the range is the whole buffer.
        self.queued("map pinned memory", unsafe {
            let (queue, buffer) = (queue.raw, buffer.raw);
            queue::enqueue_map_buffer(
                queue,
                buffer,
                CL_BLOCKING,
                access,
                0,
                len_bytes,
                &mut start,
                0,
                null(),
            )
        })?;
        let start = start.cast::<u64>();
        // SAFETY: the map has completed, and OpenCL aligns a buffer for its widest type.
        unsafe { start.write_bytes(0, len_words) };
        Ok(Mapped {
            words: std::ptr::slice_from_raw_parts_mut(start, len_words),
            buffer,
            queue,
        })
    }

    unsafe fn upload(&self, queue: &Handle, from: &[u8], to: &Handle) -> Result<()> {
        let (len, from) = (from.len(), from.as_ptr().cast());
        // SAFETY: the caller keeps both sides alive and the range in bounds.
        self.queued("copy to the device", unsafe {
            queue::enqueue_write_buffer(queue.raw, to.raw, CL_NON_BLOCKING, 0, len, from, 0, null())
        })
    }

    unsafe fn download(
        &self,
        queue: &Handle,
        from: &Handle,
        at: usize,
        to: &mut [u8],
    ) -> Result<()> {
        let (len, to) = (to.len(), to.as_mut_ptr().cast());
        // SAFETY: the caller keeps both sides alive and the range in bounds.
        self.queued("copy from the device", unsafe {
            queue::enqueue_read_buffer(queue.raw, from.raw, CL_NON_BLOCKING, at, len, to, 0, null())
        })
    }

    unsafe fn launch(
        &self,
        queue: &Handle,
        function: &Self::Function,
        groups: usize,
        lanes: usize,
        buffers: &[&Handle],
    ) -> Result<()> {
        // Arguments belong to the kernel object until the launch is queued.
        let function = lock(function);
        for (index, buffer) in (0..).zip(buffers) {
            let value = (&raw const buffer.raw).cast();
            // SAFETY: the caller says that this parameter is a buffer.
            let set =
                unsafe { kernel::set_kernel_arg(function.raw, index, size_of::<Raw>(), value) };
            self.check("set a kernel's argument", set)?;
        }
        let (queue, all) = (queue.raw, groups * lanes);
        // SAFETY: the sizes have one dimension each, and the caller answers for the kernel.
        self.queued("launch a kernel", unsafe {
            queue::enqueue_nd_range_kernel(queue, function.raw, 1, null(), &all, &lanes, 0, null())
        })
    }

    fn wait(&self, queue: &Handle) -> Result<()> {
        self.check("finish its work", queue::finish(queue.raw))
    }
}

/// Found once, which fixes the numbering. Some drivers also crash if two threads initialise them.
fn devices() -> Result<&'static [(Device, DeviceInfo)]> {
    static DEVICES: OnceLock<Result<Vec<(Device, DeviceInfo)>>> = OnceLock::new();
    DEVICES
        .get_or_init(find_devices)
        .as_deref()
        .map_err(Clone::clone)
}

/// opencl3 takes the first library in `OPENCL_DYLIB_PATH` that loads, and if none does it turns to
/// the system's without a word. This reports that, and a library that is not OpenCL.
fn check_named_library() -> Result<()> {
    let Ok(paths) = std::env::var("OPENCL_DYLIB_PATH") else {
        return Ok(());
    };
    let loads = paths.split(';').map(|path| load_library(path.as_ref()));
    let library = loads
        .reduce(|first, next| first.or(next))
        .expect("a split gives a part");
    // SAFETY: the symbol is only looked up, as an address.
    let found = library.and_then(|library| unsafe { library.get::<Raw>(b"clGetPlatformIDs") });
    found.map(drop).map_err(|error| {
        DeviceError::Unavailable(format!(
            "OPENCL_DYLIB_PATH is {paths}, from which OpenCL cannot be loaded ({error}); correct \
             it, or unset it to use the system's library"
        ))
    })
}

fn find_devices() -> Result<Vec<(Device, DeviceInfo)>> {
    check_named_library()?;
    let platforms = get_platforms().map_err(|error| unavailable(error.0))?;
    let mut devices = Vec::new();
    let mut fault = error_codes::CL_DEVICE_NOT_FOUND;
    // One broken driver must not hide the devices of the others.
    for platform in platforms {
        let ids = platform.get_devices(device::CL_DEVICE_TYPE_ALL);
        for device in ids
            .inspect_err(|e| fault = e.0)
            .into_iter()
            .flatten()
            .map(Device::new)
        {
            match describe(&platform, device) {
                Ok(info) => devices.extend(info.map(|info| (device, info))),
                Err(error) => fault = error.0,
            }
        }
    }
    if devices.is_empty() {
        return Err(unavailable(fault));
    }
    devices.sort_by_key(|(_, info)| info.is_software);
    for (index, (_, info)) in devices.iter_mut().enumerate() {
        info.name = format!("opencl:{index}");
    }
    Ok(devices)
}

/// Describes a device, all but its name, unless it can run no kernel of ours.
fn describe(platform: &Platform, device: Device) -> opencl3::Result<Option<DeviceInfo>> {
    // The embedded profile promises neither 64-bit integers nor rounding to nearest.
    let usable = device.available()?
        && device.compiler_available()?
        && device.endian_little()?
        && device.profile()? == "FULL_PROFILE"
        && compiles_c_1_2(&device.opencl_c_version()?);
    if !usable {
        return Ok(None);
    }
    let extensions = device.extensions()?;
    let has = |name| {
        extensions
            .split_whitespace()
            .any(|extension| extension == name)
    };
    let (model, f32) = (device.name()?.trim().to_owned(), device.single_fp_config()?);
    Ok(Some(DeviceInfo {
        name: String::new(),
        vendor: device.vendor()?.trim().to_owned(),
        driver: format!(
            "{} {}",
            platform.name()?.trim(),
            device.driver_version()?.trim()
        ),
        memory_bytes: device.global_mem_size()?,
        // Oclgrind claims to be every type of device, and Mesa's llvmpipe can pose as a GPU.
        is_software: device.dev_type()? & device::CL_DEVICE_TYPE_CPU != 0
            || model.contains("llvmpipe"),
        capabilities: Capabilities {
            f64: has("cl_khr_fp64"),
            atomics64: has("cl_khr_int64_base_atomics"),
            f32_subnormals: f32 & device::CL_FP_DENORM != 0,
            f32_exact_divide_sqrt: f32 & device::CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0,
            max_buffer_bytes: device.max_mem_alloc_size()?,
        },
        model,
    }))
}

/// Whether a device that reports this version of OpenCL C takes our source. Mesa's Clover, which
/// can be installed beside a better driver for the same card, stops at 1.1.
pub fn compiles_c_1_2(version: &str) -> bool {
    !matches!(version.split_whitespace().nth(2), Some("1.0" | "1.1"))
}

/// Why there are no devices, given the last error in looking for them.
pub fn unavailable(code: i32) -> DeviceError {
    let cause = match code {
        error_codes::DLOPEN_RUNTIME_LOAD_FAILED | error_codes::DLOPEN_FUNCTION_NOT_AVAILABLE => {
            "the OpenCL library is missing or cannot be loaded; install it (Debian and Ubuntu: \
             ocl-icd-libopencl1) and"
                .to_owned()
        }
        error_codes::CL_PLATFORM_NOT_FOUND_KHR => "no OpenCL driver was found; install".to_owned(),
        error_codes::CL_DEVICE_NOT_FOUND => {
            "no device offers OpenCL 1.2 or later; install".to_owned()
        }
        _ => format!(
            "OpenCL failed to list its devices with {} ({code}); reinstall",
            ClError(code)
        ),
    };
    DeviceError::Unavailable(format!(
        "{cause} your card's driver, which `manylane devices` names"
    ))
}
