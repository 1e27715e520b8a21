//! Lists and opens devices.

use std::collections::BTreeMap;
use std::fs::DirEntry;
use std::path::Path;
use std::sync::{Arc, Mutex};

use manylane_kernel::DeviceError;

use crate::driver::check_not_forked;
use crate::driver::cuda::Cuda;
use crate::driver::opencl::OpenCl;
use crate::launch::Gpu;
use crate::sync::{get_or_try_init, lock};
use crate::{Accelerator, Api, Capabilities, DeviceInfo, DiskCache, self_test, test_profile};

/// The devices that `api` offers, real GPUs first. If there are none, the error says why.
///
/// To test how a lesser device behaves, name the [`Capabilities`] to hide in the environment
/// variable `MANYLANE_GPU_WITHOUT`, with commas between: `f64`, `atomics64`, `f32_subnormals`,
/// `f32_exact_divide_sqrt`. Only a debug build reads it.
pub fn list(api: Api) -> Result<Vec<DeviceInfo>, DeviceError> {
    check_not_forked()?;
    let mut devices = match api {
        Api::Cuda => Cuda::list(),
        Api::OpenCl => OpenCl::list(),
    }?;
    let profile = test_profile()?;
    for device in &mut devices {
        #[cfg(any(test, debug_assertions))]
        if let Ok(hidden) = std::env::var("MANYLANE_GPU_WITHOUT") {
            device.capabilities = device.capabilities.without(&hidden)?;
        }
        if let Some(profile) = profile.filter(|_| device.is_software) {
            device.capabilities.shares_memory = profile.shares_memory;
        }
    }
    Ok(devices)
}

/// Whether this machine may have a GPU, as far as can be told without loading a driver. On Linux, every
/// driver reaches its card through one of a few device files.
pub fn may_be_present() -> bool {
    let is_render_node = |file: DirEntry| file.file_name().to_string_lossy().starts_with("renderD");
    let files = ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/mali0"];
    !cfg!(target_os = "linux")
        || files.iter().any(|file| Path::new(file).exists())
        // NVIDIA's files may be made only when its driver is first used.
        || Path::new("/proc/driver/nvidia/gpus").exists()
        || std::fs::read_dir("/dev/dri").is_ok_and(|files| files.flatten().any(is_render_node))
}

/// The device at `index` in [`list`]. It is opened once in a process and then shared. A device or driver
/// that is new to the [cache](DiskCache::usual) must first pass a quick self-test.
pub fn open(api: Api, index: usize) -> Result<Arc<dyn Accelerator>, DeviceError> {
    type Slot = Arc<Mutex<Option<Result<Arc<dyn Accelerator>, DeviceError>>>>;
    static OPENED: Mutex<BTreeMap<(Api, usize), Slot>> = Mutex::new(BTreeMap::new());

    check_not_forked()?;
    // Opening can take seconds, so each device has a lock of its own.
    let slot = lock(&OPENED).entry((api, index)).or_default().clone();
    get_or_try_init(&slot, || {
        let disk_cache = DiskCache::usual();
        let gpu = open_without_self_test(api, index, &disk_cache, |_| {})?;
        // Wrong results are remembered, and a failed call is tried again.
        match self_test::check_kernels(&*gpu, &disk_cache) {
            Err(error @ DeviceError::Failed(_)) => Err(error),
            verdict => Ok(verdict.map(|()| gpu)),
        }
    })?
}

/// The device at `index` in [`list`], opened afresh and with no self-test. It has the capabilities that
/// `adjust` leaves it.
pub fn open_without_self_test(
    api: Api,
    index: usize,
    disk_cache: &DiskCache,
    adjust: impl FnOnce(&mut Capabilities),
) -> Result<Arc<dyn Accelerator>, DeviceError> {
    let devices = list(api)?;
    let Some(mut info) = devices.get(index).cloned() else {
        let known: Vec<_> = devices
            .iter()
            .map(|d| format!("{} ({})", d.name, d.model))
            .collect();
        let (api, known) = (api.name(), known.join(", "));
        let message = format!("there is no device {api}:{index}; choose from {known}");
        return Err(DeviceError::Unavailable(message));
    };
    adjust(&mut info.capabilities);
    Ok(match api {
        Api::Cuda => Arc::new(Gpu::open(|| Cuda::open(index), info, disk_cache.clone())?),
        Api::OpenCl => Arc::new(Gpu::open(|| OpenCl::open(index), info, disk_cache.clone())?),
    })
}
