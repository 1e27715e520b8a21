//! Launches the steps of `sort.h`.

use manylane_kernel::RunStats;

use crate::driver::{Driver, Result};
use crate::launch::EntryPoint;
use crate::launch::workspace::{Slot, Workspace};

const DIGIT_BITS: u32 = 8;
const SIDE: Slot = Slot::Compacted;

#[derive(Clone, Copy)]
enum SortStep {
    Load,
    Count,
    Place,
    Move,
    Finish,
    Gather,
}

/// The room for the counters of up to `rows` rows.
pub(super) fn counter_bytes<D: Driver>(rows: usize, entry: &EntryPoint<D>) -> usize {
    let groups = rows.div_ceil(entry.header(1).group_rows);
    (4 << DIGIT_BITS) * groups.min(entry.max_groups)
}

/// Sorts by one digit after another from the last, and only by those in which the rows differ. There is a
/// row at least.
pub(super) fn sort<D: Driver>(
    workspace: &mut Workspace<D>,
    entry: &EntryPoint<D>,
    keys: &[&[u64]],
    stats: &mut RunStats,
) -> Result<Vec<u32>> {
    let rows = keys[0].len();
    let (header, counters_at) = (entry.header(rows), 8 * rows);
    workspace.reserve(SIDE, counters_at + counter_bytes(rows, entry))?;
    workspace.reserve(Slot::In, 8 * rows)?;
    workspace.reserve(Slot::Out, 8 * rows)?;
    // The slot that has the items, and the other.
    let mut slots = [Slot::In, Slot::Out];
    let mut launch = |workspace: &mut Workspace<D>,
                      stats: &mut RunStats,
                      step: SortStep,
                      [shift, fourth, fifth]: [u64; 3]| {
        let parameters = [step as u64, shift, counters_at as u64, fourth, fifth];
        let (header, buffers) = match step {
            SortStep::Count => (header, [slots[0], SIDE, slots[0]]),
            SortStep::Place => (entry.header(1), [slots[0], SIDE, slots[0]]),
            _ => (header, [slots[0], slots[1], SIDE]),
        };
        if !matches!(step, SortStep::Count | SortStep::Place) {
            slots.swap(0, 1);
        }
        // SAFETY: these are the parameters of `sort.h`. Each slot has a word for each row, and the side
        // has the counters too. The steps come in the order that keeps rows and places below `rows`.
        unsafe { workspace.launch(entry, header, &parameters, buffers, &[], stats) }
            .map(|_| slots[0])
    };
    let mut has_items = false;
    for key in keys.iter().rev() {
        let widen = |(least, most): (u64, u64), &word: &u64| (least.min(word), most.max(word));
        let (least, most) = key.iter().fold((u64::MAX, 0), widen);
        let bits = u64::BITS - (most - least).leading_zeros();
        if bits > 0 {
            workspace.upload(SIDE, 8 * rows, stats, |words| words.copy_from_slice(key))?;
        }
        for shift in (0..bits).step_by(DIGIT_BITS as usize) {
            if shift % 32 == 0 {
                let has_items = std::mem::replace(&mut has_items, true).into();
                launch(
                    workspace,
                    stats,
                    SortStep::Load,
                    [shift.into(), least, has_items],
                )?;
            }
            let digit = [(32 + shift % 32).into(), header.groups() as u64, 0];
            for step in [SortStep::Count, SortStep::Place, SortStep::Move] {
                launch(workspace, stats, step, digit)?;
            }
        }
    }
    if !has_items {
        return Ok((0..rows as u32).collect());
    }
    let sorted = launch(workspace, stats, SortStep::Finish, [0; 3])?;
    let words = workspace.download(sorted, 0, (4 * rows).next_multiple_of(8), stats)?;
    Ok(bytemuck::cast_slice(words)[..rows].to_vec())
}

/// Fills each of `pieces` with the `values` at its rows.
pub(super) fn gather<'a, D: Driver>(
    workspace: &mut Workspace<D>,
    entry: &EntryPoint<D>,
    (width, values): (usize, &[u8]),
    pieces: impl Iterator<Item = (&'a [u32], &'a mut [u8])>,
    stats: &mut RunStats,
) -> Result<()> {
    assert!(width.is_power_of_two(), "a value has a known width");
    upload(workspace, Slot::In, values, stats)?;
    for (rows, to) in pieces {
        let last = rows.iter().copied().max().unwrap_or(0) as usize;
        assert!(last < values.len() / width, "each row has a value");
        upload(workspace, SIDE, bytemuck::cast_slice(rows), stats)?;
        let len_bytes = (rows.len() * width).next_multiple_of(8);
        workspace.reserve(Slot::Out, len_bytes)?;
        let (header, slots) = (entry.header(rows.len()), [Slot::In, Slot::Out, SIDE]);
        let parameters = [SortStep::Gather as u64, width as u64, 0];
        // SAFETY: these are the parameters of `sort.h`, the rows were checked, and the output has room.
        unsafe { workspace.launch(entry, header, &parameters, slots, &[], stats) }?;
        let words = workspace.download(Slot::Out, 0, len_bytes, stats)?;
        to.copy_from_slice(&bytemuck::cast_slice(words)[..to.len()]);
    }
    Ok(())
}

fn upload<D: Driver>(
    workspace: &mut Workspace<D>,
    slot: Slot,
    bytes: &[u8],
    stats: &mut RunStats,
) -> Result<()> {
    workspace.upload(slot, bytes.len().next_multiple_of(8), stats, |words| {
        bytemuck::cast_slice_mut(words)[..bytes.len()].copy_from_slice(bytes);
    })
}
