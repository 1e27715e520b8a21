//! What a GPU offers beyond running kernels.

use std::sync::Arc;
use std::time::Instant;

use manylane_kernel::ordered::Primitives;
use manylane_kernel::vector::Vectors;
use manylane_kernel::{Device, DeviceError, Kernel, Morsel, Resident, RunStats, Type};

use crate::{CacheEntry, DeviceInfo, MemoryUsage, Profile};

/// A [`Device`] with memory of its own.
pub trait Accelerator: Device {
    /// What its driver says of it.
    fn info(&self) -> &DeviceInfo;

    /// Text that differs if the device, its driver or its compiler does.
    fn identity(&self) -> &str;

    /// Whether [`compile`](Device::compile) would return at once.
    fn is_compiled(&self, kernel: &Kernel) -> bool;

    /// The most memory to use: what is wanted, or else a part of what is free.
    fn limit(&self, wanted_bytes: Option<u64>) -> u64;

    /// Its sorts, gathers and scans, within a limit on memory. They pass a quick self-test first.
    fn primitives(&self, limit_bytes: u64) -> Result<Arc<dyn Primitives>, DeviceError>;

    /// The same for its work on vectors.
    fn vectors(&self, limit_bytes: u64) -> Result<Arc<dyn Vectors>, DeviceError>;

    /// This process's usage of its memory.
    fn memory_usage(&self) -> MemoryUsage;

    /// The copy in `entry`, which is uploaded unless it is there, or none if there is no room.
    fn cache_column(
        &self,
        entry: &Arc<CacheEntry>,
        request: &CacheRequest<'_>,
        stats: &mut RunStats,
    ) -> Result<Option<Resident>, DeviceError>;

    /// Frees all memory that no run is using.
    fn release(&self);

    /// Times copies and kernels, within a limit on memory. The time to open leaves out loading the driver.
    fn measure(&self, limit_bytes: u64) -> Result<Profile, DeviceError>;
}

/// A column that is to be cached in a device's memory.
#[derive(Clone, Copy, Debug)]
pub struct CacheRequest<'a> {
    /// A morsel of that one column.
    pub column: &'a Morsel<'a>,
    /// Its type.
    pub ty: Type,
    /// The limit on the device's memory.
    pub limit_bytes: u64,
    /// No column that has been used since then is evicted for it.
    pub since: Instant,
}
