//! Checks the length that compressed bytes are said to unpack to, before a decoder reserves it.

use datafusion::common::Result;
use manylane_common::scan::damaged;

use crate::stores::pinned::reserve;

/// The most bytes that one byte can stand for. Snappy copies 64 for 3, and Zstandard repeats one 128 KiB for 4.
pub(super) const SNAPPY: u64 = 22;
pub(super) const LZ4: u64 = 255;
pub(super) const DEFLATE: u64 = 1032;
pub(super) const ZSTD: u64 = 1 << 15;

/// For more, the allocator is asked first.
const SURE_BYTES: u64 = 64 << 20;

pub(super) fn check_expansion(packed_bytes: usize, unpacked_bytes: u64, ratio: u64) -> Result<()> {
    match unpacked_bytes {
        _ if unpacked_bytes > ratio.saturating_mul(packed_bytes as u64) => Err(damaged(format!(
            "it says that {packed_bytes} bytes unpack to {unpacked_bytes}"
        ))),
        ..=SURE_BYTES => Ok(()),
        _ => reserve(unpacked_bytes).map(|room| drop(std::hint::black_box(room))),
    }
}
