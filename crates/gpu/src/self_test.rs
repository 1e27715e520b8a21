//! Checks a device against the reference before its first use, and records a pass in the disk cache.

use manylane_kernel::DeviceError;
use manylane_kernel::ordered::Primitives;
use manylane_kernel::suite::{CaseError, PrimitiveCase, VectorCase, quick_cases};
use manylane_kernel::vector::Vectors;

use crate::{Accelerator, Store};

/// More than a work-group has lanes.
const QUICK_ROWS: usize = 300;

/// More than a lane has rows or columns, and than a step has numbers.
const QUICK_SHAPE: [usize; 3] = [19, 16, 21];

/// Refuses a device whose kernels give wrong results.
pub(crate) fn guard(gpu: &dyn Accelerator, store: &Store) -> Result<(), DeviceError> {
    let verdicts = || {
        let cases = quick_cases().into_iter();
        cases.map(|case| (case.check(gpu), case.name))
    };
    vouch(gpu, store, "self-test", verdicts).inspect(|()| gpu.release())
}

/// The same for its `primitives`, which few queries need.
pub(crate) fn guard_primitives(
    gpu: &dyn Accelerator,
    primitives: &dyn Primitives,
    store: &Store,
) -> Result<(), DeviceError> {
    let verdicts =
        || PrimitiveCase::all().map(|case| (case.check(primitives, &[QUICK_ROWS]), case.name()));
    vouch(gpu, store, "self-test of the primitives", verdicts)
}

/// The same for its `vectors`.
pub(crate) fn guard_vectors(
    gpu: &dyn Accelerator,
    vectors: &dyn Vectors,
    store: &Store,
) -> Result<(), DeviceError> {
    let verdicts =
        || VectorCase::all().map(|case| (case.check(vectors, &[QUICK_SHAPE]), case.name()));
    vouch(gpu, store, "self-test of the vectors", verdicts)
}

/// A device that passes is not checked again until it, its driver or manylane changes.
fn vouch<I: Iterator<Item = (Result<(), CaseError>, String)>>(
    gpu: &dyn Accelerator,
    store: &Store,
    test: &str,
    verdicts: impl FnOnce() -> I,
) -> Result<(), DeviceError> {
    let (info, version) = (gpu.info(), env!("CARGO_PKG_VERSION"));
    let has = format!("{:?}", info.capabilities);
    let key = [test, gpu.identity(), &has, version];
    if store.get(&key).is_some() {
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
    store.put(&key, b"passed");
    Ok(())
}
