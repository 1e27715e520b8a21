//! Measures a device's [`Profile`], in a fraction of a second.

use std::time::{Duration, Instant, SystemTime};

use manylane_kernel::RunStats;

use super::Gpu;
use super::workspace::{Slot, Workspace};
use crate::driver::{Driver, Result};
use crate::layout::ALIGN_ROWS;
use crate::{Profile, print};

/// The size of a copy over the link, and of one in memory, which must not fit a GPU's cache.
const LINK_BYTES: usize = 16 << 20;
const MEMORY_BYTES: usize = 256 << 20;

/// Arithmetic is made longer until a launch takes this long.
const LONG_ENOUGH: Duration = Duration::from_millis(4);

/// The least of several times, in seconds. The first also pays for allocation.
fn best(mut time: impl FnMut() -> Result<Duration>) -> Result<f64> {
    let least = (0..4).try_fold(Duration::MAX, |least, _| time().map(|time| least.min(time)))?;
    Ok(least.as_secs_f64().max(1e-9))
}

impl<D: Driver> Gpu<D> {
    /// It uses at most `limit_bytes` of the device's memory.
    pub(super) fn measure_within(&self, limit_bytes: u64) -> Result<Profile> {
        let (context, has) = (&self.context, self.context.info.capabilities);
        let started = Instant::now();
        // A source that no cache has seen.
        let source = format!(
            "// {:?}\n{}",
            SystemTime::now(),
            print::measurer(D::API, has.f64)
        );
        let entry = context.entry(&source)?;
        let compile = started.elapsed().as_secs_f64();

        let most = match context.info.is_software {
            true => LINK_BYTES,
            false => MEMORY_BYTES,
        };
        let room = (limit_bytes / 4).min(has.max_buffer_bytes).min(most as u64) as usize;
        let rows = (room / 16 / ALIGN_ROWS).max(1) * ALIGN_ROWS;
        let (memory_bytes, link_bytes) = (16 * rows, LINK_BYTES.min(16 * rows));
        let mut workspace = Workspace::new(context)?;
        workspace.resize(memory_bytes);
        workspace.reserve(Slot::In, memory_bytes)?;
        workspace.reserve(Slot::Out, memory_bytes)?;

        let upload = best(|| {
            let mut stats = RunStats::default();
            workspace.upload(Slot::In, link_bytes, &mut stats, |_| {})?;
            Ok(stats.copy_time)
        })?;
        let download = best(|| {
            let mut stats = RunStats::default();
            workspace.download(Slot::In, 0, link_bytes, &mut stats)?;
            Ok(stats.copy_time)
        })?;
        let mut run = |rows, kind, iterations| {
            best(|| {
                let (header, mut stats) = (entry.header(rows), RunStats::default());
                let (parameters, slots) = ([kind, iterations, 2], [Slot::In, Slot::Out]);
                // SAFETY: these are the parameters of `measure.h`, and both buffers have two words for
                // each of the most rows, which are a whole stride.
                unsafe { workspace.launch(&entry, header, &parameters, slots, &[], &mut stats) }?;
                Ok(stats.kernel_time)
            })
        };
        let launch = run(1, 1, 0)?;
        let copy = run(rows, 0, 0)?;
        let mut arithmetic = |kind| -> Result<f64> {
            let (rows, mut iterations) = (rows.min(1 << 20), 1);
            loop {
                let seconds = run(rows, kind, iterations)?;
                if seconds >= LONG_ENOUGH.as_secs_f64() || iterations >= 1 << 20 {
                    return Ok(8.0 * rows as f64 * iterations as f64 / seconds);
                }
                iterations *= 4;
            }
        };
        Ok(Profile {
            upload: link_bytes as f64 / upload,
            download: link_bytes as f64 / download,
            memory: 2.0 * memory_bytes as f64 / (copy - launch).max(copy / 2.0),
            f32: arithmetic(32)?,
            f64: if has.f64 { arithmetic(64)? } else { 0.0 },
            launch,
            open: self.open_time.as_secs_f64(),
            compile,
            shares_memory: has.shares_memory,
        })
    }
}
