//! Runs manylane kernels on the CPU's vector units.
//!
//! The tile executor takes a few hundred rows at a time and runs one vectorised loop for each
//! operation, so that every intermediate value stays in the L1 cache. Each loop is compiled once
//! for each [`Isa`], and the best one that the processor has is chosen at run time. A runner uses
//! the calling thread; callers run one on each core.
//!
//! ```
//! use manylane_cpu::Cpu;
//! use manylane_kernel::{BinaryOp, Builder, Column, Device, Morsel, Outcome, RunStats, Sink, Type};
//!
//! let mut b = Builder::new();
//! let x = b.column(Type::I32);
//! let square = b.binary(BinaryOp::Mul, x, x);
//! let kernel = b.finish(Sink::Emit(vec![square]))?;
//!
//! let mut runner = Cpu::default().compile(&kernel)?.start(&[])?;
//! let morsel = Morsel::single(2, vec![Column::of(&[3, -4])]);
//! let Outcome::Emitted(rows) = runner.run(&morsel, &mut RunStats::default())? else { panic!() };
//! assert!(rows.columns[0].scalars().eq([9.into(), 16.into()]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bits;
mod group;
mod isa;
mod lookahead;
mod loops;
mod number;
mod ops;
mod output;
mod plan;
mod reduce;
mod runner;
mod sink;
#[cfg(test)]
mod tests;
mod tile;

use std::sync::Arc;

pub use isa::Isa;
use manylane_kernel::{Device, DeviceError, Kernel, Program, Runner, Scalar, Table};

/// The rows that a loop takes in one pass of its body: one word of a boolean value.
const BLOCK_ROWS: usize = 64;

/// The most rows in a tile. On Zen 5, `disc` and `features` are slower with 256, and with 1,024.
const MAX_TILE_ROWS: usize = 512;

/// The CPU as a device.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    isa: Isa,
    tile_rows: usize,
}

impl Cpu {
    /// A CPU device that uses `isa`.
    pub fn new(isa: Isa) -> Self {
        Self {
            isa,
            tile_rows: MAX_TILE_ROWS,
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

impl Device for Cpu {
    fn name(&self) -> &str {
        "cpu"
    }

    /// A run costs next to nothing, so there is no reason to wait for more rows.
    fn morsel_rows(&self) -> usize {
        1
    }

    fn compile(&self, kernel: &Kernel) -> Result<Arc<dyn Program>, DeviceError> {
        Ok(Arc::new(CpuProgram {
            cpu: *self,
            kernel: kernel.clone(),
        }))
    }
}

/// Planning takes microseconds, so it waits for the arguments and treats them as constants.
#[derive(Debug)]
struct CpuProgram {
    cpu: Cpu,
    kernel: Kernel,
}

impl Program for CpuProgram {
    fn start_with(
        self: Arc<Self>,
        arguments: &[Scalar],
        tables: &[Table],
    ) -> Result<Box<dyn Runner>, DeviceError> {
        if !self.kernel.takes(arguments, tables) {
            let message = "cpu: the arguments or tables do not fit the kernel";
            return Err(DeviceError::Failed(message.to_owned()));
        }
        let (kernel, reports_kept) = (self.kernel.bind(arguments), self.kernel.reports_kept());
        let (plan, sink) = plan::Plan::new(&kernel, tables, reports_kept, self.cpu.isa);
        Ok(Box::new(runner::TileRunner::new(plan, sink, self.cpu)))
    }
}
