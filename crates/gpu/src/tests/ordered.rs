//! The primitives of sorts and windows, on every device.

use manylane_kernel::ordered::Combine;
use manylane_kernel::suite::{PRIMITIVE_ROWS, PrimitiveCase};
use manylane_kernel::{DeviceError, RunStats};

use crate::driver::cuda::Nvrtc;
use crate::testing::{oclgrind_log, test_devices, test_nvrtc};
use crate::{Accelerator, Api, DiskCache, open, open_without_self_test, print};

fn check_all(device: &dyn Accelerator, limit_bytes: u64, lengths: &[usize]) {
    let primitives = device.primitives(limit_bytes).unwrap();
    for case in PrimitiveCase::all() {
        let verdict = case.check(&*primitives, lengths);
        assert_eq!(verdict, Ok(()), "{} on {}", case.name(), device.name());
    }
}

#[test]
fn each_gives_the_references_result() {
    for device in test_devices() {
        check_all(&*device, 1 << 30, &PRIMITIVE_ROWS);
        check_all(&*device, 1 << 30, &[150_000]);
    }
}

#[test]
fn input_larger_than_the_device_goes_in_pieces() {
    for shares_memory in [false, true] {
        for _ in test_devices().iter().filter(|d| d.name() == "opencl:0") {
            let disk_cache = DiskCache::usual();
            let device = open_without_self_test(Api::OpenCl, 0, &disk_cache, |has| {
                has.shares_memory = shares_memory;
            });
            let (device, limit_bytes) = (device.unwrap(), 128 << 10);
            check_all(&*device, limit_bytes, &[5000]);
            assert!(device.memory_usage().peak_bytes <= limit_bytes);
            let refusal = device
                .primitives(limit_bytes / 2)
                .err()
                .unwrap()
                .to_string();
            assert!(refusal.contains("at least 128KB"), "{refusal}");
        }
    }
}

#[test]
fn a_device_without_f64_declines_only_floats() {
    for _ in test_devices().iter().filter(|d| d.name() == "opencl:0") {
        let device =
            open_without_self_test(Api::OpenCl, 0, &DiskCache::usual(), |has| has.f64 = false);
        let primitives = device.unwrap().primitives(1 << 30).unwrap();
        let scan =
            |combine| primitives.scan(combine, &[1, 2], &[true, false], &mut RunStats::default());
        assert_eq!(scan(Combine::AddInt), Ok(vec![1, 3]));
        assert!(matches!(
            scan(Combine::AddFloat),
            Err(DeviceError::Declined(_))
        ));
    }
}

#[test]
fn they_compile_for_sm_90() {
    let sources = [print::sorter(Api::Cuda), print::scanner(Api::Cuda, true)];
    for source in sources.iter().filter(|_| test_nvrtc()) {
        let cubin = Nvrtc::get().unwrap().compile(source, 90).unwrap();
        assert!(cubin.starts_with(b"\x7fELF"));
    }
}

#[test]
fn they_are_clean_under_oclgrind() {
    let options = ["--build-options", "-cl-opt-disable", "--max-wgsize", "64"];
    let log = oclgrind_log(&options, || {
        check_all(&*open(Api::OpenCl, 0).unwrap(), 1 << 24, &[1, 300]);
    });
    assert_eq!(log.unwrap_or_default(), "");
}
