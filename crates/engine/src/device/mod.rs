//! Gives operators their devices, and the columns that those keep.
//!
//! | Module | Job |
//! |---|---|
//! | `pool` | Leases devices to sorts, windows and work on vectors |
//! | `column_cache` | Finds and makes a GPU's copies of a table's columns |
//! | `background` | Runs the work that no row waits for |

pub(crate) mod background;
pub(crate) mod column_cache;
pub(crate) mod pool;
