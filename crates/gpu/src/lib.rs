//! Runs manylane kernels on GPUs, through CUDA or OpenCL.
//!
//! Building needs no toolkit: each API's library is loaded when [`list`] or [`open`] first asks
//! for it.
//!
//! ```
//! use manylane_gpu::Api;
//!
//! for api in Api::ALL {
//!     match manylane_gpu::list(api) {
//!         Ok(devices) => devices.iter().for_each(|d| println!("{}: {}", d.name, d.model)),
//!         Err(reason) => println!("{}: {reason}", api.name()),
//!     }
//! }
//! ```
//!
//! A process must not exit while another thread is in a call to this crate: exiting destroys the
//! static data of a driver's compiler, which then crashes. If a device opens or compiles in the
//! background, join that thread first, or flush the output and end with `_exit`.
//!
//! | Module | Job |
//! |---|---|
//! | `layout` | Where a kernel's arguments, columns and results lie in its four buffers |
//! | `print` | Prints a kernel as C, after a short prelude for the API |
//! | `launch` | Packs morsels, launches and gathers results, in the same way for every API |
//! | `driver` | Lists, compiles, allocates, copies, launches and waits, once for each API |

mod driver;
mod info;
mod launch;
mod layout;
mod print;
#[doc(hidden)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use manylane_kernel::{Device, DeviceError, Kernel};

use driver::cuda::{Cuda, Nvrtc};
use driver::{Driver, opencl::OpenCl};
pub use info::{Api, Capabilities, DRIVER_ADVICE, DeviceInfo};
use launch::Gpu;

/// The devices that `api` offers, real GPUs first. If there are none, the error says why.
///
/// To test how a lesser device behaves, name the [`Capabilities`] to hide in the environment
/// variable `MANYLANE_GPU_WITHOUT`, with commas between: `f64`, `atomics64`, `f32_subnormals`,
/// `f32_exact_divide_sqrt`.
pub fn list(api: Api) -> Result<Vec<DeviceInfo>, DeviceError> {
    let mut devices = match api {
        Api::Cuda => Cuda::list(),
        Api::OpenCl => OpenCl::list(),
    }?;
    let hidden = std::env::var("MANYLANE_GPU_WITHOUT").unwrap_or_default();
    for device in &mut devices {
        device.capabilities = device.capabilities.without(&hidden)?;
    }
    Ok(devices)
}

/// The device at `index` in [`list`]. It is opened once in a process and then shared.
pub fn open(api: Api, index: usize) -> Result<Arc<dyn Device>, DeviceError> {
    type Slot = Arc<Mutex<Option<Arc<dyn Device>>>>;
    static OPENED: Mutex<BTreeMap<(Api, usize), Slot>> = Mutex::new(BTreeMap::new());

    let devices = list(api)?;
    let Some(info) = devices.get(index).cloned() else {
        let known: Vec<_> = devices
            .iter()
            .map(|d| format!("{} ({})", d.name, d.model))
            .collect();
        let (api, known) = (api.name(), known.join(", "));
        let message = format!("there is no device {api}:{index}; choose from {known}");
        return Err(DeviceError::Unavailable(message));
    };
    // Opening can take seconds, so each device has a lock of its own.
    let slot = lock(&OPENED).entry((api, index)).or_default().clone();
    fill(&slot, || {
        Ok(match api {
            Api::Cuda => Arc::new(Gpu::new(Cuda::open(index)?, info)) as Arc<dyn Device>,
            Api::OpenCl => Arc::new(Gpu::new(OpenCl::open(index)?, info)),
        })
    })
}

/// The C source of `kernel`, as a device with every capability gets it. This loads no driver.
pub fn source(kernel: &Kernel, api: Api) -> String {
    print::kernel(kernel, api, Capabilities::ALL)
}

/// Compiles `kernel` for CUDA's architecture `sm`, such as 90. This needs NVRTC, but no card.
///
/// The result is a cubin, or PTX if `sm` is newer than NVRTC.
pub fn compile_for_cuda(kernel: &Kernel, sm: u32) -> Result<Vec<u8>, DeviceError> {
    Nvrtc::get()?.compile(&source(kernel, Api::Cuda), sm)
}

/// The version of NVRTC, CUDA's compiler, and where it was found. The error says how to get it.
pub fn nvrtc_status() -> Result<String, DeviceError> {
    Ok(Nvrtc::get()?.to_string())
}

/// No lock in this crate guards a value that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The value in `slot`, which one thread makes while the others wait. A failure is not kept.
fn fill<T: Clone>(
    slot: &Mutex<Option<T>>,
    make: impl FnOnce() -> Result<T, DeviceError>,
) -> Result<T, DeviceError> {
    let mut slot = lock(slot);
    match &*slot {
        Some(value) => Ok(value.clone()),
        None => Ok(slot.insert(make()?).clone()),
    }
}
