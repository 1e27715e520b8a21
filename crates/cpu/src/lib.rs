//! Runs manylane kernels on the CPU's vector units.
//!
//! The tile executor takes a few hundred rows at a time and runs one vectorised loop for each
//! operation, so that every intermediate value stays in the L1 cache. Each loop is compiled once
//! for each [`Isa`], and the best one that the processor has is chosen at run time. On x86-64,
//! a [JIT](JitMode) then compiles each region of operations that can share one
//! loop, which is often the whole kernel. A runner uses the calling thread; callers run one on each core.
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
//!
//! | Module | Job |
//! |---|---|
//! | `config`, `device`, `isa` | The device, its settings and its instruction set |
//! | `plan`, `liveness` | Turns a kernel into steps over registers |
//! | `runner`, `tile`, `sink` | The tile executor |
//! | `ops`, `loops`, `reduce`, `group` | The vectorised loop of each operation and sink |
//! | `jit`, `jit_step` | Compiles regions of a kernel to x86-64, and runs each as one step |
//! | `ordered`, `vector`, [`wide`] | Work on whole columns, outside kernels |

mod bits;
mod config;
mod device;
mod group;
mod isa;
mod jit;
mod jit_step;
mod layout;
mod liveness;
mod loops;
mod number;
mod ops;
mod ordered;
mod output;
mod plan;
mod prefetch;
mod reduce;
mod runner;
mod sink;
#[cfg(test)]
mod tests;
mod tile;
mod vector;
pub mod wide;

pub use config::{Cpu, JitMode};
pub use group::NumberedGroups;
pub use isa::Isa;
