//! How much memory is free, for the default limits of `bench` and `serve`.

use std::fs;
use std::path::Path;

/// The bytes that a run may take of this machine's memory, where the system says what is free. A
/// fifth is left for what no limit counts.
pub fn free_memory() -> Option<u64> {
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    let line = info
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let free = line.trim_end_matches("kB").trim().parse::<u64>().ok()? * 1024;
    let container = ["memory.max", "memory/memory.limit_in_bytes"].map(|file| {
        let limit = fs::read_to_string(Path::new("/sys/fs/cgroup").join(file)).ok()?;
        limit.trim().parse::<u64>().ok()
    });
    Some(container.into_iter().flatten().fold(free, u64::min) / 5 * 4)
}
