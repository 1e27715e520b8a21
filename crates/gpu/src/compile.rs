//! Prints and compiles kernels without a device.

use std::path::PathBuf;

use manylane_kernel::{DeviceError, Kernel};

use crate::driver::cuda::{Nvrtc, locate};
use crate::{Api, Capabilities, print};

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

/// Has NVRTC also looked for in these `nvidia` folders of Python's packages. Only the first call counts.
pub fn set_wheel_folders(folders: Vec<PathBuf>) {
    let _ = locate::WHEELS.set(folders);
}
