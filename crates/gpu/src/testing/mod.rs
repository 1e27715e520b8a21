//! What every crate's tests use to find devices. It is no part of the stable interface, and a
//! release build leaves it out.
//!
//! Whatever is absent is left out, and one line on standard error says so. To make its absence a
//! failure instead, name it in the environment variable `MANYLANE_TEST_REQUIRE`, with commas
//! between: `opencl`, `cuda`, `nvrtc`, `oclgrind`.

#[allow(missing_docs)]
mod child;
#[allow(missing_docs)]
mod faulty;
mod oclgrind;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::{Arc, Mutex};

use crate::sync::lock;
use crate::{Accelerator, Api, nvrtc_status, open};

pub use child::{Child, Folder};
pub use faulty::{DriverCounts, Fault, FaultInjector};
pub use oclgrind::oclgrind_log;

/// The last three are for Python's tests.
const REQUIREMENTS: [&str; 9] = [
    "opencl",
    "cuda",
    "nvrtc",
    "oclgrind",
    "tmux",
    "seaweedfs",
    "psql",
    "postgres",
    "node",
];

/// The first OpenCL device and the first CUDA device, where present.
///
/// # Panics
/// If one is absent and required.
pub fn test_devices() -> Vec<Arc<dyn Accelerator>> {
    let apis = [Api::OpenCl, Api::Cuda].into_iter();
    apis.filter_map(|api| present(api.name(), open(api, 0)))
        .collect()
}

/// Whether [`compile_for_cuda`](crate::compile_for_cuda) can be used.
///
/// # Panics
/// If NVRTC is absent and required.
pub fn test_nvrtc() -> bool {
    present("nvrtc", nvrtc_status()).is_some()
}

/// What was found under `name`. If nothing was, this panics or reports it.
pub fn present<T>(name: &'static str, found: Result<T, impl Display>) -> Option<T> {
    static REPORTED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());

    let required = std::env::var("MANYLANE_TEST_REQUIRE").unwrap_or_default();
    let required: Vec<_> = required
        .split(',')
        .map(str::trim)
        .filter(|r| !r.is_empty())
        .collect();
    if let Some(unknown) = required.iter().find(|name| !REQUIREMENTS.contains(name)) {
        panic!(
            "MANYLANE_TEST_REQUIRE names `{unknown}`; choose from {}",
            REQUIREMENTS.join(", ")
        );
    }
    if let Err(reason) = &found {
        assert!(
            !required.contains(&name),
            "MANYLANE_TEST_REQUIRE asks for {name}: {reason}"
        );
        if lock(&REPORTED).insert(name) {
            // The test harness would capture `eprintln!`.
            let line = format!("note: the tests leave out {name}: {reason}\n");
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }
    found.ok()
}
