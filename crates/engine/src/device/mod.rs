//! Gives operators their devices, and the columns that those keep.

pub(crate) mod background;
pub(crate) mod column_cache;
pub(crate) mod pool;

use datafusion::common::DataFusionError;
use manylane_kernel::DeviceError;
use manylane_placement::Placement;

pub fn device_error(error: DeviceError) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// The error that ends a query when no other device takes over.
pub(crate) fn fatal(placement: &Placement, error: DeviceError) -> DataFusionError {
    device_error(match error {
        DeviceError::Declined(why) if !placement.has_cpu() => DeviceError::Declined(format!(
            "{why}; with `cpu` in the list of devices, the CPU would take over"
        )),
        error => error,
    })
}
