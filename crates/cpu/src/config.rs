//! The CPU device's settings: its instruction set, its tile size and its JIT mode.

use crate::Isa;
use crate::layout::MAX_TILE_ROWS;

/// When the JIT compiles a kernel, where the processor and the system allow it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum JitMode {
    /// The tile executor does all.
    Never,
    /// Once enough rows have come, and only the parts that gain by it.
    #[default]
    Auto,
    /// From the first row on, and every operation that can be.
    Always,
}

impl JitMode {
    pub(crate) fn after_rows(self) -> Option<usize> {
        match self {
            Self::Never => None,
            // These take about as long on tiles as their kernel takes to compile.
            Self::Auto => Some(50_000),
            Self::Always => Some(0),
        }
    }
}

/// The CPU as a device.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    pub(crate) isa: Isa,
    pub(crate) tile_rows: usize,
    pub(crate) jit_mode: JitMode,
}

impl Cpu {
    /// A CPU device that uses `isa`.
    pub fn new(isa: Isa) -> Self {
        Self {
            isa,
            tile_rows: MAX_TILE_ROWS,
            jit_mode: JitMode::Auto,
        }
    }

    /// The same device, with another JIT mode.
    pub fn with_jit_mode(self, jit_mode: JitMode) -> Self {
        Self { jit_mode, ..self }
    }

    /// The instructions that it uses.
    pub fn isa(&self) -> Isa {
        self.isa
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new(Isa::best())
    }
}
