//! OpenCL 1.2, through whichever drivers the system's loader knows.
//!
//! This uses opencl3's plain functions, because its owning types panic when a release fails, as
//! it may on a lost device.

pub mod listing;

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use manylane_kernel::DeviceError;
use opencl3::context::context;
use opencl3::device::{self, Device};
use opencl3::error_codes::ClError;
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING};
use opencl3::{command_queue as queue, event, kernel, memory, program};

use super::{Driver, Pinned, Result, SaveImage, excerpt};
use crate::print::ENTRY;
use crate::sync::lock;
use crate::{Api, DeviceInfo};
use listing::devices;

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
    pub fn list() -> Result<Vec<DeviceInfo>> {
        Ok(devices()?.iter().map(|(_, info)| info.clone()).collect())
    }

    pub fn open(index: usize) -> Result<Self> {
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

    /// Without `-w`, some drivers count their warnings on standard error.
    fn options(&self) -> &'static CStr {
        match self.info.capabilities.f32_exact_divide_sqrt {
            true => c"-cl-std=CL1.2 -w -cl-fp32-correctly-rounded-divide-sqrt",
            false => c"-cl-std=CL1.2 -w",
        }
    }

    /// Builds a new program, and gives its entry point with the most lanes that it may have.
    fn build(
        &self,
        raw: Status<Raw>,
        save: Option<SaveImage<'_>>,
    ) -> Result<(Mutex<Handle>, usize)> {
        let (id, operation) = (self.device.id(), "compile a kernel");
        let built = Handle {
            raw: self.check(operation, raw)?,
            release: program::release_program,
        };
        let options = self.options();
        if let Err(code) = program::build_program(built.raw, &[id], options, None, null_mut()) {
            let log = program::get_program_build_info(built.raw, id, program::CL_PROGRAM_BUILD_LOG);
            let log = excerpt(&log.map(String::from).unwrap_or_default());
            let error = failed(&self.info.name, operation, code);
            return Err(DeviceError::Failed(format!("{error}\n{log}")));
        }
        if let Some(save) = save
            && let Ok(images) = program::get_program_info(built.raw, program::CL_PROGRAM_BINARIES)
            && let [image] = &Vec::<Vec<u8>>::from(images)[..]
            && !image.is_empty()
        {
            save(image);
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

    /// # Safety
    /// The range lies in `buffer`.
    unsafe fn map_for(
        &self,
        access: u64,
        queue: &Handle,
        buffer: &Handle,
        bytes: Range<usize>,
    ) -> Result<*mut u64> {
        let (queue, buffer, at, len) = (queue.raw, buffer.raw, bytes.start, bytes.len());
        let mut start = null_mut();
        // SAFETY: the caller answers for the range.
        self.queued("map memory", unsafe {
            queue::enqueue_map_buffer(
                queue,
                buffer,
                CL_BLOCKING,
                access,
                at,
                len,
                &mut start,
                0,
                null(),
            )
        })?;
        Ok(start.cast())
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

    fn identity(&self) -> String {
        let version = self.device.version().unwrap_or_default();
        format!("{version} {:?}", self.options())
    }

    /// Only AMD's driver tells, in kilobytes.
    fn free_bytes(&self) -> Option<u64> {
        let extensions = self.device.extensions().ok()?;
        if !extensions.contains("cl_amd_device_attribute_query") {
            return None;
        }
        let which = device::CL_DEVICE_GLOBAL_FREE_MEMORY_AMD;
        let sizes = self.device.get_data(which).ok()?;
        Some(1024 * usize::from_ne_bytes(*sizes.first_chunk()?) as u64)
    }

    fn compile(
        &self,
        source: &str,
        save: Option<SaveImage<'_>>,
    ) -> Result<(Self::Function, usize)> {
        self.build(
            program::create_program_with_source(self.context.raw, &[source]),
            save,
        )
    }

    fn load(&self, image: &[u8]) -> Result<(Self::Function, usize)> {
        let (context, devices) = (self.context.raw, [self.device.id()]);
        // SAFETY: the context was made for this device.
        self.build(
            unsafe { program::create_program_with_binary(context, &devices, &[image]) },
            None,
        )
    }

    fn queue(&self) -> Result<Handle> {
        self.check("create a queue", create_queue(&self.context, self.device))
    }

    fn allocate(&self, len_bytes: usize) -> Result<Handle> {
        self.buffer(memory::CL_MEM_READ_WRITE, len_bytes, "device memory")
    }

    fn allocate_pinned(&self, len_words: usize) -> Result<Mapped> {
        let (buffer, queue) = (
            self.allocate_shared(8 * len_words)?,
            self.mapping_queue.clone(),
        );
        let access = memory::CL_MAP_READ | memory::CL_MAP_WRITE;
        // SAFETY: the range is the whole buffer.
        let start = unsafe { self.map_for(access, &queue, &buffer, 0..8 * len_words) }?;
        // SAFETY: the map has completed, and OpenCL aligns a buffer for its widest type.
        unsafe { start.write_bytes(0, len_words) };
        Ok(Mapped {
            words: std::ptr::slice_from_raw_parts_mut(start, len_words),
            buffer,
            queue,
        })
    }

    fn allocate_shared(&self, len_bytes: usize) -> Result<Handle> {
        let flags = memory::CL_MEM_READ_WRITE | memory::CL_MEM_ALLOC_HOST_PTR;
        self.buffer(flags, len_bytes, "pinned memory")
    }

    unsafe fn map(
        &self,
        queue: &Handle,
        buffer: &Handle,
        bytes: Range<usize>,
        writes: bool,
    ) -> Result<*mut u64> {
        let access = match writes {
            true => memory::CL_MAP_WRITE_INVALIDATE_REGION,
            false => memory::CL_MAP_READ,
        };
        // SAFETY: the caller answers for the range.
        unsafe { self.map_for(access, queue, buffer, bytes) }
    }

    unsafe fn unmap(&self, queue: &Handle, buffer: &Handle, words: *mut u64) -> Result<()> {
        // SAFETY: the caller says that this is the buffer's mapping.
        self.queued("unmap memory", unsafe {
            queue::enqueue_unmap_mem_object(queue.raw, buffer.raw, words.cast(), 0, null())
        })
    }

    unsafe fn upload(&self, queue: &Handle, from: &[u8], to: &Handle, at: usize) -> Result<()> {
        let (len, from) = (from.len(), from.as_ptr().cast());
        // SAFETY: the caller keeps both sides alive and the range in bounds.
        self.queued("copy to the device", unsafe {
            queue::enqueue_write_buffer(
                queue.raw,
                to.raw,
                CL_NON_BLOCKING,
                at,
                len,
                from,
                0,
                null(),
            )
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
        // PoCL aborts the process if a launch overlaps a narrower one of the same source, in any context:
        // it then releases the wrong entry of its cache of loaded kernels.
        static SOFTWARE_LAUNCH: Mutex<()> = Mutex::new(());
        let alone = self.info.is_software.then(|| lock(&SOFTWARE_LAUNCH));
        // Arguments belong to the kernel object until the launch is queued.
        let function = lock(function);
        for (index, buffer) in (0..).zip(buffers) {
            let value = (&raw const buffer.raw).cast();
            // SAFETY: the caller says that this parameter is a buffer.
            let set =
                unsafe { kernel::set_kernel_arg(function.raw, index, size_of::<Raw>(), value) };
            self.check("set a kernel's argument", set)?;
        }
        let (raw, all) = (queue.raw, groups * lanes);
        // SAFETY: the sizes have one dimension each, and the caller answers for the kernel.
        self.queued("launch a kernel", unsafe {
            queue::enqueue_nd_range_kernel(raw, function.raw, 1, null(), &all, &lanes, 0, null())
        })?;
        match alone {
            Some(_) => self.wait(queue),
            None => Ok(()),
        }
    }

    fn wait(&self, queue: &Handle) -> Result<()> {
        self.check("finish its work", queue::finish(queue.raw))
    }
}
