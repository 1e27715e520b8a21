//! Corrections of DataFusion's faults in physical plans.

pub(crate) mod nan_pruning;
pub(crate) mod padded_constants;
pub(crate) mod parquet_float_bounds;
pub(crate) mod sort_below_offset;
