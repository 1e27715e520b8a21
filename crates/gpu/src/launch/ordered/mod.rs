//! The [`Primitives`] on a GPU. Each call uploads its input, and leaves nothing there.
//!
//! Input that is larger than a queue's buffers goes in pieces, which the host joins.

mod scan;
mod sort;

use std::sync::{Arc, Mutex};

use manylane_kernel::RunStats;
use manylane_kernel::ordered::{Combine, Primitives, reference};

use super::{DeviceContext, EntryPoint, MAX_LAUNCH_ROWS};
use crate::driver::{Driver, Result};
use crate::memory::MemoryBudget;
use crate::print;
use crate::sync::get_or_try_init;

/// A smaller buffer has no room for a work-group's counters beside its rows.
const MIN_BUFFER_BYTES: usize = 4096;

/// The programs of the primitives. Each is compiled when it is first needed.
pub(super) struct Programs<D: Driver> {
    sorter: Mutex<Option<Arc<EntryPoint<D>>>>,
    scanner: Mutex<Option<Arc<EntryPoint<D>>>>,
}

impl<D: Driver> Programs<D> {
    pub(super) fn new() -> Self {
        Self {
            sorter: Mutex::default(),
            scanner: Mutex::default(),
        }
    }
}

pub(super) struct GpuPrimitives<D: Driver> {
    context: Arc<DeviceContext<D>>,
    programs: Arc<Programs<D>>,
    budget: MemoryBudget,
}

impl<D: Driver> GpuPrimitives<D> {
    pub(super) fn new(
        context: &Arc<DeviceContext<D>>,
        programs: &Arc<Programs<D>>,
        limit_bytes: u64,
    ) -> Result<Self> {
        let budget = MemoryBudget::of(limit_bytes);
        if context.buffer_bytes(budget) < MIN_BUFFER_BYTES {
            return Err(context.too_small(MIN_BUFFER_BYTES));
        }
        Ok(Self {
            context: context.clone(),
            programs: programs.clone(),
            budget,
        })
    }

    /// The rows of a piece, if each takes `row_bytes` of a buffer, and `fixed_bytes` go to something else.
    fn piece_rows(&self, row_bytes: usize, fixed_bytes: usize) -> usize {
        let room = self.context.buffer_bytes(self.budget) - fixed_bytes;
        (room / row_bytes).min(MAX_LAUNCH_ROWS)
    }

    fn sorter(&self) -> Result<Arc<EntryPoint<D>>> {
        get_or_try_init(&self.programs.sorter, || {
            self.context.entry(&print::sorter(D::API)).map(Arc::new)
        })
    }
}

impl<D: Driver> Primitives for GpuPrimitives<D> {
    fn sort(&self, keys: &[&[u64]], stats: &mut RunStats) -> Result<Vec<u32>> {
        let (entry, len) = (self.sorter()?, keys[0].len());
        let counter_bytes = sort::counter_bytes(self.piece_rows(8, 0), &entry);
        let room = self.context.buffer_bytes(self.budget);
        // With small work-groups the counters outgrow the keys, and no more than one group's rows fit.
        let run_rows = match counter_bytes < room / 2 {
            true => self.piece_rows(8, counter_bytes),
            false => entry.header(1).group_rows.min(room / 16),
        };
        let mut order = Vec::with_capacity(len);
        for start in (0..len).step_by(run_rows) {
            let run = start..len.min(start + run_rows);
            let keys: Vec<&[u64]> = keys.iter().map(|key| &key[run.clone()]).collect();
            let rows = (self.context).with_workspace(self.budget, |workspace| {
                sort::sort(workspace, &entry, &keys, stats)
            })?;
            order.extend(rows.into_iter().map(|row| start as u32 + row));
        }
        if len > run_rows {
            // This sort finds the runs, and only merges them.
            order.sort_by(|&a, &b| reference::compare(keys, a, b));
        }
        Ok(order)
    }

    fn gather(
        &self,
        width: usize,
        values: &[u8],
        rows: &[u32],
        to: &mut [u8],
        stats: &mut RunStats,
    ) -> Result<()> {
        // Each piece of the rows would need every piece of the values.
        if values.len() > self.context.buffer_bytes(self.budget) {
            reference::gather(width, values, rows, to);
            return Ok(());
        }
        let entry = self.sorter()?;
        let piece_rows = self.piece_rows(width.max(4), 0);
        self.context.with_workspace(self.budget, |workspace| {
            let pieces = rows
                .chunks(piece_rows)
                .zip(to.chunks_mut(piece_rows * width));
            sort::gather(workspace, &entry, (width, values), pieces, stats)
        })
    }

    fn scan(
        &self,
        combine: Combine,
        states: &[u64],
        heads: &[bool],
        stats: &mut RunStats,
    ) -> Result<Vec<u64>> {
        let (info, words) = (&self.context.info, combine.words());
        if combine.has_floats() && !info.capabilities.f64 {
            return Err(info.lacks("f64 (64-bit floats)"));
        }
        let entry = get_or_try_init(&self.programs.scanner, || {
            let source = print::scanner(D::API, info.capabilities.f64);
            self.context.entry(&source).map(Arc::new)
        })?;
        let piece_rows = self.piece_rows(8 * (words + 1), scan::SPARE_BYTES);
        let mut results = Vec::with_capacity(states.len());
        for piece in states
            .chunks(piece_rows * words)
            .zip(heads.chunks(piece_rows))
        {
            self.context.with_workspace(self.budget, |workspace| {
                scan::scan(workspace, &entry, combine, piece, &mut results, stats)
            })?;
        }
        Ok(results)
    }
}
