//! Checks a device against the reference before its first use, and records a pass in the disk cache.

use manylane_kernel::DeviceError;
use manylane_kernel::ordered::Primitives;
use manylane_kernel::suite::{CaseError, PrimitiveCase, VectorCase, quick_cases};
use manylane_kernel::vector::Vectors;

use crate::{Accelerator, DiskCache};

/// More than a work-group has lanes.
const QUICK_ROWS: usize = 300;

/// More than a lane has rows or columns, and than a step has numbers.
const QUICK_SHAPE: [usize; 3] = [19, 16, 21];

/// Refuses a device whose kernels give wrong results.
pub(crate) fn check_kernels(
    gpu: &dyn Accelerator,
    disk_cache: &DiskCache,
) -> Result<(), DeviceError> {
    let verdicts = || {
        let cases = quick_cases().into_iter();
        cases.map(|case| (case.check(gpu), case.name))
    };
    check_once(gpu, disk_cache, "self-test", verdicts).inspect(|()| gpu.release())
}

/// The same for its `primitives`, which few queries need.
pub(crate) fn check_primitives(
    gpu: &dyn Accelerator,
    primitives: &dyn Primitives,
    disk_cache: &DiskCache,
) -> Result<(), DeviceError> {
    let verdicts =
        || PrimitiveCase::all().map(|case| (case.check(primitives, &[QUICK_ROWS]), case.name()));
    check_once(gpu, disk_cache, "self-test of the primitives", verdicts)
}

/// The same for its `vectors`.
pub(crate) fn check_vectors(
    gpu: &dyn Accelerator,
    vectors: &dyn Vectors,
    disk_cache: &DiskCache,
) -> Result<(), DeviceError> {
    let verdicts =
        || VectorCase::all().map(|case| (case.check(vectors, &[QUICK_SHAPE]), case.name()));
    check_once(gpu, disk_cache, "self-test of the vectors", verdicts)
}

/// A device that passes is not checked again until it, its driver or manylane changes.
fn check_once<I: Iterator<Item = (Result<(), CaseError>, String)>>(
    gpu: &dyn Accelerator,
    disk_cache: &DiskCache,
    test: &str,
    verdicts: impl FnOnce() -> I,
) -> Result<(), DeviceError> {
    let (info, version) = (gpu.info(), env!("CARGO_PKG_VERSION"));
    let has = format!("{:?}", info.capabilities);
    let key = [test, gpu.identity(), &has, version];
    if disk_cache.get(&key).is_some() {
        return Ok(());
    }
    for (verdict, name) in verdicts() {
        match verdict {
            Ok(()) | Err(CaseError::Device(DeviceError::Declined(_))) => {}
            Err(CaseError::Device(error)) => return Err(error),
            Err(wrong) => {
                return Err(DeviceError::Unavailable(format!(
                    "{} ({}) failed its self-test on {name}, with a {wrong}; update its driver, and see \
                     `manylane selftest`",
                    info.name, info.model
                )));
            }
        }
    }
    disk_cache.put(&key, b"passed");
    Ok(())
}
