//! A JIT region: consecutive instructions of a kernel that are compiled into one loop.

use std::ops::Range;
use std::sync::Arc;

use manylane_kernel::{Instruction, Kernel, Reduction, Value};

use crate::isa::Width;

/// The code takes its arguments as an array of *slots*. These have the addresses of the rows that
/// are alive, of those that fail, and of each row's place before any compaction.
pub(crate) const ALIVE: usize = 0;
pub(crate) const FAILING: usize = 1;
pub(crate) const ORIGINS: usize = 2;
/// These have numbers.
pub(crate) const FIRST_ROW: usize = 3;
pub(crate) const THRESHOLD: usize = 4;
/// From here on are the addresses of the inputs, the outputs, the prefetches and the emitted columns.
pub(crate) const STREAMS: usize = 5;

/// All that the code depends on, and so its key in the JIT's cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct JitRegion {
    pub width: Width,
    pub kernel: Arc<Kernel>,
    pub range: Range<usize>,
    /// The values that it reads from the tile, and those that it leaves there.
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// The columns whose next tile it asks for.
    pub prefetches: Vec<Value>,
    /// What it does of the sink: all of it, or nothing.
    pub emitted: Vec<Value>,
    pub totals: Vec<Reduction>,
}

impl JitRegion {
    pub fn code(&self) -> impl Iterator<Item = (Value, Instruction)> {
        self.kernel
            .code()
            .take(self.range.end)
            .skip(self.range.start)
    }

    pub fn is_sink(&self) -> bool {
        !self.emitted.is_empty() || !self.totals.is_empty()
    }
}
