//! The CPU device's settings: its instruction set, its tile size and its JIT mode.

use crate::Isa;
use crate::layout::MAX_TILE_ROWS;

/// When a kernel is compiled to machine code, where the processor and the system allow it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MachineCode {
    /// The tile executor does all.
    Never,
    /// Once enough rows have come, and only the parts that gain by it.
    #[default]
    Auto,
    /// From the first row on, and every operation that can be.
    Always,
}

impl MachineCode {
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
    pub(crate) machine_code: MachineCode,
}

impl Cpu {
    /// A CPU device that uses `isa`.
    pub fn new(isa: Isa) -> Self {
        Self {
            isa,
            tile_rows: MAX_TILE_ROWS,
            machine_code: MachineCode::Auto,
        }
    }

    /// The same device, with another rule for when it generates code.
    pub fn with_machine_code(self, machine_code: MachineCode) -> Self {
        Self {
            machine_code,
            ..self
        }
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
