//! Asks for the next tile's rows while this one is computed.
//!
//! The steps that read a column do so in a burst, and memory would be idle during the others.
//! Requests spread over all the steps keep it busy: on Zen 5, the `features` workload takes a
//! quarter less time.

use manylane_kernel::table::prefetch;
use manylane_kernel::{Column, Type};

use crate::{BLOCK_ROWS, MAX_TILE_ROWS};

const CACHE_LINE_BYTES: usize = 64;

/// A shorter plan reads without a pause, which the processor's own prefetcher follows better.
const MIN_STEPS: usize = 3;

pub(crate) struct Lookahead {
    /// For each column, the address of the next block to ask for, and the cache lines in a block.
    columns: Vec<(usize, usize)>,
    blocks_asked: usize,
    steps: usize,
}

impl Lookahead {
    /// Spreads the requests over a plan's first `steps` steps.
    pub fn new(steps: usize) -> Self {
        Self {
            columns: Vec::new(),
            blocks_asked: 0,
            steps,
        }
    }

    pub fn clear(&mut self) {
        self.columns.clear();
        self.blocks_asked = 0;
    }

    /// Adds a column whose next tile begins at row `start`, which may be past its end.
    pub fn add(&mut self, ty: Type, column: Column<'_>, start: usize) {
        if let (Column::Values(bytes), MIN_STEPS..) = (column, self.steps) {
            let lines = ty.len_bytes(BLOCK_ROWS) / CACHE_LINE_BYTES;
            self.columns
                .push((bytes.as_ptr().addr() + ty.len_bytes(start), lines));
        }
    }

    /// Asks for blocks until their share of the tile is that of `step` among the steps.
    #[inline(always)]
    pub fn reach(&mut self, step: usize) {
        let step = step.min(self.steps);
        while self.blocks_asked * self.steps < step * (MAX_TILE_ROWS / BLOCK_ROWS) {
            self.blocks_asked += 1;
            for (address, lines) in &mut self.columns {
                let (start, lines) = (*address, *lines);
                let ask = |line| prefetch(start + line * CACHE_LINE_BYTES);
                match lines {
                    // The usual case, which is unrolled.
                    8 => (0..8).for_each(ask),
                    _ => (0..lines).for_each(ask),
                }
                *address += lines * CACHE_LINE_BYTES;
            }
        }
    }
}
