//! A stand-in for NVIDIA's driver, which holds its caller to the API's documented rules: `cuInit`
//! first, a current context, live handles of the right kind, ranges in bounds, and no copy done
//! before its stream is waited for.
//!
//! It runs no code: a launch does what the kernel that emits its one `I32` column would do. Each
//! thread has a driver of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUmodule, CUstream,
};

use crate::driver::cuda::library::{CudaLibrary, ErrorText, Functions};

const CONTEXT: usize = 0xc0;
/// What another process has left of each card.
pub const FREE_BYTES: usize = 200 << 20;
const INVALID_VALUE: c_int = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HandleKind {
    Module,
    Stream,
    Event,
    Device,
    Pinned,
}

#[derive(Default)]
pub struct FakeDriverState {
    /// What `cuDriverGetVersion` gives.
    version: c_int,
    /// A function that fails, and its status.
    pub failing: Option<(&'static str, c_int)>,
    /// The calls that broke a rule.
    pub misuses: Vec<&'static str>,
    /// The number of contexts on the stack.
    pub pushed: usize,
    /// What has not been released. Each handle is the address of its words.
    pub live: BTreeMap<usize, (HandleKind, Vec<u64>)>,
    pub context_waits: usize,
    initialised: bool,
    /// Copies that have not been waited for: from, to and bytes.
    pending: Vec<(*const u8, *mut u8, usize)>,
    /// How many of them came before the event.
    recorded: usize,
}

thread_local! {
    pub static STATE: RefCell<FakeDriverState> = RefCell::default();
}

fn rule(holds: bool) -> Option<()> {
    holds.then_some(())
}

impl FakeDriverState {
    pub fn new(version: c_int, failing: Option<(&'static str, c_int)>) -> Self {
        Self {
            version,
            failing,
            ..Self::default()
        }
    }

    fn create(&mut self, kind: HandleKind, len_bytes: usize) -> Option<*mut c_void> {
        rule(self.pushed > 0 && len_bytes > 0)?;
        let mut words = vec![u64::MAX; len_bytes.div_ceil(8)];
        let start = words.as_mut_ptr();
        self.live.insert(start.expose_provenance(), (kind, words));
        Some(start.cast())
    }

    fn release(&mut self, kind: HandleKind, handle: usize) -> Option<()> {
        rule(self.pushed > 0 && self.pending.is_empty() && self.live.remove(&handle)?.0 == kind)
    }

    /// Checks that a range lies in something live of this kind.
    fn holds(&self, kind: HandleKind, at: usize, len_bytes: usize) -> Option<()> {
        let (start, (found, words)) = self.live.range(..=at).next_back()?;
        rule(self.pushed > 0 && *found == kind && at + len_bytes <= start + 8 * words.len())
    }

    fn copy(
        &mut self,
        stream: CUstream,
        from: (HandleKind, usize),
        to: (HandleKind, usize),
        len: usize,
    ) -> Option<()> {
        self.holds(HandleKind::Stream, stream.addr(), 1)?;
        self.holds(from.0, from.1, len)?;
        self.holds(to.0, to.1, len)?;
        self.pending
            .push((from.1 as *const u8, to.1 as *mut u8, len));
        Some(())
    }
}

/// Defines the driver's functions and [`LIBRARY`]. A body returns `None` if a rule was broken.
macro_rules! driver {
    ($state:ident; $($name:ident($($parameter:ident: $ty:ty),*) $body:block)*) => {
        pub static LIBRARY: CudaLibrary = CudaLibrary {
            call: Functions { $($name),* },
            errors: ErrorText { cuGetErrorString: error_text },
        };
        $(
            #[allow(non_snake_case, unused_unsafe)]
            unsafe extern "C" fn $name($($parameter: $ty),*) -> c_int {
                // SAFETY: the caller passes what NVIDIA's function of this name takes.
                call(stringify!($name), |$state| unsafe {
                    let _ = &$state;
                    $body;
                    Some(())
                })
            }
        )*
    };
}

fn call(name: &'static str, body: impl FnOnce(&mut FakeDriverState) -> Option<()>) -> c_int {
    STATE.with_borrow_mut(|state| {
        if let Some((_, status)) = state.failing.filter(|(failing, _)| *failing == name) {
            // A lost device abandons its work.
            state.pending.clear();
            return status;
        }
        let may_run = state.initialised || matches!(name, "cuInit" | "cuDriverGetVersion");
        if may_run && body(state).is_some() {
            return 0;
        }
        state.misuses.push(name);
        INVALID_VALUE
    })
}

/// Like the real one, it knows only some statuses.
unsafe extern "C" fn error_text(status: c_int, text: *mut *const c_char) -> c_int {
    let known = status == 2;
    // SAFETY: the caller passes a valid pointer.
    unsafe {
        *text = if known {
            c"out of memory".as_ptr()
        } else {
            std::ptr::null()
        }
    };
    c_int::from(!known)
}

driver! {
    state;
    cuInit(flags: c_uint) { rule(flags == 0)?; state.initialised = true }
    cuDriverGetVersion(version: *mut c_int) { *version = state.version }
    cuDeviceGetCount(count: *mut c_int) { *count = 2 }
    // Handles differ from indices, so that one cannot stand in for the other.
    cuDeviceGet(device: *mut CUdevice, index: c_int) { rule(index < 2)?; *device = 10 + index }
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice) {
        rule(len >= 7 && device >= 10)?;
        name.copy_from([c"Card A", c"Card B"][device as usize - 10].as_ptr(), 7)
    }
    cuDeviceGetAttribute(value: *mut c_int, which: CUdevice_attribute, device: CUdevice) {
        rule(device >= 10)?;
        *value = match which {
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => 8,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => 6,
            _ => return None,
        }
    }
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice) {
        rule(device >= 10)?;
        *bytes = 1 << 30
    }
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) {
        rule(device >= 10)?;
        *context = std::ptr::without_provenance_mut(CONTEXT)
    }
    cuCtxPushCurrent_v2(context: CUcontext) { rule(context.addr() == CONTEXT)?; state.pushed += 1 }
    cuCtxPopCurrent_v2(_context: *mut CUcontext) { state.pushed = state.pushed.checked_sub(1)? }
    cuCtxSynchronize() { rule(state.pushed > 0)?; state.context_waits += 1 }
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void) {
        rule(image.cast::<[u8; 4]>().read() == *b"\x7fELF")?;
        *module = state.create(HandleKind::Module, 1)?.cast()
    }
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) {
        state.holds(HandleKind::Module, module.addr(), 1)?;
        rule(CStr::from_ptr(name) == c"run")?;
        *function = module.cast()
    }
    cuModuleUnload(module: CUmodule) { state.release(HandleKind::Module, module.addr())? }
    cuStreamCreate(stream: *mut CUstream, flags: c_uint) {
        rule(flags <= 1)?;
        *stream = state.create(HandleKind::Stream, 1)?.cast()
    }
    cuStreamSynchronize(stream: CUstream) {
        state.holds(HandleKind::Stream, stream.addr(), 1)?;
        state.pending.drain(..).for_each(|(from, to, len)| to.copy_from(from, len))
    }
    cuStreamDestroy_v2(stream: CUstream) { state.release(HandleKind::Stream, stream.addr())? }
    cuEventCreate(event: *mut CUevent, flags: c_uint) {
        rule(flags == 3)?;
        *event = state.create(HandleKind::Event, 1)?.cast()
    }
    cuEventRecord(event: CUevent, stream: CUstream) {
        state.holds(HandleKind::Event, event.addr(), 1)?;
        state.holds(HandleKind::Stream, stream.addr(), 1)?;
        state.recorded = state.pending.len()
    }
    cuEventSynchronize(event: CUevent) {
        state.holds(HandleKind::Event, event.addr(), 1)?;
        let recorded = std::mem::take(&mut state.recorded);
        state.pending.drain(..recorded).for_each(|(from, to, len)| to.copy_from(from, len))
    }
    cuEventDestroy_v2(event: CUevent) { state.release(HandleKind::Event, event.addr())? }
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        rule(state.pushed > 0)?;
        (*free, *total) = (FREE_BYTES, 1 << 30)
    }
    cuMemAlloc_v2(start: *mut CUdeviceptr, len: usize) {
        *start = state.create(HandleKind::Device, len)?.addr() as CUdeviceptr
    }
    cuMemFree_v2(start: CUdeviceptr) { state.release(HandleKind::Device, start as usize)? }
    cuMemHostAlloc(start: *mut *mut c_void, len: usize, _flags: c_uint) {
        *start = state.create(HandleKind::Pinned, len)?
    }
    cuMemFreeHost(start: *mut c_void) { state.release(HandleKind::Pinned, start.addr())? }
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, len: usize, stream: CUstream) {
        state.copy(stream, (HandleKind::Pinned, from.addr()), (HandleKind::Device, to as usize), len)?
    }
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, len: usize, stream: CUstream) {
        state.copy(stream, (HandleKind::Device, from as usize), (HandleKind::Pinned, to.addr()), len)?
    }
    cuLaunchKernel(
        function: CUfunction, groups: c_uint, groups_y: c_uint, groups_z: c_uint,
        lanes: c_uint, lanes_y: c_uint, lanes_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    ) {
        state.holds(HandleKind::Module, function.addr(), 1)?;
        rule([groups_y, groups_z, lanes_y, lanes_z] == [1; 4] && lanes == 256)?;
        rule(shared_bytes == 0 && extra.is_null())?;
        // A stream runs in order.
        state.pending.drain(..).for_each(|(from, to, len)| to.copy_from(from, len));
        let parameters = parameters.cast::<[*const CUdeviceptr; 5]>().read();
        let [control, _, to, _, from] = parameters.map(|parameter| *parameter as usize);
        state.holds(HandleKind::Device, control, 24)?;
        let [_, rows, group_rows] = (control as *const [u64; 3]).read();
        rule(u64::from(groups) == rows.div_ceil(group_rows))?;
        state.copy(stream, (HandleKind::Device, from), (HandleKind::Device, to), 4 * rows as usize)?
    }
}
