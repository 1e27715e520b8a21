//! Recognises a job that has failed only because a transfer between executors broke off.
//!
//! - **Fault:** Ballista 55 retries a failed fetch of shuffled rows, unless it fails after its headers and before its
//!   schema. That fails the job.
//! - **Correction:** the client runs the job again.
//! - **Test:** `test_a_query_outlives_a_transfer_that_breaks_off` in `python/tests/cluster/test_transfers.py`.
//! - **It can go** when the query of that test succeeds without running again.

/// Whether a job's `error` is that of such a fetch. Only its text tells.
pub fn is_broken_transfer(error: &str) -> bool {
    error.contains("Ipc error: code: ")
}
