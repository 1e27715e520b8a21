//! Locks that ignore poisoning, and fallible lazy initialisation.

use std::sync::{Mutex, MutexGuard, PoisonError};

use manylane_kernel::DeviceError;

/// No lock in this crate guards a value that a panic could leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The value in `slot`, which one thread makes while the others wait. A failure is not kept.
pub(crate) fn get_or_try_init<T: Clone>(
    slot: &Mutex<Option<T>>,
    make: impl FnOnce() -> Result<T, DeviceError>,
) -> Result<T, DeviceError> {
    let mut slot = lock(slot);
    match &*slot {
        Some(value) => Ok(value.clone()),
        None => Ok(slot.insert(make()?).clone()),
    }
}
