//! The host's part in a hash join.
//!
//! The probe is one more step of its pipeline's kernel, so a fact table is read once. Before the pipeline
//! starts, the host reads each build side and makes one [`Index`](manylane_kernel::Index), which all threads
//! and devices share. The kernel is lowered only then, to fit that index. An outer join points probe rows
//! without a match at a last row of NULLs.
//!
//! | Module | Job |
//! |---|---|
//! | `build` | Reads and indexes a build side |
//! | `key_range` | Publishes the range of its keys as a dynamic filter on the scan |
//! | `keys` | Carries those keys to a semi-join reduction |
//! | `outer` | Finishes the joins that a kernel cannot |

pub(crate) mod build;
pub(crate) mod key_range;
pub(crate) mod keys;
pub(crate) mod outer;
