//! The calls to CUDA's driver, made against [a stand-in](super::fake_cuda) that needs no card.

use std::collections::BTreeMap;
use std::ffi::c_int;

use manylane_kernel::{Device, DeviceError, RunStats, Type, reference};

use super::fake_cuda::{FREE_BYTES, FakeDriverState, LIBRARY, STATE};
use super::loading::assert_unavailable;
use super::{identity, morsel_of};
use crate::driver::cuda::Cuda;
use crate::launch::Gpu;
use crate::testing::test_nvrtc;
use crate::{Accelerator, DiskCache, Uploader};

/// Later than any NVRTC.
const LATEST: c_int = 99_020;

/// Runs `body` on a fresh driver. It must break no rule and leave nothing behind.
fn with_driver<T>(
    version: c_int,
    failing: Option<(&'static str, c_int)>,
    body: impl FnOnce() -> T,
) -> T {
    STATE.set(FakeDriverState::new(version, failing));
    let result = body();
    let state = STATE.take();
    assert_eq!(state.misuses, [""; 0], "with {failing:?}");
    assert_eq!(state.pushed, 0, "a context stayed current with {failing:?}");
    let leaked: Vec<_> = state.live.values().map(|(kind, _)| *kind).collect();
    assert_eq!(leaked, [], "with {failing:?}");
    result
}

/// Takes the second card from listing to results, with morsels that make its buffers grow.
fn copy_columns() -> Result<(), DeviceError> {
    let info = Cuda::list_in(&LIBRARY)?.remove(1);
    let device = Gpu::new(Cuda::open_in(&LIBRARY, 1)?, info, DiskCache::default());
    let is_told = STATE.with_borrow(|state| state.failing.is_none());
    assert!(!is_told || device.limit(None) == FREE_BYTES as u64 / 2);
    let kernel = identity(Type::I32);
    let mut runner = device.compile(&kernel)?.start(&[])?;
    for rows in [3, 5_000, 0, 300] {
        let values: Vec<i32> = (rows..2 * rows).collect();
        let got = runner.run(&morsel_of(&values), &mut RunStats::default())?;
        assert_eq!(got, reference::run(&kernel, &[], &morsel_of(&values)));
    }
    Ok(())
}

#[test]
fn uploads_have_arrived_and_their_memory_is_reused_only_after_a_wait() {
    with_driver(LATEST, None, || {
        assert_unavailable(
            Uploader::open_in(&LIBRARY, 2).map(drop),
            "no device cuda:2",
            "the last is cuda:1",
        );
        let mut uploader = Uploader::open_in(&LIBRARY, 1).unwrap();
        let (mut waits_at_use, mut last) = (BTreeMap::new(), None);
        for round in 0..40 {
            let parts = [vec![round; 3], vec![round + 1; 2 << 20]];
            let (upload, addresses) = uploader.upload(&[&parts[0], &parts[1]]).unwrap();
            for (part, &address) in parts.iter().zip(&addresses) {
                // SAFETY: the stand-in's device memory is the host's, and `upload` keeps it.
                let arrived =
                    unsafe { std::slice::from_raw_parts(address as *const u8, part.len()) };
                assert!(arrived == part);
            }
            let waits = STATE.with_borrow(|state| state.context_waits);
            assert!(waits_at_use.insert(addresses[0], waits) < Some(waits));
            last = Some(upload);
        }
        assert!(waits_at_use.len() < 20);
        drop(uploader);
        let waits = STATE.with_borrow(|state| state.context_waits);
        drop(last);
        assert_eq!(STATE.with_borrow(|state| state.context_waits), waits + 1);
    });
}

#[test]
fn cards_are_described() {
    let cards = with_driver(12_040, None, || Cuda::list_in(&LIBRARY)).unwrap();
    let lines = cards
        .iter()
        .map(|c| format!("{} {} {}, {}", c.name, c.model, c.memory_bytes, c.driver));
    assert_eq!(
        lines.collect::<Vec<_>>(),
        [
            "cuda:0 Card A 1073741824, CUDA 12.4, sm_86",
            "cuda:1 Card B 1073741824, CUDA 12.4, sm_86"
        ]
    );
}

#[test]
fn a_driver_that_does_not_start_gets_a_remedy() {
    let list = |status| with_driver(LATEST, Some(("cuInit", status)), || Cuda::list_in(&LIBRARY));
    assert_unavailable(list(100), "found no card", "CUDA_VISIBLE_DEVICES");
    assert_unavailable(
        list(12_345),
        "unknown error (CUDA error 12345)",
        "nvidia-smi",
    );
}

#[test]
fn a_run_follows_the_rules_of_the_api() {
    if test_nvrtc() {
        assert_eq!(with_driver(LATEST, None, copy_columns), Ok(()));
    }
}

#[test]
fn a_driver_older_than_nvrtc_gets_a_remedy() {
    if test_nvrtc() {
        assert_unavailable(
            with_driver(10_020, None, copy_columns),
            "too new",
            "update the driver",
        );
    }
}

#[test]
fn a_failed_call_names_its_operation_and_leaks_nothing() {
    if !test_nvrtc() {
        return;
    }
    for (function, operation) in [
        ("cuDevicePrimaryCtxRetain", "create a context"),
        ("cuCtxPushCurrent_v2", "load a kernel"),
        ("cuModuleLoadData", "load a kernel"),
        ("cuModuleGetFunction", "load a kernel"),
        ("cuStreamCreate", "create a stream"),
        ("cuMemAlloc_v2", "bytes of device memory"),
        ("cuMemHostAlloc", "bytes of pinned memory"),
        ("cuMemcpyHtoDAsync_v2", "copy to the device"),
        ("cuLaunchKernel", "launch a kernel"),
        ("cuMemcpyDtoHAsync_v2", "copy from the device"),
        ("cuEventCreate", "create an event"),
        ("cuEventSynchronize", "finish its work"),
    ] {
        let result = with_driver(LATEST, Some((function, 2)), copy_columns);
        let Err(DeviceError::Failed(message)) = result else {
            panic!("a failure of {function} gave {result:?}");
        };
        assert!(message.starts_with("cuda:1 failed to "), "{message}");
        assert!(
            message.ends_with(&format!("{operation}: out of memory (CUDA error 2)")),
            "{message}"
        );
    }
}
