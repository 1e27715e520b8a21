//! Software prefetching of the next tile's rows while this one is computed.
//!
//! The steps that read a column do so in a burst, and memory would be idle during the others.
//! Requests spread over all the steps keep it busy: on Zen 5, the `features` workload takes a
//! quarter less time.

use manylane_kernel::table::prefetch;
use manylane_kernel::{Column, Type};

use crate::layout::{BLOCK_ROWS, MAX_TILE_ROWS};

const CACHE_LINE_BYTES: usize = 64;
const TILE_BLOCKS: usize = MAX_TILE_ROWS / BLOCK_ROWS;

/// A shorter plan reads without a pause, which the processor's own prefetcher follows better.
const MIN_STEPS: usize = 3;

pub(crate) struct Prefetcher {
    /// For each column, the address of the next tile, and the cache lines in a block.
    columns: Vec<(usize, usize)>,
    blocks_asked: usize,
    steps: usize,
    /// Whether a JIT region has prefetched most of the next tile.
    is_delegated: bool,
}

impl Prefetcher {
    /// Spreads the requests over a plan's first `steps` steps.
    pub fn new(steps: usize) -> Self {
        Self {
            columns: Vec::new(),
            blocks_asked: 0,
            steps: if steps < MIN_STEPS { 0 } else { steps },
            is_delegated: false,
        }
    }

    pub fn clear(&mut self) {
        self.columns.clear();
        let is_delegated = std::mem::take(&mut self.is_delegated);
        self.blocks_asked = if is_delegated { TILE_BLOCKS } else { 0 };
    }

    /// Adds a column whose next tile begins at row `start`, which may be past its end.
    pub fn add(&mut self, ty: Type, column: Column<'_>, start: usize) {
        if let Column::Values(bytes) = column {
            let lines = ty.len_bytes(BLOCK_ROWS) / CACHE_LINE_BYTES;
            self.columns
                .push((bytes.as_ptr().addr() + ty.len_bytes(start), lines));
        }
    }

    /// The address of each column's next tile, for a JIT region that prefetches `rows` of its rows. If that is
    /// most of them, it is relied on for the tile after too.
    pub fn delegate(&mut self, rows: usize) -> impl Iterator<Item = u64> {
        self.is_delegated = 2 * rows > MAX_TILE_ROWS;
        self.columns.iter().map(|&(address, _)| address as u64)
    }

    /// Prefetches blocks until their share of the tile is that of `step` among the steps.
    #[inline(always)]
    pub fn reach(&mut self, step: usize) {
        let step = step.min(self.steps);
        while self.blocks_asked * self.steps < step * TILE_BLOCKS {
            for &(address, lines) in &self.columns {
                let start = address + self.blocks_asked * lines * CACHE_LINE_BYTES;
                let ask = |line| prefetch(start + line * CACHE_LINE_BYTES);
                match lines {
                    // The usual case, which is unrolled.
                    8 => (0..8).for_each(ask),
                    _ => (0..lines).for_each(ask),
                }
            }
            self.blocks_asked += 1;
        }
    }
}
