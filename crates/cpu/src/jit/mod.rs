//! The JIT: compiles regions of a kernel, and the folds of a grouping sink, to x86-64 machine code.
//!
//! It needs AVX2 with FMA, or AVX-512. Within a region, values stay in registers, a filter is a mask, and the reduction
//! or the stores of the result are in the same loop. A kernel that is one region reads its columns and needs no tiles.
//!
//! | A region ends at | Because |
//! |---|---|
//! | A filter with much work after it | The tile may be worth compacting. |
//! | An operation on `f32` | Generated code has 64-bit lanes, so tiles have twice as many. |
//! | A join's `lookup`, `find` or `each` | It waits for memory either way. |
//! | A remainder, an integer division, or with AVX2 a float's conversion to 64 bits | The processor has no vector instruction for it. |
//!
//! Literals are compiled in, and routines are cached for the life of the process. Code is written to pages that are then
//! made executable and read-only. If the system refuses that, the tile executor does everything.
//!
//! | Module | Job |
//! |---|---|
//! | `region` | A region, and the slots through which its code gets its arguments |
//! | `partition` | Splits a kernel into regions, and compiles those that gain by it |
//! | `x86` | The code generator and its cache |

mod partition;
mod region;
mod x86;

use std::sync::Arc;

pub(crate) use partition::routines;
pub(crate) use region::JitRegion;
pub(crate) use x86::{COPIES, Routine, RoutineSpec, supports_folds};

/// A region with its machine code.
pub(crate) type CompiledRegion = (JitRegion, Arc<Routine>);
