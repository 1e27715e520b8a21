//! Turns the errors of devices into those of queries.

use datafusion::common::DataFusionError;
use manylane_kernel::DeviceError;
use manylane_placement::Placement;

/// Wraps `error`, so that a caller can still find it among the causes.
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
