//! The markers by which a session and a cluster tell each other where a query runs.

/// The label of a metric that names a device of another machine, which has run a kernel.
pub const REMOTE_DEVICE: &str = "remote_device";

/// An extension of the configuration, with which a query must run in this process.
#[derive(Debug)]
pub struct Here;
