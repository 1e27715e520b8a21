//! The JIT: compiles regions of a kernel, and the folds of a grouping sink, to x86-64 machine code.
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
