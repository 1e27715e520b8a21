//! Corrections of faults in DataFusion and datafusion-postgres. Each module says when it can go.

pub(crate) mod pg_attribute_types;
pub(crate) mod uncancellable_joins;
