//! Corrections of DataFusion's faults that need both a session's catalog and its tables.

pub(crate) mod stale_views;
