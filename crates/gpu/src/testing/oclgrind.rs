//! Runs a test under Oclgrind, which simulates a device and logs races and stray accesses.

use std::fs;
use std::process::Command;

use super::{Child, Folder, present};
use crate::{Api, list};

/// Runs `body` in a [`Child`] whose `opencl:0` is Oclgrind's device, and gives the parent its log.
pub fn oclgrind_log(options: &[&str], body: impl FnOnce()) -> Option<String> {
    let version = Command::new("oclgrind").arg("--version").output();
    present(
        "oclgrind",
        version.map_err(|error| format!("it does not start: {error}")),
    )?;

    let folder = Folder::new();
    let log = folder.path().join("log");
    let mut oclgrind = Command::new("oclgrind");
    oclgrind.args(["--data-races", "--uniform-writes", "--check-api"]);
    oclgrind.args(options).arg("--log").arg(&log);
    // Oclgrind preloads this library, which alone would not divert calls looked up at run time.
    let child = Child::under(oclgrind).env("OPENCL_DYLIB_PATH", "liboclgrind-rt.so");
    let stderr = child.without("MANYLANE_GPU_WITHOUT").run(|| {
        let device = &list(Api::OpenCl).unwrap()[0];
        assert!(
            device.model.contains("Oclgrind") && device.is_software,
            "{device:?}"
        );
        body();
    })?;
    // Faults in calls to the API go to standard error.
    Some(fs::read_to_string(log).unwrap() + &stderr)
}
