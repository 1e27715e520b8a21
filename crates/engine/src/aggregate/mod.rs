//! Turns what a kernel has grouped or reduced into DataFusion's partial state.
//!
//! DataFusion's final stage merges those states, so any mix of devices can share a query.

pub(crate) mod flush;
pub(crate) mod groups;
pub(crate) mod totals;
