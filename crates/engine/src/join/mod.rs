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
//! | `key_filter`, `key_set` | Publishes its keys as a filter on scans: their range, and a bitmap or a Bloom filter |
//! | `keys` | Carries those keys to a semi-join reduction |
//! | `outer` | Finishes the joins that a kernel cannot |

pub(crate) mod build;
pub(crate) mod key_filter;
pub(crate) mod key_set;
pub(crate) mod keys;
pub(crate) mod outer;
