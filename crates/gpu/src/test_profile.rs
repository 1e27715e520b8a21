//! The hook by which tests give software devices a GPU's profile. A release build ignores it.

use manylane_kernel::DeviceError;

use crate::Profile;

/// The profile in `MANYLANE_TEST_PROFILE`, with which software devices are treated as GPUs.
#[cfg(any(test, debug_assertions))]
pub fn test_profile() -> Result<Option<Profile>, DeviceError> {
    let text = std::env::var("MANYLANE_TEST_PROFILE").ok();
    let profile = text
        .filter(|text| !text.is_empty())
        .map(|text| text.parse());
    let refuse = |why| DeviceError::Unavailable(format!("in MANYLANE_TEST_PROFILE, {why}"));
    profile.transpose().map_err(refuse)
}

/// Always `Ok(None)`: only a debug build reads `MANYLANE_TEST_PROFILE`.
#[cfg(not(any(test, debug_assertions)))]
pub fn test_profile() -> Result<Option<Profile>, DeviceError> {
    Ok(None)
}
