//! Launches the levels of `scan.h`.

use manylane_kernel::RunStats;
use manylane_kernel::ordered::Combine;

use crate::driver::{Driver, Result};
use crate::launch::EntryPoint;
use crate::launch::workspace::{Slot, Workspace};

/// The elements that one lane takes.
const RUN_LENGTH: usize = 32;

/// The upper levels fit the words that the results save on the elements, and these bytes.
pub(super) const SPARE_BYTES: usize = 256;

/// Scans one piece, which carries on from the `results` so far, and appends to them.
pub(super) fn scan<D: Driver>(
    workspace: &mut Workspace<D>,
    entry: &EntryPoint<D>,
    combine: Combine,
    (states, heads): (&[u64], &[bool]),
    results: &mut Vec<u64>,
    stats: &mut RunStats,
) -> Result<()> {
    let (rows, words) = (heads.len(), combine.words());
    workspace.upload(Slot::In, 8 * rows * (words + 1), stats, |to| {
        let elements = states.chunks_exact(words).zip(heads);
        for (to, (state, &is_head)) in to.chunks_exact_mut(words + 1).zip(elements) {
            to[..words].copy_from_slice(state);
            to[words] = is_head.into();
        }
        if let Some(last) = results.rchunks(words).next().filter(|_| !heads[0]) {
            combine.absorb(last, to);
        }
    })?;
    // Each level's elements, and the word at which it starts.
    let (mut levels, mut end) = (vec![(rows, 0)], rows * words);
    while let Some(&(count, _)) = levels.last().filter(|(count, _)| *count > RUN_LENGTH) {
        levels.push((count.div_ceil(RUN_LENGTH), end));
        end += count.div_ceil(RUN_LENGTH) * (words + 1);
    }
    workspace.reserve(Slot::Out, 8 * end)?;
    let up = (0..levels.len() - 1).map(|level| (level, 0));
    for (level, goes_down) in up.chain((0..levels.len()).rev().map(|level| (level, 1))) {
        let (count, at) = levels[level];
        let totals_at = levels.get(level + 1).map_or(0, |&(_, at)| at);
        let parameters = [
            combine as usize,
            words,
            RUN_LENGTH,
            goes_down,
            count,
            at,
            totals_at,
        ];
        let parameters = parameters.map(|parameter| parameter as u64);
        let (header, slots) = (
            entry.header(count.div_ceil(RUN_LENGTH)),
            [Slot::In, Slot::Out],
        );
        // SAFETY: these are the parameters of `scan.h`, and every level has its room. The top level is one
        // run, which reads no total.
        unsafe { workspace.launch(entry, header, &parameters, slots, &[], stats) }?;
    }
    results.extend(workspace.download(Slot::Out, 0, 8 * rows * words, stats)?);
    Ok(())
}
